"""From a trained module to its result: what it scored, and what went wrong."""

from collections.abc import Iterable
from typing import Any

import torch
from lightning.pytorch import Trainer

from skipnorm import devices
from skipnorm.data.batches import EvaluationBatches
from skipnorm.datamodule import TextDataModule
from skipnorm.diagnostics.diagnosis import diagnose_divergence, diagnose_run
from skipnorm.model.norms import BatchNorm
from skipnorm.runs import Result, Status
from skipnorm.tasks.scores import Scores
from skipnorm.tasks.task import Guess
from skipnorm.training.loggers import log_result
from skipnorm.training.trainer import RunCallbacks

MODE_GAP = 0.05  # in the monitored metric
MEMORISED = 0.5  # of the first training loss


def conclude(status: Status, trainer: Trainer, module: Any, data: TextDataModule, callbacks: RunCallbacks) -> Result:
    """`module` is the best checkpoint's, after its test, if the run got that far. Every rank must call this."""
    settings, corpus, profiles = data.settings, data.corpus, callbacks.profiles.profiles
    machine = devices.describe(trainer.strategy.root_device.type)
    rows = {name: len(getattr(corpus, name)) for name in ("train", "val", "test")}
    result = Result(
        status,
        settings.plain(),
        versions={
            **devices.versions(),
            "data": corpus.fingerprint,
            "data_files": corpus.files,
            "code": module.metadata.code,
        },
        hardware={**machine, "devices": trainer.world_size, "precision": trainer.precision},
        data={"rows": rows, "left_out": corpus.left_out},
        monitor=module.task.monitor,
        steps=trainer.global_step,
        parameters=sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad),
        train_tokens=data.training_batches.tokens if data.training_batches else 0,
        train_seconds=callbacks.curves.seconds,
        history=callbacks.curves.history,
    )
    if status == "diverged":
        result.diagnosis = diagnose_divergence(result.steps, profiles, result.config)
    elif status == "ok":
        callbacks.curves.record(trainer, module.metrics, result.steps)
        result.metrics = callbacks.checkpoints.best | module.metrics | _with_batch_statistics(trainer, module, data)
        guess = module.task.guess(EvaluationBatches(data.examples("val")))
        result.guess = guess.score
        last_profile = next(reversed(profiles.values()), None)
        if settings.diagnostics.expect != "nothing":
            result.diagnosis = diagnose_run(last_profile, result.config, _stalled(result, guess), _mode_gap(result))
    if result.finished:
        log_result(trainer.loggers, result)
        callbacks.profiles.draw(trainer)
    return result


def _stalled(result: Result, guess: Guess) -> str | None:
    assert result.monitor is not None
    if result.config["diagnostics"]["expect"] == "memorise":
        first, *_, last = 2 * list(_curve(result.history, "train/loss"))
        return f"The training loss went only from {first:.3f} to {last:.3f}." if last > MEMORISED * first else None
    monitor, score = result.monitor, result.metrics[result.monitor.name]
    if monitor.sign * (score - guess.by_luck) > 0:
        return None
    too_small = " It is too small to show that the model has learned." * (monitor.percent and guess.by_luck == 1)
    return (
        f"Validation {monitor.title} is {monitor.show(score)}. Guessing gives {monitor.show(guess.score)}, "
        f"and on a validation set of this size luck alone can give {monitor.show(guess.by_luck)}.{too_small}"
    )


def _curve(history: list[dict[str, float]], name: str) -> Iterable[float]:
    return (point[name] for point in history if name in point)


def _mode_gap(result: Result) -> str | None:
    assert result.monitor is not None
    monitor, in_use = result.monitor, result.metrics[result.monitor.name]
    in_training = result.metrics.get(f"{monitor.name}_batch_statistics", in_use)
    if abs(in_training - in_use) <= MODE_GAP:
        return None
    return (
        f"Validation {monitor.title} is {monitor.show(in_use)} with batch norm's running statistics, as in use, "
        f"and {monitor.show(in_training)} with each batch's own, as in training."
    )


@torch.no_grad()
def _with_batch_statistics(trainer: Trainer, module: Any, data: TextDataModule) -> dict[str, float]:
    """Validate with batch norm as it is in training. The checkpoint is not touched."""
    device = trainer.strategy.root_device
    if not (norms := [each for each in module.modules() if isinstance(each, BatchNorm)]):
        return {}
    trainer.precision_plugin.convert_module(module).eval().to(device)
    for norm in norms:
        norm.train()
    scores = Scores(module.task, module.metadata.tokenizer)
    with trainer.precision_plugin.forward_context():
        for batch in EvaluationBatches(data.examples("val").shuffled(), data.settings.data.batch_size, *data.place):
            batch = batch.to(device)
            scores.add(module(batch), batch)
    name = module.task.monitor.name
    return {f"{name}_batch_statistics": scores.compute("val", across_devices=trainer.world_size > 1)[name]}
