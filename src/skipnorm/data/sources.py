"""Where texts come from. `datasets` is imported only when the cache cannot answer."""

import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from skipnorm.components import factory
from skipnorm.config import DataSettings, digest
from skipnorm.data import cache, custom, identity, labels, synthetic
from skipnorm.data.tables import Example, Reader, is_table, kind_of, parquet_rows
from skipnorm.errors import UserError, full_disk

WAYS_FORWARD = {
    "imdb": "Point data.path or SKIPNORM_IMDB at a folder that holds IMDb, or use data=synthetic.",
    "custom": "Give a file, a folder, or the owner/name of a data set on the Hub.",
}
SAVED_TO_DISK = ("dataset_dict.json", "state.json")
HUB_FIXES = {
    "Config name is missing|BuilderConfig|multiple .* configurations": "Choose one with data.subset.",
    "gated": "Ask for access on its page, and log in with `hf auth login`.",
}


def local_path(data: DataSettings) -> Path | None:
    """The data's file or folder; None if it is generated, on the Hub, or given by a function."""
    if data.source not in ("imdb", "custom"):
        if data.path is not None:
            raise UserError(f"data={_name(data)} reads no files. Remove data.path, or choose other data.")
        return None
    if not data.path:
        raise UserError(f"data={data.source} needs data.path: a file, a folder or a name on the Hub.")
    path = Path(data.path).expanduser()
    if path.is_file() and data.source == "imdb":
        raise UserError(f"data.path={data.path} is a file, and IMDb is a folder. For your own texts, add data=custom.")
    if path.exists():
        return path
    on_hub = re.fullmatch(r"(\w[\w-]*)/[\w.-]+", data.path)
    if on_hub and not is_table(path) and kind_of(path) != ".txt" and not Path(on_hub[1]).exists():
        return None
    raise UserError(f"data.path={data.path} does not exist. {WAYS_FORWARD[str(data.source)]}")


def fingerprint(data: DataSettings, labelled: bool = True) -> str:
    """Changes whenever the rows that are read do, and with nothing else."""
    return Source(data, labelled).summary.fingerprint


def is_same_data(data: DataSettings, stored: str, labelled: bool = True) -> bool:
    """Whether a stored run's fingerprint describes this data."""
    source = Source(data, labelled)
    return stored in (source.format_1_fingerprint, source.stamp) or stored == source.summary.fingerprint


class Source:
    """The data that the settings name, read at most once, and only if it is needed."""

    def __init__(self, data: DataSettings, labelled: bool = True) -> None:
        self.data, self.labelled, self.path = data, labelled, local_path(data)
        self.is_custom = data.source not in ("imdb", "synthetic", "none")
        self.version = data.version if data.source == "custom" and labelled else 2
        label = data.label_column if labelled or not self.is_custom else None
        self.reader = Reader(data.text_column, label, data.encoding, data.header, self.version, labelled)
        self.name = _name(data)
        self.left_out: dict[str, int] = {}
        if data.subset and self.is_custom and (self.path or not data.path):
            raise UserError("data.subset chooses among the configs of a data set on the Hub. Remove it.")
        self.own_files = identity.own_files(self.path, Path(data.cache_dir).expanduser()) if self.path else []
        self.files = identity.without_documents(self.path, self.own_files, self.version) if self.path else []
        self.is_saved = any(self.path / name in self.files for name in SAVED_TO_DISK) if self.path else False

    @cached_property
    def stamp(self) -> str | None:
        """A quick digest of the files that hold the rows, if there are any."""
        if self.path:
            return identity.of_files(self.path, self.files)
        return digest({name: rows._fingerprint for name, rows in self._dataset.items()}) if self.data.path else None

    @property
    def format_1_fingerprint(self) -> str | None:
        """Format 1 knew data by all of its files, documents included."""
        return identity.of_files(self.path, self.own_files) if self.path else self.stamp

    @cached_property
    def summary(self) -> identity.Summary:
        if self.data.source in ("synthetic", "none"):
            return identity.Summary(digest(synthetic.VERSION if self.data.source == "synthetic" else "none"), {}, [])

        def read() -> identity.Summary:
            return identity.Summary(identity.of_rows(self.examples), self.left_out, self.reader.notes)

        if not self.stamp:
            return read()
        how = self.data.model_dump(include={"source", "text_column", "encoding", "header", "subset", "unlabelled"})
        key = digest(self.stamp, self.path and self.path.suffixes, how, self.reader.label, self.version)
        return identity.Summary(*cache.remembered(self.data.cache_dir, key, read))

    @cached_property
    def examples(self) -> custom.Splits:
        """The splits that the source names, before any is cut."""
        if self.data.source == "none":
            raise UserError("data=none has no texts, and this task needs some. Choose other data.")
        if not self.is_custom:
            return self._read_imdb() if self.data.source == "imdb" else synthetic.examples()
        if isinstance(self.data.source, dict):
            splits = custom.read_splits(factory("data.source", self.data.source)(), self.name, self.reader)
        elif self.path and not self.is_saved:
            splits = custom.read_files(self.path, self.files, self.reader)
        else:
            splits = custom.read_splits(self._dataset, self.name, self.reader)
        if self.labelled:
            self.left_out = labels.drop_unlabelled(splits, self.data.unlabelled, self.reader.notes)
        if empty := sum(not row.text for rows in splits.values() for row in rows):
            self.reader.notes.append(f"empty texts: {empty}")
        return splits

    def _read_imdb(self) -> custom.Splits:
        splits, path = {}, str(self.data.path)
        for name in ("train", "test"):  # the Hub's third split, `unsupervised`, has no labels
            # Given the folder, `datasets` could take a run inside it for a split.
            shards = [file for file in self.files if file.match(f"{name}-*.parquet")]
            rows = parquet_rows(shards) if shards else self._dataset.get(name)
            if not rows:
                raise UserError(f"The {name} split of {path} is missing or empty. {WAYS_FORWARD['imdb']}")
            texts, *given = (rows.select_columns(key)[:][key] for key in self.reader.find(rows.column_names, path))
            numbers = given[0] if given else [0] * len(texts)
            if not set(numbers) <= {0, 1}:
                raise UserError(f"{path} has labels other than IMDb's 0 and 1. For other data, use data=custom.")
            splits[name] = [Example(text or "", str(int(n)), path) for text, n in zip(texts, numbers, strict=True)]
        return splits

    @cached_property
    def _dataset(self) -> Mapping[str, Any]:
        import datasets

        options: dict[str, Any] = {"name": self.data.subset} if self.data.subset else {}
        counted, datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS, False
        try:  # with the count on, it calls home even for a local folder
            if self.is_saved:
                return datasets.load_from_disk(str(self.path))
            return dict(datasets.load_dataset(str(self.path or self.data.path), **options))
        except Exception as error:  # network, Hub, Arrow and file errors share no base class
            cause = " ".join(str(error).split())
            fixes = (fix for pattern, fix in HUB_FIXES.items() if re.search(pattern, cause))
            fix = next(fixes, WAYS_FORWARD[str(self.data.source)])
            full = full_disk(error, " for the Hugging Face cache, or set HF_HOME to a folder on another disk")
            raise UserError(full or f"Cannot load {self.data.path} ({cause:.300}). {fix}") from error
        finally:
            datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = counted


def _name(data: DataSettings) -> str:
    if isinstance(data.source, dict):
        return str(data.source.get("_target_"))
    return str(data.path) if data.source == "custom" else data.source
