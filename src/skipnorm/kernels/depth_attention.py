"""Attention over the outputs of earlier sublayers, for each token. It keeps no tensor but those outputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numba import carray
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from skipnorm.kernels.launch import has_kernels, launch, parts_for, share
from skipnorm.kernels.matrices import LOG2_E, dot, softmax, softmax_backward, zeros
from skipnorm.kernels.vectors import LANES, Array, inverse_root, load, pointer, splat, store


def attend_over_depth(query: Tensor, sources: Sequence[Tensor], eps: float) -> Tensor:
    """Σᵢ softmaxᵢ(query·RMSNorm(sourcesᵢ))·sourcesᵢ, with each source tokens × width."""
    if has_kernels(query, *sources) and {source.shape for source in sources} == {(len(sources[0]), *query.shape)}:
        return _DepthAttention.apply(float(eps), *(each.contiguous() for each in (query, *sources)))

    def attend(query: Tensor, *sources: Tensor) -> Tensor:
        stacked = torch.stack(sources)
        scores = (F.rms_norm(stacked, query.shape, eps=eps) * query).sum(2, keepdim=True)
        return (scores.softmax(0) * stacked).sum(0)

    return checkpoint(attend, query, *sources, use_reentrant=False, preserve_rng_state=False)


def _addresses(tensors: Sequence[Tensor]) -> Tensor:
    return torch.from_numpy(np.array([tensor.data_ptr() for tensor in tensors], np.int64))


class _DepthAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, eps: float, query: Tensor, *sources: Tensor) -> Tensor:
        output = torch.empty_like(sources[0])
        table = query.new_zeros(-(-len(output) // LANES), 3, len(sources), LANES)  # softmax, scores and 1/RMS
        launch(_forward, parts_for(len(output)), output, table, query[None], _addresses(sources), eps)
        ctx.save_for_backward(table, query, *sources)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        table, query, *sources = ctx.saved_tensors
        gradient = gradient.contiguous()
        d_query = query.new_zeros(parts_for(len(gradient)), len(query))
        d_sources = [torch.empty_like(source) for source in sources]
        launch(
            _backward, len(d_query), d_query, _addresses(d_sources), gradient, table, query[None], _addresses(sources)
        )
        return None, d_query.sum(0), *d_sources


def _forward(part: int, parts: int, out: Array, table: Array, query: Array, sources: Array, eps: float) -> None:
    for block in share(len(table), part, parts, 1):
        rows = slice(block * LANES, (block + 1) * LANES)
        weights, scores, scales = table[block, 0], table[block, 1], table[block, 2]
        for i in range(len(sources)):
            x = carray(pointer(sources[i]), out.shape)[rows]
            for t in range(len(x)):
                scales[i, t], scores[i, t] = dot(x, t, x, t), dot(x, t, query, 0)
            store(scales, i, 0, inverse_root(load(scales, i, 0) / x.shape[1] + eps))
            store(scores, i, 0, load(scores, i, 0) * load(scales, i, 0))
            store(weights, i, 0, load(scores, i, 0) * LOG2_E)
        softmax(weights)
        for i in range(len(sources)):
            x, sums = carray(pointer(sources[i]), out.shape)[rows], out[rows]
            for j in range(0, x.shape[1], LANES):
                for t in range(len(x)):
                    store(sums, t, j, load(x, t, j) * weights[i, t] + (load(sums, t, j) if i else splat(0)))


def _backward(
    part: int, parts: int, d_query: Array, d_sources: Array, d: Array, table: Array, query: Array, sources: Array
) -> None:
    d_scores = zeros(len(sources), LANES)
    for block in share(len(table), part, parts, 1):
        rows = slice(block * LANES, (block + 1) * LANES)
        weights, scores, scales = table[block, 0], table[block, 1], table[block, 2]
        d_out = d[rows]
        for i in range(len(sources)):
            x = carray(pointer(sources[i]), d.shape)[rows]
            for t in range(len(x)):
                d_scores[i, t] = dot(x, t, d_out, t)
        softmax_backward(d_scores, weights)
        for i in range(len(sources)):
            x, d_x = carray(pointer(sources[i]), d.shape)[rows], carray(pointer(d_sources[i]), d.shape)[rows]
            for j in range(0, x.shape[1], LANES):
                sums = load(d_query, part, j)
                for t in range(len(x)):
                    key = load(x, t, j) * scales[i, t]
                    d_key = load(query, 0, j) - key * (scores[i, t] * np.float32(1 / x.shape[1]))
                    store(d_x, t, j, load(d_out, t, j) * weights[i, t] + d_key * (d_scores[i, t] * scales[i, t]))
                    sums += key * d_scores[i, t]
                store(d_query, part, j, sums)
