"""Tokenised splits, cached once and memory-mapped.

The cache holds whole texts and whole splits, so every length, subset and seed shares one entry.
"""

import json
import mmap
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from rich.console import Console
from rich.progress import track
from tokenizers import Tokenizer

from skipnorm.config import DataSettings, digest
from skipnorm.data import cache
from skipnorm.data.examples import cut_splits, uncut_split
from skipnorm.data.sources import Source
from skipnorm.data.splits import Rows, balanced_order
from skipnorm.data.tokenizer import LEARNED, encode, in_chunks, learn_tokenizer, load_tokenizer, truncate
from skipnorm.errors import UserError

SPLITS = ("train", "val", "test")
ARRAYS = ("tokens", "spans", "labels")
READS_AT_ONCE = 8  # each can bring megabytes of the token file into memory


@dataclass(frozen=True)
class Split:
    """Examples in an order whose every prefix is stratified."""

    tokens: np.ndarray
    spans: np.ndarray  # examples × 2: where each starts and ends in `tokens`
    labels: np.ndarray
    max_length: int

    def __len__(self) -> int:
        return len(self.labels)

    def sequences(self, rows: slice | np.ndarray) -> list[np.ndarray]:
        spans, sequences = self.spans[rows].tolist(), []
        for first in range(0, len(spans), READS_AT_ONCE):
            for start, end in spans[first : first + READS_AT_ONCE]:
                sequences.append(truncate(self.tokens[start:end], self.max_length).copy())
            _release_pages(self.tokens)
        return sequences

    def select(self, rows: slice | np.ndarray) -> Self:
        return replace(self, spans=self.spans[rows], labels=self.labels[rows])


@dataclass(frozen=True)
class Corpus:
    train: Split
    val: Split
    test: Split
    tokenizer: Tokenizer
    labels: list[str] = field(default_factory=list)
    fingerprint: str = ""
    left_out: dict[str, int] = field(default_factory=dict)  # rows, by the reason
    notes: list[str] = field(default_factory=list)
    files: str | None = None  # the fingerprint that format 1 would have stored


def load_corpus(data: DataSettings, labelled: bool = True, tokenizer: Tokenizer | None = None) -> Corpus:
    """Open the cache entry for these texts and settings, building it first if need be.

    A `tokenizer`, such as a stored run's, takes the place of the one that the settings name.
    """
    if tokenizer is None and data.tokenizer not in LEARNED:
        tokenizer = load_tokenizer(data.tokenizer)
    source = Source(data, labelled)
    entry = _entry(source, (data.tokenizer, data.vocabulary))
    if tokenizer and not (cache.is_whole(entry) and _tokenizer_in(entry).to_str() == tokenizer.to_str()):
        entry = _entry(source, tokenizer.to_str())
    cache.build_once(entry, partial(_fill, source, tokenizer))
    train, val, test = (_subset(_open_split(entry, name, data), name, data, labelled) for name in SPLITS)
    labels, left_out, notes = json.loads((entry / "about.json").read_bytes())
    read = source.summary
    about = (labels if labelled else [], read.fingerprint, read.left_out | left_out, read.notes + notes)
    return Corpus(train, val, test, tokenizer or _tokenizer_in(entry), *about, source.format_1_fingerprint)


def read_split(
    data: DataSettings, name: str, labelled: bool, tokenizer: Tokenizer, labels: list[str] | None = None
) -> Split:
    """One split, without the cache: a run's own, or, given a model's `labels`, one of other data, uncut."""
    if labels is None:
        rows = cut_splits(Source(data, labelled)).splits[name]
    else:
        rows = uncut_split(Source(data.model_copy(update={"version": 2}), labelled), name, labels)
    _subset_size(name, len(rows.texts), data)
    return _subset(_tokenise(rows, name, tokenizer, data.max_length), name, data, labelled)


def _entry(source: Source, vocabulary: Any) -> Path:
    data, kind = source.data, "custom" if source.is_custom else source.data.source
    key = digest(source.summary.fingerprint, source.version, data.held_out, vocabulary)
    return cache.path_of(data.cache_dir, f"{kind}-{key}")


def _tokenizer_in(entry: Path) -> Tokenizer:
    return Tokenizer.from_file(str(entry / "tokenizer.json"))


def _fill(source: Source, tokenizer: Tokenizer | None, folder: Path) -> None:
    data, texts = source.data, cut_splits(source)
    if arrow := sys.modules.get("pyarrow"):  # it would keep the memory of the tables that it read
        arrow.default_memory_pool().release_unused()
    for name in SPLITS:
        _subset_size(name, len(texts.splits[name].texts), data)
    if tokenizer is None:
        chunks = _chunks(texts.splits["train"], "Learning words from train")
        tokenizer = learn_tokenizer(data.tokenizer, data.vocabulary, chunks, source.is_custom and source.version > 1)
    (folder / "tokenizer.json").write_bytes(tokenizer.to_str().encode())
    (folder / "about.json").write_text(json.dumps([texts.labels, texts.left_out, texts.notes]))
    for name in SPLITS:
        split = _tokenise(texts.splits[name], name, tokenizer, data.max_length)
        for part in ARRAYS:
            cache.save_array(folder / f"{name}.{part}.npy", getattr(split, part))


def _tokenise(rows: Rows, name: str, tokenizer: Tokenizer, max_length: int) -> Split:
    pieces: list[np.ndarray] = []
    lengths: list[int] = []
    for chunk in _chunks(rows, f"Tokenising {name}"):
        sequences = encode(tokenizer, chunk)
        pieces.append(np.concatenate(sequences))
        lengths += map(len, sequences)
    ends = np.cumsum(lengths)
    split = Split(np.concatenate(pieces), np.stack([ends - lengths, ends], axis=1), rows.labels, max_length)
    return split.select(balanced_order(rows.labels))


def _chunks(rows: Rows, action: str) -> Iterator[list[str]]:
    yield from track(list(in_chunks(rows.texts)), action.ljust(26), console=Console(stderr=True))


def _open_split(entry: Path, name: str, data: DataSettings) -> Split:
    tokens, spans, labels = (entry / f"{name}.{part}.npy" for part in ARRAYS)
    # asarray drops the memmap subclass, whose slicing is slow, and keeps the mapping.
    return Split(np.asarray(np.load(tokens, mmap_mode="r")), np.load(spans), np.load(labels), data.max_length)


def _subset(split: Split, name: str, data: DataSettings, labelled: bool) -> Split:
    split = split.select(slice(_subset_size(name, len(split), data)))
    return split if labelled else replace(split, labels=np.zeros_like(split.labels))


def _subset_size(name: str, available: int, data: DataSettings) -> int:
    if available == 0:
        raise UserError(f"The {name} split is empty. Give more examples: at least 3 different texts of each class.")
    size = getattr(data, f"{name}_size") or available
    if size > available:
        fix = "Lower it, or raise data.held_out" if name == "val" else "Lower it"
        raise UserError(f"data.{name}_size={size} is more than the split's {available} examples. {fix}.")
    return size


def _release_pages(array: Any) -> None:
    """Pages of a mapped file count as the process's memory until it lets go of them. The system still caches them."""
    while isinstance(array, np.ndarray):
        array = array.base
    if isinstance(array, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        array.madvise(mmap.MADV_DONTNEED)
