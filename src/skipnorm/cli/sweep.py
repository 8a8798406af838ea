"""The Hydra callback around a sweep. conf/ names a subclass of it for each command."""

from abc import abstractmethod
from contextlib import ExitStack
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from skipnorm.cli.app import one_line_errors
from skipnorm.launch import signals, sweeps
from skipnorm.runs import RunFolder


class Sweep(Callback):
    """Plans the sweep, holds its folder while it runs, and closes it."""

    @abstractmethod
    def plan(self, config: DictConfig) -> list[sweeps.PlannedJob]: ...

    @abstractmethod
    def close(self, folder: RunFolder, jobs: list[sweeps.PlannedJob]) -> None: ...

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        with one_line_errors(), signals.interruptible():  # Hydra would turn an exception into a warning
            self.jobs, self.folder = self.plan(config), RunFolder(config.hydra.sweep.dir)
            self.running = ExitStack()
            self.running.enter_context(self.folder.claimed("copy of this sweep"))
            self.running.enter_context(signals.passed_on_to_joblib())
            sweeps.note_changed_code(self.jobs)

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        with self.running, one_line_errors():
            self.close(self.folder, self.jobs)

    def __getstate__(self) -> dict[str, Any]:
        return {}  # launchers send the callback along with each job, which needs none of this
