"""Keep a large CPU job's memory near what its tensors need. This concerns Linux with glibc only.

Packed batches differ in size, so one step's freed tensors leave holes in the heap that the next step's do not fit.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

LARGE_JOB = 2**26  # tokens × width × depth in a batch: about 3 GB of activations
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_MB = 2**20


def prefer_huge_pages() -> None:
    """They make fresh memory cheap to touch. torch reads this once, so call it before the first tensor."""
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


@contextmanager
def unfragmented(stream_elements: float) -> Iterator[None]:
    """In a large job, give each large tensor pages of its own, which go back to the system when it is freed."""
    if stream_elements < LARGE_JOB or platform.libc_ver()[0] != "glibc":
        yield
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, 2 * _MB)
    try:
        yield
    finally:  # where glibc would have settled by itself, for the sweep's next job
        mallopt(_M_MMAP_THRESHOLD, 32 * _MB)
        mallopt(_M_TRIM_THRESHOLD, 64 * _MB)
