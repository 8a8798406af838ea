"""Run a job in one process per device.

Lightning would start the whole command again for each device, and so replay a whole sweep. These workers get one
job's settings on standard input, and know nothing of Hydra.
"""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from joblib import cpu_count

from skipnorm.config import Settings
from skipnorm.launch import cluster, hardware, signals
from skipnorm.runs import Result, RunFolder

GRACE_SECONDS = 10  # for the others to end by themselves, once one worker has failed


def run_in_workers(settings: Settings, folder: RunFolder, precision: str) -> Result:
    per_node, nodes = hardware.local_devices(settings.trainer), settings.trainer.num_nodes
    shared = {"OMP_NUM_THREADS": str(max(1, cpu_count() // per_node)), **os.environ, **_meeting_point(nodes)}
    shared["PYTHONPATH"] = os.pathsep.join(sys.path)  # a user's own schemes must be importable there too
    signals.allow_interruption(False)
    with TemporaryDirectory() as scratch:
        reports = [RunFolder(Path(scratch, str(rank))) for rank in range(per_node)]
        workers = []
        try:
            for rank, report in enumerate(reports):
                place = cluster.rank_variables(int(os.environ.get("NODE_RANK", 0)), nodes, rank, per_node)
                job = {
                    "config": settings.plain(),
                    "folder": str(folder.path),
                    "precision": precision,
                    "report": str(report.path),
                }
                workers.append(_start(job, shared | place))
            first_to_fail = _supervise(workers)
        finally:
            for worker in workers:
                worker.kill()
                worker.communicate()
        result = reports[first_to_fail or 0].read_result()
    if signals.stop_requested.is_set() and not (result and result.status != "failed"):
        return Result("interrupted", settings.plain())
    died = f"A worker process died with status {workers[first_to_fail or 0].returncode}."
    return result or Result("failed", settings.plain(), error=died)


def _start(job: dict, environment: dict[str, str]) -> subprocess.Popen:
    command = [sys.executable, "-m", "skipnorm.launch.worker"]
    # In a session of its own, so that Ctrl-C reaches it once, through us.
    worker = subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, env=environment, start_new_session=True)
    assert worker.stdin is not None
    worker.stdin.write(json.dumps(job).encode() + b"\n")  # and left open: a worker ends when it closes
    return worker


def _supervise(workers: list[subprocess.Popen]) -> int | None:
    """Wait for the workers, passing on a request to stop. Returns the first to fail, if any does."""
    first_to_fail, deadline, told = None, float("inf"), False
    while True:
        statuses = [worker.poll() for worker in workers]
        if first_to_fail is None and any(statuses):
            first_to_fail = next(rank for rank, status in enumerate(statuses) if status)
            deadline = time.monotonic() + GRACE_SECONDS
        if None not in statuses or time.monotonic() > deadline:
            return first_to_fail
        if signals.stop_requested.is_set() and not told:
            told = True
            for worker in workers:
                with suppress(OSError):  # it has ended already
                    worker.stdin.write(b"!")  # type: ignore[union-attr]
        time.sleep(0.05)


def _meeting_point(nodes: int) -> dict[str, str]:
    if nodes > 1:
        return {}
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
