"""The folder of cached work. What is in it is whole or is made again, and a prepared one may be read-only."""

import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from skipnorm.errors import UserError, full_disk

VERSION = 2  # raise it when the same files would be read, split or tokenised differently


def path_of(cache_dir: str, name: str) -> Path:
    return Path(cache_dir).expanduser() / f"v{VERSION}-{name}"


def remembered(cache_dir: str, key: str, compute: Callable[[], Any]) -> Any:
    """A small result, kept as JSON where the cache can be written."""
    file = path_of(cache_dir, f"rows-{key}.json")
    with suppress(OSError, ValueError):  # half of a file is not JSON
        return json.loads(file.read_bytes())
    value = compute()
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(value))
    return value


def is_whole(entry: Path) -> bool:
    try:
        sizes = json.loads((entry / "sizes.json").read_bytes())
        return all((entry / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


def build_once(entry: Path, fill: Callable[[Path], None]) -> None:
    """Parallel jobs take turns, and an entry gets its name only when it is whole."""
    if is_whole(entry):
        return
    partial = entry.with_suffix(".partial")
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.with_suffix(".lock")):
            if is_whole(entry):
                return
            try:
                for leftover in (entry, partial):
                    shutil.rmtree(leftover, ignore_errors=True)
                partial.mkdir()
                fill(partial)
                sizes = {file.name: file.stat().st_size for file in partial.iterdir()}
                (partial / "sizes.json").write_text(json.dumps(sizes))
                partial.rename(entry)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        full = full_disk(error, f" for {entry.parent}, or set data.cache_dir to a folder on another disk")
        raise UserError(full or f"Cannot write the token cache ({error}). Set another data.cache_dir.") from None


def save_array(path: Path, array: np.ndarray) -> None:
    """As np.save, which would not say that a failed write was due to a full disk."""
    array = np.ascontiguousarray(array)
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
        file.write(array.data)
