"""LayerNorm and RMSNorm on a CPU. `moments` holds each row's mean and 1/RMS. With an empty bias, the mean stays 0."""

import numpy as np

from skipnorm.kernels.vectors import LANES, Array, Vector, inline, leaf, load, splat, store, total


@leaf
def measure(moments: Array, x: Array, centred: bool, eps: float) -> None:
    for row in range(len(x)):
        sums = splat(0)
        for j in range(0, x.shape[1] * centred, LANES):
            sums += load(x, row, j)
        moments[row, 0] = total(-0.0, sums) / np.float32(x.shape[1])
    for row in range(len(x)):
        sums, mean = splat(0), moments[row, 0]
        for j in range(0, x.shape[1], LANES):
            deviation = load(x, row, j, beyond=mean) - mean
            sums += deviation * deviation
        moments[row, 1] = np.float32(1) / np.sqrt(total(-0.0, sums) / np.float32(x.shape[1]) + np.float32(eps))


@inline
def _unit(x: Array, moments: Array, row: int, j: int) -> Vector:
    return (load(x, row, j) - moments[row, 0]) * moments[row, 1]


@leaf
def normalise(out: Array, x: Array, moments: Array, gain: Array, bias: Array) -> None:
    for j in range(0, x.shape[1], LANES):
        gains, biases = load(gain, 0, j), load(bias, 0, j)
        for row in range(len(x)):
            store(out, row, j, _unit(x, moments, row, j) * gains + biases)


@leaf
def normalise_backward(
    d_x: Array, d_gain: Array, d_bias: Array, d: Array, x: Array, moments: Array, gain: Array
) -> None:
    """The gradients of the gain and the bias, each one row, are added to."""
    part = np.float32(1 / x.shape[1])
    for row in range(len(x)):
        sums, along = splat(0), splat(0)
        for j in range(0, x.shape[1], LANES):
            gradient = load(d, row, j) * load(gain, 0, j)
            sums, along = sums + gradient, along + gradient * _unit(x, moments, row, j)
        mean, slope = total(-0.0, sums) * part if d_bias.size else np.float32(0), total(-0.0, along) * part
        for j in range(0, x.shape[1], LANES):
            gradient = load(d, row, j) * load(gain, 0, j) - mean
            store(d_x, row, j, (gradient - _unit(x, moments, row, j) * slope) * moments[row, 1])
    for j in range(0, x.shape[1], LANES):
        sums, along = load(d_bias, 0, j), load(d_gain, 0, j)
        for row in range(len(x)):
            sums, along = sums + load(d, row, j), along + load(d, row, j) * _unit(x, moments, row, j)
        store(d_bias, 0, j, sums)
        store(d_gain, 0, j, along)
