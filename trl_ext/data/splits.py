"""Holding rows out for evaluation, so that no prompt is on both sides."""

import logging
from collections import Counter
from functools import partial
from os.path import commonprefix

import numpy as np
import xxhash
from datasets import Dataset, IterableDataset
from datasets.fingerprint import Hasher

from .cells import CACHE_VERSION, Batch, Row, Rows, unbatched

_MOST_ROWS = 64
_IMAGES = ("image", "images")
logger = logging.getLogger(__name__)


def hold_out(dataset: Rows, seed: int, text_field: str = "text") -> tuple[Rows, Rows]:
    """The training rows, and a tenth of the rows (at most 64) together with all others that share their prompts."""
    columns = ("prompt", "messages", "chosen", "input_ids", text_field)
    first = next(iter(dataset))
    column = next((name for name in columns if name in first), None)
    if isinstance(dataset, IterableDataset):
        return _split_stream(dataset, column)
    order = np.random.default_rng(seed).permutation(len(dataset))
    # The same words about other pictures are another prompt.
    keys = order if column is None or first.keys() & _IMAGES else _keys(dataset, column)[order]
    is_held = np.isin(keys, list(_held_keys(keys.tolist())))
    if is_held.all():
        is_held[_share(len(keys)) :] = False
    return dataset.select(order[~is_held]), dataset.select(order[is_held])


def _split_stream(stream: IterableDataset, column: str | None) -> tuple[IterableDataset, IterableDataset]:
    keys = [_key(row, column) for row in stream.take(10 * _MOST_ROWS)]
    held = _held_keys(keys)
    if held == set(keys):
        return stream, stream.take(_share(len(keys)))
    # After `skip`, the order of a stream's shards could not be shuffled.
    return (
        stream.filter(lambda row: _key(row, column) not in held),
        stream.take(len(keys)).filter(lambda row: _key(row, column) in held),
    )


def _share(rows: int) -> int:
    return min(max(rows // 10, 1), _MOST_ROWS)


def _held_keys(keys: list[int]) -> set[int]:
    """The first prompts, until their rows make up the share. One that has more rows than that is left to training."""
    if len(keys) < 2:
        raise ValueError("The dataset needs at least two rows, since one is held out.")
    sizes, wanted = Counter(keys), _share(len(keys))
    if len(sizes) == 1:
        logger.warning("Every row has the same prompt, so the held-out prompt is also trained on.")
    largest, held = max(wanted, min(sizes.values())), set()
    for key, size in sizes.items():
        if wanted > 0 and size <= largest:
            held.add(key)
            wanted -= size
    return held


def _keys(dataset: Dataset, column: str) -> np.ndarray:
    source = dataset.select_columns([column, "rejected"] if column == "chosen" else column)
    add_keys = partial(_batch_keys, column, CACHE_VERSION)
    keyed = source.map(add_keys, batched=True, remove_columns=source.column_names, desc="Comparing prompts")
    return keyed.with_format("numpy")[:]["key"]


def _batch_keys(column: str, _version: str, batch: Batch) -> dict[str, list[int]]:
    return {"key": [_key(row, column) for row in unbatched(batch)]}


def _key(row: Row, column: str | None) -> int:
    prompt = row[column] if column else row
    if column == "chosen" and isinstance(prompt, str):  # two whole texts, whose answers may begin alike
        shared = commonprefix([prompt, row["rejected"]])  # noqa: RUF071
        prompt = shared.rpartition("\n")[0].strip() or shared or prompt
    elif column in ("prompt", "messages") and isinstance(prompt, list):
        prompt = " ".join(str(message["content"]) for message in prompt if message["role"] != "assistant")
    pictures = [Hasher.hash(row[name]) for name in _IMAGES if name in row]
    return xxhash.xxh3_64_intdigest(" ".join(str(prompt).split() + pictures).encode()) >> 1
