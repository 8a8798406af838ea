"""`probe`: signal and gradient by depth, with no training."""

import json
import os
import shlex
import sys
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from skipnorm.cli.app import run_hydra
from skipnorm.cli.summary import print_diagnosis, print_table
from skipnorm.cli.sweep import Sweep
from skipnorm.config import digest, overridden_key
from skipnorm.errors import UserError
from skipnorm.launch import signals
from skipnorm.launch.checks import check_model
from skipnorm.launch.configs import settings_from
from skipnorm.launch.folders import register_resolvers, slug, stamp
from skipnorm.launch.sweeps import PlannedJob, plan
from skipnorm.runs import RunFolder, write_json

COLUMNS = {
    "grad_norm": "weight grad",
    "stream_grad": "stream grad",
    "attention_skip_grad": "via skip",
    "attention_branch_grad": "via branch",
    "activation_rms": "stream RMS",
    "token_rms": "token RMS",
    "activation_max": "largest",
    "max_feature": "feature",
    "update_ratio": "update/stream",
    "token_similarity": "token cosine",
    "angular_distance": "angle/pi",
    "loss_without": "loss without",
}
MOST_ROWS = 50
# Keys that a trained model brings with it. To take one and ignore it would mislead.
ITS_OWN = ("model", "norm", "residual", "task", "data.tokenizer", "data.vocabulary")
A_RUNS_OWN = (*ITS_OWN, "data.max_length", "data.held_out")


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # we say ourselves which weights are missing
    register_resolvers()
    OmegaConf.register_new_resolver("probe_folder", _probe_folder, replace=True)
    OmegaConf.register_new_resolver("probe_mark", _probe_mark, replace=True)
    run_hydra("probe", _task)


def _probe_folder(usual: str, *, _root_: DictConfig) -> str:
    trained = _root_.pretrained or _root_.run
    return str(Path(usual).with_name(f"{slug(Path(str(trained)).name)}-{stamp()}")) if trained else usual


def _probe_mark(*, _root_: DictConfig) -> str:
    """Tells apart the jobs of a sweep whose settings are equal."""
    own = [_root_.pretrained, _root_.run, _root_.loss_without]
    return "" if own == [None] * 3 else f"-{digest(own)[:6]}"


class ProbeSweep(Sweep):
    def plan(self, config: DictConfig) -> list[PlannedJob]:
        if "variants" in config:
            raise UserError("A comparison trains its variants. Give it to train, or probe them with -m alone.")
        return plan(config, check_model)

    def close(self, folder: RunFolder, jobs: list[PlannedJob]) -> None:
        reports = {job.label: json.loads(job.folder.probe.read_bytes()) for job in jobs if job.folder.probe.exists()}
        if not reports:
            raise UserError("No job could be probed.")
        _draw(reports, folder)


def _task(config: DictConfig) -> None:
    hydra = HydraConfig.get()
    folder, in_sweep = RunFolder(hydra.runtime.output_dir), hydra.mode == RunMode.MULTIRUN
    try:
        folder.require_no_foreign_probe()
        with signals.interruptible():
            label, report = _probe(config, hydra)
    except UserError as refusal:
        folder.remove_if_empty()
        if not in_sweep:
            raise
        print(f"Refused: {refusal}", file=sys.stderr)
        return
    write_json(folder.probe, report)
    print(f"\n{label}{f' ({folder.path.name})' if in_sweep else ''}: loss {report['loss']:.4g}")
    _print_rows(report["blocks"])
    print_diagnosis(report["diagnosis"])
    print(f"  numbers     {shlex.quote(f'{folder}/{folder.probe.name}')}")
    if not in_sweep:
        _draw({label: report}, folder)


def _probe(config: DictConfig, hydra: Any) -> tuple[str, dict[str, Any]]:
    """What was probed, and its report."""
    typed = [overridden_key(override).removeprefix("choices.") for override in hydra.overrides.task]
    _check(config, typed)
    settings = settings_from(config, hydra)
    check_model(settings)
    from skipnorm.inference import probing
    from skipnorm.inference.predictor import Predictor

    if config.pretrained:
        name = os.path.expanduser(str(config.pretrained))  # noqa: PTH111 (it may be no path, and must keep its slash)
        return name, probing.probe_pretrained(name, settings, config.loss_without)
    if not config.run:
        return f"{settings.label()} at initialisation", probing.probe(settings, config.loss_without)
    keys = {key.removeprefix("data.") for key in typed} | ({"source", "path"} if "data" in typed else set())
    changes = {key: value for key, value in settings.plain()["data"].items() if key in keys - {"batch_size"}}
    predictor = Predictor(str(config.run), "cpu", config.trust)
    report = probing.probe_run(predictor, changes, settings.data.batch_size, settings.seed, config.loss_without)
    return str(config.run), report


def _check(config: DictConfig, typed: list[str]) -> None:
    if config.init_from or (config.run and config.pretrained):
        raise UserError("Probe one trained model at a time: run=RUN for a run of skipnorm, or pretrained=NAME.")
    if not isinstance(config.loss_without, bool | None):
        raise UserError(f"loss_without={config.loss_without} is not valid. Choose true, false or null.")
    fixed = A_RUNS_OWN if config.run else ITS_OWN if config.pretrained else ()
    for key in typed:
        if key in fixed or key.partition(".")[0] in fixed:
            raise UserError(f"{key} is fixed by the trained model. Leave it out.")


def _print_rows(blocks: list[dict[str, Any]]) -> None:
    def cell(row: dict[str, Any], column: str) -> str:
        if row[column] is None:
            return "-"
        if row["underflow"] and "grad" in column:
            return "underflow"
        return str(row[column]) if column == "max_feature" else f"{row[column]:.4g}"

    columns = [column for column in COLUMNS if any(row[column] is not None for row in blocks)]
    shown = [*blocks[: -1 : -(-len(blocks) // MOST_ROWS)], blocks[-1]]
    rows = ([str(row["block"]), *(cell(row, column) for column in columns)] for row in shown)
    print_table(["block", *(COLUMNS[column] for column in columns)], rows)


def _draw(reports: dict[str, dict[str, Any]], folder: RunFolder) -> None:
    from skipnorm.diagnostics import figures

    variants = {label: (report["blocks"], report["loss"]) for label, report in reports.items()}
    figures.save(figures.variants_figure(variants), folder.probe_figure)
    print(f"  figure      {shlex.quote(f'{folder}/{folder.probe_figure.name}')}")
