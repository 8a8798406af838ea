"""`eval`: score a run folder or a checkpoint."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from skipnorm.cli.app import run_hydra
from skipnorm.cli.summary import describe_scores
from skipnorm.compose import absolute
from skipnorm.config import DataSettings, flatten
from skipnorm.errors import UserError, unknown_key
from skipnorm.runs import finite

FIXED = ("vocabulary", "max_length", "batch_size", "held_out", "version")  # by the checkpoint
KEYS = ("run", "split", "trust", "trainer.accelerator", *(f"data.{key}" for key in DataSettings.model_fields))


def main() -> None:
    run_hydra("eval", _task)


def _task(config: DictConfig) -> None:
    plain: Any = OmegaConf.to_container(config, resolve=True)
    for key in flatten(plain).keys() - KEYS:
        raise unknown_key(key, KEYS)
    if config.run is None:
        raise UserError("Say what to score: run=<a run folder or a checkpoint>.")
    if config.split not in ("train", "val", "test"):
        raise UserError(f"split={config.split} is not valid. Choose train, val or test.")
    from skipnorm.inference.evaluating import evaluate
    from skipnorm.inference.predictor import Predictor

    predictor = Predictor(str(config.run), config.trainer.accelerator, config.trust)
    changes = {key: value for key, value in plain["data"].items() if value is not None and key != "tokenizer"}
    for key in changes.keys() & FIXED:
        raise UserError(f"data.{key} is fixed by the checkpoint. Leave it out.")
    if "path" in changes:
        changes["path"] = absolute(changes["path"])
    settings = predictor.metadata.settings
    trained_on = settings.data
    if changes.get("source") not in (None, "imdb", "custom"):
        changes["path"] = None
    elif (
        not changes.keys() & {"source", "path"}
        and trained_on.source == "imdb"
        and not Path(str(trained_on.path)).exists()
    ):
        changes["path"] = os.environ.get("SKIPNORM_IMDB", "stanfordnlp/imdb")  # the checkpoint is from another machine
    metrics = evaluate(predictor, changes, config.split)
    print(f"{config.split}: {describe_scores(settings, metrics, config.split)}", file=sys.stderr)
    print(json.dumps({"run": str(config.run), **finite(metrics)}))
