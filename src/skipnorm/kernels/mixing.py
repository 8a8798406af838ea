"""The steps of hyper-connections that plain torch makes several times slower than they need be.

What is small for each token is held with the tokens last, so that operations on it run along memory.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from skipnorm.kernels.launch import differentiable, has_kernels, parts_for, share
from skipnorm.kernels.matrices import dot, zeros
from skipnorm.kernels.vectors import LANES, Array, Vector, inline, leaf, load, splat, store


def mix_streams(matrices: Tensor, streams: Tensor) -> Tensor:
    """A tiny matrix product for each token: m × n × tokens by tokens × n × width."""
    if has_kernels(matrices, streams) and matrices.shape[1:] == streams.shape[1::-1]:
        tokens, _, width = streams.shape
        return _mix(parts_for(tokens), [(tokens, len(matrices), width)], [matrices, streams])
    matrices = matrices.permute(2, 0, 1)
    # On CUDA, an outer product by bmm needs Triton, and so a C compiler.
    return (matrices[..., None] * streams[:, None]).sum(2) if 1 in matrices.shape[1:] else matrices @ streams


def normed_projection(rows: Tensor, weight: Tensor, eps: float) -> Tensor:
    """weight·RMSNorm(rows)ᵀ with no gain, for a weight with few outputs. The normalised rows are never formed."""
    if has_kernels(rows, weight):
        return _NormedProjection.apply(rows, weight, eps)
    return weight @ rows.T * (rows.square().mean(1) + eps).rsqrt()


def sinkhorn(matrices: Tensor, rounds: int) -> Tensor:
    """Normalise the columns and then the rows of positive matrices, n × n × tokens, `rounds` times."""
    if has_kernels(matrices):
        cells = matrices.flatten(0, 1)
        return _sinkhorn(parts_for(cells.shape[1]), [cells.shape], [cells], len(matrices), 2 * rounds).view(
            matrices.shape
        )
    for dimension in (0, 1) * rounds:
        matrices = matrices / matrices.sum(dimension, keepdim=True)
    return matrices


class _NormedProjection(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, eps: float) -> Tensor:
        inverse_rms = (torch.linalg.vector_norm(rows, dim=1).square() / rows.shape[1] + eps).rsqrt()
        output = (weight @ rows.T).mul_(inverse_rms)
        ctx.save_for_backward(rows, weight, inverse_rms, output)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        rows, weight, inverse_rms, output = ctx.saved_tensors
        scaled = gradient * inverse_rms
        through_rms = (scaled * output).sum(0) * inverse_rms / rows.shape[1]
        return (scaled.T @ weight).addcmul_(rows, through_rms[:, None], value=-1), scaled @ rows, None


@inline
def _tiny_product(out: Array, a: Array, b: Array) -> None:
    for j in range(0, b.shape[1], LANES):
        for i in range(len(a)):
            sums = splat(0)
            for k in range(len(b)):
                sums += load(b, k, j) * a[i, k]
            store(out, i, j, sums)


def _mix_forward(part: int, parts: int, out: Array, matrices: Array, x: Array) -> None:
    for token in share(len(x), part, parts, 1):
        _tiny_product(out[token], matrices[:, :, token], x[token])


def _mix_backward(part: int, parts: int, d_matrices: Array, d_x: Array, d: Array, matrices: Array, x: Array) -> None:
    for token in share(len(x), part, parts, 1):
        d_matrix, d_out, streams = d_matrices[:, :, token], d[token], x[token]
        _tiny_product(d_x[token], matrices[:, :, token].T, d_out)
        for i in range(len(d_out)):
            for k in range(len(streams)):
                d_matrix[i, k] = dot(d_out, i, streams, k)


@inline
def _line(history: Array, step: int, line: int, n: int) -> tuple[range, Vector]:
    """The cells of a column, at even steps, or of a row, and 1 / their sum."""
    cells, sums = range(line * n, line * n + n, 1) if step % 2 else range(line, n * n, n), splat(0)
    for cell in cells:
        sums += load(history, step * n * n + cell, 0)
    return cells, splat(1) / sums


@leaf
def _normalise(history: Array, matrices: Array, token: int, n: int, steps: int) -> None:
    """The matrices of LANES tokens, before the first step and after each."""
    for cell in range(n * n):
        store(history, cell, 0, load(matrices, cell, token))
    for step in range(steps):
        for line in range(n):
            cells, factor = _line(history, step, line, n)
            for cell in cells:
                store(history, (step + 1) * n * n + cell, 0, load(history, step * n * n + cell, 0) * factor)


def _sinkhorn_forward(part: int, parts: int, out: Array, matrices: Array, n: int, steps: int) -> None:
    history = zeros((steps + 1) * n * n, LANES)
    for token in share(out.shape[1], part, parts, LANES):
        _normalise(history, matrices, token, n, steps)
        for cell in range(n * n):
            store(out, cell, token, load(history, steps * n * n + cell, 0))


def _sinkhorn_backward(part: int, parts: int, d_in: Array, d: Array, matrices: Array, n: int, steps: int) -> None:
    history = zeros((steps + 1) * n * n, LANES)
    for token in share(d.shape[1], part, parts, LANES):
        _normalise(history, matrices, token, n, steps)
        for cell in range(n * n):
            store(d_in, cell, token, load(d, cell, token))
        for step in range(steps - 1, -1, -1):
            for line in range(n):
                (cells, factor), mean = _line(history, step, line, n), splat(0)
                for cell in cells:
                    mean += load(d_in, cell, token) * load(history, (step + 1) * n * n + cell, 0)
                for cell in cells:
                    store(d_in, cell, token, (load(d_in, cell, token) - mean) * factor)


_mix = differentiable(_mix_forward, _mix_backward)
_sinkhorn = differentiable(_sinkhorn_forward, _sinkhorn_backward)
