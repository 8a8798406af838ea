"""How many devices a job gets, and the Trainer's arguments that say so."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from skipnorm import devices
from skipnorm.config import Settings, TrainerSettings
from skipnorm.data.tokenizer import LEARNED
from skipnorm.errors import UserError
from skipnorm.launch import cluster


def local_devices(trainer: TrainerSettings) -> int:
    """How many devices the job uses on each node."""
    on_cuda = devices.accelerator(trainer.accelerator) == "cuda"
    present = torch.cuda.device_count() if on_cuda else 1
    if trainer.devices in ("auto", -1):
        return present
    indices = trainer.devices if isinstance(trainer.devices, list) else range(int(trainer.devices))
    if not indices or (on_cuda and max(indices) >= present) or (isinstance(trainer.devices, list) and not on_cuda):
        raise UserError(f"trainer.devices={trainer.devices} does not fit this machine. Give a smaller number.")
    return len(indices)


def check_hardware(settings: Settings) -> None:
    """Apart from the other checks, because a sweep's jobs may run on another machine than the one that plans them."""
    trainer = settings.trainer
    device_type = devices.accelerator(trainer.accelerator)
    devices.precision(settings, device_type)
    per_node = local_devices(trainer)
    if cluster.is_rank():
        _check_ranks(trainer, device_type, per_node)
        ranks = cluster.world_size()
    else:
        cluster.require_meeting_point(trainer.num_nodes)
        ranks = per_node * trainer.num_nodes
    if trainer.strategy != "auto" and device_type == "cpu" and ranks == 1:
        cause = "finds no GPU that it can use" if trainer.accelerator == "auto" else "was told to use the CPU"
        raise UserError(
            f"trainer={trainer.strategy} comes to one CPU process, as torch {torch.__version__} {cause}. "
            "Check the driver with nvidia-smi, or give trainer.accelerator=cpu trainer.devices=2, or trainer=cpu."
        )
    learned = settings.data.tokenizer in LEARNED
    devices.require_memory(settings, device_type, settings.data.vocabulary if learned else 0, ranks=ranks)


def _check_ranks(trainer: TrainerSettings, device_type: str, asked: int) -> None:
    started = cluster.ranks_per_node()
    if trainer.devices not in ("auto", -1) and asked != started:
        raise UserError(
            f"trainer.devices is {asked}, but {started} ranks were started on each node. "
            "Use trainer=ddp or trainer=fsdp, and leave trainer.devices out."
        )
    if device_type == "cuda" and started > asked:
        fix = "Give srun --gpus-per-node={0}, and not --gpus-per-task" if cluster.under_slurm() else "Start fewer"
        raise UserError(
            f"{started} ranks were started on each node, and each sees {asked} GPUs. {fix.format(started)}."
        )


def idle_gpus(settings: Settings) -> list[str]:
    """A note, if whoever started the ranks started fewer than there are GPUs."""
    trainer = settings.trainer
    if (
        not cluster.is_rank()
        or trainer.devices not in ("auto", -1)
        or devices.accelerator(trainer.accelerator) != "cuda"
    ):
        return []
    present, flag = local_devices(trainer), "--ntasks-per-node" if cluster.under_slurm() else "--nproc-per-node"
    idle = present - cluster.ranks_per_node()
    return [f"{idle} of each node's {present} GPUs are idle: set {flag}={present}"] if idle > 0 else []


def trainer_arguments(settings: Settings, precision: str | None) -> dict[str, Any]:
    """`precision` is the one that a resumed run began with, which `auto` then stands for."""
    from lightning.fabric.plugins.environments import LightningEnvironment, TorchElasticEnvironment
    from lightning.pytorch.strategies import ModelParallelStrategy

    asked = settings.trainer
    device_type = devices.accelerator(asked.accelerator)
    arguments: dict[str, Any] = {
        "accelerator": device_type,
        "precision": precision or devices.precision(settings, device_type),
        "devices": asked.devices,
        "plugins": [LightningEnvironment()],  # named, so that Lightning does not act on SLURM's variables itself
    }
    if not dist.is_initialized():
        return arguments
    ranks, per_node = dist.get_world_size(), cluster.ranks_per_node()
    sharded = ModelParallelStrategy(ranks, tensor_parallel_size=1, save_distributed_checkpoint=False)
    return arguments | {
        "devices": asked.devices if isinstance(asked.devices, list) else per_node,
        "num_nodes": ranks // per_node,
        "plugins": [TorchElasticEnvironment()],
        "strategy": sharded if asked.strategy == "fsdp" else "ddp",
    }


@contextmanager
def denormals_flushed() -> Iterator[None]:
    """Vanishing gradients reach denormal floats, which slow many CPUs down. Diagnostics flag norms that small.

    Threads inherit the setting when they start, so enter this before torch's first parallel operation.
    """
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
