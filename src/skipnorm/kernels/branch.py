"""A whole branch as one operation: a norm if there is one, a linear layer, ReLU or attention, and a linear layer.

Each thread takes a piece of the batch through all of them while it lies in cache. In a small model the cost of
starting an operation rivals its arithmetic, and this starts one where torch would start a dozen.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from skipnorm.kernels.cpu_attention import attend, attend_backward, rotary_turns, workspace
from skipnorm.kernels.launch import differentiable, parts_for
from skipnorm.kernels.matrices import add, copy, cut, multiply, padded, transpose, zeros
from skipnorm.kernels.norms import measure, normalise, normalise_backward
from skipnorm.kernels.vectors import LANES, Array, inline, jit, leaf, load, store, where_positive
from skipnorm.packing import Layout

BLOCK = 96  # rows at a time


class Heads(NamedTuple):
    layout: Layout
    number: int
    causal: bool
    rotary_base: float | None


def branch(x: Tensor, weights: list[Tensor], eps: float, skip: bool, heads: Heads | None = None) -> Tensor:
    """W₂·f(W₁·N(x) + b₁) + b₂, plus x if `skip`. f is attention with these heads, or else ReLU.

    `weights` are W₁, b₁, W₂, b₂, and N's gain and bias. With an empty bias N is RMSNorm; with an empty gain, x itself.
    """
    rows, (outputs, inner) = x.shape[0], weights[2].shape
    parts, kept = parts_for(rows), padded(weights[0].shape[0]) + (padded(inner) if heads else 0)
    if heads:
        layout, count, causal, base = heads
        options = layout.offsets, rotary_turns(layout.longest, inner // count, base), count, causal
    else:
        options = _blocks(rows, parts), rotary_turns(0, 0, None), 0, False
    shapes = (rows, outputs), (rows * torch.is_grad_enabled(), kept), (rows, 2)
    return _branch(parts, shapes, [x], weights, *options, float(eps), skip)


@lru_cache(maxsize=4)
def _blocks(rows: int, parts: int) -> Tensor:
    """The offsets of equal pieces, equally many for each part."""
    return torch.from_numpy(np.linspace(0, rows, -(-rows // (BLOCK * parts)) * parts + 1, dtype=np.int32))


def _forward(
    part: int, parts: int, out: Array, kept: Array, moments: Array,
    x: Array, w1: Array, b1: Array, w2: Array, b2: Array, gain: Array, bias: Array,
    pieces: Array, turns: Array, heads: int, causal: int, eps: float, skip: int,
) -> None:  # fmt: skip
    mine, longest = _share(pieces, part, parts, heads)
    first, last, normed = zeros(w1.shape[1], len(w1)), zeros(w2.shape[1], len(w2)), zeros(longest, x.shape[1])
    spare = zeros(0 if len(kept) else longest, kept.shape[1])  # with no backward pass to come, nothing is kept
    work = workspace(longest if heads else 0, w2.shape[1] // max(heads, 1))
    transpose(first, w1)
    transpose(last, w2)
    for piece in mine:
        rows, n = slice(pieces[piece], pieces[piece + 1]), pieces[piece + 1] - pieces[piece]
        hidden, inner = _layers(kept[rows] if len(kept) else spare[:n], w1, w2, heads)
        if len(gain):
            measure(moments[rows], x[rows], len(bias) > 0, eps)
            normalise(normed, x[rows], moments[rows], gain, bias)
        _linear(hidden, normed[:n] if len(gain) else x[rows], first, b1[None])
        for head in range(heads):
            attend(inner, hidden, head, work, turns, causal)
        if not heads:
            _gate(hidden, hidden)
        _linear(out[rows], inner, last, b2[None])
        if skip:
            add(out[rows], x[rows])


def _backward(
    part: int, parts: int, d_x: Array, d_weights: Array, d: Array, kept: Array, moments: Array,
    x: Array, w1: Array, b1: Array, w2: Array, b2: Array, gain: Array, bias: Array,
    pieces: Array, turns: Array, heads: int, causal: int, eps: float, skip: int,
) -> None:  # fmt: skip
    mine, longest = _share(pieces, part, parts, heads)
    first, last, d_kept = zeros(*w1.shape), zeros(*w2.shape), zeros(longest, kept.shape[1])
    normed, d_normed = zeros(longest, x.shape[1]), zeros(longest, x.shape[1])
    work = workspace(longest if heads else 0, w2.shape[1] // max(heads, 1))
    copy(first, w1)
    copy(last, w2)
    d_w1, rest = cut(d_weights[part], *w1.shape)
    d_b1, rest = cut(rest, 1, len(b1))
    d_w2, rest = cut(rest, *w2.shape)
    d_b2, rest = cut(rest, 1, len(b2))
    d_gain, rest = cut(rest, 1, len(gain))
    for piece in mine:
        rows, n = slice(pieces[piece], pieces[piece + 1]), pieces[piece + 1] - pieces[piece]
        (hidden, inner), (d_hidden, d_inner) = _layers(kept[rows], w1, w2, heads), _layers(d_kept[:n], w1, w2, heads)
        _linear_backward(d_inner, d_w2, d_b2, d[rows], inner, last)
        for head in range(heads):
            attend_backward(d_hidden, d_inner, hidden, head, work, turns, causal)
        if not heads:
            _gate(d_hidden, hidden)
        if len(gain):
            normalise(normed, x[rows], moments[rows], gain, bias)
            _linear_backward(d_normed, d_w1, d_b1, d_hidden, normed[:n], first)
            normalise_backward(d_x[rows], d_gain, rest[None], d_normed, x[rows], moments[rows], gain)
        else:
            copy(normed, x[rows])
            _linear_backward(d_x[rows], d_w1, d_b1, d_hidden, normed[:n], first)
        if skip:
            add(d_x[rows], d[rows])


@jit
def _share(pieces: Array, part: int, parts: int, heads: int) -> tuple[range, int]:
    """A part's pieces, which lie side by side and cost about as much as any other's; and the longest one's rows."""
    total, before, first, end, longest = 0, 0, len(pieces), 0, 0
    for piece in range(len(pieces) - 1):
        total += _cost(pieces[piece + 1] - pieces[piece], heads)
    for piece in range(len(pieces) - 1):
        length = pieces[piece + 1] - pieces[piece]
        cost = _cost(length, heads)
        if length and (before + cost // 2) * parts // total == part:
            first, end, longest = min(first, piece), piece + 1, max(longest, length)
        before += cost
    return range(first, end), longest


@inline
def _cost(length: int, heads: int) -> int:
    return length * (length + 128 if heads else 1)  # the linear layers cost about as much as attending to 128 tokens


@inline
def _layers(rows: Array, w1: Array, w2: Array, heads: int) -> tuple[Array, Array]:
    """The first layer's output and the last one's input. They lie side by side, except that ReLU works in place."""
    return rows[:, : len(w1)], rows[:, padded(len(w1)) if heads else 0 :][:, : w2.shape[1]]


@leaf
def _linear(out: Array, x: Array, transposed: Array, bias: Array) -> None:
    for top in range(0, len(x), BLOCK):
        multiply(out[top : top + BLOCK], x[top : top + BLOCK], transposed, bias)


@leaf
def _linear_backward(d_x: Array, d_weight: Array, d_bias: Array, d: Array, x: Array, weight: Array) -> None:
    for top in range(0, len(d), BLOCK):
        block = d[top : top + BLOCK]
        multiply(d_x[top : top + BLOCK], block, weight, d[:0])
        multiply(d_weight, block.T, x[top : top + BLOCK], d_weight)
        for j in range(0, d.shape[1], LANES):
            sums = load(d_bias, 0, j)
            for row in range(len(block)):
                sums += load(block, row, j)
            store(d_bias, 0, j, sums)


@leaf
def _gate(x: Array, hidden: Array) -> None:
    """Zero x where `hidden` is at most 0. That is ReLU, and its gradient too."""
    for row in range(len(x)):
        for j in range(0, x.shape[1], LANES):
            store(x, row, j, where_positive(load(hidden, row, j, whole=True), load(x, row, j, whole=True)), whole=True)


_branch = differentiable(_forward, _backward)
