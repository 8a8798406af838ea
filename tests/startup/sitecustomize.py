"""Python runs this first in each process that a test starts. Collecting garbage would take a fifth of their time."""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
