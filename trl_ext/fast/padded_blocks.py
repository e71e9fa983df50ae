"""Attention for packed rows on an accelerator without FlashAttention. Fewer calls are worth a little padding."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ..rounding import round_up
from .attention import Attention, additive

_ROUND_TO = 128


@dataclass
class _Block:
    """Rows whose attention has one shape, and so runs as one call."""

    query_positions: Tensor  # (rows, queries)
    keys: int
    from_start: bool  # whether every token of the rows is a query
    masks: dict[int | None, Tensor] = field(default_factory=dict)

    def mask(self, window: int | None, dtype: torch.dtype) -> Tensor | None:
        if self.from_start and (window is None or window >= self.keys):
            return None
        if window not in self.masks:
            queries = self.query_positions[:, None, :, None]
            keys = torch.arange(self.keys, device=queries.device)
            self.masks[window] = additive((keys <= queries) & (keys > queries - (window or self.keys)), dtype)
        return self.masks[window]


class PaddedBlocks:
    """Attends rows that hold the given `slots`, and share as many leading ones as `shared` says with earlier rows."""

    def __init__(self, slots: list[np.ndarray], shared: list[int], device: torch.device) -> None:
        shapes = defaultdict(list)
        for row, old in zip(slots, shared, strict=True):
            if old < len(row):
                # Attending from a short prefix again costs less than the mask that would leave it out.
                first = old if 4 * old > len(row) else 0
                queries, keys = round_up(len(row) - first, _ROUND_TO), round_up(len(row), _ROUND_TO)
                shapes[queries, keys, first == 0].append((row, first, old))

        def joined(parts: list[np.ndarray]) -> Tensor:
            return torch.from_numpy(np.concatenate(parts)).to(device)

        self._blocks = []
        query_slots, key_slots = [], []
        output_index, outputs = np.empty(sum(map(len, slots)) - sum(shared), dtype=np.int64), 0
        for (queries, keys, from_start), members in shapes.items():
            query_positions = []
            for row, first, old in members:
                query_positions.append(np.minimum(first + np.arange(queries), len(row) - 1))
                query_slots.append(row[query_positions[-1]])
                key_slots.append(row.take(np.arange(keys), mode="clip"))
                output_index[row[old:]] = outputs + np.arange(old, len(row)) - first
                outputs += queries
            self._blocks.append(_Block(joined(query_positions).view(-1, queries), keys, from_start))
        self._query_slots, self._key_slots = joined(query_slots), joined(key_slots)
        self._output_index = joined([output_index])

    def attend(self, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query_sizes = [block.query_positions.numel() for block in self._blocks]
        key_sizes = [len(block.query_positions) * block.keys for block in self._blocks]
        queries = query.index_select(0, self._query_slots).split(query_sizes)
        keys, values = (x.index_select(0, self._key_slots).split(key_sizes) for x in (key, value))
        outputs = []
        for block, *inputs in zip(self._blocks, queries, keys, values, strict=True):
            query, key, value = (x.unflatten(0, (len(block.query_positions), -1)).transpose(1, 2) for x in inputs)
            mask = block.mask(attention.window, query.dtype)
            outputs.append(attention(query, key, value, mask).transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._output_index)
