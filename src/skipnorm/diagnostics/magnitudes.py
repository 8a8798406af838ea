"""Euclidean norms that stay true where the squares of the values would underflow or overflow."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor


def underflow_level(dtype: torch.dtype) -> float:
    """Below this a norm is not to be trusted, because many of the values behind it were rounded to zero."""
    return 1e4 * torch.finfo(torch.float64 if dtype == torch.float64 else torch.float32).tiny


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor's stored values. For a sharded tensor this is a collective: every rank must call it."""
    tensor = tensor.detach()
    if hasattr(tensor, "full_tensor"):
        return tensor.full_tensor()
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def precise(tensor: Tensor) -> Tensor:
    return (tensor.cpu() if tensor.is_mps else tensor).double()  # MPS has no float64


def peak(tensor: Tensor) -> Tensor:
    return tensor.abs().amax() if tensor.numel() else tensor.new_zeros(())


def true_norm(tensor: Tensor) -> Tensor:
    """‖tensor‖, as a float64 scalar that stays on the device."""
    values = whole(tensor)
    if values.dtype != torch.float64:
        return torch.linalg.vector_norm(precise(values.abs() if values.is_complex() else values))
    scale = peak(values).nan_to_num(1, 1).clamp(min=torch.finfo(values.dtype).tiny)
    return torch.linalg.vector_norm(values / scale) * scale


def to_host(scalars: Sequence[Tensor]) -> np.ndarray:
    """Many scalars in one copy."""
    return torch.stack([scalar.to(scalars[0].device) for scalar in scalars]).cpu().numpy() if scalars else np.zeros(0)


def joint_norm(tensors: Iterable[Tensor]) -> Tensor:
    """The norm of several tensors taken as one vector."""
    norms = [true_norm(tensor) for tensor in tensors]
    return true_norm(torch.stack(norms)) if norms else torch.zeros((), dtype=torch.float64)
