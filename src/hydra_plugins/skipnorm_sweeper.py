"""The sweeper of `hydra/sweeper=compare`. Hydra takes plugins only from this package, and imports them all."""

from typing import Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper


class RoundsSweeper(BasicSweeper):
    """Hands the launcher to the sweep's callback, which chooses each round of jobs from the results so far."""

    def sweep(self, arguments: list[str]) -> Any:
        assert self.hydra_context is not None
        (sweep,) = (callback for callback in self.hydra_context.callbacks.callbacks if hasattr(callback, "run_rounds"))
        sweep.run_rounds(self.launcher)
