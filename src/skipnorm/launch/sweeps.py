"""Plan a sweep before Hydra launches it: check every job that can be foreseen, and give each a folder."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper  # private, so pyproject.toml bounds Hydra's version
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf, open_dict

from skipnorm.config import Role, Settings, digest, overridden_key, role
from skipnorm.data import sources
from skipnorm.errors import UserError, say
from skipnorm.launch import cluster
from skipnorm.launch.configs import donor_of, settings_from
from skipnorm.launch.folders import slug
from skipnorm.runs import Result, RunFolder

MOST_JOBS = 10_000


@dataclass(frozen=True)
class PlannedJob:
    varying: dict[str, str]
    folder: RunFolder
    overrides: dict[str, str] = field(default_factory=dict)
    settings: Settings | None = None
    refusal: str | None = None

    @property
    def label(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.varying.items()) or "the only job"

    def outcome(self) -> Result:
        if self.refusal:
            return Result("refused", {}, error=self.refusal)
        try:
            return self.folder.read_result() or Result("interrupted", {}, error="did not start, or did not end")
        except UserError as error:
            return Result("failed", {}, error=str(error))


class Planner:
    """Foresees what Hydra will make of a job's overrides. The job's folder is named after the keys in `varied`."""

    def __init__(self, sweep: DictConfig, varied: list[str], check: Callable[[Settings], None]) -> None:
        if sweep.get("resume"):
            raise UserError("resume takes one run. To go on with a sweep, repeat its command with the same name.")
        if cluster.is_rank():
            raise UserError(
                "Every rank would replay the sweep. Run -m without torchrun or srun: it starts the ranks itself."
            )
        self.sweep, self.varied, self.check = sweep, varied, check
        OmegaConf.register_new_resolver("job_folder", partial(_job_folder, varied), replace=True)

    def job(self, overrides: dict[str, str], number: int = 0) -> PlannedJob:
        config = GlobalHydra.instance().config_loader().load_sweep_config(self.sweep, as_lines(overrides))
        with open_dict(config):
            config.hydra.job.num = config.hydra.job.id = number
        folder = RunFolder(Path(self.sweep.hydra.sweep.dir, str(config.hydra.sweep.subdir)))
        varying = {key.lstrip("+"): overrides[key] for key in self.varied if key in overrides}
        try:
            settings = settings_from(config, config.hydra)
            self.check(settings)
        except UserError as refusal:
            return PlannedJob(varying, folder, overrides, refusal=str(refusal))
        if folder.config.exists() and folder.read_settings().identity() != settings.identity():
            raise UserError(f"{folder} holds a run with other settings. Choose another name or folder.")
        return PlannedJob(varying, folder, overrides, settings)


def plan(sweep: DictConfig, check: Callable[[Settings], None]) -> list[PlannedJob]:
    """The jobs of a grid. An optimising sweeper chooses its jobs as it goes, so for one the plan is empty."""
    overrides = overrides_of(sweep)
    planner = Planner(sweep, [it.get_key_element() for it in overrides if it.is_sweep_override()], check)
    if not sweep.hydra.sweeper._target_.endswith(BasicSweeper.__name__):
        return _check_optimising(sweep, check)
    return runnable([planner.job(job, number) for number, job in enumerate(grid(overrides))])


def runnable(jobs: list[PlannedJob]) -> list[PlannedJob]:
    """If every job is refused, the command itself is at fault, and this raises."""
    if all(job.refusal for job in jobs):
        raise UserError(jobs[0].refusal)
    if len({job.folder.path for job in jobs}) < len(jobs):
        raise UserError(
            "Two jobs would share a folder. Remove repeated values, or make hydra.sweep.subdir tell them apart."
        )
    return jobs


def overrides_of(sweep: DictConfig) -> list[Override]:
    from_config = as_lines(sweep.hydra.sweeper.get("params") or {})
    parsed = parse([*from_config, *sweep.hydra.overrides.task])
    return list({override.get_key_element(): override for override in parsed}.values())  # the typed ones win


def parse(lines: list[str]) -> list[Override]:
    return OverridesParser.create(GlobalHydra.instance().config_loader()).parse_overrides(lines)


def as_lines(overrides: dict[str, str]) -> list[str]:
    return [f"{key}={value}" for key, value in overrides.items()]


def _check_optimising(sweep: DictConfig, check: Callable[[Settings], None]) -> list[PlannedJob]:
    from skipnorm.tasks import build_task

    settings = settings_from(sweep, sweep.hydra)
    check(settings)
    monitor, direction = build_task(settings).monitor, sweep.hydra.sweeper.get("direction")
    if direction and not getattr(direction, "name", direction).startswith(monitor.mode):
        raise UserError(f"Each job returns {monitor.name}. Set hydra.sweeper.direction={monitor.mode}imize.")
    return []


def grid(overrides: list[Override]) -> list[dict[str, str]]:
    """Each job's overrides, as Hydra's sweeper will produce them."""
    count = 1
    for override in (override for override in overrides if override.is_sweep_override()):
        if not override.is_discrete_sweep():
            raise UserError(f"{override.input_line} needs an optimising sweeper. List values, or set hydra/sweeper.")
        count *= sum(1 for _ in zip(override.sweep_string_iterator(), range(MOST_JOBS + 1), strict=False))
    if count > MOST_JOBS:
        raise UserError(f"The sweep has more than {MOST_JOBS:,} jobs. Split it up.")
    return [_as_dict(job) for job in BasicSweeper.split_arguments(overrides, None)[0]]


def _as_dict(overrides: Any) -> dict[str, str]:
    return dict(override.partition("=")[::2] for override in overrides)


def note_changed_code(jobs: list[PlannedJob]) -> None:
    """Say so if jobs get new folders only because a scheme's code was edited."""
    new = [job.folder.path for job in jobs if not job.folder.path.exists()]
    if edited := [path for path in new if any(path.parent.glob(f"*_{path.name.rpartition('_')[2][:8]}-*"))]:
        say("note", f"The model's code has changed since this sweep last ran, so {len(edited)} jobs get new folders.")


def _job_folder(varied: list[str], *, _root_: DictConfig) -> str:
    """What varies, then a digest of the settings and data, and one of the model's code. A change gives a new folder."""
    from skipnorm.inference.stored import code_version

    overrides, sweep = _as_dict(_root_.hydra.overrides.task), Path(_root_.hydra.sweep.dir)
    varied = [key for key in varied if key in overrides]
    name = slug("_".join(f"{key.lstrip('+').split('.')[-1]}-{slug(overrides[key])}" for key in varied) or "job")
    try:
        settings = settings_from(_root_, _root_.hydra)
        # Jobs that differ only in where they run, such as trainer=cpu,ddp, are still different jobs.
        swept = {key: overrides[key] for key in varied if role(overridden_key(key)) == Role.CIRCUMSTANCE}
        identity = f"{job_digest(settings, swept)}-{code_version(settings)[:4]}"
        earlier = next(sweep.glob(f"*_{identity}"), None) or _in_format_1(sweep, name if swept else "*", settings)
    except UserError:
        identity, earlier = digest(overrides)[:8], None
    # A sweep that has grown varies more keys, and its finished jobs keep their old names.
    return earlier.name if earlier else f"{name}_{identity}"


def job_digest(settings: Settings, swept: dict[str, str]) -> str:
    from skipnorm.tasks import build_task

    on_hub = settings.data.path and not sources.local_path(settings.data)
    data = settings.data.path if on_hub else sources.fingerprint(settings.data, build_task(settings).labelled)
    return digest(settings.identity(), data, swept, settings.init_from and donor_of(settings)[1])[:8]


def _in_format_1(sweep: Path, name: str, settings: Settings) -> Path | None:
    """Such a job's folder has one digest, of another kind. It recorded no code, and counts as unchanged."""
    for folder in (RunFolder(config.parent) for config in sweep.glob(f"{name}_{'[0-9a-f]' * 8}/config.yaml")):
        if folder.read_settings().identity() == settings.identity():
            stored = (result := folder.read_result()) and result.versions.get("data")
            if not stored or sources.is_same_data(settings.data, stored):
                return folder.path
    return None
