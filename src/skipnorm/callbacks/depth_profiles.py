"""The callback that takes depth profiles during training, and shows them."""

import csv
import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from matplotlib.figure import Figure
from torch.optim import Optimizer

from skipnorm.callbacks.step_gradients import StepGradients, current_step
from skipnorm.diagnostics import figures
from skipnorm.diagnostics.diagnosis import Finding, describe, diagnose_divergence, diagnose_profile, is_finite
from skipnorm.diagnostics.profiler import DepthProfiler, Rows, WeightChange
from skipnorm.diagnostics.tokens import Mask
from skipnorm.errors import UserError
from skipnorm.runs import RunFolder

CHARTED = ("grad_norm", "stream_grad", "activation_rms", "update_ratio", "token_similarity", "weight_update_ratio")
ATTENUATION = "attenuation/log10_grad_first_over_last"  # TensorBoard opens with the first tag by name
PLACES = ("first", "middle", "last")  # three lines stay readable at any depth; the table has every block


class DepthProfiles(Callback):
    """Profiles steps 0, 1, 2, 4, 8, … up to `every`, then every `every` steps, and the last step.

    It works in any LightningModule, with any logger or none. `profiles` keeps the rows of each profiled step.

    `blocks` is a regular expression for the blocks' module names; by default they are found.
    `mask` maps a batch to its mask of real tokens; by default that is the batch's `attention_mask`, if it has one.
    `folder` gets profiles.csv as the run goes. Without it, the files go to depth_profiles/ in the log folder.
    `conclude` ends the fit with the figure and a printed diagnosis.
    """

    def __init__(
        self,
        blocks: str | None = None,
        mask: Callable[[Any], Mask] | None = None,
        every: int = 100,
        folder: RunFolder | str | Path | None = None,
        conclude: bool = True,
    ) -> None:
        if every < 1:
            raise UserError(f"DepthProfiles(every={every}) must be at least 1.")
        self.pattern, self.mask, self.every, self.conclude = blocks, mask or _attention_mask, every, conclude
        self.folder = RunFolder(folder) if isinstance(folder, str | Path) else folder
        self.profiles: dict[int, Rows] = {}
        self._due = False
        self._watching = ExitStack()
        self._step: tuple[StepGradients, WeightChange] | None = None

    def is_due(self, step: int, last_step: float) -> bool:
        return (step < self.every and step.bit_count() == 1) or step % self.every == 0 or step == last_step

    @property
    def diagnosis(self) -> list[Finding]:
        """What the latest profile shows."""
        step, rows = next(reversed(self.profiles.items()), (0, []))
        return diagnose_profile(rows) if is_finite(rows) else diagnose_divergence(step, self.profiles)

    def figure(self) -> Figure:
        return figures.training_figure(self.profiles)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._profiler, self._due, self._step = DepthProfiler(pl_module, self.pattern), False, None
        self._last_step = (trainer.max_steps if trainer.max_steps > 0 else trainer.estimated_stepping_batches) - 1
        self._columns: list[str] | None = None
        if not trainer.global_step:
            self.profiles = {}  # it may have served another Trainer
        charts = {name: ["Multiline", [f"depth_{name}/{place}" for place in PLACES]] for name in CHARTED}
        for writer in _tensorboard_writers(trainer):
            writer.add_custom_scalars({"First, middle and last block": charts})

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._due = self._due or self.is_due(current_step(trainer), self._last_step)  # until an optimiser steps
        self._watching.close()
        if self._due:
            self._watching.enter_context(self._profiler.watching(self.mask(batch)))

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self._due:
            self._step = self._step or (StepGradients(trainer), WeightChange(self._profiler.weights))
            self._step[0].read(optimizer)
            if not self._step[0].waiting_for:
                self._watching.close()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._watching.close()  # validation may come between the batches of one step
        if not self._step:
            return
        (gradients, change), self._step, self._due = self._step, None, False
        rows = self._profiler.finish(gradients.norms, gradients.loss_scale, trainer.world_size)
        if gradients.skipped:
            return
        for row, ratio in zip(rows, change.ratios(), strict=True):
            row["weight_update_ratio"] = ratio
        self.profiles[gradients.step] = rows
        shown = zip(PLACES, (rows[0], rows[len(rows) // 2], rows[-1]), strict=True)
        scalars = {f"depth_{name}/{at}": row[name] for at, row in shown for name in CHARTED if row[name] is not None}
        for logger in trainer.loggers:
            logger.log_metrics(scalars | _attenuation(rows), step=gradients.step)
        if self.folder and trainer.is_global_zero:
            self._extend_table(self.folder, gradients.step)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._watching.close()
        if self.conclude and (path := self.draw(trainer)):
            print(f"Depth profiles: {path}\n{describe(self.diagnosis)}")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._watching.close()

    def draw(self, trainer: Trainer) -> Path | None:
        """Draw the figure once, when the run has ended in whatever way: it takes as long as many steps."""
        folder = self.folder or RunFolder(Path(trainer.log_dir or trainer.default_root_dir, "depth_profiles"))
        if not (self.profiles and trainer.is_global_zero):
            return None
        self._write_table(folder)
        image = figures.save(self.figure(), folder.profile_figure)
        for writer in _tensorboard_writers(trainer):
            writer.add_image("depth_profiles", image, trainer.global_step, dataformats="HWC")
        return folder.profile_figure

    def _write_table(self, folder: RunFolder) -> None:
        folder.path.mkdir(parents=True, exist_ok=True)
        folder.write_profiles([{"step": step, **row} for step, rows in self.profiles.items() for row in rows])

    def _extend_table(self, folder: RunFolder, step: int) -> None:
        """Only a fit's first profile rewrites the table: in a long run that would cost more than the profiles do."""
        if self._columns is None:
            self._write_table(folder)
            self._columns = folder.profiles.read_text().partition("\n")[0].split(",")
            return
        with folder.profiles.open("a", newline="") as table:
            rows = ({"step": step, **row} for row in self.profiles[step])
            csv.DictWriter(table, self._columns, lineterminator="\n").writerows(rows)

    def state_dict(self) -> dict[str, Any]:
        return {"profiles": self.profiles}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.profiles = state_dict["profiles"]


def _attenuation(rows: Rows) -> dict[str, float]:
    """In powers of ten, since charts open on a linear axis. A gradient of zero counts as float32's smallest number."""
    reached = [max(row["stream_grad"], 1e-38) for row in rows if row["stream_grad"] is not None]
    return {ATTENUATION: math.log10(reached[0]) - math.log10(reached[-1])} if reached else {}


def _attention_mask(batch: Any) -> Mask:
    return batch.get("attention_mask") if isinstance(batch, Mapping) else getattr(batch, "attention_mask", None)


def _tensorboard_writers(trainer: Trainer) -> list[Any]:
    return [logger.experiment for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)]
