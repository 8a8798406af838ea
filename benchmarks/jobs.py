"""What the benchmarks share: settings, a sample of examples, and skipnorm's own timed loops."""

import io
import math
import time
from contextlib import redirect_stderr
from dataclasses import dataclass, replace
from functools import cached_property
from tempfile import TemporaryDirectory
from threading import Event
from unittest.mock import patch

import hydra
import numpy as np
import torch
from lightning.pytorch import Callback

from skipnorm import DepthProfiles, Predictor, TextDataModule, devices, recipe
from skipnorm.compose import own_hydra
from skipnorm.config import Settings
from skipnorm.data.batches import EvaluationBatches, Example, evaluation_batch
from skipnorm.data.corpus import Corpus, Split
from skipnorm.launch import hardware, job
from skipnorm.launch.configs import settings_from
from skipnorm.runs import RunFolder


def configure(*overrides: str) -> Settings:
    with own_hydra():
        config = hydra.compose("train", ["trainer.enable_progress_bar=false", *overrides], return_hydra_config=True)
        return settings_from(config, config.hydra)


def device_of(settings: Settings) -> torch.device:
    return torch.device(devices.accelerator(settings.trainer.accelerator))


def clock(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def shuffled(split: Split) -> Split:
    return split.select(np.random.default_rng(0).permutation(len(split)))


def count_tokens(split: Split) -> int:
    return int(np.diff(split.spans).clip(max=split.max_length).sum())


@dataclass
class Sample:
    """The examples of one round, which all contestants get. Each turn takes others.

    With `full`, every text is as long as `data.max_length`: few reviews reach thousands of tokens.
    """

    settings: Settings
    steps: int
    turn: int = 0
    full: bool = False

    @cached_property
    def data(self) -> TextDataModule:
        return TextDataModule(settings=self.settings)

    @property
    def scored(self) -> tuple[int, int]:
        """The number and the size of evaluation's batches: about three times the examples that are trained on."""
        size = evaluation_batch(self.settings, device_of(self.settings))
        return max(2, min(3 * self.steps * self.settings.data.batch_size, 20_000) // size), size

    @cached_property
    def corpus(self) -> Corpus:
        size, whole = self.settings.data.batch_size, self.data.corpus
        if self.data.task.fixed_shape:
            return whole
        train, test = self._spread(whole.train, self.steps, size), self._spread(whole.train, *self.scored)
        return replace(whole, train=train, val=test.select(slice(2)), test=test)

    def _spread(self, split: Split, count: int, size: int) -> Split:
        """Batches from the whole split sorted by length, evenly spread.

        In this order they need as little padding as a peer's best sampler gives. Shuffled, they are skipnorm's batches.
        """
        by_length = np.argsort(np.diff(split.spans)[:, 0], kind="stable")
        batches = by_length[: len(split) // size * size].reshape(-1, size)
        picked = (((np.arange(count) + 0.5) / count * len(batches)).astype(int) + self.turn) % len(batches)
        split = split.select(batches[picked].ravel())
        if self.full:
            starts = split.spans[:, :1].clip(max=len(split.tokens) - split.max_length)
            split = replace(split, spans=np.hstack([starts, starts + split.max_length]))
        return split

    def batches(self, name: str) -> list[list[Example]]:
        count, size = (self.steps, self.settings.data.batch_size) if name == "train" else self.scored
        examples = self.data.task.examples(getattr(self.corpus, name), self.corpus.tokenizer, training=name == "train")
        rows = np.arange(min(examples.count, count * size))
        return [examples.take(part, np.random.default_rng(0)) for part in np.split(rows, range(size, len(rows), size))]

    @cached_property
    def texts(self) -> list[str]:
        """The evaluation's examples as text, for `predict`."""
        test = shuffled(self.corpus.test)
        return self.corpus.tokenizer.decode_batch([ids.tolist() for ids in test.sequences(slice(None))], False)


class Stopwatch(Callback):
    """Tokens per second in each stage. A new model's first steps allocate, and may compile, so they do not count."""

    def __init__(self, device: torch.device, skipped: int) -> None:
        self.device, self.skipped, self.speeds = device, skipped, {}

    def on_train_batch_end(self, trainer, module, outputs, batch, index) -> None:
        self._count("training", batch, trainer.global_step - self.skipped, trainer.global_step == trainer.max_steps)

    def on_test_batch_start(self, trainer, module, batch, index, loader=0) -> None:
        if index == 0:
            self._count("evaluation", batch, 0, False)

    def on_test_batch_end(self, trainer, module, outputs, batch, index, loader=0) -> None:
        self._count("evaluation", batch, index + 1, index + 1 == trainer.num_test_batches[0])

    def _count(self, stage: str, batch, done: int, last: bool) -> None:
        if done == 0:
            self.start, self.tokens = clock(self.device), 0
        elif done > 0:
            self.tokens += len(batch.tokens)
        if last:
            self.speeds[stage] = self.tokens / (clock(self.device) - self.start)


def time_skipnorm(settings: Settings, sample: Sample) -> dict[str, float]:
    """Tokens per second through the real recipe: Lightning's loops, the logger and the diagnostics."""
    device, corpus = device_of(settings), sample.corpus
    stopwatch = Stopwatch(device, skipped=10 if device.type == "cuda" else 1)
    steps = sample.steps + stopwatch.skipped
    changes = {"trainer.max_steps": steps, "trainer.val_check_interval": steps, "trainer.limit_val_batches": 1}
    if sample.data.task.fixed_shape:
        changes["trainer.limit_test_batches"] = math.prod(sample.scored) // settings.data.batch_size
    else:
        corpus = replace(corpus, test=shuffled(corpus.test))
    settings, every = settings.changed(changes), settings.diagnostics.profile_every
    with (
        TemporaryDirectory() as folder,
        job._logging_to(RunFolder(folder)),
        redirect_stderr(io.StringIO()),
        hardware.denormals_flushed(),
        patch.object(TextDataModule, "corpus", corpus),
        # A few steps stand for a long run, so they get its steady schedule of profiles and not the dense start.
        patch.object(DepthProfiles, "is_due", lambda self, step, _: (step + 1) % every == 0),
        patch.object(DepthProfiles, "draw"),
    ):
        recipe.fit_and_test(
            settings, RunFolder(folder), Event(), hardware.trainer_arguments(settings, None), [stopwatch]
        )
        if not sample.data.task.fixed_shape:
            predictor, texts = Predictor(folder, device.type), sample.texts
            start = clock(device)
            predictor.predict(texts)
            stopwatch.speeds["predict"] = count_tokens(corpus.test) / (clock(device) - start)
    return stopwatch.speeds


def first_batch(sample: Sample):
    examples = sample.data.task.examples(sample.corpus.train, sample.corpus.tokenizer, training=True)
    return next(iter(EvaluationBatches(examples.shuffled(), sample.settings.data.batch_size)))


def flops_per_step(sample: Sample) -> float:
    """The encoder's matrix products for the real tokens, forward and backward."""
    model, lengths = sample.settings.model, first_batch(sample).layout.lengths.astype(float)
    per_token = 6 * (4 + 2 * model.ffn_ratio) * model.width**2
    return model.depth * (per_token * lengths.sum() + 12 * model.width * (lengths**2).sum())


def print_markdown(header: list[str], rows: list[list[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(row), "|", flush=True)
