"""A block is two sublayers. A sublayer takes the same steps under every placement, norm and residual."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from skipnorm.kernels.dropout import dropout
from skipnorm.model.placements import Placement
from skipnorm.model.residuals import Handed, Residual, Stream
from skipnorm.packing import Layout


class Gain(nn.Module):
    """Multiplies by a constant. The result is a new node of the graph, so its gradient can be observed."""

    def __init__(self, gain: float = 1.0) -> None:
        super().__init__()
        self.gain = gain

    def forward(self, x: Tensor) -> Tensor:
        if self.gain != 1:
            return x * self.gain
        return x.view_as(x) if torch.is_grad_enabled() else x


class UpdateDropout(nn.Module):
    """Drops single elements of an update at `rate`, and a sequence's whole update at `sequence_rate`."""

    def __init__(self, rate: float, sequence_rate: float) -> None:
        super().__init__()
        self.rate, self.sequence_rate = rate, sequence_rate

    def forward(self, update: Tensor, layout: Layout) -> Tensor:
        if not self.training:
            return update
        if self.sequence_rate:
            survives = torch.rand(len(layout), 1, device=update.device) >= self.sequence_rate
            update = update * (survives.to(update.dtype) / (1 - self.sequence_rate))[layout.owners]
        return dropout(update, self.rate)


class Sublayer(nn.Module):
    """One branch, with the norms and the residual around it."""

    def __init__(
        self,
        branch: nn.Module,
        residual: Residual,
        norm: Callable[[], nn.Module],
        place: Placement,
        drop: UpdateDropout,
    ) -> None:
        super().__init__()
        self.into_branch = Gain()
        self.norm_before = norm() if place.before else nn.Identity()
        self.input_gain = Gain(place.input_gain) if place.input_gain != 1 else nn.Identity()
        self.branch = branch
        self.norm_after_branch = norm() if place.after_branch else nn.Identity()
        self.drop = drop
        self.skip = Gain(place.skip_gain)
        self.residual = residual
        self.norm_after_merge = norm() if place.after_merge else nn.Identity()

    def forward(self, stream: Stream, layout: Layout) -> Stream:
        handed = stream.handed
        x, stream = self.residual.read(stream)
        update, handed_on = self.make_update(self.into_branch(x), layout, handed)
        stream = self.residual.write(stream.map(self.skip), update)
        return Stream(self.run_norm(stream.current, layout), stream.memory, handed | handed_on)

    def make_update(self, x: Tensor, layout: Layout, handed: Handed) -> tuple[Tensor, Handed]:
        update, handed_on = self.branch(self.input_gain(self.norm_before(x)), layout, handed)
        return self.drop(self.norm_after_branch(update), layout), handed_on

    def run_norm(self, x: Tensor, layout: Layout) -> Tensor:
        return self.norm_after_merge(x)


class Block(nn.Module):
    def __init__(self, attention: Sublayer, feed_forward: Sublayer) -> None:
        super().__init__()
        self.attention = attention
        self.feed_forward = feed_forward

    def forward(self, stream: Stream, layout: Layout) -> Stream:
        return self.feed_forward(self.attention(stream, layout), layout)
