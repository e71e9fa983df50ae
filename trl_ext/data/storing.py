"""Putting rows into the `datasets` cache in one pass, though their columns are known only at the end.

Blocks of rows are first stored in a shape that suits any columns. Arrow then lays those side by side as one table.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

import pyarrow as pa
from datasets import Dataset, Features, List, Value

from .cells import CACHE_VERSION, ExactJson, Row, as_json

_ROWS_IN_BLOCK = 500
_NAMES = List(Value("string"))
# `cells` has a list for each of `names`. Those of `texts` hold text as it is, and the others JSON.
_BLOCK = Features(names=_NAMES, texts=_NAMES, cells=List(_NAMES))


def stored(rows: Callable[[], Iterator[Row]], source: str, stamp: object) -> Dataset:
    """What `rows()` yields, which is read again only if `stamp` changes. A column that is not all text is JSON."""
    arguments = {"rows": rows, "source": source, "cache_key": (CACHE_VERSION, stamp)}
    blocks = Dataset.from_generator(_blocks, _BLOCK, gen_kwargs=arguments, writer_batch_size=1)
    heads = blocks.select_columns(["names", "texts"])[:]
    text_blocks = Counter(name for names in heads["texts"] for name in names)
    is_text = {name: text_blocks[name] == len(blocks) for names in heads["names"] for name in names}
    features = Features({name: Value("string") if is_text[name] else ExactJson() for name in is_text})
    options = {"batched": True, "batch_size": 1, "remove_columns": list(_BLOCK), "desc": "Finding columns"}
    return blocks.with_format("arrow").map(partial(_table, features), features=features, **options).with_format(None)


def _blocks(rows: Callable[[], Iterator[Row]], source: str, cache_key: object) -> Iterator[Row]:
    unread, names = rows(), []
    while block := list(islice(unread, _ROWS_IN_BLOCK)):
        names = list(dict.fromkeys(name for row in block for name in row))
        columns = {name: [row.get(name) for row in block] for name in names}
        texts = [name for name, cells in columns.items() if set(map(type, cells)) == {str}]
        cells = [column if name in texts else as_json(column) for name, column in columns.items()]
        yield {"names": names, "texts": texts, "cells": cells}
    if not names:
        raise ValueError(f"{source} has no rows.")


def _table(features: Features, block: pa.Table) -> pa.Table:
    names, texts, cells = (block[column][0] for column in _BLOCK)
    columns = {name: column.values for name, column in zip(names.as_py(), cells, strict=True)}
    columns |= {x: as_json(columns[x].to_pylist()) for x in texts.as_py() if isinstance(features[x], ExactJson)}
    blank = [None] * len(cells[0])
    return pa.Table.from_pydict({name: columns.get(name, blank) for name in features}, features.arrow_schema)
