"""Build a run's loggers (`logger=`), so that a resumed run has one curve in each."""

import csv
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger, Logger, MLFlowLogger, TensorBoardLogger, WandbLogger
from torch.utils.tensorboard.summary import hparams

from skipnorm.components import Component, factory, target_of
from skipnorm.config import Role, Settings, flatten
from skipnorm.diagnostics.diagnosis import describe
from skipnorm.runs import Result, RunFolder, write_text

# Logged once, from result.json: HParams shows a curve's last point, which for validation is not the best one's.
# It opens with the first five tags by name, and these sort before those of the diagnostics.
BEST = {name: f"best/{name}" for name in ("val/acc", "val/loss", "test/acc", "test/loss")}
LOCAL_MLFLOW = "outputs/mlflow.db"


@contextmanager
def open_loggers(trainer: Trainer, settings: Settings, folder: RunFolder, first_step: int) -> Iterator[None]:
    """Points from `first_step` on are dropped, where a logger can: a killed run logged them after its checkpoint."""
    wanted = settings.loggers() if trainer.is_global_zero else {}
    loggers = [_build(name, component, settings, folder, first_step) for name, component in wanted.items()]
    trainer.loggers = loggers or trainer.loggers
    try:
        yield
    finally:
        for logger in loggers:
            logger.finalize("success")
            if isinstance(logger, WandbLogger):
                logger.experiment.finish()  # or the next job of a sweep would join this run


def log_result(loggers: list[Logger], result: Result) -> None:
    scores = {tag: result.metrics[name] for name, tag in BEST.items() if name in result.metrics}
    for logger in loggers:
        if isinstance(logger, TensorBoardLogger):
            logger.log_metrics(scores, step=result.steps)
            if result.diagnosis or result.config["diagnostics"]["expect"] != "nothing":
                logger.experiment.add_text("diagnosis", describe(result.diagnosis).replace("\n", "\n\n"), result.steps)


def _build(name: str, component: Component, settings: Settings, folder: RunFolder, first_step: int) -> Logger:
    kind, columns = target_of(f"logger.{name}", component), _columns(settings)
    shared = {key: value for key, value in settings.logger.items() if not isinstance(value, dict)}
    make = partial(factory, f"logger.{name}", component, **shared, save_dir=folder.path)
    if kind is TensorBoardLogger:
        logger = make(name="", version="")(purge_step=first_step)
        # Filters hide a run if a column mixes types, as a limit that may be null does.
        values = {name: str(value) if name.startswith("setting/") else value for name, value in columns.items()}
        # With no summary of the experiment, TensorBoard makes its filters from all runs, and puts what varies first.
        _experiment, *session = hparams(values, {})
        for summary in session:
            logger.experiment.file_writer.add_summary(summary)
        logger.hparams = columns
        return logger
    if kind is CSVLogger:
        logger = make(name="", version="")()
        for row in _csv_rows(Path(logger.log_dir, "metrics.csv"), first_step):  # the logger deletes its old file
            logger.log_metrics(row, step=int(row.pop("step")))
    elif kind is WandbLogger:
        earlier = max(folder.path.glob("wandb/*run-*-*"), default=None) if first_step else None
        run_id = earlier and earlier.name.rpartition("-")[2]
        logger = make(name=folder.path.absolute().name, id=run_id)(group=component.get("group", settings.name))
    elif kind is MLFlowLogger:
        Path(LOCAL_MLFLOW).parent.mkdir(exist_ok=True)
        store = os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{Path(LOCAL_MLFLOW).absolute().as_posix()}"
        run_id_file = folder.path / "mlflow-run-id"
        run_id = run_id_file.read_text() if first_step and run_id_file.exists() else None
        logger = make(tracking_uri=store, run_name=folder.path.absolute().name, run_id=run_id)()
        write_text(run_id_file, logger.run_id)
    else:
        logger = make()()
    logger.log_hyperparams(columns)
    logger.save()
    return logger


def _columns(settings: Settings) -> dict[str, Any]:
    """The same keys in every run: the options that only some schemes have share one column."""
    keys = settings.with_role(Role.EXPERIMENT) | settings.with_role(Role.SHAPE)
    components = flatten({key: keys.pop(key) for key, value in list(keys.items()) if isinstance(value, dict)})
    keys["options"] = str({key: value for key, value in components.items() if "_target_" not in key})
    main = ("model.depth", "optim.lr", "choices.model", "choices.norm", "choices.residual", "seed")
    columns = {key.rpartition(".")[2]: keys.pop(key) for key in main}
    # TensorBoard sorts by name, and the prefix puts the others after these.
    return columns | {
        f"setting/{key.removeprefix('choices.')}": "null" if it is None else it for key, it in keys.items()
    }


def _csv_rows(path: Path, before_step: int) -> list[dict[str, Any]]:
    if not path.exists():
        return []
    with path.open(newline="") as file:
        whole = (row for row in csv.DictReader(file) if None not in row.values())  # a kill can cut the last one off
        rows = [row for row in whole if row.get("step") and int(row["step"]) < before_step]
    return [{name: float(value) for name, value in row.items() if value} for row in rows]
