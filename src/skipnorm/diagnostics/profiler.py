"""Measure signal and gradient in every block, by watching passes that happen anyway.

The stream "at" a block is what its attention sublayer reads, and its output is what the next block reads. That holds
for every residual scheme, also those that rebuild the stream from their memory.
"""

import math
from collections import defaultdict
from functools import partial
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from skipnorm.diagnostics.magnitudes import joint_norm, peak, precise, to_host, true_norm, underflow_level, whole
from skipnorm.model.block import Block
from skipnorm.model.encoder import Encoder
from skipnorm.packing import Layout

Profile = list[dict[str, Any]]  # one row per block, from input to output
SPLIT_GRADIENTS = ("attention_skip_grad", "attention_branch_grad", "feed_forward_skip_grad", "feed_forward_branch_grad")


class DepthProfiler:
    """Watches from its creation until `finish`, over any number of forward and backward passes."""

    def __init__(self, encoder: Encoder) -> None:
        self.blocks = cast(list[Block], list(encoder.blocks))
        self._readings: list[tuple[int, str, Tensor]] = []  # they stay on the device until `finish`
        self._layout = Layout.from_lengths([])
        self._previous = torch.empty(0)
        self._hooks = [
            encoder.register_forward_pre_hook(self._see_layout),
            encoder.final_norm.register_forward_pre_hook(self._see_output),
        ]
        for index, block in enumerate(self.blocks):
            self._hooks.append(block.attention.skip.register_forward_pre_hook(partial(self._see_stream, index)))
            taps = [tap for half in (block.attention, block.feed_forward) for tap in (half.skip, half.into_branch)]
            for tap, name in zip(taps, SPLIT_GRADIENTS, strict=True):
                self._hooks.append(tap.register_forward_hook(partial(self._see_tap, index, name)))

    def finish(self, loss_scale: float = 1.0) -> Profile:
        """Stop watching, and combine the passes of all devices. Call it after backward and before clipping."""
        self.stop()
        values = to_host([value for _, _, value in self._readings]).tolist()
        readings = [(block, name, value) for (block, name, _), value in zip(self._readings, values, strict=True)]
        everyone: list[Any] = [readings]
        if dist.is_initialized():
            everyone *= dist.get_world_size()
            dist.all_gather_object(everyone, readings)
        by_block: list[dict[str, list[float]]] = [defaultdict(list) for _ in self.blocks]
        for block, name, value in (reading for device in everyone for reading in device):
            by_block[block][name].append(value)
        # Each device's loss is multiplied by their number, because weight gradients are then averaged.
        rows = [_summarise(block, loss_scale * len(everyone)) for block in by_block]
        gradients = ([p.grad for p in block.parameters() if p.grad is not None] for block in self.blocks)
        level = underflow_level(next(self.blocks[0].parameters()).dtype)
        norms = to_host([joint_norm(block) for block in gradients]).tolist()
        return [
            {"block": index, "grad_norm": norm, **row, "underflow": norm < level or row["stream_grad"] < level}
            for index, (norm, row) in enumerate(zip(norms, rows, strict=True))
        ]

    def stop(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _see_layout(self, _: nn.Module, inputs: tuple[Tensor, Layout]) -> None:
        self._layout = inputs[1].to(precise(inputs[0][:0]).device)

    def _see_tap(self, block: int, name: str, tap: Any, _: tuple[Tensor], output: Tensor) -> None:
        self._watch_gradient(block, name, output, tap.gain)

    def _see_stream(self, block: int, _: nn.Module, inputs: tuple[Tensor]) -> None:
        self._watch_gradient(block, "stream_grad", inputs[0])
        self._see_boundary(block, inputs[0])

    def _see_output(self, _: nn.Module, inputs: tuple[Tensor]) -> None:
        self._see_boundary(len(self.blocks), inputs[0])

    def _watch_gradient(self, block: int, name: str, tensor: Tensor, gain: float = 1.0) -> None:
        def record(gradient: Tensor) -> None:
            self._readings.append((block, name, gain * true_norm(gradient)))

        if tensor.requires_grad:
            tensor.register_hook(record)

    def _see_boundary(self, next_block: int, stream: Tensor) -> None:
        x = precise(stream.detach())
        x = x.sum(1) if x.dim() == 3 else x  # hyper-connections: the sum of the streams, as at the output
        if next_block > 0:
            readings = _forward_readings(self._previous, x, self._layout)
            self._readings += [(next_block - 1, name, value) for name, value in readings.items()]
        self._previous = x


def _forward_readings(before: Tensor, after: Tensor, layout: Layout) -> dict[str, Tensor]:
    """Norms, sums and counts, which unlike ratios can be combined over batches and devices."""
    direction = _directions(after)
    lengths = layout.offsets.diff().double()
    pair_cosines = layout.sum(direction).square().sum(1) - layout.sum(direction.square().sum(1, keepdim=True))[:, 0]
    return {
        "tokens": lengths.sum(),
        "elements": lengths.sum() * after.shape[1],
        "sequences": (lengths > 1).double().sum(),
        "peak": peak(after),
        "input": true_norm(before),
        "output": true_norm(after),
        "change": true_norm(after - before),
        "centred": true_norm(after - layout.mean(after)[layout.owners]),
        "similarities": (pair_cosines / (lengths * (lengths - 1)).clamp(min=1)).sum(),
        "angles": torch.linalg.vecdot(_directions(before), direction).clamp(-1, 1).arccos().sum() / math.pi,
    }


def _directions(x: Tensor) -> Tensor:
    tiny = torch.finfo(x.dtype).tiny
    return F.normalize(x / peak(x).clamp(min=tiny), dim=1, eps=tiny)


def _summarise(readings: dict[str, list[float]], gradient_scale: float) -> dict[str, Any]:
    def norm(name: str) -> float:
        return math.hypot(*readings[name])

    def total(name: str) -> float:
        return sum(readings[name])

    return {
        "stream_grad": norm("stream_grad") / gradient_scale,
        # A scheme with no skip sends no gradient that way, and gets None.
        **{name: norm(name) / gradient_scale if readings[name] else None for name in SPLIT_GRADIENTS},
        "activation_rms": ratio(norm("output"), math.sqrt(total("elements"))),
        "activation_max": float(np.max(readings["peak"])),
        "update_ratio": ratio(norm("change"), norm("input")),
        "token_similarity": ratio(total("similarities"), total("sequences")),
        "token_diversity": ratio(norm("centred"), norm("output")),
        "angular_distance": ratio(total("angles"), total("tokens")),
    }


def ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else math.nan


class WeightChange:
    """‖W after − W before‖ / ‖W before‖ for each block, over one optimiser step."""

    def __init__(self, blocks: list[Block]) -> None:
        self.blocks = blocks
        self.before = [self._weights(block) for block in blocks]

    def ratios(self) -> list[float]:
        pairs = zip(self.blocks, self.before, strict=True)
        return to_host([true_norm(self._weights(block) - old) / true_norm(old) for block, old in pairs]).tolist()

    @staticmethod
    def _weights(block: Block) -> Tensor:
        return torch.cat([whole(parameter).flatten() for parameter in block.parameters()])
