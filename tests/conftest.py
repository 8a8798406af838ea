import os

os.environ["OMP_NUM_THREADS"] = "1"  # tests run side by side, and the commands that they start inherit this
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.pop("SKIPNORM_IMDB", None)

import gc

import pytest
import torch
from hypothesis import settings
from tensorboard.summary.writer import event_file_writer

from skipnorm.launch import signals

# Event files of one second are ordered by this counter, as text. Tiny runs must not meet its step from 99 to 100.
event_file_writer._global_uid = event_file_writer.AtomicCounter(10**6)
settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _private_caches(tmp_path_factory):
    os.environ["SKIPNORM_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["HF_DATASETS_CACHE"] = str(tmp_path_factory.mktemp("datasets"))


@pytest.fixture(autouse=True)
def _quick_collections():
    """Each job ends with a collection, which need not walk over all that has been imported and compiled so far."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _clean_process():
    torch.manual_seed(0)
    with signals.borrowed():
        yield
