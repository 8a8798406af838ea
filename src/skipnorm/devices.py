"""What `auto` means on this machine, whether a job fits it, and a description of it for the record."""

import platform
import subprocess
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import torch

from skipnorm.config import Settings
from skipnorm.errors import UserError

LIBRARIES = ("skipnorm", "torch", "lightning", "hydra-core", "torchmetrics", "datasets", "tokenizers", "numpy", "numba")
CPU_BF16 = ("avx512_bf16", "amx_bf16")
CPU_FP32_WIDTH = 256  # up to this width, a CPU's fp32 kernels are at least as fast as its bf16 products
_SHORT_PRECISIONS = {"32": "32-true", "64": "64-true", "bf16": "bf16-mixed", "16": "16-mixed"}


def accelerator(asked: str) -> str:
    """`auto` does not pick Apple's MPS, on which this code has never been run."""
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    for name in {"auto": ["cuda", "cpu"], "gpu": ["cuda", "mps"]}.get(asked, [asked]):
        if available[name]:
            return name
    raise UserError(f"trainer.accelerator={asked}, but torch finds no such device here. Use trainer.accelerator=cpu.")


def precision(settings: Settings, device_type: str) -> str:
    """`auto` is bf16 only where the hardware computes in it. Emulated, it is many times slower than fp32."""
    asked = settings.trainer.precision
    if asked == "auto":
        pays = has_bf16(device_type) and (device_type == "cuda" or settings.model.width > CPU_FP32_WIDTH)
        return "bf16-mixed" if pays else "32-true"
    chosen = _SHORT_PRECISIONS.get(asked, asked)
    if chosen == "16-mixed" and device_type == "cpu":
        raise UserError(f"trainer.precision={asked} needs a GPU. On a CPU, use bf16-mixed or 32.")
    return chosen


def has_bf16(device_type: str) -> bool:
    if device_type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device_type == "cpu" and any(torch.cpu.get_capabilities().get(name) for name in CPU_BF16)


def require_memory(settings: Settings, device_type: str, vocabulary: int, tokens: int = 0, ranks: int = 1) -> None:
    """Refuse a job that cannot fit. `tokens` are those of one batch. The estimate errs on the low side."""
    model, hidden = settings.model, settings.model.ffn_ratio * settings.model.width
    blocks = model.depth * model.width * (4 * model.width + 2 * hidden)
    tables = vocabulary * model.width + (model.ngrams > 1) * model.ngram_buckets * 16
    # A trained weight comes with its gradient and at least one number of the optimiser's.
    weights = 4 * (blocks * (1 if model.frozen else 3) + tables * 3)
    kept = model.width if model.recompute else 5 * model.width + hidden  # for each token, in each block
    activations = tokens / ranks * model.depth * kept * (2 if "16" in precision(settings, device_type) else 4)
    needed = activations + weights / (ranks if settings.trainer.strategy == "fsdp" else 1)
    if needed > (present := _memory(device_type)):
        if activations > weights:
            fix = "Lower model.depth or data.batch_size" + ("" if model.recompute else ", or set model.recompute=true")
        else:
            fix = "Lower data.vocabulary" if tables > blocks else "Lower model.width or model.depth"
        raise UserError(f"This job needs at least {needed / 1e9:,.1f} GB, and there are {present / 1e9:.1f} GB. {fix}.")


def _memory(device_type: str) -> int:
    if device_type == "cuda":
        return torch.cuda.get_device_properties(0).total_memory
    limits = [psutil.virtual_memory().total]
    with suppress(OSError, ValueError):  # a container's limit, if there is one
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    with suppress(AttributeError):  # `ulimit -v`, on systems that have it
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    return min(limit for limit in limits if limit > 0)


def describe(device_type: str) -> dict[str, Any]:
    name = torch.cuda.get_device_name() if device_type == "cuda" else torch.cpu.get_capabilities().get("cpu_name")
    return {"accelerator": device_type, "device": name, "threads": torch.get_num_threads()}


def versions() -> dict[str, Any]:
    return {"python": platform.python_version(), **{name: version(name) for name in LIBRARIES}, "commit": _commit()}


def _commit() -> str | None:
    checkout = Path(__file__).parents[2]
    if not (checkout / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=checkout, capture_output=True, text=True).stdout.strip() or None
    except FileNotFoundError:
        return None
