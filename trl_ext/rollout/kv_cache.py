"""A key-value cache that is allocated once and written in place."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .attention import Attention
from .packing import Packing


class KVCache:
    """The layout of decoding: one new token for each live row.

    Prompts end at the same column, so that every row writes to the same one. Live rows are kept at the front.
    """

    def __init__(self, prompt_mask: Tensor, max_new_tokens: int) -> None:
        self.rows, self.length = prompt_mask.shape
        self.visible = torch.cat([prompt_mask, prompt_mask.new_ones(self.rows, max_new_tokens)], dim=1)
        self.layers: dict[int, tuple[Tensor, ...]] = {}

    def store_prompts(self, layer: int, rows: Tensor, key: Tensor, value: Tensor) -> None:
        """Write the (rows, prompt width, heads, D) keys and values of some rows' prompts."""
        if layer not in self.layers:
            shape = (self.rows, key.size(2), self.visible.size(1))
            self.layers[layer] = tuple(x.new_empty(*shape, x.size(3)) for x in (key, value))
        for cached, new in zip(self.layers[layer], (key, value), strict=True):
            cached[rows, :, : self.length] = new.transpose(1, 2)

    def attend(self, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = self.layers[attention.layer]
        keys[: self.rows, :, self.length - 1] = key
        values[: self.rows, :, self.length - 1] = value
        seen = slice(max(self.length - (attention.window or self.length), 0), self.length)
        # The query heads that share a key head stand in for positions, so the cache is read once.
        grouped = query.unflatten(1, (key.size(1), -1))
        mask = self.visible[: self.rows, None, None, seen]
        return attention(grouped, keys[: self.rows, :, seen], values[: self.rows, :, seen], mask).flatten(1, 2)

    def drop(self, finished: Tensor) -> Tensor:
        """Drop rows by moving the last live ones into their places. Returns the old place of each row left."""
        self.rows -= int(finished.sum())
        holes = finished[: self.rows].nonzero()[:, 0]
        movers = self.rows + (~finished[self.rows :]).nonzero()[:, 0]
        self.visible[holes] = self.visible[movers]
        for layer in self.layers.values():
            for cached in layer:
                cached[holes, :, : self.length] = cached[movers, :, : self.length]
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
