"""The loss and validation curves, and the time that training takes."""

from statistics import fmean
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import RichProgressBar
from lightning.pytorch.loggers import TensorBoardLogger

from skipnorm.kernels.launch import work_clock


class Curves(Callback):
    """Logs by optimiser step: point n describes the weights after n updates.

    `train/loss` is the mean since the previous point. `seconds` leaves out validation and what is saved after it.
    """

    def __init__(self) -> None:
        self.history: list[dict[str, float]] = []
        self.seconds = 0.0
        self.latest: dict[str, float] = {}
        self._started: float | None = None
        self._losses: list[Any] = []  # since the previous point; they stay on the device until the next
        self._rate = 0.0

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        pl_module.logs_curves = False

    def record(self, trainer: Trainer, metrics: dict[str, Any], step: int) -> None:
        points = {name: value for name, value in metrics.items() if isinstance(value, float)}  # counts make no curve
        self.history.append({"step": step, **points})
        self.latest |= points
        self._offer_loss(trainer)
        for logger in trainer.loggers:
            logger.log_metrics(points, step=step)

    def _offer_loss(self, trainer: Trainer) -> None:
        """For callbacks that monitor it. `self.log` in every step would cost a small model a tenth of its time."""
        if "train/loss" in self.latest:
            trainer.callback_metrics["train/loss"] = torch.tensor(self.latest["train/loss"])

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.latest = {name: value for point in self.history for name, value in point.items()}
        self._offer_loss(trainer)

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        if self._started is None:
            self._started = work_clock()
        if self._is_due(trainer, trainer.global_step):
            self._rate = pl_module.learning_rate  # now, before the scheduler moves it

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, _: Any, batch_idx: int) -> None:
        # The mean over devices. Lightning has divided it by the number of accumulated batches.
        self._losses.append(trainer.strategy.reduce(outputs["loss"].clone()))
        step = trainer.global_step - 1
        if (batch_idx + 1) % trainer.accumulate_grad_batches == 0 and self._is_due(trainer, step):
            loss, self._losses = fmean(map(float, self._losses)) * trainer.accumulate_grad_batches, []
            self.record(trainer, {"train/loss": loss, "train/lr": self._rate}, step)

    @staticmethod
    def _is_due(trainer: Any, step: int) -> bool:
        return step % trainer.log_every_n_steps == 0

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if pl_module.device.type == "cuda":
            torch.cuda.synchronize()
        self._stop_clock()

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            self.record(trainer, pl_module.metrics, trainer.global_step)

    def on_exception(self, *_: Any) -> None:
        self._stop_clock()

    def _stop_clock(self) -> None:
        self.seconds, self._started = self._elapsed(), None

    def _elapsed(self) -> float:
        return self.seconds + (0 if self._started is None else work_clock() - self._started)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # A resumed logger drops everything from this step on, but the step's validation came before the checkpoint.
        step, history = checkpoint["global_step"], checkpoint["callbacks"][self.state_key]["history"]
        for point in (point for point in history if point["step"] == step):
            self.record(trainer, point, step)

    def state_dict(self) -> dict[str, Any]:
        return {"history": self.history, "seconds": self._elapsed(), "losses": list(map(float, self._losses))}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.history, self.seconds = state_dict["history"], state_dict["seconds"]
        self._losses = state_dict.get("losses", [])


def flush(trainer: Trainer) -> None:
    for logger in trainer.loggers:
        logger.experiment.flush() if isinstance(logger, TensorBoardLogger) else logger.save()


class ProgressBar(RichProgressBar):
    """Shows the curves' latest points, which costs no further wait for the device."""

    def __init__(self, curves: Curves) -> None:
        super().__init__()
        self.curves = curves

    def get_metrics(self, trainer: Trainer, pl_module: Any) -> dict[str, Any]:
        shown = ("train/loss", pl_module.task.monitor.name)
        return {name: self.curves.latest[name] for name in shown if name in self.curves.latest}
