"""A key-value cache that is allocated once and written in place."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from . import flash
from .attention import Attention, additive
from .packing import Packing


class KVCache:
    """Prompts end at the same column, so that every row writes to the same one. Live rows are kept at the front.

    Attributes:
        store: (layers, keys and values, rows, heads, columns, D).
        length: The columns in use. `column` holds the last of them on the device.
        span: The columns that attention reads. It grows by `round_to` whenever `length` passes it.
    """

    store: Tensor

    def __init__(self, layers: int, prompt_mask: Tensor, max_new_tokens: int, round_to: int) -> None:
        self.rows, self.length = prompt_mask.shape
        self.layers, self.round_to, self.span = layers, round_to, self.length
        self.column = torch.tensor([self.length - 1], device=prompt_mask.device)
        self.is_token = torch.cat([prompt_mask, prompt_mask.new_ones(self.rows, max_new_tokens)], dim=1)

    def store_prompts(self, layer: int, rows: Tensor, key: Tensor, value: Tensor) -> None:
        """Write the (rows, prompt width, heads, D) keys and values of some rows' prompts."""
        if not hasattr(self, "store"):
            self.store = key.new_empty(self.layers, 2, self.rows, key.size(2), self.is_token.size(1), key.size(3))
        for cached, new in zip(self.store[layer], (key, value), strict=True):
            cached[rows, :, : self.length] = new.transpose(1, 2)

    def advance(self) -> None:
        """Open the next column."""
        self.length += 1
        self.column += 1
        if self.length > self.span:
            self.span = min(self.length + self.round_to - 1, self.is_token.size(1))
            self.store[..., self.length : self.span, :] = 0  # no mask hides a NaN

    def drop(self, finished: Tensor) -> Tensor:
        """Drop rows by moving the last live ones into their places. Returns the old place of each row left."""
        self.rows -= int(finished.sum())
        holes = finished[: self.rows].nonzero()[:, 0]
        movers = self.rows + (~finished[self.rows :]).nonzero()[:, 0]
        self.is_token[holes] = self.is_token[movers]
        for layer in self.store:
            layer[:, holes, :, : self.length] = layer[:, movers, :, : self.length]
        return torch.arange(self.rows, device=finished.device).index_copy(0, holes, movers)


@dataclass
class Prefill:
    """The layout of packed prompts, which also fills their `rows` of the cache."""

    packing: Packing
    cache: KVCache
    rows: Tensor
    slots: Tensor

    def attend(self, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.cache.store_prompts(attention.layer, self.rows, key[self.slots], value[self.slots])
        return self.packing.attend(attention, query, key, value)


@dataclass
class NewTokens:
    """The layout of decoding: one token for each live row. Its work depends on the cache's `rows` and `span` alone."""

    cache: KVCache
    masks: dict[int | None, Tensor] = field(default_factory=dict)
    spans: dict[int | None, tuple[flash.Spans, flash.Spans]] = field(default_factory=dict)

    def attend(self, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        cache, window = self.cache, attention.window
        keys, values = cache.store[attention.layer, :, : cache.rows]
        keys.index_copy_(2, cache.column, key.unsqueeze(2))
        values.index_copy_(2, cache.column, value.unsqueeze(2))
        if flash.serves(attention, query):
            return self._attend_spans(attention, query, keys, values)
        seen = slice(max(cache.span - cache.round_to - window + 1, 0) if window else 0, cache.span)
        if window not in self.masks:
            age = cache.column - torch.arange(seen.start, seen.stop, device=query.device)
            visible = cache.is_token[: cache.rows, None, None, seen] & (age >= 0) & (age < (window or cache.span))
            self.masks[window] = additive(visible, query.dtype)
        # The query heads that share a key head stand in for positions, so the cache is read once.
        grouped = query.unflatten(1, (key.size(1), -1))
        return attention(grouped, keys[:, :, seen], values[:, :, seen], self.masks[window]).flatten(1, 2)

    def _attend_spans(self, attention: Attention, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Each key head of each row is a row to the kernel, which reads only the columns that it may see."""
        cache, window, (rows, heads, columns, width) = self.cache, attention.window, keys.shape
        if window not in self.spans:
            lengths = cache.column + 1 - (~cache.is_token[:rows]).sum(dim=1)
            lengths = lengths.clamp(max=window or columns).repeat_interleave(heads)
            order = torch.arange(rows * heads + 1, device=query.device)
            starts = order * columns
            starts[:-1] += cache.column + 1 - lengths
            self.spans[window] = flash.Spans(order.int(), 1), flash.Spans(starts.int(), cache.span, lengths.int())
        keys, values = (x.view(-1, 1, width) for x in (keys, values))
        grouped = query.reshape(rows * heads, -1, width)
        output = flash.attend(replace(attention, window=None), grouped, keys, values, *self.spans[window])
        return output.reshape_as(query)
