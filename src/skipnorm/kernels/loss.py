"""Cross-entropy over a vocabulary. torch's makes three tensors of the logits' size where this makes one."""

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from skipnorm.kernels.launch import differentiable, has_kernels, parts_for, share
from skipnorm.kernels.matrices import LOG2_E
from skipnorm.kernels.vectors import LANES, Array, exp2, largest, load, maximum, splat, store, total


def cross_entropy(logits: Tensor, targets: Tensor, ignored: int) -> Tensor:
    """Σ −log softmax(logits)[target], over the rows whose target is not `ignored`."""
    if has_kernels(logits) and logits.shape[:-1] == targets.shape and logits.ndim == 2 and logits.shape[1] > 2 * LANES:
        given = targets.numpy()
        if given.dtype == np.int64 and ((given >= 0) & (given < logits.shape[1]) | (given == ignored)).all():
            return _losses(parts_for(len(given)), [given.shape] * 2, [logits], [], targets.contiguous(), ignored).sum()
    return F.cross_entropy(logits, targets, reduction="sum", ignore_index=ignored)


def _forward(part: int, parts: int, losses: Array, log_sums: Array, x: Array, targets: Array, ignored: int) -> None:
    for row in share(len(x), part, parts, 1):
        highest, sums = splat(-np.inf), splat(0)
        for j in range(0, x.shape[1], LANES):
            highest = maximum(load(x, row, j, beyond=-np.inf), highest)
        top = largest(highest)
        for j in range(0, x.shape[1], LANES):
            sums += exp2((load(x, row, j, beyond=-np.inf) - top) * LOG2_E)
        log_sums[row] = top + np.log(total(-0.0, sums))
        losses[row] = 0 if targets[row] == ignored else log_sums[row] - x[row, targets[row]]


def _backward(part: int, parts: int, d_x: Array, d: Array, log_sums: Array, x: Array, targets: Array, ignored: int) -> None:
    for row in share(len(x), part, parts, 1):
        weight = 0 if targets[row] == ignored else d[row]
        for j in range(0, x.shape[1], LANES):
            store(d_x, row, j, exp2((load(x, row, j) - log_sums[row]) * LOG2_E) * weight)
        if weight:
            d_x[row, targets[row]] -= weight


_losses = differentiable(_forward, _backward)
