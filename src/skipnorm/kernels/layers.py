"""Any number of norms and branches, one after another, as one operation on a CPU.

In a small model the cost of starting an operation rivals its arithmetic, and torch starts a dozen for each branch.
However the same layers are grouped into calls, they give the same bits.
"""

from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from skipnorm.kernels import cpu_layers
from skipnorm.kernels.cpu_attention import rotary_turns
from skipnorm.kernels.dropout import dropout_mask
from skipnorm.kernels.launch import has_kernels, launch, parts_for
from skipnorm.kernels.matrices import padded

with torch.inference_mode(False):
    NOTHING = torch.empty(0, dtype=torch.float32, device="cpu")  # for a weight that is left out


class Layer(NamedTuple):
    """dropout(W₂·f(W₁·N(x) + b₁) + b₂), plus x if `skip`. f is attention if there are heads, and otherwise ReLU.

    Without its bias, N is RMSNorm and not LayerNorm; without its gain, it is x itself. Without W and b, N(x) is all.
    """

    linear: tuple[Tensor, ...] = (NOTHING,) * 4  # W₁, b₁, W₂, b₂. The kernel trusts their type and their shapes
    norm: tuple[Tensor, ...] = (NOTHING,) * 2  # the gain and the bias
    eps: float = 0.0
    heads: int = 0
    dropout: float = 0.0
    skip: bool = False


def run_layers(x: Tensor, layers: list[Layer], offsets: Tensor, causal: bool = False, turns: Any = None) -> Tensor:
    """x is tokens × width, in sequences that start at `offsets`. `turns` makes positions rotary."""
    parts = min(parts_for(len(x)), len(offsets) - 1)
    options = offsets, rotary_turns(0, 0, None) if turns is None else turns, causal
    weights = chain.from_iterable(layer.linear + layer.norm for layer in layers)
    return _Layers.apply((parts, layers, torch.is_grad_enabled(), options), x.contiguous(), *weights)


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """gain · x / √(mean(x²) + eps) over the last dimension, in the gain's precision. On CPUs, torch's is not fused."""
    x = x.to(gain.dtype)
    if not has_kernels(x, gain) or x.shape[-1:] != gain.shape:
        return F.rms_norm(x, gain.shape, gain, eps)
    rows = x.reshape(-1, len(gain))
    pieces = torch.from_numpy(np.linspace(0, len(rows), len(rows) // 64 + 2, dtype=np.int32))  # as if sequences
    return run_layers(rows, [Layer(norm=(gain.contiguous(), NOTHING), eps=eps)], pieces).view(x.shape)


class _Layers(torch.autograd.Function):
    """For each layer it keeps nine tensors: the input, the inner values, the dropout mask and the weights."""

    @staticmethod
    def forward(ctx: Any, plan: tuple, x: Tensor, *weights: Tensor) -> Tensor:
        (parts, layers, training, options), (rows, width) = plan, x.shape
        ctx.plan, ctx.sizes = plan, []
        tensors: list[Tensor] = []
        for i, layer in enumerate(layers):
            size = layer.linear[1].numel()
            columns = padded(size) + (padded(width) if layer.heads else 0) + 16  # a cache line for the norm's moments
            mask = dropout_mask(x, layer.dropout) if layer.dropout else NOTHING
            tensors += x, x.new_empty(rows * training, columns), mask, *weights[6 * i : 6 * i + 6]
            ctx.sizes.append((size, layer.heads, layer.skip, columns))
            x = torch.empty_like(x) if training or i < 2 else tensors[-18]  # in inference, two tensors take turns
        eps = torch.from_numpy(np.array([layer.eps for layer in layers], np.float32))
        launch(cpu_layers.forward, parts, x, _table(tensors, ctx.sizes), eps, *options)
        ctx.save_for_backward(*tensors)
        return x

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d: Tensor) -> tuple[Tensor | None, ...]:
        (parts, layers, _, options), tensors = ctx.plan, ctx.saved_tensors
        weights = [x for i in range(3, len(tensors), 9) for x in tensors[i : i + 6]]
        sizes = list(map(Tensor.numel, weights))
        d_xs, shares = d.new_empty(min(len(layers), 2), *d.shape), d.new_zeros(parts, sum(sizes))
        launch(cpu_layers.backward, parts, d_xs, shares, d.contiguous(), _table(tensors, ctx.sizes), *options)
        launch(cpu_layers.add_up, 1, sums := d.new_empty(1, sum(sizes)), shares)
        flat = zip(sums[0].split_with_sizes(sizes), weights, strict=True)
        return None, d_xs[0], *(each.view_as(weight) if weight.ndim > 1 else each for each, weight in flat)


def _table(tensors: Any, sizes: list[tuple[int, ...]]) -> Tensor:
    addresses = list(map(Tensor.data_ptr, tensors))
    return torch.from_numpy(np.array([(*addresses[9 * i : 9 * i + 9], *each) for i, each in enumerate(sizes)]))
