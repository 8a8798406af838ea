"""Which optimiser (`optimizer=`), and which weights get which rate and decay."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from skipnorm.components import factory
from skipnorm.config import Settings
from skipnorm.errors import UserError, first_line
from skipnorm.model.residuals import Residual
from skipnorm.tasks.task import Network
from skipnorm.training.schedulers import build_scheduler


def build_optimizer(network: Network, settings: Settings, fused: bool) -> Optimizer:
    """Only weight matrices decay: not norms, biases, gates' offsets or mixing weights.

    Word vectors have a rate of their own, because each is seen in few steps. So may a residual's weights, because
    their effects multiply over the depth.
    """
    optim = settings.optim
    matrices = {module.weight for module in network.modules() if isinstance(module, nn.Linear | nn.Embedding)}
    residuals = nn.ModuleList(module for module in network.modules() if isinstance(module, Residual))
    rates = dict.fromkeys(residuals.parameters(), optim.lr * optim.residual_lr_scale)
    rates |= dict.fromkeys(network.embedding.word_tables(), optim.embedding_lr)  # type: ignore[operator]
    groups = defaultdict(list)
    for parameter in (parameter for parameter in network.parameters() if parameter.requires_grad):
        lr = rates.get(parameter, optim.lr)
        groups[lr, optim.weight_decay if parameter in matrices else 0.0].append(parameter)
    options = [{"params": group, "lr": lr, "weight_decay": decay} for (lr, decay), group in groups.items()]
    block_matrices = matrices.intersection(network.encoder.blocks.parameters())
    return factory("optimizer", settings.optimizer, lr=optim.lr, fused=fused, block_matrices=block_matrices)(options)


def clip_norm(weights: list[nn.Parameter], limit: float) -> None:
    """torch's clip_grad_norm_, but a CPU is spared multiplying all gradients by 1. A GPU would wait to know that."""
    gradients = (gradient for weight in weights if (gradient := weight.grad) is not None)
    norm = nn.utils.get_total_norm([_norm_by_dot(each) if each.numel() > 2**20 else each for each in gradients])
    if not (type(norm) is torch.Tensor and norm.is_cpu and norm.item() < limit):
        nn.utils.clip_grads_with_norm_(weights, limit, norm)


def _norm_by_dot(table: torch.Tensor) -> torch.Tensor:
    """On a CPU, torch's own norm uses one thread."""
    plain = type(table) is torch.Tensor and table.is_cpu and not table.is_sparse
    return table.flatten().dot(table.flatten()).sqrt() if plain else table


class Muon(Optimizer):
    """torch's Muon on the blocks' matrices, and AdamW on the rest. Jordan et al. 2024.

    They are one optimiser, so that Lightning still accumulates and clips. Muon's updates are scaled to the size of
    AdamW's (Liu et al. 2025), so the two share `optim.lr`.
    """

    def __init__(
        self,
        params: list[dict[str, Any]],
        block_matrices: set[nn.Parameter],
        momentum: float = 0.95,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        def part(inside: bool) -> list[dict[str, Any]]:
            return [{**g, "params": [p for p in g["params"] if (p in block_matrices) == inside]} for g in params]

        self.parts = [
            torch.optim.Muon(part(True), momentum=momentum, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(part(False), betas=betas, eps=eps),
        ]
        super().__init__([group for optimizer in self.parts for group in optimizer.param_groups], {})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        groups = iter(self.param_groups)
        for optimizer in self.parts:  # loading a checkpoint replaces our groups and state, so lend them at each step
            optimizer.param_groups, optimizer.state = [next(groups) for _ in optimizer.param_groups], self.state
            optimizer.step()
        return loss


def check_optimizer(settings: Settings) -> None:
    """Take one step on one matrix, so that wrong options are refused before any data loads."""
    if taken := settings.optimizer.keys() & {"lr", "weight_decay"}:
        raise UserError(
            f"optimizer.{min(taken)} would be overruled. Set optim.{min(taken)}, which every optimiser follows."
        )
    weight = nn.Parameter(torch.ones(2, 2))
    weight.grad = torch.ones(2, 2)
    group = {"params": [weight], "lr": settings.optim.lr, "weight_decay": settings.optim.weight_decay}
    try:
        optimizer = factory("optimizer", settings.optimizer, lr=settings.optim.lr, block_matrices={weight})([group])
        build_scheduler(optimizer, settings, steps=1_000 + settings.optim.warmup_steps)
        optimizer.step()
    except UserError:
        raise
    except (TypeError, ValueError, RuntimeError, AttributeError) as error:
        raise UserError(f"Check the options of optimizer and scheduler. They fail with: {first_line(error)}") from error
