"""Schemes in which a learned gate blends the stream x with the update u."""

import torch
from torch import Tensor, nn

from skipnorm.model.residuals.interface import Residual, Site, Stream


class Highway(Residual):
    """t·u + (1 − t)·x, with t = σ(W·x + b). Srivastava et al. 2015."""

    def __init__(self, site: Site, bias: float = -2.0) -> None:
        super().__init__(site)
        self.gate = nn.Linear(site.width, site.width)
        nn.init.constant_(self.gate.bias, bias)

    def write(self, stream: Stream, update: Tensor) -> Stream:
        x = stream.current
        return stream.holding(x + torch.sigmoid(self.gate(x)) * (update - x))


class GRUGate(Residual):
    """(1 − z)·x + z·h. GTrXL, Parisotto et al. 2020.

    y = ReLU(u),  r = σ(W_r·y + U_r·x),  z = σ(W_z·y + U_z·x − b),  h = tanh(W_h·y + U_h·(r·x))
    """

    def __init__(self, site: Site, bias: float = 2.0) -> None:
        super().__init__(site)
        self.from_update = nn.Linear(site.width, 3 * site.width, bias=False)  # W_r, W_z, W_h
        self.from_stream = nn.Linear(site.width, 2 * site.width, bias=False)  # U_r, U_z
        self.from_reset = nn.Linear(site.width, site.width, bias=False)  # U_h
        self.bias = nn.Parameter(torch.full((site.width,), float(bias)))

    def write(self, stream: Stream, update: Tensor) -> Stream:
        x = stream.current
        y_r, y_z, y_h = self.from_update(torch.relu(update)).chunk(3, dim=-1)
        x_r, x_z = self.from_stream(x).chunk(2, dim=-1)
        r = torch.sigmoid(y_r + x_r)
        z = torch.sigmoid(y_z + x_z - self.bias)
        h = torch.tanh(y_h + self.from_reset(r * x))
        return stream.holding(x + z * (h - x))
