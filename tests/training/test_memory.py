import platform
import subprocess
import sys

import pytest

from skipnorm.training.memory import LARGE_JOB

# In a process of its own, because the allocator's settings and heap are global.
FREE_EVERY_OTHER_TENSOR = """
import sys, psutil, torch
from skipnorm.training.memory import unfragmented

def megabytes_returned():
    tensors = [torch.ones(2**20) for _ in range(50)]
    before = psutil.Process().memory_info().rss
    del tensors[::2]
    return (before - psutil.Process().memory_info().rss) // 2**20

torch.ones(2**22)  # once a large tensor has been freed, glibc serves smaller ones from the heap
with unfragmented(float(sys.argv[1])):
    print(megabytes_returned())
print(megabytes_returned())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize(("size", "returned"), [(LARGE_JOB, 100), (LARGE_JOB - 1, 0)])
def test_freed_tensors_go_back_to_the_system_only_during_a_large_job(size, returned):
    output = subprocess.check_output([sys.executable, "-c", FREE_EVERY_OTHER_TENSOR, str(size)], text=True)
    assert [int(line) for line in output.split()] == pytest.approx([returned, 0], abs=12)
