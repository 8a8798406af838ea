"""Which variant the others are measured against, and what each is then called."""

from functools import cache
from typing import Any

import yaml

from skipnorm.components import CONF
from skipnorm.config import flatten
from skipnorm.errors import UserError
from skipnorm.reporting.collect import FOLLOWS, SET_BY_GROUP, Study, show
from skipnorm.reporting.tuning import Tuning

PLAIN_CHOICES = {"model": "prenorm", "norm": "layer", "residual": "add", "optimizer": "adamw"}
MOST_SPELLED_OUT = 2  # varying keys. With more, a name says only what differs from the baseline


def find_baseline(study: Study, tunings: list[Tuning], wanted: list[str]) -> Tuning:
    """Of those asked for by `key=value`: a comparison's own, the plainest, the nearest to the others, then to conf/."""
    pairs = [pair.partition("=") for pair in wanted]
    matches = [t for t in tunings if all(show(t.best.runs[0].keys.get(key)) == value for key, _, value in pairs)]
    if not matches:
        example = spell(tunings[0].values)
        raise UserError(f"No variant has {' '.join(wanted)}. Write it as in the table, such as: {example}")
    defaults = _defaults(matches[0].best.runs[0].keys.get("task"))

    def merit(tuning: Tuning) -> tuple[int, ...]:
        items = tuning.values.items()
        shared = sum(len(items & other.values.items()) for other in tunings)
        scored = bool(tuning.best.by_seed(study.monitor.name))
        marked = any(run.marked_baseline for variant in tuning.variants for run in variant.runs)
        plain, usual = len(items & PLAIN_CHOICES.items()), sum(defaults.get(k) == v for k, v in items)
        return scored, marked, plain, shared, usual

    return max(matches, key=merit)


@cache
def _defaults(task: str | None) -> dict[str, Any]:
    defaults: dict[str, Any] = {"model.final_norm": True}
    for file in filter(
        lambda file: file.exists(), (CONF / f"{name}.yaml" for name in ("base", "train", f"task/{task}"))
    ):
        config = yaml.safe_load(file.read_bytes())
        choices = (entry.items() for entry in config.get("defaults", []) if isinstance(entry, dict))
        defaults |= flatten(config) | {group.removeprefix("override /"): name for ((group, name),) in choices}
    return defaults


def name(tuning: Tuning, baseline: Tuning, tunings: list[Tuning]) -> str:
    values = tuning.values
    if len(values) <= MOST_SPELLED_OUT:
        return (
            spell({key: value for key, value in values.items() if value not in (None, FOLLOWS)} or values) or "all runs"
        )
    changes = changed(values, baseline.values)
    for group in changes.keys() & SET_BY_GROUP.keys():  # what a choice brings with it goes without saying
        alike = [other.values for other in tunings if other.values[group] == values[group]]
        for key in [key for key in changes if key != group and key.startswith(SET_BY_GROUP[group])]:
            shared = all(other[key] == values[key] for other in alike)
            if values[key] is None or (shared and not tuning.best.runs[0].overrides(key)):
                del changes[key]
    return spell(changes) or "baseline"


def changed(values: dict[str, Any], others: dict[str, Any]) -> dict[str, Any]:
    return {key: values.get(key) for key in values | others if values.get(key) != others.get(key)}


def spell(values: dict[str, Any]) -> str:
    return " ".join(f"{key}={show(value)}" for key, value in values.items())
