"""From what a source gave to numbered examples: cut into three splits for training, or whole for scoring."""

import numpy as np

from skipnorm.data.labels import find_classes, number_labels
from skipnorm.data.sources import Source
from skipnorm.data.splits import Rows, Texts, cut
from skipnorm.data.synthetic import LABELS  # which are IMDb's too
from skipnorm.data.tables import Example
from skipnorm.errors import UserError, say


def cut_splits(source: Source) -> Texts:
    if not (train := source.examples.get("train")):
        raise UserError(f"{source.name} has no rows to train on. Give a train split with some.")
    classes = LABELS
    if source.is_custom:
        classes = find_classes(train, source.name, source.version) if source.labelled else []
    if not any(row.text for row in train):
        raise UserError(f"Every text in {source.name} is empty. Check data.text_column.")
    splits = {name: _numbered(source, rows, classes) for name, rows in source.examples.items()}
    return cut(splits, classes, source.data.held_out, keep_apart=source.is_custom and source.version > 1)


def uncut_split(source: Source, name: str, classes: list[str]) -> Rows:
    """For a model that has not seen this data: its split `name` if it has named splits, or else all of it."""
    if not source.is_custom:
        if source.labelled and classes != LABELS:
            raise UserError(f"The model's labels are {classes}, and the data's are {LABELS}. Choose matching data.")
        return cut_splits(source).splits[name]
    found = source.examples
    if not (rows := found.get("train" if list(found) == ["train"] else name)):
        others = ", ".join(split for split in found if found[split]) or "none"
        raise UserError(f"{source.name} has no {name} rows to score. Set split to one that has some: {others}.")
    say("note", *source.reader.notes, *(f"left out {count} {reason}" for reason, count in source.left_out.items()))
    return _numbered(source, rows, classes)


def _numbered(source: Source, rows: list[Example], classes: list[str]) -> Rows:
    """IMDb's labels decide its cut even where the task has no use for them."""
    if source.is_custom and source.labelled:
        numbers = number_labels(rows, classes, source.version)
    else:
        numbers = [int(row.label or 0) for row in rows]
    return Rows([row.text for row in rows], np.array(numbers, np.int64))
