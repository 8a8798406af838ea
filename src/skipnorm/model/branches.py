"""The two branches of a block. Each maps tokens × width to an update of the same shape.

A branch also gets the tensors that earlier branches have handed on in this pass, and returns any that it hands on
itself. They travel as arguments and results, where FSDP, recomputation and the compiler can all see them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from skipnorm.kernels.attention import packed_attention
from skipnorm.model.norms import RMSNorm
from skipnorm.model.residuals import Handed
from skipnorm.packing import Layout

# In place where the backward pass allows it: the hidden layer is the largest tensor in a block.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu_,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "swiglu": F.silu,  # times a second projection
    "tanh": torch.tanh_,
    "sigmoid": torch.sigmoid_,
}


@dataclass(frozen=True)
class BranchSpec:
    """What the encoder asks of one block's branches."""

    block: int  # blocks before this one
    width: int
    heads: int
    hidden: int  # the feed-forward layer's width
    activation: str
    causal: bool
    rotary_base: float | None  # None unless positions are rotary
    qk_norm: bool
    value_residual: bool
    inner_norm: Callable[[int], nn.Module]  # from a width, the norm before the last matrix; or the identity
    init_gain: float  # on all initial matrices
    weight_gain: float  # also on all but the query and the key
    output_gain: float  # also on the last


@contextmanager
def separate_draws() -> Iterator[None]:
    """Weights made here use up none of the seed's numbers, so other schemes start with the same common weights."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(torch.randint(2**62, (), device="cpu")))
        yield


def _linear(inputs: int, outputs: int, gain: float) -> nn.Linear:
    """Weights uniform in ±gain/√inputs, which at gain 1 is torch's default. Biases start at zero."""
    layer = nn.Linear(inputs, outputs)
    with torch.no_grad():
        layer.weight *= gain
        layer.bias.zero_()
    return layer


class QKNorm(nn.Module):
    """RMSNorm on each head's queries and keys, which bounds the attention scores."""

    def __init__(self, head_size: int) -> None:
        super().__init__()
        self.query, self.key = RMSNorm(head_size), RMSNorm(head_size)

    def forward(self, qkv: Tensor) -> Tensor:
        query, key, value = qkv.unbind(1)
        return torch.stack([self.query(query).to(qkv.dtype), self.key(key).to(qkv.dtype), value], dim=1)


class ValueResidual(nn.Module):
    """V ← (1 − λ)·V + λ·V₁, with V₁ the first block's values, from λ = ½. Zhou et al. 2024."""

    def __init__(self, is_first: bool) -> None:
        super().__init__()
        self.share = None if is_first else nn.Parameter(torch.full((1,), 0.5))

    def forward(self, qkv: Tensor, handed: Handed) -> tuple[Tensor, Handed]:
        if self.share is None:
            return qkv, {"values": qkv[:, 2].clone()}  # a copy, because FSDP cannot follow a view safely
        query, key, value = qkv.unbind(1)
        return torch.stack([query, key, value.lerp(handed["values"], self.share.to(value.dtype))], dim=1), {}


class Attention(nn.Module):
    """Multi-head self-attention within each sequence."""

    def __init__(self, spec: BranchSpec) -> None:
        super().__init__()
        width, heads = spec.width, spec.heads
        self.head_shape = (3, heads, width // heads)
        self.causal, self.rotary_base = spec.causal, spec.rotary_base
        self.qkv = _linear(width, 3 * width, spec.init_gain)
        self.qk_norm = QKNorm(width // heads) if spec.qk_norm else nn.Identity()
        self.value_residual = ValueResidual(is_first=spec.block == 0) if spec.value_residual else None
        self.inner_norm = spec.inner_norm(width)
        self.output = _linear(width, width, spec.init_gain * spec.weight_gain * spec.output_gain)
        with torch.no_grad():
            self.qkv.weight[2 * width :] *= spec.weight_gain

    def forward(self, x: Tensor, layout: Layout, handed: Handed) -> tuple[Tensor, Handed]:
        qkv = self.qk_norm(self.qkv(x).unflatten(1, self.head_shape))
        qkv, handed_on = self.value_residual(qkv, handed) if self.value_residual else (qkv, {})
        attended = packed_attention(qkv, layout, self.causal, self.rotary_base).flatten(1)
        return self.output(self.inner_norm(attended)), handed_on


class FeedForward(nn.Module):
    """W₂·activation(W₁·x + b₁) + b₂ on each token. SwiGLU (Shazeer 2020) multiplies the activation by W₃·x + b₃."""

    def __init__(self, spec: BranchSpec) -> None:
        super().__init__()
        gain = spec.init_gain * spec.weight_gain
        self.expand = _linear(spec.width, spec.hidden, gain)
        self.activation = ACTIVATIONS[spec.activation]
        with separate_draws():
            self.gated = _linear(spec.width, spec.hidden, gain) if spec.activation == "swiglu" else None
        self.inner_norm = spec.inner_norm(spec.hidden)
        self.output = _linear(spec.hidden, spec.width, gain * spec.output_gain)

    def forward(self, x: Tensor, layout: Layout, handed: Handed) -> tuple[Tensor, Handed]:
        hidden = self.activation(self.expand(x))
        if self.gated:
            hidden = hidden * self.gated(x)
        return self.output(self.inner_norm(hidden)), {}
