"""Ways to go faster. Sharding and compiling act in place, which keeps the weights' names."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from skipnorm.model.block import Sublayer
from skipnorm.packing import Layout
from skipnorm.tasks.task import Network


def keep_freed_memory() -> None:
    """Allocate and free one large block, without touching it.

    glibc keeps freed memory up to twice the largest block that it has seen, of at most 32 MiB. The rest it returns to
    the system, and a small model would spend a tenth of each step on getting it back.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def shard(network: nn.Module, mesh: Any) -> None:
    """FSDP2. Each branch is gathered only while it runs. Residuals stay with the root: they also act between blocks."""
    from torch.distributed.fsdp import fully_shard

    branches = [module.branch for module in network.modules() if isinstance(module, Sublayer)]
    for module in (*branches, network):
        fully_shard(module, mesh=mesh)


def compile_blocks(network: Network) -> None:
    """One block's code serves them all, at any number of tokens."""
    for block in network.encoder.blocks:
        block.compile(dynamic=True)


def graphed(network: Network, shape: tuple[int, int]) -> Callable[[Network, Tensor, Layout], Tensor]:
    """A forward pass that replays CUDA graphs for training batches of this many sequences and tokens.

    A model this small spends its time on launching kernels, and a graph is one launch. Other batches run as usual.
    """
    compiled = torch.compile(type(network).forward, mode="reduce-overhead", dynamic=False)

    def forward(network: Network, tokens: Tensor, layout: Layout) -> Tensor:
        fits = network.training and layout.equal_lengths and (len(layout), layout.longest) == shape
        return compiled(network, tokens, layout) if fits else network(tokens, layout)

    return forward
