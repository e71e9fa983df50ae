"""Rows of tokens laid end to end, with no padding, and with a prefix that rows share stored once."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from .attention import Attention

_ROUND_TO = {"cpu": 1}
_ACCELERATOR_ROUND_TO = 128


def padding_free_rows(input_ids: Tensor, position_ids: Tensor) -> list[np.ndarray]:
    """The texts of a batch in which they lie end to end, each with positions from 0."""
    starts = np.flatnonzero(position_ids.cpu().numpy() == 0)
    return np.split(input_ids.flatten().cpu().numpy(), starts[1:])


def unpadded_rows(input_ids: Tensor, attention_mask: Tensor) -> list[np.ndarray]:
    return [ids[mask] for ids, mask in zip(input_ids.cpu().numpy(), attention_mask.bool().cpu().numpy(), strict=True)]


def by_shared_prefix(rows: list[np.ndarray]) -> Iterator[tuple[int, int]]:
    """Each row's index and how many leading tokens it shares with the row before, in the order that shares most."""
    previous = np.arange(0)
    for index in sorted(range(len(rows)), key=lambda index: rows[index].tobytes()):
        overlap = min(len(previous), len(rows[index]))
        yield index, int(np.cumprod(previous[:overlap] == rows[index][:overlap]).sum())
        previous = rows[index]


def split_by_tokens(rows: list[np.ndarray], budget: int) -> list[list[int]]:
    """Group the rows' indices so that each group packs into `budget` tokens. A longer row goes alone."""
    groups: list[list[int]] = []
    used = 0
    for index, shared in by_shared_prefix(rows):
        used += len(rows[index]) - shared
        if not groups or used > budget:
            groups.append([])
            used = len(rows[index])
        groups[-1].append(index)
    return groups


@dataclass
class _Block:
    """Rows whose attention has one shape, and so runs as one call."""

    query_positions: Tensor  # (rows, queries)
    keys: int
    from_start: bool  # whether every token of the rows is a query
    masks: dict[int | None, Tensor] = field(default_factory=dict)

    def mask(self, window: int | None) -> Tensor | None:
        if self.from_start and (window is None or window >= self.keys):
            return None
        if window not in self.masks:
            queries = self.query_positions[:, None, :, None]
            keys = torch.arange(self.keys, device=queries.device)
            self.masks[window] = (keys <= queries) & (keys > queries - (window or self.keys))
        return self.masks[window]


class Packing:
    """The layout of packed rows.

    Attributes:
        tokens, positions: (N,) inputs of the model.
        slots: For each row, where its tokens lie among those N.
    """

    def __init__(self, rows: list[np.ndarray], device: torch.device, round_to: int | None = None) -> None:
        """Attention sees lengths rounded up to `round_to`: on a GPU, fewer calls are worth a little padding."""
        round_to = round_to or _ROUND_TO.get(device.type, _ACCELERATOR_ROUND_TO)
        self._exact_rows = round_to == 1
        self.slots = [np.arange(0)] * len(rows)
        tokens, positions = [], []
        shapes = defaultdict(list)
        size, previous = 0, np.arange(0)
        for index, shared in by_shared_prefix(rows):
            length = len(rows[index])
            tokens.append(rows[index][shared:])
            positions.append(np.arange(shared, length))
            self.slots[index] = previous = np.concatenate([previous[:shared], size + np.arange(length - shared)])
            size += length - shared
            if shared < length:
                # Attending from a short prefix again costs less than the mask that would leave it out.
                first = shared if 4 * shared > length else 0
                queries, keys = (-(-count // round_to) * round_to for count in (length - first, length))
                shapes[queries, keys, first == 0].append((previous, first, shared))

        def joined(parts: list[np.ndarray]) -> Tensor:
            return torch.from_numpy(np.concatenate(parts)).to(device)

        self.tokens, self.positions = joined(tokens), joined(positions)
        self._blocks = []
        query_slots, key_slots = [], []
        output_index, outputs = np.empty(size, dtype=np.int64), 0
        for (queries, keys, from_start), members in shapes.items():
            query_positions = []
            for slots, first, shared in members:
                query_positions.append(np.minimum(first + np.arange(queries), len(slots) - 1))
                query_slots.append(slots[query_positions[-1]])
                key_slots.append(slots.take(np.arange(keys), mode="clip"))
                output_index[slots[shared:]] = outputs + np.arange(shared, len(slots)) - first
                outputs += queries
            self._blocks.append(_Block(joined(query_positions).view(-1, queries), keys, from_start))
        self._query_slots, self._key_slots = joined(query_slots), joined(key_slots)
        self._output_index = joined([output_index])

    def padded_slots(self, attention_mask: Tensor) -> Tensor:
        """`slots` in the shape of the rows' `attention_mask`. Padding points at slot 0."""
        slots = torch.from_numpy(np.concatenate(self.slots)).to(attention_mask.device)
        return slots.new_zeros(attention_mask.shape).masked_scatter(attention_mask.bool(), slots)

    def attend(self, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query_sizes = [block.query_positions.numel() for block in self._blocks]
        key_sizes = [len(block.query_positions) * block.keys for block in self._blocks]
        queries = query.index_select(0, self._query_slots).split(query_sizes)
        keys, values = (x.index_select(0, self._key_slots).split(key_sizes) for x in (key, value))
        outputs = []
        for block, *inputs in zip(self._blocks, queries, keys, values, strict=True):
            query, key, value = (x.unflatten(0, (len(block.query_positions), -1)).transpose(1, 2) for x in inputs)
            outputs.append(
                attention(query, key, value, block.mask(attention.window), self._exact_rows)
                .transpose(1, 2)
                .flatten(0, 1)
            )
        return torch.cat(outputs).index_select(0, self._output_index)
