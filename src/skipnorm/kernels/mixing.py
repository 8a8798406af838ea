"""The two steps of hyper-connections that autograd would make several times slower than they need be."""

from typing import Any

import torch
from torch import Tensor


def normed_projection(rows: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMSNorm(rows)·weightᵀ with no gain, for a weight with few outputs. The normalised rows are never formed."""
    return _NormedProjection.apply(rows, weight, eps)


def sinkhorn(matrices: Tensor, rounds: int) -> Tensor:
    """Normalise the columns and then the rows of positive matrices, n × n × tokens, `rounds` times."""
    return _Sinkhorn.apply(matrices, rounds)


class _NormedProjection(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, eps: float) -> Tensor:
        inverse_rms = (torch.linalg.vector_norm(rows, dim=1, keepdim=True).square() / rows.shape[1] + eps).rsqrt()
        output = (rows @ weight.T).mul_(inverse_rms)
        ctx.save_for_backward(rows, weight, inverse_rms, output)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        rows, weight, inverse_rms, output = ctx.saved_tensors
        scaled = gradient * inverse_rms
        through_rms = (scaled * output).sum(1, keepdim=True) * inverse_rms / rows.shape[1]
        return (scaled @ weight).addcmul_(rows, through_rms, value=-1), scaled.T @ rows, None


class _Sinkhorn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrices: Tensor, rounds: int) -> Tensor:
        matrices, steps = matrices.contiguous(), []  # tokens last, so that the many small sums run along memory
        for dimension in (0, 1) * rounds:
            factors = matrices.sum(dimension, keepdim=True).reciprocal_()
            matrices = matrices * factors
            steps += [matrices, factors]
        ctx.save_for_backward(*steps)
        return matrices

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        steps, gradient = ctx.saved_tensors, gradient.clone(memory_format=torch.contiguous_format)
        for step, (normalised, factors) in reversed(list(enumerate(zip(steps[::2], steps[1::2], strict=True)))):
            gradient.sub_((gradient * normalised).sum(step % 2, keepdim=True)).mul_(factors)
        return gradient, None
