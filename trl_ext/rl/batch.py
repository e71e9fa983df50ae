"""Reading and cutting a rollout, held as TRL holds it: a dict of left-padded prompts and right-padded completions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..fast.packing import by_shared_prefix, split_by_tokens, unpadded_rows

Batch = dict[str, Any]


def policy_mask(batch: Batch) -> Tensor:
    """(B, T), true on the completion tokens that the policy chose: neither padding nor tool output."""
    mask = batch["completion_mask"].bool()
    return mask & batch["tool_mask"].bool() if "tool_mask" in batch else mask


def whole_rows(batch: Batch) -> tuple[Tensor, Tensor]:
    """The `input_ids` and `attention_mask` of prompt plus completion."""
    input_ids = torch.cat([batch["prompt_ids"], batch["completion_ids"]], dim=1)
    return input_ids, torch.cat([batch["prompt_mask"], batch["completion_mask"]], dim=1)


def row_count(batch: Batch) -> int:
    return len(batch["prompt_ids"])


def select(batch: Batch, rows: Sequence[int], multiple_of: int | None = None) -> Batch:
    """Some rows of `batch`, with every tensor trimmed to their longest prompt or completion."""
    rows, multiple = list(rows), multiple_of or 1
    prompt_width, width = (
        -(-max(int(batch[mask][rows].sum(dim=1).max()), 1) // multiple) * multiple
        for mask in ("prompt_mask", "completion_mask")
    )

    def cut(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [value[row] for row in rows]
        if value.dim() < 2:
            return value[rows] if value.dim() else value
        return value[rows, -prompt_width:] if name.startswith("prompt_") else value[rows, :width]

    return {name: cut(name, value) for name, value in batch.items()}


def shuffled(batch: Batch, parts: int) -> Batch:
    """`batch` in random order, except that within each of its `parts`, rows that begin alike lie together."""
    rows = _token_rows(batch)
    order = []
    for part in np.array_split(torch.randperm(len(rows)).numpy(), parts):
        order += [int(part[index]) for index, _ in by_shared_prefix([rows[row] for row in part])]
    return select(batch, order)


def pass_rows(batch: Batch, budget: int, shares_prefixes: bool) -> list[list[int]]:
    """Group the rows of `batch` into passes of at most `budget` tokens, counted packed or else padded."""
    rows = _token_rows(batch)
    if shares_prefixes:
        return split_by_tokens(rows, budget)
    size = max(budget // (batch["prompt_ids"].size(1) + batch["completion_ids"].size(1)), 1)
    order = sorted(range(len(rows)), key=lambda row: len(rows[row]))
    return [order[start : start + size] for start in range(0, len(rows), size)]


def _token_rows(batch: Batch) -> list[np.ndarray]:
    return unpadded_rows(*whole_rows(batch))
