"""Attention on a CPU: one head of one sequence at a time, and LANES queries at a time.

Scores are held as keys × queries, so that softmax runs down whole vectors. They never leave the cache, and the
backward pass computes them again.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from skipnorm.kernels.launch import differentiable
from skipnorm.kernels.matrices import LOG2_E, multiply, softmax, softmax_backward, transpose, zeros
from skipnorm.kernels.vectors import LANES, Array, jit, leaf, load, splat, store
from skipnorm.packing import Layout

Workspace = tuple[Array, ...]


def cpu_attention(qkv: Tensor, layout: Layout, causal: bool, rotary_base: float | None) -> Tensor:
    tokens, _, heads, size = qkv.shape
    arguments = [qkv.float().flatten(1)], layout.spans, rotary_turns(layout.longest, size, rotary_base), heads, causal
    return _attend(len(layout) * heads, [(tokens, heads * size)], *arguments).view(tokens, heads, size).to(qkv.dtype)


def rotary_turns(length: int, size: int, base: float | None) -> Tensor:
    """The cosines and the sines of the rotary angles, each at least length × size/2. With no base, they are empty."""
    return _turns(2 ** length.bit_length(), size // 2, base) if base else _turns(0, 0, 1.0)


@lru_cache(maxsize=16)
def _turns(length: int, half: int, base: float) -> Tensor:
    angles = np.outer(np.arange(length), base ** -np.linspace(0, 1, half, endpoint=False))
    return torch.from_numpy(np.array([np.cos(angles), np.sin(angles)], np.float32))


def _forward(job: int, _: int, out: Array, qkv: Array, spans: Array, turns: Array, heads: int, causal: int) -> None:
    start, end = spans[job // heads]
    attend(out[start:end], qkv[start:end], job % heads, workspace(end - start, out.shape[1], heads), turns, causal)


def _backward(
    job: int, _: int, d_qkv: Array, d: Array, qkv: Array, spans: Array, turns: Array, heads: int, causal: int
) -> None:
    start, end = spans[job // heads]
    work = workspace(end - start, d.shape[1], heads)
    attend_backward(d_qkv[start:end], d[start:end], qkv[start:end], job % heads, work, turns, causal)


@jit
def workspace(longest: int, width: int, heads: int) -> Workspace:
    """Room for seven copies of one head's rows, two blocks of scores, and one block of rows turned on its side."""
    length, size = (longest, width // heads) if heads else (0, 0)
    return zeros(7 * length, size), zeros(length, LANES), zeros(length, LANES), zeros(size, LANES)


@leaf
def attend(out: Array, qkv: Array, head: int, work: Workspace, turns: Array, causal: int) -> None:
    """One head of one sequence, from length × (3 · heads · size) to length × (heads · size)."""
    (rows, scores, _, columns), n, size = work, len(qkv), work[0].shape[1]
    query, key, value, result = rows[:n], rows[n : 2 * n], rows[2 * n : 3 * n], out[:, head * size :][:, :size]
    _gather(query, key, value, qkv[:, head * size :], out.shape[1], turns)
    for first in range(0, n, LANES):
        weights = scores[: min(first + LANES, n) if causal else n]
        _weigh(weights, columns, query, key, first, causal)
        multiply(result[first : first + LANES], weights[:, : n - first].T, value[: len(weights)], out[:0])


@leaf
def attend_backward(d_qkv: Array, d: Array, qkv: Array, head: int, work: Workspace, turns: Array, causal: int) -> None:
    (rows, scores, d_scores, columns), n, size, width = work, len(qkv), work[0].shape[1], d.shape[1]
    query, key, value, d_out = rows[:n], rows[n : 2 * n], rows[2 * n : 3 * n], rows[3 * n : 4 * n]
    d_query, d_key, d_value = rows[4 * n : 5 * n], rows[5 * n : 6 * n], rows[6 * n : 7 * n]
    _gather(query, key, value, qkv[:, head * size :], width, turns)
    _turn(d_out, d[:, head * size :], size, 1.0, turns, 0)
    for first in range((n - 1) // LANES * LANES, -1, -LANES):  # the last queries see every key, so they start the sums
        block, seen = slice(first, first + LANES), min(first + LANES, n) if causal else n
        summed = n if first + LANES < n else 0
        weights = scores[:seen]
        _weigh(weights, columns, query, key, first, causal)
        transpose(columns, d_out[block])
        multiply(d_scores, value[:seen], columns, d[:0])
        softmax_backward(d_scores[:seen], weights)
        multiply(d_value, weights, d_out[block], d_value[:summed])
        multiply(d_key, d_scores[:seen], query[block], d_key[:summed])
        multiply(d_query[block], d_scores[:seen, : n - first].T, key[:seen], d[:0])
    _turn(d_qkv[:, head * size :], d_query, size, size**-0.5, turns, -1)
    _turn(d_qkv[:, width + head * size :], d_key, size, 1 / LOG2_E, turns, -1)
    _turn(d_qkv[:, 2 * width + head * size :], d_value, size, 1.0, turns, 0)


@leaf
def _gather(query: Array, key: Array, value: Array, qkv: Array, width: int, turns: Array) -> None:
    """Compact copies of a head's q, k and v: turned, and scaled so that q·k is in bits."""
    size = query.shape[1]
    _turn(query, qkv, size, LOG2_E * size**-0.5, turns, 1)
    _turn(key, qkv[:, width:], size, 1.0, turns, 1)
    _turn(value, qkv[:, 2 * width :], size, 1.0, turns, 0)


@leaf
def _weigh(weights: Array, columns: Array, query: Array, key: Array, first: int, causal: int) -> None:
    """The weights that LANES queries from `first` on give to the keys that any of them sees."""
    transpose(columns, query[first : first + LANES])
    multiply(weights, key[: len(weights)], columns, key[:0])
    for row in range(first + 1, len(weights) if causal else 0):
        store(weights[:, : row - first], row, 0, splat(-np.inf))
    softmax(weights)


@leaf
def _turn(out: Array, x: Array, size: int, scale: float, turns: Array, direction: int) -> None:
    """out = scale·x in `size` columns, with the pairs that `turns` covers turned forwards (1), back (−1) or not (0)."""
    cosines, sines, half = turns[0], turns[1], turns.shape[2] * abs(direction)
    out_first, out_second, out_rest = out[:, :half], out[:, : 2 * half], out[:, :size]
    for j in range(0, half, LANES):
        for row in range(len(x)):
            cos, sin = load(cosines, row, j) * scale, load(sines, row, j) * (scale * direction)
            first, second = load(x, row, j), load(x, row, half + j)
            store(out_first, row, j, first * cos - second * sin)
            store(out_second, row, half + j, second * cos + first * sin)
    for j in range(2 * half, size, LANES):
        for row in range(len(x)):
            store(out_rest, row, j, load(x, row, j) * scale)


_attend = differentiable(_forward, _backward)
