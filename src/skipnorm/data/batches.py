"""Batches that are the same however many devices share them, and wherever a run is resumed."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from skipnorm.data.corpus import Split
from skipnorm.packing import Batch, pack

EVALUATION_BATCH = 32  # for each device; scores do not depend on it


@dataclass(frozen=True)
class Share:
    """One device's part of every global batch. It may be empty: no example is ever repeated to even things out."""

    rank: int = 0
    world_size: int = 1

    def of(self, split: Split, rows: np.ndarray, step_examples: int) -> Batch:
        mine = rows[self.rank :: self.world_size]
        return Batch(*pack(split.sequences(mine)), torch.from_numpy(split.labels[mine]), step_examples)


def steps_per_epoch(examples: int, batch_size: int, accumulation: int) -> int:
    return -(-examples // (batch_size * accumulation))


class TrainingBatches:
    """Each iteration goes on to the end of the current epoch. Epoch and offset follow from one count."""

    def __init__(self, split: Split, batch_size: int, accumulation: int, seed: int, share: Share) -> None:
        self.split, self.batch_size, self.accumulation = split, batch_size, accumulation
        self.seed, self.share = seed, share
        self.consumed = 0
        self.tokens = 0  # on all devices

    def __len__(self) -> int:
        """An epoch is whole optimiser steps, so its last batches may be short or empty."""
        return steps_per_epoch(len(self.split), self.batch_size, self.accumulation) * self.accumulation

    def __iter__(self) -> Iterator[Batch]:
        epoch, offset = divmod(self.consumed, len(self))
        order = np.random.default_rng([self.seed, epoch]).permutation(len(self.split))
        step_size = self.batch_size * self.accumulation
        for index in range(offset, len(self)):
            rows = order[index * self.batch_size :][: self.batch_size]
            step_examples = min(step_size, len(order) - index // self.accumulation * step_size)
            self.consumed += 1
            self.tokens += self.split.count_tokens(rows)
            yield self.share.of(self.split, rows, step_examples)

    def state_dict(self) -> dict[str, int]:
        return {"consumed": self.consumed, "tokens": self.tokens}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.consumed, self.tokens = state["consumed"], state["tokens"]


class EvaluationBatches:
    """Every example once. All devices take the same number of batches, as sharded models require."""

    def __init__(self, split: Split, batch_size: int, share: Share) -> None:
        self.split, self.batch_size, self.share = split, batch_size, share

    def __len__(self) -> int:
        return -(-len(self.split) // self.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        for start in range(0, len(self.split), self.batch_size):
            rows = np.arange(start, min(start + self.batch_size, len(self.split)))
            rows = rows[np.diff(self.split.spans[rows])[:, 0].argsort(kind="stable")]  # equal lengths share a kernel
            yield self.share.of(self.split, rows, len(rows))
