"""What several test files need."""

import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
import time
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import psutil
import pytest
import torch
from hydra import compose
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from skipnorm import TextDataModule, TextModule
from skipnorm.callbacks.depth_profiles import DepthProfiles
from skipnorm.cli import train as train_command
from skipnorm.components import CONF
from skipnorm.compose import own_hydra
from skipnorm.launch.configs import settings_from
from skipnorm.launch.job import run_job
from skipnorm.runs import RunFolder

ROOT = Path(__file__).parents[1]
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["skipnorm.recipe", "skipnorm.cli.train", "torch._dynamo", "pytest"])
FRESH = {"python": (sys.executable,)}  # makes `run` start an interpreter, as a user does
NO_KERNELS = "trainer.precision=64"  # for a copy of the package, which would compile them again
TINY = [
    "data=synthetic",
    "trainer.accelerator=cpu",
    "trainer.precision=32",
    "trainer.enable_progress_bar=false",
    "model.depth=2",
    "model.width=16",
    "model.heads=2",
    "model.ngram_buckets=64",
    "data.train_size=100",
    "data.val_size=40",
    "data.test_size=101",
    "trainer.max_steps=4",
    "trainer.val_check_interval=100",
    "optim.warmup_steps=2",
]
LM = [*TINY, "task=lm", "data.vocabulary=300", "data.max_length=16", "data.batch_size=8"]
HOPS = [*TINY[1:], "task=hops", "task.hops=2", "data.max_length=12"]


def choices(group):
    return sorted(file.stem for file in (CONF / group).glob("*.yaml"))


def configure(*overrides, base=TINY):
    config = _composed(*base, *overrides)
    return settings_from(config, config.hydra)


@cache
def _composed(*overrides):
    with own_hydra():
        return compose("train", list(overrides), return_hydra_config=True)


def train(path, *overrides, base=TINY, figure=False):
    """A job in this process. Returns its result and its folder."""
    folder = RunFolder(path)
    with nullcontext() if figure else patch.object(DepthProfiles, "draw"):  # drawing takes longer than a tiny run
        result = run_job(configure(*overrides, base=base), folder)
    assert result.status != "failed", folder.log.read_text() if folder.log.exists() else result.error
    return result, folder


def untrained(*overrides, base=TINY):
    """The module and the data that a job with these overrides starts from."""
    settings = configure(*overrides, base=base)
    module, data = TextModule(settings=settings), TextDataModule(settings=settings)
    module.build(data)
    return module, data


def refusal(monkeypatch, capsys, *arguments):
    """The one line with which the train command turns these arguments down."""
    monkeypatch.setattr(sys, "argv", ["train.py", *map(str, arguments)])
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        train_command.main()
    assert stop.value.code not in (0, None)
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 1, lines
    return lines[0]


def command(*arguments):
    """The train command, in this process."""
    with patch.object(sys, "argv", ["train.py", *map(str, arguments)]), patch.object(DepthProfiles, "draw"):
        train_command.main()


def weights(checkpoint):
    return torch.load(checkpoint, "cpu", weights_only=True)["state_dict"]


def assert_same_weights(first, second):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)


def scalars(folder):
    """Every TensorBoard curve, as lists of (step, value)."""
    events = EventAccumulator(str(folder.path), size_guidance={"scalars": 0}).Reload()
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def start(name, *arguments, cwd, env=None, python=(sys.executable,), scripts=ROOT / "src", **options):
    """A command as a user would start it. Its processes can be found by `leftovers(cwd)`."""
    script = [*python, str(scripts / f"{name}.py"), *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(script, cwd=cwd, env=_environment(cwd, env), start_new_session=True, **pipes, **options)


def finish(process, status=0, stdin=None):
    try:
        stdout, stderr = process.communicate(stdin, timeout=200)
    finally:
        process.kill()
    assert process.returncode == status, stdout + stderr
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run(name, *arguments, status=0, cwd, env=None, **options):
    """As `start` and `finish`. With no further options it saves seconds, by forking after torch's import."""
    if options:
        return finish(start(name, *arguments, cwd=cwd, env=env, **options), status)
    script = [str(ROOT / "src" / f"{name}.py"), *map(str, arguments)]
    with TemporaryDirectory() as outputs:
        process = FORKS.Process(target=_as_script, args=(script, cwd, _environment(cwd, env), outputs))
        process.start()
        process.join(200)
        process.kill()
        stdout, stderr = (Path(outputs, stream).read_text() for stream in "12")
    assert process.exitcode == status, stdout + stderr
    return subprocess.CompletedProcess(script, status, stdout, stderr)


def _as_script(script, cwd, environment, outputs):
    for stream in (1, 2):
        os.dup2(os.open(f"{outputs}/{stream}", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv, sys.path[:0] = script, environment["PYTHONPATH"].split(os.pathsep)
    gc.freeze()
    runpy.run_path(script[0], run_name="__main__")


def _environment(cwd, more):
    paths = os.pathsep.join(map(str, (ROOT, ROOT / "tests" / "startup")))
    return {**os.environ, "PYTHONPATH": paths, "STARTED_IN": str(cwd), **(more or {})}


def leftovers(cwd):
    processes = psutil.process_iter(["environ"])
    return [process for process in processes if (process.info["environ"] or {}).get("STARTED_IN") == str(cwd)]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
