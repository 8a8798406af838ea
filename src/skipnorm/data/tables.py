"""Read labelled texts from files as people and spreadsheets save them. No row with content is ever dropped."""

import csv
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from skipnorm.errors import UserError, first_line

MOST_CHARACTERS = 4_000_000  # in one text
HEADER_SEARCH_ROWS = 50
DELIMITERS = ",;\t|"
KINDS = {
    ".csv": "table",
    ".tsv": "table",
    ".jsonl": "lines",
    ".ndjson": "lines",
    ".json": "lines",
    ".parquet": "parquet",
}


class Example(NamedTuple):
    text: str
    label: str | None  # None where the source has no label column
    place: str  # for messages: the file and the row


class Columns(NamedTuple):
    text: str
    label: str | None

    def find(self, names: Iterable[Any], place: str) -> list[Any]:
        """The names that stand for these columns, whatever their letter case and surrounding spaces."""
        names, found = list(names), []
        for key, wanted in self._asdict().items():
            if wanted is None:
                continue
            matches = [name for name in names if _plain(name) == _plain(wanted)]
            if len(matches) > 1:
                raise UserError(f"{place} has {len(matches)} columns called '{wanted}'. Rename all but one.")
            if not matches:
                shown = ", ".join(repr(str(name)[:30]) for name in names[:12]) or "an empty line"
                raise UserError(f"{place} has no column '{wanted}', only {shown}. Set data.{key}_column.")
            found += matches
        return found


def read_file(path: Path, columns: Columns) -> Iterator[Example]:
    if (kind := KINDS.get(path.suffix.lower())) is None:
        raise UserError(f"Cannot tell what kind of file {path} is. Save it as one of: {', '.join(KINDS)}.")
    if kind == "table":
        return _read_table(path, columns)
    return read_records(_json_lines(path) if kind == "lines" else _parquet_rows(path), columns)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}, is not UTF-8. Save it as UTF-8 (in Excel: 'CSV UTF-8').") from None


def read_records(records: Iterable[tuple[str, dict[str, Any]]], columns: Columns) -> Iterator[Example]:
    for place, record in records:
        if any(value not in (None, "") for value in record.values()):
            yield example(place, *(record[name] for name in columns.find(record, place)))


def example(place: str, text: Any, *label: Any) -> Example:
    if isinstance(text, dict | list | bytes) or any(isinstance(value, dict | list | bytes) for value in label):
        raise UserError(f"{place} holds a list, an object or bytes. Give one text and one label.")
    text = "" if text is None else str(text).strip()
    if len(text) > MOST_CHARACTERS:
        raise UserError(f"{place} has a text of more than {MOST_CHARACTERS:,} characters. Shorten or split it.")
    if not label:
        return Example(text, None, place)
    if (
        label[0] is None or label[0] != label[0] or not (name := " ".join(str(label[0]).split()))
    ):  # NaN differs from itself
        raise UserError(f"{place} has no label. Give it one, or remove the row.")
    return Example(text, name, place)


def _read_table(path: Path, columns: Columns) -> Iterator[Example]:
    csv.field_size_limit(MOST_CHARACTERS)
    lines = read_text(path).split("\n")
    header_line, delimiter, header = _find_header(lines, columns)
    wanted = [header.index(name) for name in columns.find(header, str(path))]
    width = max(index for index, name in enumerate(header) if name.strip()) + 1
    for line, cells in _rows(lines, header_line, delimiter, path):
        place = f"{path}, line {line},"
        if any(cell.strip() for cell in cells[width:]):
            raise UserError(
                f"{place} has more cells than the header. Put quotes around a text that holds {delimiter!r}."
            )
        cells += [""] * (width - len(cells))
        repeats_header = all(_plain(cells[index]) == _plain(header[index]) for index in wanted)  # as in joined files
        if any(cell.strip() for cell in cells) and not repeats_header:
            yield example(place, *(cells[index] for index in wanted))


def _find_header(lines: list[str], columns: Columns) -> tuple[int, str, list[str]]:
    """The first line that names the most wanted columns, with its separator. Titles may come before it."""
    wanted = {_plain(name) for name in columns if name}
    candidates = [
        (number, delimiter, next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), []))
        for number, line in enumerate(lines[:HEADER_SEARCH_ROWS], start=1)
        for delimiter in DELIMITERS
    ]
    return max(candidates, key=lambda row: (len(wanted & set(map(_plain, row[2]))), bool(row[2]), -row[0], len(row[2])))


def _rows(lines: list[str], header_line: int, delimiter: str, path: Path) -> list[tuple[int, list[str]]]:
    """Each row below the header, with the line on which it starts."""
    body = lines[header_line:]
    reader = csv.reader((f"{line}\n" for line in body), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, start = [], header_line + 1
    try:
        for cells in reader:
            rows.append((start, cells))
            start = header_line + reader.line_num + 1
    except csv.Error as error:
        if "limit" in str(error):
            raise UserError(
                f"{path}, line {start}, has a text of more than {MOST_CHARACTERS:,} characters, or an unclosed quote."
            ) from None
        if delimiter == "\t" and len({line.count("\t") for line in body if line.strip()}) == 1:
            # One row to a line: plain TSV, in which quotes are ordinary characters.
            return [(number, line.split("\t")) for number, line in enumerate(body, start=header_line + 1)]
        raise UserError(
            f"{path}, line {start}, has a stray or unclosed quote. Quote the whole cell, and double the quotes in it."
        ) from None
    return rows


def _json_lines(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    for number, line in enumerate(read_text(path).split("\n"), start=1):  # splitlines would also split at U+0085
        place = f"{path}, line {number},"
        try:
            record = json.loads(line.strip() or "{}")
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise UserError(f"{place} is not a JSON object. Write one whole object on each line.")
        yield place, record


def _parquet_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    import pyarrow
    from datasets import Features
    from pyarrow.parquet import read_table

    try:
        table = read_table(path)
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a whole Parquet file ({first_line(error)}). Export it again.") from None
    return arrow_rows(table.to_batches(1_000), Features.from_arrow_schema(table.schema), str(path))


def arrow_rows(batches: Iterable[Any], features: Any, source: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Rows with their class numbers replaced by the names that `datasets` stores beside them."""
    class_names = {column: feature.names for column, feature in features.items() if hasattr(feature, "names")}
    for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
        for column, names in class_names.items():
            row[column] = names[row[column]] if row[column] in range(len(names)) else None
        yield f"{source}, row {number},", row


def _plain(name: Any) -> str:
    return " ".join(str(name).split()).casefold()
