"""Callbacks that tests add to a job through its config."""

import os
import signal
from pathlib import Path

from lightning.pytorch import Callback

from skipnorm.training import signals


class SignalAt(Callback):
    """Sends a real signal during step $SIGNAL_STEP, so that an unbroken run and a stopped one share one config."""

    def on_train_batch_start(self, trainer, *_):
        if (
            trainer.global_step == int(os.environ.get("SIGNAL_STEP", -1))
            and trainer.global_rank == trainer.world_size - 1
        ):
            launcher = os.getppid() if trainer.world_size > 1 else os.getpid()
            os.kill(launcher, signal.Signals[os.environ.get("SIGNAL_NAME", "SIGTERM")])
            signals.stop_requested.wait(10)  # until the launcher has passed it on


class FailForSeedOne(Callback):
    def on_train_start(self, trainer, module):
        if module.settings.seed == 1 and not Path("mended").exists():
            raise RuntimeError("the disk is on fire")
