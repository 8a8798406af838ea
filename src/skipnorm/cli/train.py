"""`train`: fit, then test the best checkpoint."""

import shlex
import sys
from contextlib import nullcontext
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from skipnorm.cli import sweeps
from skipnorm.cli.app import INTERRUPTED, one_line_errors, run_hydra
from skipnorm.cli.configs import plain_config, settings_from
from skipnorm.cli.folders import register_resolvers
from skipnorm.cli.parallel import beside_other_jobs
from skipnorm.cli.report import report
from skipnorm.cli.resuming import resumed_settings
from skipnorm.cli.summary import print_result, print_table
from skipnorm.errors import UserError
from skipnorm.runs import Result, RunFolder
from skipnorm.training import cluster, signals
from skipnorm.training.job import check, check_hardware, run_job

EXIT_STATUS = {"failed": 1, "interrupted": INTERRUPTED}


def main() -> None:
    register_resolvers()
    sweeps.planned.clear()
    signals.listen()
    try:
        run_hydra("train", _task)
    finally:
        status = _close_sweep() if sweeps.planned else 0
    sys.exit(status)


def _task(config: DictConfig) -> None:
    hydra = HydraConfig.get()
    folder = RunFolder(hydra.runtime.output_dir)
    try:
        (_sweep_job if hydra.mode == RunMode.MULTIRUN else _single_run)(config, folder)
    finally:
        folder.remove_if_empty()  # Hydra made it before anything was checked


def _single_run(config: DictConfig, folder: RunFolder) -> None:
    hydra = HydraConfig.get()
    settings = settings_from(config, hydra.runtime.choices)
    result = None
    if config.resume:
        folder = RunFolder(Path(str(config.resume)).expanduser().absolute())
        typed_keys = [override.partition("=")[0] for override in hydra.overrides.task]
        settings = resumed_settings(folder, typed_keys, settings, config.trust)
        result = folder.read_result()
    elif cluster.is_leader() and (folder.config.exists() or folder.last.exists()):
        raise UserError(f"{folder} already holds a run. Go on with resume={folder}, or choose another folder.")
    if not (result and result.finished):
        check(settings)
        check_hardware(settings)
        result = run_job(settings, folder)
    if cluster.is_leader() or result.error:
        print_result(settings.label(), result, folder)
    if result.status in EXIT_STATUS:
        sys.exit(EXIT_STATUS[result.status])


def _sweep_job(config: DictConfig, folder: RunFolder) -> None:
    """Raises for nothing that is the job's own fault, so that the sweep goes on."""
    hydra = HydraConfig.get()
    if signals.stop_requested.is_set():
        return
    try:
        settings = settings_from(config, hydra.runtime.choices)
        check(settings)
    except UserError as refusal:
        print(f"Refused: {refusal}", file=sys.stderr)
        if not folder.config.exists():
            folder.write_result(Result("refused", plain_config(config, hydra.runtime.choices), error=str(refusal)))
        return
    try:
        if (earlier := folder.read_result()) and earlier.finished:
            print(f"Already finished: {folder}")
            return
        in_parallel = hydra.runtime.choices["hydra/launcher"] == "joblib"
        with beside_other_jobs(settings, folder.path.parent) if in_parallel else nullcontext(settings) as placed:
            result = run_job(placed, folder)
    except UserError as error:
        result = Result("failed", settings.plain(), error=str(error))
    if cluster.is_leader():
        print_result(folder.path.name, result, folder)


def _close_sweep() -> int:
    """Print a row for each job, and return the sweep's exit status."""
    rows, statuses = [], set()
    for job in sweeps.planned:
        result = _outcome(job)
        statuses.add(result.status)
        scores = (f"{result.metrics[name]:.2%}" if name in result.metrics else "" for name in ("val/acc", "test/acc"))
        note = result.error or ", ".join(finding["kind"].replace("_", " ") for finding in result.diagnosis)
        rows.append([*job.varying.values(), result.status, *scores, note])
    first = sweeps.planned[0]
    print()
    print_table([*first.varying, "status", "val/acc", "test/acc", "notes"], rows)
    sweep = RunFolder(first.folder.path.parent)
    if statuses & {"ok", "diverged"}:
        with one_line_errors():
            report([sweep.path], baseline=[])
    path = shlex.quote(str(sweep))
    print(f"  folder      {path}\n  curves      tensorboard --logdir {path}")
    if unfinished := [status for status in EXIT_STATUS if status in statuses]:
        print(f"  to go on    repeat the command with hydra.sweep.dir={path}")
    return EXIT_STATUS[unfinished[0]] if unfinished else 0


def _outcome(job: sweeps.PlannedJob) -> Result:
    if job.refusal:
        return Result("refused", {}, error=job.refusal)
    try:
        return job.folder.read_result() or Result("interrupted", {}, error="did not start, or did not end")
    except UserError as error:
        return Result("failed", {}, error=str(error))
