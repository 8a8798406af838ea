"""Stratified ways of choosing rows. None depends on a run's seed."""

import numpy as np

RUN_LENGTH = 10


def hold_out(labels: np.ndarray, fraction: float) -> tuple[np.ndarray, np.ndarray]:
    """The rows that stay, and the rows held out: `fraction` of each class, and never a class's last row.

    Rows are held out in runs. In IMDb neighbours review the same film, so single rows would leak films into
    validation, where the test split has none.
    """
    random = np.random.default_rng(0)
    held = np.zeros(len(labels), bool)
    for rows in _rows_by_class(labels):
        wanted = min(len(rows) - 1, max(1, round(fraction * len(rows))))
        run = min(RUN_LENGTH, max(1, wanted // RUN_LENGTH))  # shorter in small classes, to keep many runs
        turn_of_run = random.permutation(-(-len(rows) // run))
        held[rows[np.argsort(turn_of_run[np.arange(len(rows)) // run], kind="stable")[:wanted]]] = True
    return np.flatnonzero(~held), np.flatnonzero(held)


def balanced_order(labels: np.ndarray) -> np.ndarray:
    """A shuffled order of the rows in which every prefix has the classes in their overall proportions."""
    random = np.random.default_rng(0)
    progress = np.empty(len(labels))
    for rows in _rows_by_class(labels):
        progress[rows] = random.permutation(len(rows)) / len(rows)
    return np.argsort(progress, kind="stable")


def _rows_by_class(labels: np.ndarray) -> list[np.ndarray]:
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
