"""Names for run folders. They say what a folder holds, and need no quoting in a shell or an override."""

import re
import secrets
from datetime import datetime
from typing import Any

from omegaconf import DictConfig, OmegaConf

LONGEST_NAME = 150


def slug(text: object) -> str:
    return re.sub(r"[^\w.-]+", "-", str(text), flags=re.ASCII).strip("-.")[:LONGEST_NAME] or "x"


def stamp() -> str:
    """The time, and enough chance to tell apart runs that start in the same second."""
    return f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


def _run_folder(kind: str, *, _root_: DictConfig) -> str:
    if _root_.get("resume"):
        return "."  # Hydra creates whatever it is given, and a resumed run has its folder
    choices = _root_.hydra.runtime.choices
    label = f"{choices.model}-{choices.norm}-{choices.residual}-depth{_root_.model.depth}-seed{_root_.seed}"
    if _root_.get("init_from"):  # that run decides the model
        label = f"{choices.task}-pretrained-seed{_root_.seed}"
    elif choices.task != "classify":
        label = f"{choices.task}-{label}"
    return f"outputs/{_name(_root_.name, kind)}/{slug(label)}-{stamp()}"


def _name(name: Any, default: str) -> str:
    return default if name is None else "/".join(map(slug, str(name).split("/")))


def register_resolvers(unnamed_sweep: str | None = None) -> None:
    unnamed_sweep = unnamed_sweep or f"sweep-{stamp()}"
    OmegaConf.register_new_resolver("run_folder", _run_folder, replace=True)
    OmegaConf.register_new_resolver("sweep_folder", lambda name: f"outputs/{_name(name, unnamed_sweep)}", replace=True)
