"""Cut the attention of a packed batch into equal-sized matrices, in groups that fit the cache.

Lengths are rounded up so that similar sequences share one batched product. The filler rows that this adds
exist only inside the kernel: they are masked as keys and dropped as queries.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from skipnorm.packing import send

CPU_TILE_BYTES = 2**21
ACCELERATOR_TILE_BYTES = 2**28  # there, launches cost more than cache misses


@dataclass(frozen=True, slots=True)
class Tile:
    """`count` matrices, each one head of one sequence, and a range of their queries."""

    first_row: int
    count: int
    length: int
    first_query: int
    query_count: int
    filler_bias: Tensor | None  # count × 1 × last keys: −inf at filler

    def keys(self, rows: Tensor) -> Tensor:
        return self._view(rows, 0, self.length)

    def queries(self, rows: Tensor) -> Tensor:
        return self._view(rows, self.first_query, self.query_count)

    def _view(self, rows: Tensor, first: int, number: int) -> Tensor:
        size = rows.shape[1]
        offset = int(rows.storage_offset()) + (self.first_row + first) * size
        return rows.as_strided((self.count, number, size), (self.length * size, size, 1), offset)


@dataclass(frozen=True)
class Plan:
    """The tiles, and row indices between packed order (token, head) and tiled order (sequence, head, position)."""

    tiles: list[Tile]
    rows: int
    qkv_to_tiles: Tensor
    qkv_from_tiles: Tensor
    output_to_tiles: Tensor
    output_from_tiles: Tensor
    filler: Tensor


def plan_tiles(lengths: np.ndarray, heads: int, dtype: torch.dtype, device: torch.device) -> Plan:
    granule = 32 // dtype.itemsize  # whole vector registers
    order = np.argsort(lengths, kind="stable")
    first_token = np.repeat((lengths.cumsum() - lengths)[order], heads)  # from here on, one entry per matrix
    real = np.repeat(lengths[order], heads)
    padded = -(-real // granule) * granule
    first_row = padded.cumsum() - padded

    matrix = np.repeat(np.arange(len(padded)), padded)  # from here on, one entry per tiled row
    position = np.arange(len(matrix)) - first_row[matrix]
    is_real = position < real[matrix]
    token, head = first_token[matrix] + np.where(is_real, position, 0), matrix % heads
    to_tiles = token * heads + head
    from_tiles = np.empty(is_real.sum(), np.int64)
    from_tiles[to_tiles[is_real]] = np.flatnonzero(is_real)
    part = np.arange(3)[:, None]
    indices = (
        token * 3 * heads + head + part * heads,
        from_tiles.reshape(-1, 1, heads) + part * len(matrix),
        to_tiles,
        from_tiles,
        np.flatnonzero(~is_real),
    )

    is_filler_key = (padded - granule)[:, None] + np.arange(granule) >= real[:, None]
    bias = send(torch.from_numpy(np.where(is_filler_key, -np.inf, 0)).to(dtype), device)[:, None]
    scores = (CPU_TILE_BYTES if device.type == "cpu" else ACCELERATOR_TILE_BYTES) // dtype.itemsize
    tiles = [
        Tile(
            first_row=int(first_row[group.start]),
            count=group.stop - group.start,
            length=length,
            first_query=queries.start,
            query_count=len(queries),
            filler_bias=bias[group] if is_filler_key[group].any() else None,
        )
        for length, group, queries in _cut(padded, scores)
    ]
    return Plan(tiles, len(matrix), *(send(torch.from_numpy(index.ravel()), device) for index in indices))


def _cut(padded: np.ndarray, scores: int) -> Iterator[tuple[int, slice, range]]:
    """Runs of equal length, cut into groups of matrices and ranges of queries with about `scores` scores each."""
    lengths, starts, counts = (column.tolist() for column in np.unique(padded, return_index=True, return_counts=True))
    for length, start, count in zip(lengths, starts, counts, strict=True):
        if length == 0:
            continue
        matrices = max(1, scores // length**2 // 2 * 2)  # an even number shares out evenly over threads
        queries = min(length, max(64, scores // length))
        for first in range(start, start + count, matrices):
            for first_query in range(0, length, queries):
                group = slice(first, min(first + matrices, start + count))
                yield length, group, range(first_query, min(first_query + queries, length))
