"""Ctrl-C and SIGTERM. Both mean: stop as soon as nothing would be lost, and start nothing new."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

INSISTENCE_SECONDS = 3
stop_requested = threading.Event()
_deferred = threading.Event()


class Interrupted(BaseException):
    """Not a KeyboardInterrupt, which Lightning would turn into an exit."""


def listen() -> None:
    """Take over both signals. Lightning's SIGTERM handler exits with 0, and can deadlock several devices."""
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, _handle)


@contextmanager
def deferred() -> Iterator[None]:
    """Inside this a signal only sets `stop_requested`. Outside, it also raises Interrupted."""
    _deferred.set()
    try:
        yield
    finally:
        _deferred.clear()


def _handle(*_: object) -> None:
    if stop_requested.is_set():  # a terminal and a parent process may both send one
        return
    stop_requested.set()
    # If saving hangs, a later Ctrl-C must still end the process.
    signal.signal(signal.SIGINT, partial(_exit_after, time.monotonic() + INSISTENCE_SECONDS))
    launcher_workers = multiprocessing.active_children()
    for worker in launcher_workers:
        worker.terminate()  # sends SIGTERM, and they save their own jobs
    if not launcher_workers and not _deferred.is_set():
        raise Interrupted


def _exit_after(moment: float, *_: object) -> None:
    if time.monotonic() > moment:
        os._exit(128 + signal.SIGINT)
