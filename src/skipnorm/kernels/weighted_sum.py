"""A weighted sum of many tensors that never stacks them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def weighted_sum(weights: Tensor, sources: Sequence[Tensor]) -> Tensor:
    """Σᵢ weightsᵢ·sourcesᵢ. Each source is tokens × width; the weights are sources × tokens, or sources × 1."""
    return _WeightedSum.apply(weights, *(source.to(weights.dtype) for source in sources))


class _WeightedSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, *sources: Tensor) -> Tensor:
        ctx.save_for_backward(weights, *sources)
        total = torch.zeros_like(sources[0])
        for weight, source in zip(weights[:, :, None], sources, strict=True):
            total.addcmul_(source, weight)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        weights, *sources = ctx.saved_tensors
        d_weights = torch.stack([torch.linalg.vecdot(gradient, source) for source in sources])
        return d_weights.sum_to_size(weights.shape), *(gradient * weight for weight in weights[:, :, None])
