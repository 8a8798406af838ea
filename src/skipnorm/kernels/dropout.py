"""Dropout with cheap random numbers."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

LEVELS = 2**16


def dropout(x: Tensor, rate: float) -> Tensor:
    """Zero each element with probability `rate` (to within 2⁻¹⁷), and scale the rest to keep the mean."""
    if rate == 0:
        return x
    if not x.is_cpu or torch.compiler.is_compiling():
        return F.dropout(x, rate)
    return (x * dropout_mask(x, rate)).to(x.dtype)


def dropout_mask(x: Tensor, rate: float) -> Tensor:
    """torch draws a number for each element, on one thread. Here one 64-bit draw serves four."""
    seed = int(torch.randint(2**62, ()))  # so torch.manual_seed still decides the mask
    draws = np.random.SFC64(seed).random_raw(-(-x.numel() // 4)).view(np.uint16)[: x.numel()]
    dropped = min(round(rate * LEVELS), LEVELS - 1)
    mask: np.ndarray = (draws >= dropped).view(np.uint8).astype(np.float64 if x.dtype == torch.float64 else np.float32)
    mask *= LEVELS / (LEVELS - dropped)
    return torch.from_numpy(mask.reshape(x.shape))
