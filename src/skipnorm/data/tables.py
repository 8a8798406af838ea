"""Read one file of texts, as people and spreadsheets save it. No row with content is ever dropped."""

import bz2
import csv
import gzip
import io
import json
import lzma
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from skipnorm.errors import UserError, first_line, say

MOST_CHARACTERS = 4_000_000  # in one text
HEADER_SEARCH_ROWS = 50
KINDS = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", ".xlsx")
OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
KEYS = {"text": "data.text_column", "encoding": "data.encoding", "no header": "data.header=false"}
FLAGS = {"text": "--text-column", "encoding": "--encoding", "no header": "--no-header"}
UNLABELLED = "(unlabelled)"  # for a row that its source marks as such
Grid = list[tuple[int, list[Any]]]  # each row's cells, with the line on which it starts
Records = Iterable[tuple[str, Any]]  # each with its place


class Example(NamedTuple):
    text: str
    label: str | None
    place: str  # for messages: the file and the row


@dataclass(frozen=True)
class Reader:
    """How files are to be read. What a user should hear about them gathers in `notes`."""

    text: str
    label: str | None = None
    encoding: str = "utf-8"
    header: bool = True
    version: int = 2
    needs_labels: bool = True  # a test file may lack the column
    settings: Mapping[str, str] = field(default_factory=KEYS.copy)  # as messages name them
    notes: list[str] = field(default_factory=list)

    def read(self, path: Path) -> Iterator[Example]:
        if (kind := kind_of(path)) not in (*KINDS, ".txt"):
            raise UserError(f"Cannot tell what kind of file {path} is. Save it as one of: {', '.join(KINDS)}.")
        if kind == ".parquet":
            return self.records(named_records(parquet_rows([path]), str(path)))
        if "json" in kind:
            return self.records(_json_records(path, self.decode(path)))
        return self._workbook(path) if kind == ".xlsx" else self._delimited(path)

    def decode(self, path: Path, newline: str | None = None) -> str:
        try:
            text = io.TextIOWrapper(_load(path), self.encoding, newline=newline).read().removeprefix("\ufeff")
            if "\0" not in text[:4]:  # or it is UTF-16 that lacks a byte-order mark
                return text
            line = 1
        except LookupError:
            raise UserError(f"'{self.encoding}' is no encoding. Correct {self.settings['encoding']}.") from None
        except UnicodeError as error:
            line = getattr(error, "object", b"").count(b"\n", 0, getattr(error, "start", 0)) + 1
        fix = f"Set {self.settings['encoding']} to its encoding, such as cp1252 or utf-16"
        raise UserError(f"{path}, line {line}, is not {self.encoding.upper()}. {fix}.")

    def records(self, records: Records) -> Iterator[Example]:
        for place, record in records:
            if not isinstance(record, Mapping):
                raise UserError(f"{place} is not an object with named fields. Give one for each text.")
            if any(value is not None and str(value) for value in record.values()):
                yield example(place, *(record[name] for name in self.find(record, place)))
            elif not self.label:
                yield example(place, "")

    def find(self, names: Collection[Any], place: str, hint: str = "") -> list[Any]:
        """The names that stand for the text and the label, whatever their letter case and surrounding spaces."""
        found: list[Any] = []
        for key, wanted in ((self.settings["text"], self.text), ("data.label_column", self.label)):
            matches = [name for name in names if wanted and _plain(name) == _plain(wanted)]
            if len(matches) > 1:
                raise UserError(f"{place} has {len(matches)} columns called '{wanted}'. Rename all but one.")
            if not matches and (not found or (wanted and self.needs_labels)):
                shown = ", ".join(repr(str(name)[:30]) for name in list(names)[:12]) or "an empty line"
                raise UserError(f"{place} has no column '{wanted}', only {shown}. Set {key}.{hint}")
            found += matches
        return found

    def matches(self, cells: Iterable[Any]) -> int:
        return len({_plain(name) for name in (self.text, self.label) if name} & set(map(_plain, cells)))

    def _delimited(self, path: Path) -> Iterator[Example]:
        lines = self.decode(path).removesuffix("\n").split("\n")  # splitlines would also split at U+0085
        marks = "\t,;|" if kind_of(path) == ".tsv" else ",\t;|"
        top, delimiter = self._find_header(lines, marks) if self.header else (0, _even_separator(lines, marks, path))
        grid, fault = _parse(lines, top, delimiter)
        tabs = max(lines[top].count("\t"), not self.header)
        has_all_tabs = all(line.count("\t") >= tabs for line in lines[top:] if line.strip())
        if delimiter == "\t" and has_all_tabs and (fault or len(grid) < len(lines) - top):
            if self.version == 1 and not fault:
                raise read_otherwise(path, "joined its rows between two quotes")
            grid = [(number, line.split("\t")) for number, line in enumerate(lines[top:], start=top + 1)]
        elif fault:
            list(self._table(grid or [(1, [])], str(path), "line"))  # an earlier fault is the likelier cause
            raise UserError(f"{path}, line {fault}, has a stray or unclosed quote. Quote the cell, doubling its own.")
        return self._table(grid, str(path), "line")

    def _find_header(self, lines: list[str], delimiters: str) -> tuple[int, str]:
        """The first line that names the most wanted columns, with its separator. Titles may come before it."""
        candidates = [
            (self.matches(cells), bool(cells), -top, len(cells), -rank)
            for top, line in enumerate(lines[:HEADER_SEARCH_ROWS])
            for rank, mark in enumerate(delimiters)
            for cells in csv.reader([line[:100_000]], delimiter=mark, skipinitialspace=True)
        ]
        *_, top, _, rank = max(candidates)
        return -top, delimiters[-rank]

    def _workbook(self, path: Path) -> Iterator[Example]:
        import pandas

        sheets = _load(path, pandas.read_excel, sheet_name=None, header=None, dtype=object, na_filter=False)
        grids = {name: list(enumerate(s.fillna("").values.tolist(), start=1)) for name, s in sheets.items() if s.size}
        for name, grid in grids.items() if self.header else ():
            grids[name] = grid[max(grid[:HEADER_SEARCH_ROWS], key=lambda row: self.matches(row[1]))[0] - 1 :]
        name, *more = [n for n, grid in grids.items() if self.matches(grid[0][1])] or list(grids) or [""]
        if more and (not self.header or self.matches(grids[name][0][1])):
            raise UserError(f"{path} has texts on the sheets '{name}' and '{more[0]}'. Save each as a file of its own.")
        self.notes.extend(f"passed over the sheet '{other}' of {path.name}" for other in grids if other != name)
        return self._table(grids.get(name, [(1, [])]), str(path), "row")

    def _table(self, grid: Grid, source: str, unit: str) -> Iterator[Example]:
        width = min((len(cells) for _, cells in grid if cells), default=1)
        header = grid.pop(0)[1] if self.header else list(range(width))
        hint = f" If its first row is data, set {self.settings['no header']}: columns are then numbers from 0."
        if self.header and self.text.isdigit() and not all(_plain(name).isdigit() for name in header if _plain(name)):
            raise UserError(f"{source} has no header that numbers its columns.{hint}")
        wanted = [header.index(name) for name in self.find(header, source, hint if self.header else "")]
        named, spilled = max(index for index, name in enumerate(header) if _plain(name)) + 1, 0
        names = {index: _plain(header[index]) for index in (wanted if len(wanted) > 1 else range(named))}
        for number, cells in grid:
            place = f"{source}, {unit} {number},"
            if any(map(_plain, cells[len(header) :])):
                raise UserError(f"{place} has more cells than the header. Put quotes around a text with a separator.")
            spilled += any(map(_plain, cells[named:]))
            # Where only texts are read, a row of empty cells is one too, so that the rows after it keep their places.
            is_row = any(str(cell).strip() for cell in cells) or (
                not self.label and (len(cells) > 1 or len(header) == 1)
            )
            cells = [*cells, *[""] * len(header)]
            repeats_header = self.header and named > 1 and all(_plain(cells[i]) == name for i, name in names.items())
            if is_row and not repeats_header:
                yield example(place, *(cells[index] for index in wanted))
        if spilled:
            self.notes.append(f"rows of {Path(source).name} that run over into unnamed columns, not read: {spilled}")


def is_table(path: Path) -> bool:
    return kind_of(path) in KINDS


def kind_of(path: Path) -> str:
    """The suffix, looking past that of a compressed file."""
    return (path.with_suffix("") if path.suffix.lower() in OPENERS else path).suffix.lower()


def read_texts(path: Path, column: str, encoding: str = "utf-8", header: bool = True) -> list[str]:
    """One text for each record of a table, empty ones included."""
    reader = Reader(column, None, encoding, header, settings=FLAGS)
    texts = [row.text for row in reader.read(path)]
    say("note", *reader.notes)
    return texts


def example(place: str, text: Any, label: Any = None) -> Example:
    if any(isinstance(value, dict | list | bytes) for value in (text, label)):
        raise UserError(f"{place} holds a list, an object or bytes. Give one text and one label.")
    text, label = ("" if value is None or value != value else str(value) for value in (text, label))  # NaN != NaN
    if len(text) > MOST_CHARACTERS:
        raise UserError(f"{place} has a text of more than {MOST_CHARACTERS:,} characters. Shorten or split it.")
    return Example(text.strip(), " ".join(label.split()) or None, place)


def read_otherwise(path: Path, how: str) -> UserError:
    return UserError(f"The run's own splits cannot be had: under data.version=1, reading {path} {how}. Train anew.")


def named_records(rows: Any, source: str) -> Records:
    """Numbered records, with class numbers replaced by the names that `datasets` stores beside them."""
    names = {key: kind.names for key, kind in (getattr(rows, "features", None) or {}).items() if hasattr(kind, "names")}
    if hasattr(rows, "with_format"):  # quicker, and it decodes no images or sounds in other columns
        rows = (row for batch in rows.with_format("arrow").iter(1_000) for row in batch.to_pylist())
    for number, row in enumerate(rows, start=1):
        for key, classes in names.items():
            row[key] = classes[row[key]] if row[key] in range(len(classes)) else row[key] and UNLABELLED
        yield f"{source}, row {number},", row


def _parse(lines: list[str], top: int, delimiter: str) -> tuple[Grid, int | None]:
    """The rows from line `top` on, and the line of a quote that stopped the reading. pandas would let that pass."""
    rows = csv.reader((f"{line}\n" for line in lines[top:]), delimiter=delimiter, skipinitialspace=True, strict=True)
    grid, start, limit = [], top + 1, csv.field_size_limit(2**31 - 1)
    try:
        for cells in rows:
            grid.append((start, cells))
            start = top + rows.line_num + 1
    except csv.Error:
        return grid, start
    finally:
        csv.field_size_limit(limit)
    return grid, None


def _even_separator(lines: list[str], marks: str, path: Path) -> str:
    """With no header: the one that gives every row the same number of cells. A tab is seldom part of a text."""
    parsed = {mark: _parse(lines, 0, mark) for mark in marks}
    widths = {mark: {len(cells) for _, cells in grid if cells} for mark, (grid, fault) in parsed.items() if not fault}
    even = [mark for mark, seen in widths.items() if len(seen) == 1 and seen != {1}] or [","]
    if marks[0] == "\t" or all("\t" in line for line in lines if line) or "\t" in even:
        return "\t"
    if len(even) > 1:
        raise UserError(f"Either {even[0]!r} or {even[1]!r} may separate the columns of {path}. Give it a header.")
    return even[0]


def _json_records(path: Path, text: str) -> Records:
    """An array of objects, or an object on each line."""
    is_array = text.lstrip().startswith("[")
    for line, piece in enumerate([text] if is_array else text.split("\n"), start=1):
        try:
            records = json.loads(piece if is_array else f"[{piece}]")
        except (ValueError, RecursionError) as error:
            place = f"{path}, line {line + getattr(error, 'lineno', 1) - 1},"
            raise UserError(f"{place} is not a JSON object. Give an array of objects, or one on each line.") from None
        yield from named_records(records, str(path)) if is_array else ((f"{path}, line {line},", r) for r in records)


def parquet_rows(files: list[Path]) -> Any:
    from datasets import Dataset, concatenate_datasets
    from pyarrow.parquet import read_table

    return concatenate_datasets([Dataset(_load(file, read_table), fingerprint="unused") for file in files])


def _load(path: Path, parse: Callable[..., Any] = lambda content: content, **options: Any) -> Any:
    try:
        with OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
            return parse(io.BytesIO(file.read()), **options)
    except Exception as error:  # the errors of gzip, zip, XML and Arrow share no base class
        kind = {".parquet": "Parquet", ".xlsx": "Excel"}.get(kind_of(path), "text")
        raise UserError(f"{path} is not a whole {kind} file ({first_line(error)}). Export it again.") from None


def _plain(name: Any) -> str:
    return " ".join(str(name).split()).casefold()
