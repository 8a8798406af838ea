"""Make the heavy imports cheaper."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quick_imports() -> Iterator[None]:
    """torch and Lightning create a million objects that never die. Spare the collector from walking over them."""
    before = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > before + 100:
            gc.freeze()
        gc.enable()
