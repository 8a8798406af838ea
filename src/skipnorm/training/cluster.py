"""This process's place among a job's ranks. torchrun's variables describe it, whoever started the process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from skipnorm.errors import UserError


def is_rank() -> bool:
    """Whether torchrun, srun or skipnorm started this process as one of several."""
    return ("WORLD_SIZE" in os.environ and "RANK" in os.environ) or _is_slurm_task()


def is_leader() -> bool:
    """The one process, over all nodes, that owns the run folder."""
    rank = "SLURM_PROCID" if _is_slurm_task() else "RANK" if is_rank() else "NODE_RANK"
    return int(os.environ.get(rank, 0)) == 0


def ranks_per_node() -> int:
    if _is_slurm_task():
        return int(os.environ["SLURM_NTASKS"]) // int(os.environ["SLURM_NNODES"])
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def require_meeting_point(nodes: int) -> None:
    if nodes > 1 and (
        missing := [name for name in ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK") if name not in os.environ]
    ):
        raise UserError(f"trainer.num_nodes={nodes} needs {', '.join(missing)} set on each node, or torchrun or srun.")


def rank_variables(node: int, nodes: int, local_rank: int, per_node: int) -> dict[str, str]:
    variables = {
        "RANK": node * per_node + local_rank,
        "WORLD_SIZE": nodes * per_node,
        "GROUP_RANK": node,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": per_node,
    }
    return {name: str(value) for name, value in variables.items()}


@contextmanager
def joined(device_type: str, devices: Any) -> Iterator[None]:
    """Join the other ranks before Lightning would, so that they can first agree on the run folder."""
    import torch
    import torch.distributed as dist

    if _is_slurm_task():
        os.environ.update(_from_slurm())
    if device_type == "cuda":
        local_rank = int(os.environ["LOCAL_RANK"])
        torch.cuda.set_device(devices[local_rank] if isinstance(devices, list) else local_rank)
    dist.init_process_group("nccl" if device_type == "cuda" else "gloo")
    yield
    dist.destroy_process_group()


def from_leader(value: str) -> str:
    import torch.distributed as dist

    box = [value]
    dist.broadcast_object_list(box)
    return box[0]


def _is_slurm_task() -> bool:
    # Only srun sets the step's variables. A batch script's shell, which runs once, has the job's alone.
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "RANK" not in os.environ


def _from_slurm() -> dict[str, str]:
    from lightning.fabric.plugins.environments import SLURMEnvironment

    slurm = SLURMEnvironment(auto_requeue=False)
    nodes = int(os.environ["SLURM_NNODES"])
    variables = rank_variables(slurm.node_rank(), nodes, slurm.local_rank(), ranks_per_node())
    return variables | {"MASTER_ADDR": slurm.main_address, "MASTER_PORT": str(slurm.main_port)}
