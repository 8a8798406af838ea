"""Which norm (`norm=`). Each is built from the width, and acts on the last dimension of any tensor."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from skipnorm.kernels.layers import rms_norm


class NoNorm(nn.Identity):
    """x."""

    def __init__(self, width: int) -> None:
        super().__init__()


class LayerNorm(nn.LayerNorm):
    """g·(x − mean)/√(var + ε) + b, over the features. Ba et al. 2016."""

    def __init__(self, width: int, eps: float = 1e-5) -> None:
        super().__init__(width, eps)


class RMSNorm(nn.Module):
    """g·x/√(mean(x²) + ε). Zhang and Sennrich 2019."""

    def __init__(self, width: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


class ScaleNorm(nn.Module):
    """g·x/max(‖x‖, ε), with one scalar g. Nguyen and Salazar 2019."""

    def __init__(self, width: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((1,), width**0.5))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return x * (self.weight / torch.linalg.vector_norm(x, dim=-1, keepdim=True).clamp(min=self.eps))


class DyT(nn.Module):
    """g·tanh(a·x) + b, with one scalar a. Zhu et al. 2025."""

    def __init__(self, width: int, slope: float = 0.5) -> None:
        super().__init__()
        self.slope = nn.Parameter(torch.full((1,), float(slope)))
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))

    def squash(self, x: Tensor) -> Tensor:
        return torch.tanh(self.slope * x)

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.bias, self.weight, self.squash(x))


class Derf(DyT):
    """g·erf(a·x + s) + b, with scalars a and s. Chen et al. 2025."""

    def __init__(self, width: int, slope: float = 0.5) -> None:
        super().__init__(width, slope)
        self.shift = nn.Parameter(torch.zeros(1))

    def squash(self, x: Tensor) -> Tensor:
        return torch.erf(self.slope * x + self.shift)


class BatchNorm(nn.Module):
    """g·(x − mean)/√(var + ε) + b per feature, over the tokens on all devices. Ioffe and Szegedy 2015.

    Evaluation uses running averages of the mean and the variance.
    """

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, width: int, eps: float = 1e-5, momentum: float = 0.1) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))
        self.register_buffer("running_mean", torch.zeros(width))
        self.register_buffer("running_var", torch.ones(width))
        self.eps, self.momentum = eps, momentum

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2).to(self.weight.dtype)
        # torch's kernel sees one device only, and refuses a single token.
        if self.training and (dist.is_initialized() or len(rows) < 2):
            return self._over_all_devices(rows).view_as(x)
        statistics = self.running_mean, self.running_var
        return F.batch_norm(rows, *statistics, self.weight, self.bias, self.training, self.momentum, self.eps).view_as(
            x
        )

    def _over_all_devices(self, rows: Tensor) -> Tensor:
        totals = _SumOverDevices.apply(torch.cat([rows.sum(0), rows.new_full((1,), len(rows))]))
        count = totals[-1].detach().clamp(min=1)
        mean = totals[:-1] / count
        centred = rows - mean
        squares = _SumOverDevices.apply(centred.square().sum(0))
        with torch.no_grad():
            momentum = self.momentum * (count > 1).to(rows.dtype)
            self.running_mean.lerp_(mean, momentum)
            self.running_var.lerp_(squares / (count - 1).clamp(min=1), momentum)
        return torch.addcmul(self.bias, centred, self.weight * torch.rsqrt(squares / count + self.eps))


class _SumOverDevices(torch.autograd.Function):
    """Every device's loss depends on the sum, so its gradient is a sum over devices too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        if dist.is_initialized():
            dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _SumOverDevices.apply(gradient)
