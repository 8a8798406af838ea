"""`data=custom`: find the splits and the classes in a file, a folder or a data set on the Hub."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

from skipnorm.data.tables import KINDS, Columns, Example, arrow_rows, example, read_file, read_records, read_text
from skipnorm.errors import UserError

MOST_CLASSES = 10_000
WELL_FILLED = 10  # rows in a class
SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "test": "test",
    "testing": "test",
}
Splits = dict[str, list[Example]]


def read_path(path: Path, columns: Columns) -> Splits:
    if path.is_file():
        return {"train": list(read_file(path, columns))}
    files = visible_files(path)
    tables = [file for file in files if file.suffix.lower() in KINDS]
    texts = [file for file in files if file.suffix.lower() == ".txt" and file.parent != path]
    if bool(tables) == bool(texts):
        found = "both tables and folders of .txt files" if tables else "no data"
        raise UserError(
            f"{path} holds {found}. Give a folder of {', '.join(KINDS)} files, or one of .txt files per class."
        )
    named = {file: _split_named(file.relative_to(path), is_table=bool(tables)) for file in tables or texts}
    if any(named.values()) and (strays := [file for file, split in named.items() if split is None]):
        raise UserError(f"Cannot tell which split {strays[0]} is in. Put train, val or test in its name, or move it.")
    splits: Splits = defaultdict(list)
    for file, split in named.items():
        splits[split or "train"] += read_file(file, columns) if tables else [_text_file(file, path, split)]
    return dict(splits)


def read_hub(dataset: Mapping[str, Any], name: str, columns: Columns) -> Splits:
    splits: Splits = defaultdict(list)
    for split, rows in dataset.items():
        if split in SPLIT_WORDS:
            records = arrow_rows(rows.data.to_batches(1_000), rows.features, f"{name}, {split}")
            splits[SPLIT_WORDS[split]] += read_records(records, columns)
    return dict(splits)


def visible_files(folder: Path) -> list[Path]:
    """Not those that systems and editors leave behind."""
    files = (file for file in sorted(folder.rglob("*")) if file.is_file())
    return [
        file
        for file in files
        if not any(part.startswith((".", "~$", "__MACOSX")) for part in file.relative_to(folder).parts)
    ]


def _split_named(relative: Path, is_table: bool) -> str | None:
    name = relative.with_suffix("").as_posix() if is_table else relative.parts[0] if len(relative.parts) > 2 else ""
    found = {SPLIT_WORDS[word] for word in re.findall("[a-z]+", name.lower()) if word in SPLIT_WORDS}
    return found.pop() if len(found) == 1 else None


def _text_file(file: Path, root: Path, split: str | None) -> Example:
    return example(str(file), read_text(file), file.relative_to(root).parts[1 if split else 0])


def class_key(label: str | None) -> tuple[bool, Decimal | str]:
    """`Pos` and `pos` are one class, and so are 1 and 1.0. Numbers sort by value, before names."""
    text = unicodedata.normalize("NFKC", str(label))
    return (
        (False, Decimal(text))
        if re.fullmatch(r"[-+]?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d\d?)?", text)
        else (True, text.casefold())
    )


def find_classes(train: list[Example], source: str) -> list[str]:
    """Each class under its commonest spelling."""
    spellings: dict[tuple[bool, Decimal | str], str] = {}
    for label, _ in Counter(str(row.label) for row in train).most_common():
        is_name, value = key = class_key(label)
        spellings.setdefault(key, label if is_name else f"{Decimal(value).normalize():f}")
    if len(spellings) > MOST_CLASSES:
        raise UserError(
            f"{source} has {len(spellings):,} classes, and the limit is {MOST_CLASSES:,}. Check data.label_column."
        )
    if len(spellings) < 2:
        raise UserError(
            f"{source} needs training rows of at least 2 classes, and has {len(spellings)}. Check data.label_column."
        )
    if not any(row.text for row in train):
        raise UserError(f"Every text in {source} is empty. Check data.text_column.")
    _refuse_lone_labels(train)
    return [spellings[key] for key in sorted(spellings)]


def _refuse_lone_labels(train: list[Example]) -> None:
    """Among classes that are all well filled, a label used once is a typing error, a row of totals or an `n/a`."""
    keys = [class_key(row.label) for row in train]
    sizes = Counter(keys)
    if min((size for size in sizes.values() if size > 1), default=0) >= WELL_FILLED:
        for row in (row for row, key in zip(train, keys, strict=True) if sizes[key] == 1):
            raise UserError(
                f"{row.place} is the only row labelled {row.label!r}. Correct it, or add more of its class."
            )


def number_labels(rows: list[Example], classes: list[str]) -> Iterator[int]:
    numbers = {class_key(name): number for number, name in enumerate(classes)}
    for row in rows:
        if (key := class_key(row.label)) not in numbers:
            raise UserError(
                f"{row.place} has the label {row.label!r}, which no training row has. Correct or remove it."
            )
        yield numbers[key]
