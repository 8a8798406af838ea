"""Full self-attention within each sequence of a packed batch."""

from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from skipnorm.kernels.tiles import Plan, Tile, plan_tiles
from skipnorm.packing import Layout


def packed_attention(qkv: Tensor, layout: Layout, keep_bytes: int = 0) -> Tensor:
    """softmax(q·kᵀ/√size)·v, from tokens × 3 × heads × size to tokens × heads × size.

    Up to `keep_bytes` of probabilities are kept for the backward pass, which recomputes the rest.
    """
    if _has_fused_kernel(qkv):
        from torch.nn.attention.varlen import varlen_attn  # slow to import, and of use on CUDA only

        query, key, value = qkv.unbind(1)
        offsets, longest = layout.offsets, layout.longest
        return varlen_attn(query, key, value, offsets, offsets, longest, longest)  # type: ignore[return-value]
    # The tiles differ in every batch, so a compiled graph of them could never be reused.
    portable = torch.compiler.disable(_portable_attention) if torch.compiler.is_compiling() else _portable_attention
    return portable(qkv, layout, keep_bytes)


def _has_fused_kernel(qkv: Tensor) -> bool:
    size = qkv.shape[-1]
    return (
        qkv.is_cuda
        and qkv.dtype in (torch.bfloat16, torch.float16)
        and size % 8 == 0
        and size <= 256
        and len(qkv) > 0
        and torch.cuda.get_device_capability(qkv.device) >= (8, 0)
    )


def _portable_attention(qkv: Tensor, layout: Layout, keep_bytes: int) -> Tensor:
    if qkv.is_cpu and len(qkv) and not qkv.requires_grad:
        return _forward_only(qkv, layout)
    key = (qkv.shape[2], qkv.dtype, qkv.device)
    if key not in layout.plans:
        layout.plans[key] = plan_tiles(layout.lengths, *key)
    return _TiledAttention.apply(qkv, layout.plans[key], keep_bytes if qkv.requires_grad else 0)


def _forward_only(qkv: Tensor, layout: Layout) -> Tensor:
    """torch's CPU kernel is slow only backward. It takes each run of equal lengths as a batch, where it lies."""
    runs = [(len(list(run)), length) for length, run in groupby(layout.lengths.tolist()) if length]
    outputs = [
        F.scaled_dot_product_attention(*rows.unflatten(0, run).permute(2, 0, 3, 1, 4)).transpose(1, 2).flatten(0, 1)
        for run, rows in zip(runs, qkv.split([count * length for count, length in runs]), strict=True)
    ]
    return torch.cat(outputs)


def _probabilities(tile: Tile, query: Tensor, key: Tensor) -> Tensor:
    scores = torch.bmm(tile.queries(query), tile.keys(key).mT)
    if tile.filler_bias is not None:
        scores[:, :, -tile.filler_bias.shape[-1] :] += tile.filler_bias
    return torch.softmax(scores, -1, out=scores)


class _TiledAttention(torch.autograd.Function):
    """Plain matrix products over tiles that stay in cache. On CPUs this beats torch's fused kernel."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, plan: Plan, keep_bytes: int) -> Tensor:
        tokens, _, heads, size = qkv.shape
        tiled = qkv.reshape(-1, size).index_select(0, plan.qkv_to_tiles).view(3, plan.rows, size)
        query, key, value = tiled
        query *= size**-0.5
        output = torch.empty_like(query)
        kept = []
        for tile in plan.tiles:
            probabilities = _probabilities(tile, query, key)
            torch.bmm(probabilities, tile.keys(value), out=tile.queries(output))
            keep_bytes -= probabilities.nbytes
            kept.append(probabilities if keep_bytes >= 0 else None)
        ctx.plan = plan
        ctx.save_for_backward(tiled, *kept)
        return output.index_select(0, plan.output_from_tiles).view(tokens, heads, size)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        plan: Plan = ctx.plan
        tokens, heads, size = gradient.shape
        tiled, *kept = ctx.saved_tensors
        query, key, value = tiled
        d_output = gradient.reshape(-1, size).index_select(0, plan.output_to_tiles).index_fill_(0, plan.filler, 0)
        d_tiled = torch.empty_like(tiled)
        d_query, d_key, d_value = d_tiled
        for tile, saved in zip(plan.tiles, kept, strict=True):
            probabilities = _probabilities(tile, query, key) if saved is None else saved
            d_rows = tile.queries(d_output)
            d_probabilities = torch.bmm(d_rows, tile.keys(value).mT)
            d_scores = torch._softmax_backward_data(d_probabilities, probabilities, -1, probabilities.dtype)
            earlier = int(tile.first_query > 0)  # a long sequence adds up over several tiles
            tile.keys(d_value).baddbmm_(probabilities.mT, d_rows, beta=earlier)
            tile.keys(d_key).baddbmm_(d_scores.mT, tile.queries(query), beta=earlier)
            torch.bmm(d_scores, tile.keys(key), out=tile.queries(d_query))
        d_query *= size**-0.5
        return d_tiled.view(-1, size).index_select(0, plan.qkv_from_tiles).view(tokens, 3, heads, size), None, None
