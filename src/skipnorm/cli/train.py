"""`train`: fit, then test the best checkpoint."""

import math
import shlex
import sys
from contextlib import nullcontext, suppress

from hydra.core.hydra_config import HydraConfig
from hydra.plugins.launcher import Launcher
from hydra.types import RunMode
from joblib import cpu_count
from omegaconf import DictConfig

from skipnorm.cli.app import INTERRUPTED, run_hydra
from skipnorm.cli.report import report
from skipnorm.cli.summary import print_result, print_table
from skipnorm.cli.sweep import Sweep
from skipnorm.compose import plain_config
from skipnorm.errors import Interrupted, UserError
from skipnorm.launch import cluster, signals
from skipnorm.launch.checks import check
from skipnorm.launch.comparing import Comparison
from skipnorm.launch.configs import settings_from
from skipnorm.launch.folders import register_resolvers
from skipnorm.launch.job import run_job
from skipnorm.launch.parallel import beside_other_jobs
from skipnorm.launch.single import run_single
from skipnorm.launch.sweeps import PlannedJob, as_lines, note_changed_code, plan
from skipnorm.runs import Result, RunFolder, find_run_folders


def main() -> None:
    register_resolvers()
    run_hydra("train", _task)


def _task(config: DictConfig) -> float:
    """Returns the monitored metric, for optimising sweepers. A job that has none returns the worst value."""
    hydra = HydraConfig.get()
    folder = RunFolder(hydra.runtime.output_dir)
    if hydra.mode == RunMode.MULTIRUN:
        result = _sweep_job(config, folder)
    else:
        result = run_single(config, hydra, folder)
        if cluster.is_leader() or result.error:
            print_result(result)
        _exit_for([result])
    if result.monitor and result.monitor.name in result.metrics:
        return result.metrics[result.monitor.name]
    return -math.inf if "max" in str(hydra.sweeper.get("direction")) else math.inf


def _exit_for(results: list[Result]) -> None:
    """Divergence is a result, and `trainer.max_time` a planned stop. Neither is an error."""
    if any(result.status == "failed" for result in results):
        sys.exit(1)
    stopped = (result for result in results if result.status == "interrupted")
    if any(
        signals.stop_requested.is_set() or not result.config.get("trainer", {}).get("max_time") for result in stopped
    ):
        sys.exit(INTERRUPTED)


def _sweep_job(config: DictConfig, folder: RunFolder) -> Result:
    """Raises for nothing that is the job's own fault, so that the sweep goes on."""
    hydra = HydraConfig.get()
    status = "refused"
    try:
        with signals.interruptible():
            settings = settings_from(config, hydra)
            check(settings)
        status = "failed"
        if (earlier := folder.read_result()) and earlier.finished:
            print(f"Already finished: {folder}")
            return earlier
        in_parallel = hydra.runtime.choices["hydra/launcher"] == "joblib"
        with beside_other_jobs(settings, folder.path.parent) if in_parallel else nullcontext(settings) as placed:
            result = run_job(placed, folder)
    except Interrupted:
        folder.remove_if_empty()
        return Result("interrupted", {})
    except UserError as error:
        print(f"{status.capitalize()}: {error}", file=sys.stderr)
        result = Result(status, plain_config(config, hydra.runtime.choices), error=str(error))  # type: ignore[arg-type]
        with suppress(UserError):
            folder.require_no_foreign_files()
            if not folder.has_trained():
                folder.write_result(result)
        return result
    if cluster.is_leader():
        print_result(result, folder.path.name)
    return result


class TrainingSweep(Sweep):
    def plan(self, config: DictConfig) -> list[PlannedJob]:
        self.comparison = Comparison(config) if config.hydra.runtime.choices["hydra/sweeper"] == "compare" else None
        return self.comparison.jobs if self.comparison else plan(config, check)

    def run_rounds(self, launcher: Launcher) -> None:
        """A comparison's sweeper calls this. A few variants go at a time, so that a stopped one has whole entries."""
        assert self.comparison is not None
        rounds = self.comparison.rounds(width=max(8, cpu_count()))
        with suppress(Interrupted):
            while True:
                with signals.interruptible():
                    if not (jobs := next(rounds, None)):
                        return
                note_changed_code(jobs)
                for ended in launcher.launch([as_lines(job.overrides) for job in jobs], len(self.jobs) - len(jobs)):
                    _ = ended.return_value  # raises what the job raised

    def close(self, folder: RunFolder, jobs: list[PlannedJob]) -> None:
        """A row for each job, then the report. A comparison lists only the jobs that need a look."""
        jobs = jobs or [PlannedJob({"job": run.path.name}, run) for run in find_run_folders([folder.path])]
        results = [job.outcome() for job in jobs]
        outcomes = zip(jobs, results, strict=True)
        _print_jobs([(job, result) for job, result in outcomes if not self.comparison or result.status != "ok"])
        path = shlex.quote(str(folder))
        print(f"\n  folder      {path}\n  curves      tensorboard --logdir {path}")
        if any(result.finished for result in results):
            report([folder.path])
        cut_short = self.comparison and signals.stop_requested.is_set()  # its later jobs were never planned
        if cut_short or any(result.status in ("failed", "interrupted") for result in results):
            print(f"  to go on    repeat the command{'' if self.comparison else f' with hydra.sweep.dir={path}'}")
        _exit_for(results)
        if cut_short:
            sys.exit(INTERRUPTED)


def _print_jobs(outcomes: list[tuple[PlannedJob, Result]]) -> None:
    keys = list(dict.fromkeys(key for job, _ in outcomes for key in job.varying))
    monitors = dict.fromkeys(result.monitor for _, result in outcomes if result.monitor)
    columns = [(monitor, monitor.on(split)) for monitor in monitors for split in ("val", "test")]
    rows = []
    for job, result in outcomes:
        scores = (monitor.show(result.metrics[name]) if name in result.metrics else "" for monitor, name in columns)
        note = result.error or ", ".join(finding["kind"].replace("_", " ") for finding in result.diagnosis)
        rows.append([*(job.varying.get(key, "") for key in keys), result.status, *scores, note])
    if rows:
        print()
        print_table([*keys, "status", *(name for _, name in columns), "notes"], rows)
