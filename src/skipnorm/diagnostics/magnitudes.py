"""Euclidean norms that stay true where the squares of the values would underflow or overflow."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

PIECE = 2**17  # values whose float64 copy stays in a CPU's cache


def underflow_level(dtype: torch.dtype) -> float:
    """Below this a norm is not to be trusted, because many of the values behind it were rounded to zero."""
    return 1e4 * torch.finfo(torch.float64 if dtype == torch.float64 else torch.float32).tiny


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor's stored values. For a sharded tensor this is a collective: every rank must call it."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    if hasattr(tensor, "full_tensor"):
        return tensor.full_tensor()
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def precise(tensor: Tensor) -> Tensor:
    return (tensor.cpu() if tensor.is_mps else tensor).double()  # MPS has no float64


def true_norm(tensor: Tensor) -> Tensor:
    """‖tensor‖, as a float64 scalar that stays on the device."""
    values = whole(tensor)
    if values.is_complex():
        values = values.abs()
    if values.dtype == torch.float64 and values.numel():
        scale = values.abs().amax().nan_to_num(1, 1).clamp(min=torch.finfo(values.dtype).tiny)
        return torch.linalg.vector_norm(values / scale) * scale
    if values.is_cpu and values.numel() > PIECE:
        return torch.linalg.vector_norm(torch.stack([true_norm(piece) for piece in values.flatten().split(PIECE)]))
    return torch.linalg.vector_norm(precise(values))


def true_norms(tensors: Sequence[Tensor]) -> list[float]:
    """The norm of each tensor. Small ones are measured together, because there each call costs more than its sums."""
    together = [
        index
        for index, x in enumerate(tensors)
        if type(x) is Tensor and x.dtype == torch.float32 and not x.is_sparse and x.numel() <= PIECE // 8
        if x.device == tensors[0].device
    ]
    alone = sorted(set(range(len(tensors))) - set(together))
    parts = [true_norm(tensors[index]) for index in alone]
    if together:
        squares = precise(torch.cat([tensors[index].flatten() for index in together]).detach()).square_()
        lengths = torch.tensor([tensors[index].numel() for index in together], device=squares.device)
        parts.append(torch.segment_reduce(squares, "sum", lengths=lengths, unsafe=True, initial=0).sqrt())
    return to_host(parts)[np.argsort(alone + together)].tolist() if parts else []


def to_host(parts: Sequence[Tensor]) -> np.ndarray:
    """Many scalars and vectors, end to end, in one copy."""
    return torch.cat([part.to(parts[0].device).flatten() for part in parts]).cpu().numpy() if parts else np.zeros(0)
