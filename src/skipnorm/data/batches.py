"""Batches that are the same however many devices share them, and wherever a run is resumed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from skipnorm.config import Settings
from skipnorm.packing import Layout, pack, send

EVALUATION_BATCH = 32  # the fewest examples for each device; scores do not depend on it
NO_TARGET = -100  # torch's cross-entropy ignores it


def evaluation_batch(settings: Settings, device: torch.device) -> int:
    """Short texts go in larger batches, so that the work outweighs what Python and a GPU's launches cost.

    On a CPU a wide model gets fewer tokens, because the allocator asks the system anew for every very large tensor.
    """
    tokens = min(2**13, 2**21 // settings.model.width) if device.type == "cpu" else 2**15
    return EVALUATION_BATCH * max(1, tokens // (EVALUATION_BATCH * settings.data.max_length))


class Example(NamedTuple):
    tokens: np.ndarray
    targets: np.ndarray  # one for the whole text, or one for each token


@dataclass(frozen=True)
class Examples:
    """A task's view of a split: `take(rows, random)` makes the examples with those numbers, each below `count`."""

    count: int
    take: Callable[[np.ndarray, np.random.Generator], list[Example]]

    def limited(self, batches: float | None, batch_size: int) -> Self:
        """As Lightning's `limit_*_batches`: a whole number of batches, or a share."""
        if batches is None:
            return self
        wanted = batches * batch_size if isinstance(batches, int) else max(1, round(batches * self.count))
        return replace(self, count=min(self.count, wanted))

    def shuffled(self) -> Self:
        order = np.random.default_rng(0).permutation(self.count)
        return replace(self, take=lambda rows, random: self.take(order[rows], random))


@dataclass(eq=False)
class Batch:
    """One device's part of one forward pass."""

    tokens: Tensor
    layout: Layout
    targets: Tensor
    step_targets: int  # in the whole optimiser step, over all devices and accumulated batches

    @classmethod
    def of(cls, examples: list[Example], step_targets: int = 0) -> Self:
        return cls(*pack(each.tokens for each in examples), torch.from_numpy(_targets(examples)), step_targets)

    def to(self, device: torch.device, **_: Any) -> Self:
        tokens, targets = send(self.tokens, device), send(self.targets, device)
        return replace(self, tokens=tokens, layout=self.layout.to(device), targets=targets)


def _targets(examples: list[Example]) -> np.ndarray:
    return np.concatenate([np.empty(0, np.int64), *(each.targets for each in examples)], dtype=np.int64)


@dataclass
class TrainingBatches:
    """Each iteration goes on to the end of an epoch. Epoch and offset follow from one count.

    `batch_size` counts all devices. A rank's part may be empty: no example is ever repeated to even things out.
    """

    examples: Examples
    batch_size: int
    accumulation: int = 1
    seed: int = 0
    rank: int = 0
    world_size: int = 1

    def __post_init__(self) -> None:
        self.consumed = self.tokens = 0  # tokens on all devices
        self._under_way = False

    def __len__(self) -> int:
        """An epoch is whole optimiser steps, so its last batches may be short or empty."""
        return -(-self.examples.count // (self.batch_size * self.accumulation)) * self.accumulation

    def __iter__(self) -> Iterator[Batch]:
        if self._under_way:  # a Trainer with `limit_train_batches` leaves an epoch early
            self.consumed += -self.consumed % len(self)
        self._under_way = True
        epoch, offset = divmod(self.consumed, len(self))
        order = np.random.default_rng([self.seed, epoch]).permutation(self.examples.count)
        step_size = self.batch_size * self.accumulation
        for step in range(offset // self.accumulation, len(self) // self.accumulation):
            random = np.random.default_rng([self.seed, epoch, step, 1])
            examples = self.examples.take(order[step * step_size :][:step_size], random)
            step_targets = int((_targets(examples) != NO_TARGET).sum())
            for start in range(self.consumed % self.accumulation * self.batch_size, step_size, self.batch_size):
                batch = examples[start : start + self.batch_size]
                self.consumed += 1
                self.tokens += sum(len(each.tokens) for each in batch)
                yield Batch.of(batch[self.rank :: self.world_size], step_targets)

    def state_dict(self) -> dict[str, int]:
        return {"consumed": self.consumed, "tokens": self.tokens}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.consumed, self.tokens, self._under_way = state["consumed"], state["tokens"], False


@dataclass
class EvaluationBatches:
    """Every example once. All devices take the same number of batches, as sharded models require."""

    examples: Examples
    batch_size: int = EVALUATION_BATCH
    rank: int = 0
    world_size: int = 1

    def __len__(self) -> int:
        return -(-self.examples.count // self.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        for start in range(0, self.examples.count, self.batch_size):
            rows = np.arange(start, min(start + self.batch_size, self.examples.count))
            # Made in fixed parts, so that a task's random draws do not depend on the number of devices.
            parts = np.split(rows, range(EVALUATION_BATCH, len(rows), EVALUATION_BATCH))
            examples = [each for part in parts for each in self.examples.take(part, np.random.default_rng(part[0]))]
            yield Batch.of(examples[self.rank :: self.world_size])
