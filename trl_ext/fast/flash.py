"""Attention on a GPU through torch's FlashAttention, which takes rows of any lengths in one call."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .attention import Attention


def serves(attention: Attention, query: Tensor) -> bool:
    """Whether the kernel can attend this (tokens, heads, D) `query`. It needs half precision and a recent GPU."""
    if not query.is_cuda or attention.softcap is not None or query.size(2) % 8:
        return False
    rows = query[None].transpose(1, 2)
    call = torch.backends.cuda.SDPAParams(rows, rows, rows, None, attention.dropout, False, False)
    return torch.backends.cuda.can_use_flash_attention(call)


@dataclass
class Spans:
    """Where each row lies in a list of tokens. The tensors are int32.

    Attributes:
        starts: (rows + 1,), the last of which is the end of the list.
        lengths: (rows,), if a row may end before the next begins.
    """

    starts: Tensor
    longest: int
    lengths: Tensor | None = None

    @classmethod
    def end_to_end(cls, lengths: list[int], device: torch.device) -> "Spans":
        return cls(torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32, device=device), max(lengths))


def attend(attention: Attention, query: Tensor, key: Tensor, value: Tensor, queries: Spans, keys: Spans) -> Tensor:
    """Causal attention in which each row's queries are its last tokens."""
    # The operator behind `varlen_attn`, which offers no dropout.
    return torch.ops.aten._flash_attention_forward(
        *(query, key, value, queries.starts, keys.starts, queries.longest, keys.longest),
        dropout_p=attention.dropout,
        is_causal=True,
        return_debug_mask=False,
        scale=attention.scale,
        window_size_left=attention.window and attention.window - 1,
        window_size_right=attention.window and 0,
        seqused_k=keys.lengths,
    )[0]


class FlashRows:
    """Attends rows that hold the given `slots`, and share as many leading ones as `shared` says with earlier rows."""

    def __init__(self, slots: list[np.ndarray], shared: list[int], device: torch.device) -> None:
        pairs = [(row, old) for row, old in zip(slots, shared, strict=True) if old < len(row)]
        pairs.sort(key=lambda pair: pair[0][-1])  # as their own tokens lie, so that the queries need no moving
        self._queries = Spans.end_to_end([len(row) - old for row, old in pairs], device)
        self._keys = Spans.end_to_end([len(row) for row, _ in pairs], device)
        self._key_slots = torch.from_numpy(np.concatenate([row for row, _ in pairs])).to(device)

    def attend(self, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if len(self._key_slots) > len(key):
            key, value = (x.index_select(0, self._key_slots) for x in (key, value))
        return attend(attention, query, key, value, self._queries, self._keys)
