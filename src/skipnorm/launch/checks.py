"""Refuse a job before it loads any data or writes any file."""

import inspect
from importlib.util import find_spec

from skipnorm.components import Component, read_choice, target_of
from skipnorm.config import Settings
from skipnorm.data import sources
from skipnorm.errors import UserError, unknown_key
from skipnorm.runs import RunFolder

EXTRAS = {"WandbLogger": "wandb", "MLFlowLogger": "mlflow"}
WHOLE_WEIGHTS = "needs whole weights, and trainer=fsdp shards them. Use trainer=ddp."


def check_model(settings: Settings) -> None:
    """The task, the data's path and the schemes. This imports torch, but not Lightning."""
    from skipnorm.model.building import check_encoder
    from skipnorm.tasks import build_task

    task = build_task(settings)
    task.check(settings)
    sources.local_path(settings.data)
    check_encoder(settings, task.causal)


def check(settings: Settings) -> None:
    """Every fault that does not depend on the machine or the data's contents."""
    check_model(settings)
    # Lightning and torch's optimisers take seconds to import. With the defaults, a launching process does without.
    if settings.trainer.model_extra or settings.trainer.max_time:
        from skipnorm.training.trainer import check_trainer

        check_trainer(settings.trainer)
    if any(key.startswith(("optimizer.", "scheduler.")) for key in settings.identity()):
        from skipnorm.training.optimizers import check_optimizer

        check_optimizer(settings)
    if settings.logger != read_choice("logger", "tensorboard"):
        _check_loggers(settings)
    for name, callback in settings.callbacks.items():
        _check_callback(name, callback, settings)
    if settings.trainer.strategy == "fsdp":
        _check_sharding(settings)


def _check_callback(name: str, callback: Component, settings: Settings) -> None:
    from lightning.pytorch.callbacks import WeightAveraging

    if WeightAveraging not in getattr(target_of(f"callbacks.{name}", callback), "__mro__", ()):
        return
    if settings.trainer.strategy == "fsdp":
        raise UserError(f"WeightAveraging {WHOLE_WEIGHTS}")
    if settings.model.linear_share and callback.get("use_buffers", True):
        raise UserError(
            f"Averaging would round the hashes of model.linear_share. Add +callbacks.{name}.use_buffers=false."
        )


def _check_loggers(settings: Settings) -> None:
    options: set[str] = set()
    for name, logger in settings.loggers().items():
        kind = target_of(f"logger.{name}", logger)
        options |= {name, *inspect.signature(kind).parameters}
        if (package := EXTRAS.get(kind.__name__)) and not find_spec(package):
            raise UserError(f"logger={name} needs the {package} package. Install it with: pip install {package}")
    for key in settings.logger.keys() - options - {"_target_"}:
        raise unknown_key(f"logger.{key}", options)


def _check_sharding(settings: Settings) -> None:
    if (precision := settings.trainer.precision).startswith(("16", "64")):
        raise UserError(f"trainer=fsdp cannot run with trainer.precision={precision}. Use bf16-mixed or 32.")
    if target_of("optimizer", settings.optimizer).__name__.endswith("Muon"):  # ours, torch's, and other packages'
        raise UserError(f"Muon {WHOLE_WEIGHTS}")


def require_resumable(settings: Settings, folder: RunFolder) -> str:
    """The folder's last checkpoint must be of this data and this code. Returns the precision that it began with."""
    from skipnorm.inference.stored import code_version, open_run
    from skipnorm.tasks import build_task

    stored = open_run(folder.last, trust=True).metadata  # only compared, never built
    if not sources.is_same_data(settings.data, stored.fingerprint, build_task(settings).labelled):
        raise UserError(f"The data has changed since {folder} began. Point data.path at the original.")
    if stored.code not in (None, code_version(settings)):
        raise UserError(f"The model's code has changed since {folder} began. Undo the edit, or start a new run.")
    earlier = folder.read_result()
    return stored.precision or (earlier.hardware.get("precision", "") if earlier else "")
