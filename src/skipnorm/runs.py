"""The run folder. No other code knows its format."""

import csv
import io
import json
import math
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any, Literal

import yaml
from filelock import FileLock, Timeout

from skipnorm.config import Settings
from skipnorm.errors import UserError, first_line
from skipnorm.upgrade import FORMAT, upgrade, upgrade_result

NOT_RUNS = (".hydra", "files")  # where Hydra and wandb keep a config.yaml of their own
Status = Literal["ok", "diverged", "interrupted", "refused", "failed"]


@dataclass(frozen=True)
class Monitor:
    """The metric that picks the best checkpoint, and by which runs are compared."""

    name: str = "val/loss"
    mode: Literal["min", "max"] = "min"
    title: str = "loss"
    percent: bool = False

    @property
    def sign(self) -> int:
        """Multiplied by this, a larger score is a better one."""
        return 1 if self.mode == "max" else -1

    def on(self, split: str) -> str:
        return f"{split}/{self.name.partition('/')[2]}"

    def show(self, score: float) -> str:
        return f"{score:.2%}" if self.percent else f"{score:.4f}"


@dataclass
class Result:
    """The contents of result.json."""

    status: Status
    config: dict[str, Any]
    versions: dict[str, Any] = field(default_factory=dict)
    hardware: dict[str, Any] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)  # the rows that were read, and those left out
    monitor: Monitor | None = None
    guess: float | None = None  # the monitored score of a model that ignores its input
    steps: int = 0
    parameters: int = 0
    train_tokens: int = 0
    train_seconds: float = 0.0
    metrics: dict[str, Any] = field(default_factory=dict)
    history: list[dict[str, Any]] = field(default_factory=list)  # the logged curves, whatever the logger
    diagnosis: list[dict[str, Any]] = field(default_factory=list)
    error: str | None = None
    ended: float = field(default_factory=time.time, compare=False)
    format: int = FORMAT
    folder: Path | None = field(default=None, compare=False)  # not stored, since the folder may move

    @property
    def finished(self) -> bool:
        """Running the job again would give the same answer."""
        return self.status in ("ok", "diverged")


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / "config.yaml"
        self.result = self.path / "result.json"
        self.log = self.path / "train.log"
        self.profiles = self.path / "profiles.csv"
        self.profile_figure = self.path / "profiles.png"
        self.probe = self.path / "probe.json"
        self.probe_figure = self.path / "probe.png"
        self.baseline_mark = self.path / ".baseline"  # a comparison listed its changes from this run's settings
        self.best = self.path / "checkpoints" / "best.ckpt"
        self.last = self.path / "checkpoints" / "last.ckpt"

    def __str__(self) -> str:
        """The shortest spelling of the path, for messages."""
        path = self.path.absolute()
        return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)

    def write_settings(self, settings: Settings) -> None:
        write_text(self.config, yaml.safe_dump(settings.plain(), sort_keys=False))

    def read_settings(self) -> Settings:
        if not self.config.is_file():
            raise UserError(f"{self} is not a run folder: it has no config.yaml. Give the folder of one run.")
        try:
            return upgrade(yaml.safe_load(self.config.read_bytes()))
        except yaml.YAMLError as error:
            raise UserError(f"{self.config} is damaged ({first_line(error)}). Restore it from a copy.") from None

    def write_result(self, result: Result) -> None:
        write_json(self.result, {name: value for name, value in asdict(result).items() if name != "folder"})

    def read_result(self) -> Result | None:
        """None while the job has not ended."""
        if not self.result.exists():
            return None
        try:
            stored = upgrade_result(json.loads(self.result.read_bytes()), self.result)
            stored["monitor"] = stored["monitor"] and Monitor(**stored["monitor"])
            return Result(**stored, folder=self.path)
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
            raise UserError(f"{self.result} is damaged ({first_line(error)}). Delete it and resume the run.") from None

    def write_profiles(self, rows: list[dict[str, Any]]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, dict.fromkeys(name for row in rows for name in row), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        write_text(self.profiles, text.getvalue())

    def read_profiles(self) -> dict[int, list[dict[str, float]]]:
        """For each profiled step, one row for each block. An empty cell becomes NaN."""
        profiles = defaultdict(list)
        for row in csv.DictReader(self.profiles.read_text().splitlines()) if self.profiles.exists() else ():
            row["underflow"] = str(int(row["underflow"] == "True"))
            profiles[int(row["step"])].append({name: float(cell or "nan") for name, cell in row.items()})
        return dict(profiles)

    @contextmanager
    def claimed(self, rival: str = "job") -> Iterator[None]:
        """Keep other jobs out. The system frees the lock when the process ends, however it ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise UserError(f"Another {rival} is running in {self}. Wait for it, or choose another folder.") from None
        with lock:
            yield

    def has_trained(self) -> bool:
        result = self.read_result()
        return self.last.exists() or self.best.exists() or (result is not None and result.finished)

    def require_no_foreign_files(self) -> None:
        """A run replaces files of these names, so they must be a run's."""
        files = (self.config, self.result, self.profiles, self.profile_figure, self.best, self.last)
        present = [file for file in (*files, self.path / "metrics.csv", self.path / "hparams.yaml") if file.exists()]
        try:
            is_run = not present or bool(self.read_result() or self.read_settings())
        except UserError:
            is_run = False
        if not is_run:
            raise UserError(f"{self} holds a {present[0].name} that is not a run's. Choose another folder.")

    def require_no_foreign_probe(self) -> None:
        present = [file for file in (self.probe, self.probe_figure) if file.exists()]
        if present and not (self.probe.exists() and b'\n "blocks": [' in self.probe.read_bytes()):
            raise UserError(f"{self} holds a {present[0].name} that is not a probe's. Choose another folder.")

    def remove_if_empty(self) -> None:
        if self.path.is_dir() and not any(self.path.iterdir()) and not self.path.samefile("."):
            self.path.rmdir()


def find_run_folders(roots: Iterable[Path]) -> list[RunFolder]:
    """Every run at or below these folders, once."""
    marks = (file for root in roots for name in ("config.yaml", "result.json") for file in root.rglob(name))
    folders = {file.parent.resolve() for file in marks if file.parent.name not in NOT_RUNS}
    return [RunFolder(folder) for folder in sorted(folders)]


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write a file beside `path` and then rename it, so that a kill or a full disk leaves the old one whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def write_json(path: Path, data: Any) -> None:
    write_text(path, json.dumps(finite(data), indent=1) + "\n")


def finite(data: Any) -> Any:
    """For strict JSON: a number that is not finite becomes null."""
    if isinstance(data, dict):
        return {key: finite(value) for key, value in data.items()}
    if isinstance(data, list):
        return [finite(value) for value in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data
