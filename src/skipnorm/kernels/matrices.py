"""Steps that the CPU kernels share, on matrices small enough to lie in cache."""

from collections.abc import Callable

import numpy as np
from numba import carray

from skipnorm.kernels.vectors import (
    LANES,
    Array,
    exp2,
    inline,
    jit,
    leaf,
    load,
    maximum,
    pointer,
    registers,
    splat,
    store,
    total,
    where_positive,
)

ROWS = 8 if LANES == 32 else 6  # a tile's sums then take 16 of AVX-512's 32 registers, 12 of AVX2's 16, 24 of ARM's 32
TERMS = 128  # added at a time, so that both factors stay in the first cache
LOG2_E = 1.4426950408889634


@jit
def padded(columns: int) -> int:
    """Room for whole vectors. Long rows get an odd number of cache lines, or all would compete for a few places."""
    return -(-columns // LANES) * LANES | 16 * (columns > 100)


@jit
def zeros(rows: int, columns: int) -> Array:
    """A matrix whose rows start on cache lines, and have room for whole vectors."""
    stride = padded(columns)
    memory = np.zeros(rows * stride + 16, np.float32)
    skip = -np.int64(memory.ctypes.data) % 64 // 4
    return np.lib.stride_tricks.as_strided(memory[skip:], (rows, columns), (4 * stride, 4))


@inline
def at(address: int, rows: int, columns: int) -> Array:
    """A tensor's memory as a matrix. An empty tensor has the address 0, and gives no columns."""
    return carray(pointer(address), (rows, columns if address else 0))[:, ::1]


def _elementwise(formula: Callable) -> Callable:
    combine = inline(formula)

    @leaf
    def apply(out: Array, a: Array, b: Array) -> None:
        for i in range(len(a)):
            for j in range(0, a.shape[1], LANES):
                store(out, i, j, combine(load(a, i, j), load(b, i, j)))

    return apply


add, scale, gate = map(_elementwise, (lambda a, b: a + b, lambda a, b: a * b, lambda a, b: where_positive(b, a)))


@leaf
def copy(out: Array, matrix: Array) -> None:
    for i in range(len(matrix)):
        for j in range(0, matrix.shape[1], LANES):
            store(out, i, j, load(matrix, i, j))


@leaf
def transpose(out: Array, matrix: Array) -> None:
    for i in range(matrix.shape[0]):
        for j in range(matrix.shape[1]):
            out[j, i] = matrix[i, j]


@leaf
def multiply(out: Array, a: Array, b: Array, start: Array) -> None:
    """out = start + a·b, where `start` is `out` itself, one row for all, or empty.

    `a` may have any strides. The rows of `b` must have room for whole vectors.
    """
    tall = len(a) // ROWS * ROWS
    if tall and 0 < len(a) - tall <= 8 - ROWS:  # two short tiles waste less than a tall one and a short one
        tall -= ROWS
    for first in range(0, len(b), TERMS):
        a_part, b_part = a[:, first : first + TERMS], b[first : first + TERMS]
        for left in range(0, b.shape[1], LANES):
            for top in range(0, tall, ROWS):
                _tall_tile(out, a_part, b_part, start, top, left, ROWS)
            for top in range(tall, len(a), 4):
                _short_tile(out, a_part, b_part, start, top, left, len(a) - 1 - top)
        start = out


def _tile(rows: int) -> Callable:
    @inline
    def tile(out: Array, a: Array, b: Array, start: Array, top: int, left: int, last: int) -> None:
        """rows × LANES of a product, summed in registers. Rows beyond the last do that one again."""
        sums = registers()
        for i in range(rows):
            sums[i] = load(start, (top + min(i, last)) * (len(start) > 1), left) if len(start) else splat(0)
        for k in range(len(b)):
            terms = load(b, k, left, whole=True)
            for i in range(rows):
                sums[i] += terms * a[np.uintp(top + min(i, last)), k]
        for i in range(rows):
            store(out, top + min(i, last), left, sums[i])

    return tile


_tall_tile, _short_tile = _tile(ROWS), _tile(4)


@inline
def dot(a: Array, i: int, b: Array, k: int) -> float:
    """a[i]·b[k]."""
    sums = splat(0)
    for j in range(0, a.shape[1], LANES):
        sums += load(a, i, j) * load(b, k, j)
    return total(-0.0, sums)


@leaf
def softmax(scores: Array) -> None:
    """In place, in base 2, down each of LANES columns."""
    highest, sums = splat(-np.inf), splat(0)
    for row in range(len(scores)):
        highest = maximum(load(scores, row, 0), highest)
    for row in range(len(scores)):
        power = exp2(load(scores, row, 0) - highest)
        store(scores, row, 0, power)
        sums += power
    for row in range(len(scores)):
        store(scores, row, 0, load(scores, row, 0) * (splat(1) / sums))


@leaf
def softmax_backward(gradient: Array, weights: Array) -> None:
    """In place, from the gradient of the weights to that of the scores in base e."""
    mean = splat(0)
    for row in range(len(gradient)):
        mean += load(gradient, row, 0) * load(weights, row, 0)
    for row in range(len(gradient)):
        store(gradient, row, 0, (load(gradient, row, 0) - mean) * load(weights, row, 0))
