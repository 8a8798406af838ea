"""The transformer encoder: where a placement, a norm and a residual meet."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, cast

from torch import Tensor, nn

from skipnorm.components import factory, read_choice
from skipnorm.errors import UserError
from skipnorm.model.block import Block, Sublayer, UpdateDropout
from skipnorm.model.branches import ACTIVATIONS, Attention, BranchSpec, FeedForward
from skipnorm.model.fusing import FusedSublayer, fused_blocks, is_unedited
from skipnorm.model.norms import BatchNorm, NoNorm
from skipnorm.model.placements import Placement
from skipnorm.model.recompute import call_recomputed
from skipnorm.model.residuals import Residual, Site
from skipnorm.packing import Layout


class NoAdditiveSkip(UserError):
    """A scaled skip or stochastic depth met a residual for which it is not defined."""


class Encoder(nn.Module):
    """Maps packed embeddings, tokens × width, to the same shape.

    `placement`, `norm` and `residual` are names from conf/, or callables. A placement's name also decides `final_norm`.
    The other arguments mean what the keys of `model` do in conf/base.yaml, but learned positions are the embedding's.
    Under `causal`, a token attends only to itself and to earlier ones.
    """

    def __init__(
        self,
        depth: int = 6,
        width: int = 64,
        heads: int = 2,
        *,
        placement: str | Callable[[int, int], Placement] = "prenorm",
        norm: str | Callable[[int], nn.Module] = "layer",
        residual: str | Callable[[Site], Residual] = "add",
        attention: Callable[[BranchSpec], nn.Module] = Attention,
        feed_forward: Callable[[BranchSpec], nn.Module] = FeedForward,
        final_norm: bool | None = None,
        ffn_ratio: float = 4,
        activation: str = "relu",
        dropout: float = 0.1,
        stochastic_depth: float = 0.0,
        qk_norm: bool = False,
        value_residual: bool = False,
        init_gain: float = 1.0,
        output_gain: float | Literal["gpt2"] = 1.0,
        causal: bool = False,
        positions: Literal["learned", "rotary", "none"] = "learned",
        rotary_base: float = 1000.0,
        frozen: bool = False,
        recompute: bool = False,
        fused: bool = True,
    ) -> None:
        super().__init__()
        check_attention(width, heads, positions)
        if activation not in ACTIVATIONS:
            raise UserError(f"Unknown choice activation={activation}. Choose from: {', '.join(ACTIVATIONS)}.")
        if isinstance(placement, str):
            choice = read_choice("model", placement)
            placement = factory("model.placement", choice["placement"])
            final_norm = choice["final_norm"] if final_norm is None else final_norm
        make_norm, make_residual = _chosen("norm", norm), _chosen("residual", residual)
        places = [placement(block + 1, depth) for block in range(depth)]
        specs = [
            BranchSpec(
                block,
                width,
                heads,
                hidden=max(1, round(ffn_ratio * width)),
                activation=activation,
                causal=causal,
                rotary_base=rotary_base if positions == "rotary" else None,
                qk_norm=qk_norm,
                value_residual=value_residual,
                inner_norm=make_norm if place.inside else NoNorm,
                init_gain=init_gain,
                weight_gain=place.weight_gain,
                output_gain=(2 * depth) ** -0.5 if output_gain == "gpt2" else output_gain,
            )
            for block, place in enumerate(places)
        ]
        # All branches draw their weights before any residual does, so one seed gives every scheme the same ones.
        branches = [(attention(spec), feed_forward(spec)) for spec in specs]
        kind = FusedSublayer if fused and is_unedited(Encoder) else Sublayer

        def sublayer(block: int, half: int) -> Sublayer:
            connection = make_residual(Site(width, depth, index=2 * block + half))
            require_skip(connection, places[block], stochastic_depth)
            drop = UpdateDropout(dropout, sequence_rate=stochastic_depth * (block + 1) / depth)
            return kind(branches[block][half], connection, partial(make_norm, width), places[block], drop)

        self.blocks = nn.ModuleList(Block(sublayer(block, 0), sublayer(block, 1)) for block in range(depth))
        self.final_norm = make_norm(width) if final_norm or final_norm is None else nn.Identity()
        self.recompute = recompute
        if frozen:
            # Batch norm's running averages are not weights. They go on, or evaluation would not match training.
            self.blocks.requires_grad_(False)
        if causal and any(isinstance(module, BatchNorm) for module in self.modules()):
            raise UserError(
                "norm=batch cannot go with a causal task: its mean and variance cover all tokens, so later ones "
                "would leak into earlier predictions. Choose another norm."
            )

    def forward(self, embedded: Tensor, layout: Layout) -> Tensor:
        if not self.recompute and (output := fused_blocks(self.blocks, embedded, layout)) is not None:
            return self.final_norm(output)
        first, last = cast(Block, self.blocks[0]), cast(Block, self.blocks[-1])
        stream = first.attention.residual.start(embedded)
        for block in self.blocks:
            stream = call_recomputed(block, stream, layout) if self.recompute else block(stream, layout)
        return self.final_norm(last.feed_forward.residual.finish(stream))


def _chosen(group: str, choice: str | Callable[..., Any]) -> Callable[..., Any]:
    return factory(group, read_choice(group, choice)) if isinstance(choice, str) else choice


def check_attention(width: int, heads: int, positions: str) -> None:
    if positions not in ("learned", "rotary", "none"):
        raise UserError(f"Unknown choice positions={positions}. Choose from: learned, rotary, none.")
    if width % heads:
        raise UserError(f"model.heads={heads} does not divide model.width={width}. Change one of them.")
    if positions == "rotary" and width // heads % 2:
        raise UserError(
            f"model.positions=rotary turns pairs of features, but a head has {width // heads}. "
            "Make model.width / model.heads even."
        )


def require_skip(residual: Residual, place: Placement, stochastic_depth: float) -> None:
    if residual.additive_skip:
        return
    if stochastic_depth:
        raise NoAdditiveSkip("stochastic depth falls back on an additive skip, and this residual has none")
    if place.skip_gain != 1:
        raise NoAdditiveSkip("the placement scales an additive skip, and this residual has none")
