"""Where labelled texts come from. `datasets` is imported only when the token cache cannot answer."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from skipnorm.data import synthetic
from skipnorm.data.splits import hold_out
from skipnorm.errors import UserError
from skipnorm.settings import DataSettings, digest

if TYPE_CHECKING:
    from datasets import Dataset

IMDB_ON_HUB = "stanfordnlp/imdb"
IMDB_WAYS_FORWARD = "Point data.path or SKIPNORM_IMDB at a folder that holds IMDb, or use data=synthetic."


@dataclass
class Texts:
    """The splits train, val and test, each with the columns `text` and `label`, an index into `labels`."""

    splits: dict[str, Dataset]
    labels: list[str]


def local_path(data: DataSettings) -> Path | None:
    """The data's file or folder; None if it is generated or on the Hub."""
    if data.source == "synthetic":
        if data.path is not None:
            raise UserError("data=synthetic reads no files. Remove data.path, or choose other data.")
        return None
    if not data.path:
        raise UserError(f"data={data.source} needs data.path: a file, a folder or a name on the Hub.")
    path = Path(data.path).expanduser()
    if path.exists():
        return path
    owner, _, name = data.path.partition("/")
    if owner.isidentifier() and name and "/" not in name and not path.suffix and not Path(owner).exists():
        return None
    raise UserError(f"data.path={data.path} does not exist. {IMDB_WAYS_FORWARD}")


def fingerprint(data: DataSettings) -> str:
    """Changes whenever the texts or their labels do, and not when their folder moves."""
    if data.source == "synthetic":
        return digest(_hash_file(Path(synthetic.__file__)))
    if (path := local_path(data)) is None:
        return digest({name: split._fingerprint for name, split in _load_dataset(data).items()})
    files = (file.relative_to(path) for file in sorted(path.rglob("*")) if file.is_file())
    visible = [file for file in files if not any(part.startswith(".") for part in file.parts)]
    return digest([(file.as_posix(), _hash_file(path / file)) for file in visible])


def load_texts(data: DataSettings) -> Texts:
    from datasets import Dataset

    if data.source == "synthetic":
        return Texts({name: Dataset.from_dict(synthetic.generate(name)) for name in synthetic.SIZES}, synthetic.LABELS)
    found = _load_dataset(data)
    splits = {}
    for name in ("train", "test"):  # the Hub's third split, `unsupervised`, has no labels
        if name not in found or not len(found[name]):
            raise UserError(f"The {name} split of {data.path} is missing or empty. {IMDB_WAYS_FORWARD}")
        for key, column in (("text_column", data.text_column), ("label_column", data.label_column)):
            if column not in found[name].column_names:
                raise UserError(f"{data.path} has no column '{column}'. Set data.{key} to one that it has.")
        columns = {data.text_column: "text", data.label_column: "label"}
        splits[name] = found[name].select_columns(list(columns)).rename_columns(columns)
    kept, held = hold_out(np.array(splits["train"]["label"]), data.held_out)
    splits["train"], splits["val"] = (splits["train"].select(rows, keep_in_memory=True) for rows in (kept, held))
    return Texts(splits, ["neg", "pos"])


def _load_dataset(data: DataSettings) -> dict[str, Dataset]:
    import datasets

    datasets.disable_progress_bars()
    try:
        return dict(datasets.load_dataset(str(local_path(data) or data.path)))
    except Exception as error:  # network, Hub, Arrow and file errors share no base class
        raise UserError(f"Cannot load {data.path} ({type(error).__name__}). {IMDB_WAYS_FORWARD}") from error


def _hash_file(path: Path) -> str:
    status = path.stat()
    return _hash_version(path, status.st_size, status.st_ctime_ns)


@cache  # a sweep asks once for each job
def _hash_version(path: Path, size: int, changed: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
