"""Rows of tokens laid end to end, with no padding, and with a prefix that rows share stored once."""

from bisect import bisect_left
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ..rounding import round_up
from . import flash
from .attention import Attention, Layout
from .cpu_attention import TreeRuns
from .padded_blocks import PaddedBlocks

_OWN_KERNEL_DEVICES = ("cpu",)
_ROUND_TO = 16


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
    """Group the rows' indices so that each group packs into `budget` tokens. A longer row goes alone.

    The largest group sets the peak memory, so it is made as small as it can be without adding a group.
    """
    order = list(by_shared_prefix(rows))

    def filled_to(limit: int) -> list[list[int]]:
        groups: list[list[int]] = []
        used = 0
        for index, shared in order:
            used += len(rows[index]) - shared
            if not groups or used > limit:
                groups.append([])
                used = len(rows[index])
            groups[-1].append(index)
        return groups

    fewest = len(filled_to(budget))
    return filled_to(bisect_left(range(budget), True, key=lambda limit: len(filled_to(limit)) <= fewest))


class Packing:
    """The layout of packed rows.

    Attributes:
        tokens, positions: (N,) inputs of the model.
        slots: For each row, where its tokens lie among those N.
    """

    def __init__(self, rows: list[np.ndarray], device: torch.device) -> None:
        self.slots, shared = [np.arange(0)] * len(rows), [0] * len(rows)
        size, previous = 0, np.arange(0)
        for index, old in by_shared_prefix(rows):
            new = len(rows[index]) - old
            self.slots[index] = previous = np.concatenate([previous[:old], np.arange(size, size + new)])
            shared[index], size = old, size + new
        has_own_kernel = device.type in _OWN_KERNEL_DEVICES
        # Filler tokens, which no row holds, make sizes recur. Kernels and freed memory then fit the next pass too.
        size = round_up(size, _ROUND_TO) if has_own_kernel and size > 8 * _ROUND_TO else size
        tokens, positions = inputs = np.zeros((2, size), dtype=np.int64)
        for row, slots in zip(rows, self.slots, strict=True):
            tokens[slots], positions[slots] = row, np.arange(len(row))
        self.tokens, self.positions = torch.from_numpy(inputs).to(device)
        self._shared = shared
        self._rows: Layout | None = TreeRuns(self.slots, positions) if has_own_kernel else None

    def padded_slots(self, attention_mask: Tensor) -> Tensor:
        """`slots` in the shape of the rows' `attention_mask`. Padding points at slot 0."""
        slots = torch.from_numpy(np.concatenate(self.slots)).to(attention_mask.device)
        return slots.new_zeros(attention_mask.shape).masked_scatter(attention_mask.bool(), slots)

    def attend(self, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self._rows is None:  # the kernel follows the precision, which the first layer shows
            layout = flash.FlashRows if flash.serves(attention, query) else PaddedBlocks
            self._rows = layout(self.slots, self._shared, query.device)
        return self._rows.attend(attention, query, key, value)
