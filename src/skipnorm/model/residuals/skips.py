"""The plain skip, its absence, and its scaled forms. x is the stream and u the update."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from skipnorm.model.residuals.interface import Residual, Site, Stream


class Add(Residual):
    """x + u. He et al. 2016."""

    additive_skip = True

    def write(self, stream: Stream, update: Tensor) -> Stream:
        return stream.holding(stream.current + update)


class NoResidual(Residual):
    """u."""

    def write(self, stream: Stream, update: Tensor) -> Stream:
        return stream.holding(update)


class Projected(Residual):
    """P·x + u, from P = I. The projection shortcut of He et al. 2016."""

    additive_skip = True

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        # P − I is stored, so that mixed precision rounds only this difference and not the skip.
        self.offset = nn.Parameter(torch.zeros(site.width, site.width))

    def write(self, stream: Stream, update: Tensor) -> Stream:
        return stream.holding(stream.current + F.linear(stream.current, self.offset) + update)


class ReZero(Residual):
    """x + a·u, with one scalar a per block, from a = 0. Bachlechner et al. 2020."""

    additive_skip = True

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        if site.opens_block:
            self.scale = nn.Parameter(torch.zeros(1))

    def write(self, stream: Stream, update: Tensor) -> Stream:
        # The attention sublayer owns the scalar, and hands it on through the memory.
        (scale,) = (self.scale,) if self.site.opens_block else stream.memory
        return Stream(stream.current + scale * update, (scale,))


class LayerScale(Residual):
    """x + λ·u, with one vector λ per sublayer that starts smaller in deeper networks. Touvron et al. 2021."""

    additive_skip = True

    def __init__(self, site: Site, start: float | None = None) -> None:
        super().__init__(site)
        if start is None:
            start = 0.1 if site.depth <= 18 else 1e-5 if site.depth < 36 else 1e-6
        self.scale = nn.Parameter(torch.full((site.width,), float(start)))

    def write(self, stream: Stream, update: Tensor) -> Stream:
        return stream.holding(stream.current + self.scale * update)
