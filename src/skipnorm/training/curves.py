"""The loss and validation curves, and the time that training takes."""

import time
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import RichProgressBar

from skipnorm.training.optim import rate_factor

NOT_CURVES = ("correct", "examples", "best_step")


class Curves(Callback):
    """Logs by optimiser step: point n describes the weights after n updates.

    `train/loss` is the mean since the previous point. `seconds` leaves out validation and what is saved after it.
    """

    def __init__(self) -> None:
        self.history: list[dict[str, float]] = []
        self.seconds = 0.0
        self.latest: dict[str, float] = {}
        self._started: float | None = None
        self._losses: list[torch.Tensor] = []

    def record(self, trainer: Trainer, metrics: dict[str, float], step: int) -> None:
        points = {name: value for name, value in metrics.items() if not name.endswith(NOT_CURVES)}
        self.history.append({"step": step, **points})
        self.latest |= points
        for logger in trainer.loggers:
            logger.log_metrics(points, step=step)

    def log_again(self, trainer: Trainer, step: int) -> None:
        """A resumed logger drops everything from `step` on, but that step's validation came before the checkpoint."""
        for point in (point for point in self.history if point["step"] == step):
            for logger in trainer.loggers:
                logger.log_metrics({name: value for name, value in point.items() if name != "step"}, step=step)

    def on_train_batch_start(self, *_: Any) -> None:
        if self._started is None:
            self._started = time.perf_counter()

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, _: Any, batch_idx: int) -> None:
        self._losses.append(outputs["loss"])  # Lightning has divided it by the number of accumulated batches
        step, every = trainer.global_step - 1, pl_module.settings.trainer.log_every_n_steps
        if (batch_idx + 1) % trainer.accumulate_grad_batches == 0 and step % every == 0:
            self._record_loss(trainer, pl_module, step)

    def _record_loss(self, trainer: Trainer, pl_module: Any, step: int) -> None:
        loss = trainer.strategy.reduce(torch.stack(self._losses).mean() * trainer.accumulate_grad_batches)
        self._losses = []
        optim = pl_module.settings.optim
        lr = optim.lr * rate_factor(step, optim.warmup_steps, trainer.max_steps)
        self.record(trainer, {"train/loss": loss.item(), "train/lr": lr}, step)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if pl_module.device.type == "cuda":
            torch.cuda.synchronize()
        self._stop_clock()

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        repeated = any(point["step"] == trainer.global_step and "val/acc" in point for point in self.history[-2:])
        if not trainer.sanity_checking and not repeated:
            self.record(trainer, pl_module.metrics, trainer.global_step)

    def on_exception(self, *_: Any) -> None:
        self._stop_clock()

    def _stop_clock(self) -> None:
        self.seconds, self._started = self._elapsed(), None

    def _elapsed(self) -> float:
        return self.seconds + (0 if self._started is None else time.perf_counter() - self._started)

    def state_dict(self) -> dict[str, Any]:
        return {"history": self.history, "seconds": self._elapsed()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.history, self.seconds = state_dict["history"], state_dict["seconds"]


class ProgressBar(RichProgressBar):
    """Shows the curves' latest points, which costs no further wait for the device."""

    def __init__(self, curves: Curves) -> None:
        super().__init__()
        self.curves = curves

    def get_metrics(self, *_: Any) -> dict[str, Any]:
        return {name: self.curves.latest[name] for name in ("train/loss", "val/acc") if name in self.curves.latest}
