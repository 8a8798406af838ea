"""The steps of hyper-connections that plain torch makes several times slower than they need be."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def mix_streams(matrices: Tensor, streams: Tensor) -> Tensor:
    """A tiny matrix product for each token: tokens × m × n by tokens × n × width."""
    return _MixStreams.apply(matrices, streams) if streams.is_cpu else matrices @ streams


def normed_projection(rows: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMSNorm(rows)·weightᵀ with no gain, for a weight with few outputs. The normalised rows are never formed."""
    return _NormedProjection.apply(rows, weight, eps)


def sinkhorn(matrices: Tensor, rounds: int) -> Tensor:
    """Normalise the columns and then the rows of positive matrices, n × n × tokens, `rounds` times."""
    return _Sinkhorn.apply(matrices, rounds)


class _MixStreams(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrices: Tensor, streams: Tensor) -> Tensor:
        ctx.save_for_backward(matrices, streams)
        tokens, outputs, inputs = matrices.shape
        # Each output row is a weighted sum of a few rows. embedding_bag does just that, far faster than bmm.
        rows = torch.arange(tokens * inputs).view(tokens, 1, inputs).expand_as(matrices).flatten(0, 1)
        table, weights = streams.detach().flatten(0, 1), matrices.detach().flatten(0, 1).contiguous()
        return F.embedding_bag(rows, table, mode="sum", per_sample_weights=weights).unflatten(0, (tokens, outputs))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        matrices, streams = ctx.saved_tensors
        gradient = gradient.contiguous()
        return gradient @ streams.mT, mix_streams(matrices.mT, gradient)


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
