"""Find runs, and group those that differ only in their seed."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from math import inf, nan
from pathlib import Path
from statistics import median
from typing import Any

from skipnorm.components import CONF, read_choice
from skipnorm.config import Role, flatten, role
from skipnorm.errors import UserError, first_line
from skipnorm.reporting.statistics import GRAIN, Estimate, estimate
from skipnorm.runs import Monitor, Result, RunFolder, find_run_folders

GROUPS_WITH_OPTIONS = ("norm", "residual", "optimizer", "scheduler")
# Keys that a group's file sets. They are shown only where the group's choice does not explain them.
SET_BY_GROUP = {
    "task": ("",),  # a task brings defaults for any key
    "model": ("model.placement", "model.final_norm"),
    "data": ("data.source", "data.tokenizer", "data.version", "data version"),
    **{group: (f"{group}.",) for group in GROUPS_WITH_OPTIONS},
}
RATE, EMBEDDING_RATE = "optim.lr", "optim.embedding_lr"
FOLLOWS = "${optim.lr}"


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    result: Result
    keys: dict[str, Any]
    profiles: dict[int, list[dict[str, float]]]
    marked_baseline: bool = False

    @property
    def seed(self) -> Any:
        return self.result.config.get("seed")

    @property
    def findings(self) -> list[str]:
        return [finding["kind"].replace("_", " ") for finding in self.result.diagnosis]

    def overrides(self, key: str) -> bool:
        """Whether the key is an option of a choice in conf/, with another value than the choice's file gives it."""
        group, _, option = key.partition(".")
        if group not in GROUPS_WITH_OPTIONS or option == "_target_" or not (file := _file(group, self.keys.get(group))):
            return False
        given = str(file[option]) if isinstance(file.get(option), list) else file.get(option)
        return "${" not in str(given) and given != self.keys.get(key)


@cache
def _file(group: str, choice: str | None) -> dict[str, Any]:
    return flatten(read_choice(group, str(choice))) if (CONF / group / f"{choice}.yaml").exists() else {}


@dataclass(frozen=True, eq=False)
class Variant:
    values: dict[str, Any]  # of the keys that vary
    runs: list[Run]  # one for each seed

    @property
    def averaged(self) -> list[Run]:
        """The runs that tables and figures show: those that are ok, or else all."""
        return [run for run in self.runs if run.result.status == "ok"] or self.runs

    def by_seed(self, metric: str) -> dict[Any, float]:
        return {run.seed: value for run in self.runs if (value := run.result.metrics.get(metric)) is not None}

    def score(self, metric: Monitor) -> Estimate:
        scores = self.by_seed(metric.name).values()
        return estimate(scores, self.grain(metric)).within(*self.bounds(metric))

    def bounds(self, metric: Monitor) -> tuple[float, float]:
        return 0 if min(self.by_seed(metric.name).values(), default=0) >= 0 else -inf, 1 if metric.percent else inf

    def grain(self, metric: Monitor) -> float:
        """The least spread that is believed. A share cannot move by less than one target."""
        return 1 / targets if metric.percent and (targets := self.targets(metric)) else GRAIN

    def targets(self, metric: Monitor) -> int | None:
        """How many things the score is the mean over."""
        split, metrics = metric.name.partition("/")[0], self.averaged[0].result.metrics
        return metrics.get(f"{split}/targets") or metrics.get(f"{split}/examples")

    def cost(self, name: str) -> float:
        """The median of a field of the results, such as `train_seconds`."""
        return median([value for run in self.averaged if (value := getattr(run.result, name))] or [nan])


@dataclass(frozen=True)
class Study:
    keys: list[str]
    variants: list[Variant]  # in the order of their values
    notes: list[str]
    monitor: Monitor


def collect(folders: Iterable[Path]) -> Study:
    runs, notes = [], []
    for folder in find_run_folders(folders):
        try:
            runs.append(_read(folder))
        except (UserError, OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            notes.append(f"Skipped {folder}, which is unreadable: {first_line(error)}")
    if not runs:
        raise UserError(
            notes[0] if notes else "No runs were found. Give a folder that holds run folders, such as outputs/runs."
        )
    runs.sort(key=lambda run: run.result.ended)
    _tell_data_apart(runs, notes)
    _tell_code_apart(runs, notes)
    _tie_embedding_rates(runs)
    monitors = {run.result.monitor for run in runs if run.result.monitor}
    if len(monitors) > 1:
        notes.append("These runs are of different tasks, so they are ranked by their loss. Report on each task alone.")
    keys = _varying_keys(runs)
    groups: dict[tuple, dict[Any, Run]] = defaultdict(dict)
    for run in sorted(runs, key=lambda run: (not run.result.finished, -run.result.ended)):
        kept = groups[tuple(run.keys.get(key) for key in keys)].setdefault(run.seed, run)
        if kept is not run:
            notes.append(
                f"{run.folder} ({run.result.status}) is not counted. {kept.folder} repeats its settings and seed."
            )
    by_seed = {values: [group[seed] for seed in sorted(group, key=sort_key)] for values, group in groups.items()}
    ordered = sorted(groups, key=lambda values: [sort_key(value) for value in values])
    return Study(
        keys,
        [Variant(dict(zip(keys, values, strict=True)), by_seed[values]) for values in ordered],
        notes,
        monitors.pop() if len(monitors) == 1 else Monitor(),
    )


def _tell_data_apart(runs: list[Run], notes: list[str]) -> None:
    """Format 1 fingerprinted files, and not rows. A run that has met the same files has recorded both."""
    same = {run.result.versions.get("data_files"): run.result.versions.get("data") for run in runs}
    versions = [(version := run.result.versions.get("data")) and same.get(version, version) for run in runs]
    if (count := len(set(versions) - {None})) > 1:  # else runs that ended before loading any belong with the rest
        notes.append(f"These runs used {count} different sets of data, so their scores are not comparable.")
        for run, version in zip(runs, versions, strict=True):
            run.keys["data version"] = version


def _tell_code_apart(runs: list[Run], notes: list[str]) -> None:
    """Runs of one config are two variants if its schemes were edited between them. Format 1 counts as unedited."""
    by_config = defaultdict(list)
    for run in runs:
        by_config[_without_rates(run)].append(run)
    for alike in by_config.values():
        codes = [code for run in alike if (code := run.result.versions.get("code"))]
        if len(set(codes)) > 1:
            notes.append(
                f"The model's code was edited between runs such as {alike[-1].folder}. Each version has a row."
            )
            for run in alike:
                run.keys["code"] = (run.result.versions.get("code") or codes[0])[:4]


def _tie_embedding_rates(runs: list[Run]) -> None:
    """An embedding rate that follows optim.lr is no setting of its own. One that only happens to equal it is."""
    fixed = {run.keys.get(EMBEDDING_RATE) for run in runs if run.keys.get(EMBEDDING_RATE) != run.keys.get(RATE)}
    equal = [run for run in runs if run.keys.get(EMBEDDING_RATE) == run.keys.get(RATE)]
    following = {_without_rates(run) for run in equal if run.keys.get(RATE) not in fixed}
    for run in equal if len({run.keys.get(RATE) for run in runs}) > 1 else ():
        if _without_rates(run) in following:
            run.keys[EMBEDDING_RATE] = FOLLOWS


def _without_rates(run: Run) -> str:
    return str(sorted(item for item in run.keys.items() if item[0] not in (RATE, EMBEDDING_RATE)))


def show(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def _read(folder: RunFolder) -> Run:
    result = folder.read_result() or Result("interrupted", folder.read_settings().plain(), ended=0)
    config = dict(result.config)
    choices = {group: choice for group, choice in config.pop("choices").items() if group in SET_BY_GROUP}
    flat = {key: str(value) if isinstance(value, list) else value for key, value in flatten(config).items()}
    bearing = (Role.EXPERIMENT, Role.SHAPE)
    keys = {key: value for key, value in flat.items() if value is not None and key != "seed" and role(key) in bearing}
    return Run(folder, result, choices | keys, folder.read_profiles(), folder.baseline_mark.exists())


def _varying_keys(runs: list[Run]) -> list[str]:
    def distinct(*keys: str) -> int:
        return len({tuple(run.keys.get(key) for key in keys) for run in runs})

    def explained(key: str) -> bool:
        return not any(run.overrides(key) for run in runs) and any(
            key != group and key.startswith(prefixes) and distinct(group, key) == distinct(group)
            for group, prefixes in SET_BY_GROUP.items()
        )

    return [
        key
        for key in dict.fromkeys(key for run in runs for key in run.keys)
        if distinct(key) > 1 and not explained(key)
    ]


def sort_key(value: Any) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (inf, show(value))
