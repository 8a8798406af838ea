"""When a run saves, and when it stops early."""

import math
import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from skipnorm.runs import RunFolder, replacing
from skipnorm.training import signals
from skipnorm.training.optim import Schedule
from skipnorm.training.stored import read_checkpoint

GPU_STEPS_BETWEEN_CHECKS = 10  # a check makes the host wait for the device


class Diverged(Exception):
    """The loss is no longer finite."""


class SafeCheckpointIO(TorchCheckpointIO):
    """Replaces a checkpoint in one step, and opens it without running code."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with replacing(Path(path)) as file:
            torch.save(checkpoint, file)

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return read_checkpoint(Path(path))


class Checkpoints(Checkpoint):
    """Keeps best.ckpt by validation accuracy, and last.ckpt at each validation, on a timer and on a signal.

    It ends the run on a signal, on divergence, and after `patience` validations with no new best. Unlike Lightning's
    ModelCheckpoint, it stores no paths, so a moved folder keeps its best.
    """

    def __init__(self, folder: RunFolder, schedule: Schedule, seconds: float, patience: int | None) -> None:
        self.folder, self.schedule, self.seconds, self.patience = folder, schedule, seconds, patience
        self.best: dict[str, float] = {}
        self.validated_step = 0
        self.stale_validations = 0
        self._saved_at = time.monotonic()
        self._loss_sum: Any = 0.0  # stays on the device; one bad loss keeps it from being finite

    @property
    def out_of_patience(self) -> bool:
        return self.patience is not None and self.stale_validations >= self.patience

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.should_stop = self.out_of_patience

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, _: Any, batch_idx: int
    ) -> None:
        self._loss_sum = self._loss_sum + outputs["loss"]
        step = trainer.global_step
        if (batch_idx + 1) % trainer.accumulate_grad_batches:
            return
        if step >= self.schedule.steps:
            trainer.should_stop = True  # this makes Lightning validate, even in mid-epoch
        if self.schedule.validates_at(step):
            self._agree(trainer)  # saving waits for the validation
        elif pl_module.device.type == "cpu" or step % GPU_STEPS_BETWEEN_CHECKS == 0:
            stopping, overdue = self._agree(trainer)
            if stopping or overdue:
                self._save_last(trainer, stopping)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.sanity_checking or trainer.global_step == self.validated_step:  # resuming may repeat a validation
            return
        metrics = pl_module.metrics
        if not math.isfinite(metrics["val/loss"]):
            raise Diverged
        self.validated_step = trainer.global_step
        self.stale_validations += 1
        if not self.best or _merit(metrics) > _merit(self.best):
            self.best, self.stale_validations = {**metrics, "best_step": trainer.global_step}, 0
            trainer.save_checkpoint(self.folder.best, weights_only=True)
        trainer.should_stop |= self.out_of_patience
        self._save_last(trainer, stopping=self._agree(trainer)[0])

    def _agree(self, trainer: Trainer) -> tuple[bool, bool]:
        """Whether to stop and whether to save, the same on all devices. Raises Diverged on all if one has."""
        overdue = time.monotonic() - self._saved_at >= self.seconds
        votes = torch.tensor([not math.isfinite(self._loss_sum), signals.stop_requested.is_set(), overdue]).int()
        diverged, stopping, overdue = trainer.strategy.reduce(
            votes.to(trainer.strategy.root_device), reduce_op="sum"
        ).tolist()
        if diverged:
            raise Diverged
        self._loss_sum = 0.0
        return bool(stopping), bool(overdue)

    def _save_last(self, trainer: Trainer, stopping: bool) -> None:
        trainer.save_checkpoint(self.folder.last, weights_only=False)
        self._saved_at = time.monotonic()
        if stopping:
            raise signals.Interrupted

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "validated_step": self.validated_step, "stale_validations": self.stale_validations}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update({name: state_dict[name] for name in self.state_dict()})


def _merit(metrics: dict[str, float]) -> tuple[float, float]:
    return metrics["val/acc"], -metrics["val/loss"]
