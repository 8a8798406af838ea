"""The transformer encoder: where a placement, a norm and a residual meet."""

from collections.abc import Callable
from functools import partial
from typing import cast

from torch import Tensor, nn

from skipnorm.errors import UserError
from skipnorm.model.block import Block, Sublayer, UpdateDropout
from skipnorm.model.branches import Attention, FeedForward
from skipnorm.model.norms import LayerNorm
from skipnorm.model.placements import Placement, prenorm
from skipnorm.model.residuals import Add, Residual, Site
from skipnorm.packing import Layout

# Attention probabilities kept for the backward pass, over all blocks. The rest is recomputed.
KEPT_PROBABILITY_BYTES = 2**28


class NoAdditiveSkip(UserError):
    """DeepNorm or stochastic depth met a residual for which it is not defined."""


class Encoder(nn.Module):
    """Maps packed embeddings, tokens × width, to the same shape.

    `stochastic_depth` is the last block's chance of dropping an update; it rises linearly to there.
    `init_gain` multiplies the initial weights of every branch.
    """

    def __init__(
        self,
        depth: int = 6,
        width: int = 64,
        heads: int = 2,
        *,
        placement: Callable[[int, int], Placement] = prenorm,
        norm: Callable[[int], nn.Module] = LayerNorm,
        residual: Callable[[Site], Residual] = Add,
        final_norm: bool = True,
        ffn_ratio: float = 4,
        activation: str = "relu",
        dropout: float = 0.1,
        stochastic_depth: float = 0.0,
        qk_norm: bool = False,
        init_gain: float = 1.0,
    ) -> None:
        super().__init__()
        places = [placement(block + 1, depth) for block in range(depth)]
        hidden, keep_bytes = max(1, round(ffn_ratio * width)), KEPT_PROBABILITY_BYTES // depth
        # All branches draw their weights before any residual does, so one seed gives every scheme the same ones.
        branches = [
            (
                Attention(width, heads, qk_norm, init_gain, place.weight_gain, keep_bytes),
                FeedForward(width, hidden, activation, init_gain * place.weight_gain),
            )
            for place in places
        ]

        def sublayer(block: int, half: int) -> Sublayer:
            connection = residual(Site(width, depth, index=2 * block + half))
            require_skip(connection, places[block], stochastic_depth)
            drop = UpdateDropout(dropout, sequence_rate=stochastic_depth * (block + 1) / depth)
            return Sublayer(branches[block][half], connection, partial(norm, width), places[block], drop)

        self.blocks = nn.ModuleList(Block(sublayer(block, 0), sublayer(block, 1)) for block in range(depth))
        self.final_norm = norm(width) if final_norm else nn.Identity()

    def forward(self, embedded: Tensor, layout: Layout) -> Tensor:
        first, last = cast(Block, self.blocks[0]), cast(Block, self.blocks[-1])
        stream = first.attention.residual.start(embedded)
        for block in self.blocks:
            stream = block(stream, layout)
        return self.final_norm(last.feed_forward.residual.finish(stream))


def require_skip(residual: Residual, place: Placement, stochastic_depth: float) -> None:
    if residual.additive_skip:
        return
    if stochastic_depth:
        raise NoAdditiveSkip("stochastic depth falls back on an additive skip, and this residual has none")
    if place.skip_gain != 1:
        raise NoAdditiveSkip("the placement scales an additive skip, and this residual has none")
