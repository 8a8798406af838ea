"""Hand the commonest parts of an encoder to one CPU kernel, which computes the same in less time.

It stands in only for this package's own modules, while their code is unedited and no hook expects them to be called.
Anything else runs as written. Parts are looked up in a module's own dictionaries, which is many times faster.
"""

import inspect
from functools import cache
from operator import itemgetter
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from skipnorm.config import digest
from skipnorm.errors import say
from skipnorm.kernels.cpu_attention import rotary_turns
from skipnorm.kernels.launch import has_kernels, parts_for
from skipnorm.kernels.layers import NOTHING, Layer, run_layers
from skipnorm.kernels.vectors import FEATURES
from skipnorm.model.block import Block, Gain, Sublayer, UpdateDropout
from skipnorm.model.branches import Attention, FeedForward
from skipnorm.model.norms import LayerNorm, NoNorm, RMSNorm
from skipnorm.model.residuals import Handed
from skipnorm.model.residuals.skips import Add
from skipnorm.packing import Layout

# In one matrix. Beyond the cache the library's product is faster; and on other CPUs, wherever arithmetic dominates.
MOST_WEIGHTS = 2**18 if "+avx2" in FEATURES else 2**12
ABSENT, NO_NORM = {nn.Identity, NoNorm}, Layer()
# What the kernel stands in for, and a digest of that code. Update it only if the kernel still computes the same.
METHODS = ("forward", "make_update", "run_norm", "start", "read", "write", "finish")
CLASSES = (Block, Sublayer, Gain, UpdateDropout, Attention, FeedForward, LayerNorm, RMSNorm, NoNorm, Add)
KNOWN_CODE = "a8c1e1d91fd1530b"


def is_unedited(encoder: type) -> bool:
    """Whoever changes a formula in place must get that formula, and not the kernel's."""
    methods = (getattr(kind, name) for kind in (encoder, *CLASSES) for name in METHODS if hasattr(kind, name))
    return _is_known(*(method.__code__ for method in methods if not method.__module__.startswith("torch.")))


@cache
def _is_known(*codes: CodeType) -> bool:
    try:
        found = digest(*map(inspect.getsource, codes))
    except OSError:  # it was typed at a prompt
        found = "unreadable"
    if found != KNOWN_CODE:
        say("note", f"The model's code has been edited (it is now {found}), so it runs without the fused CPU kernel.")
    return found == KNOWN_CODE


class FusedSublayer(Sublayer):
    def make_update(self, x: Tensor, layout: Layout, handed: Handed) -> tuple[Tensor, Handed]:
        parts: Any = self._modules
        norm, gain, branch = parts["norm_before"], parts["input_gain"], parts["branch"]
        if not (_suits(x, layout) and _are_plain(branch) and (layer := _branch(branch, x))):
            return super().make_update(x, layout, handed)
        before = _are_plain(norm, gain) and type(gain) in ABSENT and _norm(norm, x)
        rate = _dropout(parts) if _are_plain(parts["norm_after_branch"], parts["drop"]) else None
        layer = _joined(before or NO_NORM, layer, rate or 0.0, skip=False)
        update = _run(x if before else gain(norm(x)), [layer], layout, _attention_of(branch))
        return self.drop(self.norm_after_branch(update), layout) if rate is None else update, {}

    def run_norm(self, x: Tensor, layout: Layout) -> Tensor:
        norm = self.norm_after_merge
        layer = type(norm) not in ABSENT and _suits(x, layout) and _are_plain(norm) and _norm(norm, x)
        return _run(x, [layer], layout, set()) if layer else norm(x)


_PLAIN, _ATTACHED = {*CLASSES, FusedSublayer, nn.Linear, nn.Identity}, {*METHODS, "_compiled_call_impl"}
_hooks = itemgetter("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def fused_blocks(blocks: Any, x: Tensor, layout: Layout) -> Tensor | None:
    """All blocks in one call, if each sublayer is N(x + dropout(F(N(x)))) with or without either N. Otherwise None."""
    if not _suits(x, layout) or not _are_plain(*blocks):
        return None
    layers, attentions = [], set()
    for sublayer in (block._modules[half] for block in blocks for half in ("attention", "feed_forward")):
        parts = sublayer._modules
        if type(sublayer) is not FusedSublayer or not _are_plain(sublayer, *parts.values()):
            return None
        before, after = _norm(parts["norm_before"], x), _norm(parts["norm_after_merge"], x)
        layer, rate = _branch(parts["branch"], x), _dropout(parts)
        unscaled = parts["skip"].gain == parts["into_branch"].gain == 1 and type(parts["input_gain"]) in ABSENT
        if not (before and layer and after and unscaled) or rate is None:
            return None
        layers += [_joined(before, layer, rate, skip=True), *[after] * (after is not NO_NORM)]
        attentions |= _attention_of(parts["branch"])
    return _run(x, layers, layout, attentions) if len(attentions) == 1 else None


def _are_plain(*modules: Any) -> bool:
    """Of known classes, and with nothing attached: no hook, no compiler, and no method of their own."""
    return all(type(m) in _PLAIN and not any(_hooks(vars(m))) and vars(m).keys().isdisjoint(_ATTACHED) for m in modules)


def _suits(x: Tensor, layout: Layout) -> bool:
    """Threads take whole sequences, so there must be enough of those."""
    if not has_kernels(x) or torch.is_autocast_enabled("cpu"):
        return False
    return x.shape[:-1] == layout.positions.shape and parts_for(len(x)) < 2 * len(layout)


def _fit(weights: tuple[Tensor, ...], *shapes: tuple[int, ...]) -> bool:
    return has_kernels(*weights) and [weight.is_contiguous() and weight.shape for weight in weights] == list(shapes)


def _norm(norm: Any, x: Tensor) -> Layer | None:
    if type(norm) in ABSENT:
        return NO_NORM
    weights = tuple(norm._parameters.values())
    if type(norm) in (LayerNorm, RMSNorm) and _fit(weights, *[x.shape[1:]] * (1 if type(norm) is RMSNorm else 2)):
        return Layer(norm=(*weights, NOTHING)[:2], eps=norm.eps)
    return None


def _branch(branch: Any, x: Tensor) -> Layer | None:
    """Two linear layers, with nothing between them but attention or ReLU."""
    heads, width = branch.head_shape[1] if type(branch) is Attention else 0, x.shape[1]
    if not (heads or (type(branch) is FeedForward and branch.activation is torch.relu_)):
        return None
    linear = [part for part in branch._modules.values() if type(part) not in ABSENT]
    if list(map(type, linear)) != [nn.Linear, nn.Linear] or not _are_plain(*branch._modules.values()):
        return None
    weights = *linear[0]._parameters.values(), *linear[1]._parameters.values()
    size, inner = (3 * width, width) if heads else (linear[0].out_features,) * 2
    fits = size * width <= MOST_WEIGHTS and _fit(weights, (size, width), (size,), (width, inner), (width,))
    return Layer(weights, heads=heads) if fits else None


def _dropout(parts: Any) -> float | None:
    """Its rate, if it is all that follows the branch."""
    drop = parts["drop"]
    alone = type(parts["norm_after_branch"]) in ABSENT and not (drop.training and drop.sequence_rate)
    return drop.rate * drop.training if alone else None


def _joined(norm: Layer, branch: Layer, rate: float, skip: bool) -> Layer:
    return Layer(branch.linear, norm.norm, norm.eps, branch.heads, rate, skip)


def _attention_of(branch: Any) -> set[tuple]:
    return {(branch.causal, branch.head_shape[2], branch.rotary_base)} if type(branch) is Attention else set()


def _run(x: Tensor, layers: list[Layer], layout: Layout, attention: set[tuple]) -> Tensor:
    causal, size, base = next(iter(attention), (False, 0, None))
    return run_layers(x, layers, layout.offsets, causal, rotary_turns(layout.longest, size, base))
