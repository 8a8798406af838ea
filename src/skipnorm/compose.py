"""From conf/ to settings, for the commands and for Python alike."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf
from omegaconf.basecontainer import BaseContainer

from skipnorm.components import CONF, read_choice
from skipnorm.config import Choices, Settings
from skipnorm.errors import unknown_key

PROBE_KEYS = {"pretrained", "run", "loss_without"}


@contextmanager
def own_hydra() -> Iterator[None]:
    """Hydra keeps its state in globals, and the caller may be a Hydra app itself. Leave that state as it was."""
    instances = Singleton._instances  # private, but its public `set_state` searches for plugins anew each time
    theirs = {kind: instances.pop(kind, None) for kind in (GlobalHydra, JobRuntime, VersionBase)}
    resolvers = dict(BaseContainer._resolvers)
    try:
        hydra.initialize_config_dir(str(CONF), version_base="1.3")
        yield
    finally:
        BaseContainer._resolvers = resolvers
        for kind, instance in theirs.items():
            instances.pop(kind, None)
            instances |= {kind: instance} if instance else {}


def plain_config(config: DictConfig, choices: Any) -> dict[str, Any]:
    """`choices` is Hydra's record of what was picked from each group."""
    others = {"hydra", "resume", "trust"} | (PROBE_KEYS if set(config) >= PROBE_KEYS else set())  # no run's settings
    others |= {"variants"} if choices.get("hydra/sweeper") == "compare" else set()
    wanted = [str(key) for key in config if key not in others]
    plain: Any = OmegaConf.to_container(OmegaConf.masked_copy(config, wanted), resolve=True)
    plain["choices"] = {group: choices.get(group) for group in Choices.model_fields}
    plain["choices"]["logger"] = choices.get("logger") or "+".join(plain.setdefault("logger", {})) or "none"  # a list
    if isinstance(trainer := plain.get("trainer"), dict):
        _translate_lightning_flags(plain, trainer)
    if isinstance(data := plain.get("data"), dict) and data.get("path"):
        data["path"] = absolute(data["path"])
    if isinstance(data, dict) and data.get("source") == "custom":
        data["version"] = 2  # only stored runs are cut by the older rules
    return plain


def absolute(path: Any) -> str:
    """So that a run can be resumed from any folder. A name on the Hub stays as it is."""
    local = Path(str(path)).expanduser()
    return str(local.resolve() if local.exists() else path)


def _translate_lightning_flags(config: dict[str, Any], trainer: dict[str, Any]) -> None:
    """Spell out the two flags that stand for several keys."""
    if batches := trainer.pop("overfit_batches", None):
        trainer |= {"limit_train_batches": batches, "limit_val_batches": batches}
        config["diagnostics"]["expect"] = "memorise"
    if batches := trainer.pop("fast_dev_run", None):
        keys = ("max_steps", "val_check_interval", "limit_val_batches", "limit_test_batches")
        trainer |= dict.fromkeys(keys, 1 if batches is True else batches)
        config["diagnostics"]["expect"] = "nothing"
        config["logger"], config["choices"]["logger"] = {}, "none"


def settings_for(choices: dict[str, Any], options: dict[str, Any], sections: Iterable[str]) -> Settings:
    """The defaults of conf/, with a Python constructor's arguments.

    A choice is a name in its group, a class, or a dict with a `_target_`. An option is a key of one of `sections`.
    """
    names = {group: choice for group, choice in choices.items() if isinstance(choice, str)}
    for group, name in names.items():
        read_choice(group, name)  # refuses an unknown name in one line
    with own_hydra():
        own_source = {"data": "custom"} if choices.get("data") else {}  # a function has the defaults of custom data
        overrides = [f"{group}={name}" for group, name in (own_source | names).items()]
        config = hydra.compose("train", overrides, return_hydra_config=True)
        keys = {str(name): f"{section}.{name}" for section in sections for name in config[section]}
        keys |= {"seed": "seed", "compile": "compile"}
        for name, value in options.items():
            if name not in keys:
                raise unknown_key(name, keys)
            OmegaConf.update(config, keys[name], str(value) if isinstance(value, Path) else value, force_add=True)
        settings = Settings.parse(plain_config(config, config.hydra.runtime.choices))
    for group, choice in choices.items():
        if choice is not None and group not in names:
            own = choice if isinstance(choice, dict) else {"_target_": f"{choice.__module__}.{choice.__qualname__}"}
            key = {"model": "model.placement", "data": "data.source"}.get(group, group)
            settings = settings.changed({key: own, f"choices.{group}": own["_target_"].rpartition(".")[2]})
    return settings
