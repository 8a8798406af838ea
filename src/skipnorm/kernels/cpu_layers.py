"""The work of `layers` on a CPU. Each thread takes its own rows through every layer, a piece at a time.

A row of `table` is one layer: the addresses of its input, its kept values, its dropout mask and its six weights; then
the first linear layer's outputs, the heads, whether it has a skip, and the kept columns.
"""

import numpy as np

from skipnorm.kernels.cpu_attention import attend, attend_backward, workspace
from skipnorm.kernels.matrices import add, at, copy, gate, multiply, padded, scale, transpose, zeros
from skipnorm.kernels.norms import measure, normalise, normalise_backward
from skipnorm.kernels.vectors import LANES, Array, inline, jit, leaf, load, store

BLOCK = 96  # rows at a time


def forward(
    part: int, parts: int, result: Array, table: Array, eps: Array, offsets: Array, turns: Array, causal: int
) -> None:
    (sequences, longest), (tokens, width) = _share(offsets, part, parts), result.shape
    normed, spare = zeros(longest, width), zeros(longest, table[:, -1].max())
    for layer in range(len(table)):
        x_at, kept_at, mask_at, w1, b1, w2, b2, gain_at, bias_at, size, heads, skip, columns = table[layer]
        x, kept, mask = at(x_at, tokens, width), at(kept_at, tokens, columns), at(mask_at, tokens, width)
        out = at(table[layer + 1, 0], tokens, width) if layer + 1 < len(table) else result
        gain, bias, inner_size = at(gain_at, 1, width), at(bias_at, 1, width), width if heads else size
        first, last, work = zeros(width, size), zeros(inner_size, width), workspace(longest, width, heads)
        transpose(first, at(w1, size, width))
        transpose(last, at(w2, width, inner_size))
        for piece in _pieces(sequences, heads):
            rows, n = _rows(sequences, piece, heads)
            hidden, inner, moments = _kept(kept[rows] if kept_at else spare[:n], width, size, heads)
            if gain_at:
                measure(moments, x[rows], bias_at != 0, eps[layer])
                normalise(normed if size else out[rows], x[rows], moments, gain, bias)
            if size:
                _linear(hidden, normed[:n] if gain_at else x[rows], first, at(b1, 1, size))
                for head in range(heads):
                    attend(inner, hidden, head, work, turns, causal)
                if not heads:
                    gate(hidden, hidden, hidden)  # ReLU
                _linear(out[rows], inner, last, at(b2, 1, width))
            if mask_at:
                scale(out[rows], out[rows], mask[rows])
            if skip:
                add(out[rows], out[rows], x[rows])


def backward(
    part: int,
    parts: int,
    d_xs: Array,
    d_weights: Array,
    d: Array,
    table: Array,
    offsets: Array,
    turns: Array,
    causal: int,
) -> None:
    """Layers take turns to write into the two `d_xs`. A part's row of `d_weights` has all weights' places in order."""
    (sequences, longest), width = _share(offsets, part, parts), d.shape[1]
    normed, d_normed, d_kept = zeros(longest, width), zeros(longest, width), zeros(longest, table[:, -1].max())
    place = int(np.int64(d_weights[part].ctypes.data)) + d_weights[part].nbytes
    for layer in range(len(table) - 1, -1, -1):
        x_at, kept_at, mask_at, w1, _, w2, _, gain_at, bias_at, size, heads, skip, columns = table[layer]
        x, kept, mask = at(x_at, len(d), width), at(kept_at, len(d), columns), at(mask_at, len(d), width)
        d_x = d_xs[layer % 2]
        gain, bias, inner_size = at(gain_at, 1, width), at(bias_at, 1, width), width if heads else size
        first, last, work = zeros(size, width), zeros(width, inner_size), workspace(longest, width, heads)
        copy(first, at(w1, size, width))
        copy(last, at(w2, width, inner_size))
        d_bias, place = _before(place, 1, bias.size)
        d_gain, place = _before(place, 1, gain.size)
        d_b2, place = _before(place, 1, width if size else 0)
        d_w2, place = _before(place, width, inner_size)
        d_b1, place = _before(place, 1, size)
        d_w1, place = _before(place, size, width)
        for piece in _pieces(sequences, heads):
            rows, n = _rows(sequences, piece, heads)
            hidden, inner, moments = _kept(kept[rows], width, size, heads)
            d_hidden, d_inner, _ = _kept(d_kept[:n], width, size, heads)
            if mask_at:
                scale(d_normed, d[rows], mask[rows])
            if size:
                _linear_backward(d_inner, d_w2, d_b2, d_normed[:n] if mask_at else d[rows], inner, last)
                for head in range(heads):
                    attend_backward(d_hidden, d_inner, hidden, head, work, turns, causal)
                if not heads:
                    gate(d_hidden, d_hidden, hidden)
                normalise(normed, x[rows], moments, gain, bias) if gain_at else copy(normed, x[rows])
                _linear_backward(d_normed if gain_at else d_x[rows], d_w1, d_b1, d_hidden, normed[:n], first)
            if gain_at:
                normalise_backward(d_x[rows], d_gain, d_bias, d_normed if size else d[rows], x[rows], moments, gain)
            if skip:
                add(d_x[rows], d_x[rows], d[rows])
        d = d_x


def add_up(part: int, parts: int, sums: Array, shares: Array) -> None:
    """Row by row. torch's sum would choose its order by the number of columns."""
    copy(sums, shares[:1])
    for row in range(1, len(shares)):
        add(sums, sums, shares[row : row + 1])


@jit
def _share(offsets: Array, part: int, parts: int) -> tuple[Array, int]:
    """The offsets of a part's sequences, which cost about as much as any other's; and the most rows in a piece."""
    total, before, first, end, longest = 1, 0, 0, 0, BLOCK
    for i in range(len(offsets) - 1):
        total += _cost(offsets[i + 1] - offsets[i])
    for i in range(len(offsets) - 1):
        length = offsets[i + 1] - offsets[i]
        owner = (before + _cost(length) // 2) * parts // total
        first, end, before = first + (owner < part), end + (owner <= part), before + _cost(length)
        longest = max(longest, length) if owner == part else longest
    return offsets[first : end + 1], longest


@inline
def _cost(length: int) -> int:
    return length * (length + 256)  # the linear layers cost about as much as attending to that many tokens


@inline
def _pieces(sequences: Array, heads: int) -> range:
    """Attention takes a sequence at a time, and the rest a block of rows."""
    return range(0, len(sequences) - 1, 1) if heads else range(sequences[0], sequences[-1], BLOCK)


@inline
def _rows(sequences: Array, piece: int, heads: int) -> tuple[slice, int]:
    start = sequences[piece] if heads else piece
    end = sequences[piece + 1] if heads else min(piece + BLOCK, sequences[-1])
    return slice(start, end), end - start


@inline
def _kept(rows: Array, width: int, size: int, heads: int) -> tuple[Array, Array, Array]:
    """The first linear layer's output, the second's input and the norm's moments, side by side. ReLU works in place."""
    return rows[:, :size], rows[:, padded(size) :][:, :width] if heads else rows[:, :size], rows[:, -2:]


@inline
def _before(address: int, rows: int, columns: int) -> tuple[Array, int]:
    """The matrix that ends at an address, and where it starts."""
    return at(address - 4 * rows * columns, rows, columns), address - 4 * rows * columns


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
