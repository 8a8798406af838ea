"""Ends a command when it reaches its first step, so that its start-up can be timed."""

import os

from lightning.pytorch import Callback


class LeaveAtFirstStep(Callback):
    def on_train_batch_start(self, *_) -> None:
        os._exit(0)
