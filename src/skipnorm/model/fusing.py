"""Hand the commonest sublayers to one CPU kernel. It computes what block.py and branches.py say, in less time.

Only this package's own parts are fused, and only while no hook expects one of them to be called. Parts are looked up
in a module's own dictionaries, because as attributes they would cost a small model a tenth of its step.
"""

from typing import Any

import torch
from torch import Tensor, nn

from skipnorm.kernels.branch import Heads, branch
from skipnorm.kernels.launch import NOTHING, has_kernels, parts_for
from skipnorm.model.branches import Attention, FeedForward
from skipnorm.model.norms import LayerNorm, NoNorm, RMSNorm
from skipnorm.model.residuals.skips import Add
from skipnorm.packing import Layout

ABSENT = (nn.Identity, NoNorm)
MOST_WEIGHTS = 2**18  # in one layer. Beyond the cache, the library's product is faster


def fused_sublayer(sublayer: Any, x: Tensor, layout: Layout) -> Tensor | None:
    """x + branch(norm_before(x)); or None, unless that is all that comes before `norm_after_merge`."""
    if torch.compiler.is_compiling():
        return None
    parts = sublayer._modules
    residual, drop, skip, after = parts["residual"], parts["drop"], parts["skip"], parts["norm_after_branch"]
    only_adds = type(residual) is Add and type(after) in ABSENT and skip.gain == 1 and not drop.is_active
    if not only_adds or _is_watched(parts["into_branch"], drop, skip, after):
        return None
    return fused_branch(sublayer, x, layout, skip=True)


def fused_branch(sublayer: Any, x: Tensor, layout: Layout, skip: bool = False) -> Tensor | None:
    """branch(input_gain(norm_before(x))), plus x if `skip`; or None, if the kernel cannot do that."""
    if torch.compiler.is_compiling() or not x.is_cpu or torch.is_autocast_enabled("cpu"):
        return None
    parts, heads = sublayer._modules, None
    own, norm, gain = parts["branch"], parts["norm_before"], parts["input_gain"]
    if type(own) is Attention and parts_for(len(x)) <= len(layout) and len(x) == len(layout.positions):
        heads = Heads(layout, own.head_shape[1], own.causal, own.rotary_base)
    elif type(own) is not FeedForward or own.activation is not torch.relu_:
        return None
    layers = [layer for layer in own._modules.values() if type(layer) not in ABSENT]
    if list(map(type, layers)) != [nn.Linear, nn.Linear] or _is_watched(own, *own._modules.values()):
        return None
    weights = [*layers[0]._parameters.values(), *layers[1]._parameters.values()]
    if not has_kernels(x, *weights) or x.shape[1:] != weights[0].shape[1:] or weights[0].numel() > MOST_WEIGHTS:
        return None
    if type(norm) in (LayerNorm, RMSNorm, *ABSENT) and type(gain) in ABSENT and not _is_watched(norm, gain):
        weights += norm._parameters.get("weight", NOTHING), norm._parameters.get("bias", NOTHING)
        return branch(x, weights, vars(norm).get("eps", 0), skip, heads) if has_kernels(*weights[4:]) else None
    return None if skip else branch(gain(norm(x)), [*weights, NOTHING, NOTHING], 0, False, heads)


def _is_watched(*modules: Any) -> bool:
    for module in modules:
        if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
            return True
    return False
