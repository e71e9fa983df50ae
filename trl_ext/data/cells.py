"""Keeping cells in a `datasets` table exactly as they were given, and knowing where each row came from."""

import json
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from typing import Any, TypeAlias

import pyarrow as pa
from datasets import Dataset, Features, IterableDataset, Json, concatenate_datasets
from datasets.features.features import register_feature

Row: TypeAlias = dict[str, Any]
Rows: TypeAlias = Dataset | IterableDataset
Batch: TypeAlias = Mapping[str, list[Any]]
# An optional column that says where a row came from, as in "Line 7 of prompts.csv".
PLACE = "_place"
# About two million tokens. A tokenizer takes gigabytes for more, and aborts the process when it cannot have them.
LONGEST_TEXT = 8_000_000
# `datasets` caches by a function's name and arguments, so this is among the arguments of ours.
CACHE_VERSION = version("trl-ext")
to_json = json.JSONEncoder(ensure_ascii=False).encode


@dataclass
class ExactJson(Json):
    """A column of any JSON values. `Json` itself rounds numbers, and makes 7 of the text "007"."""

    _type: str = field(default="ExactJson", init=False, repr=False)

    def decode_example(self, example_data: str | None, token_per_repo_id: Any = None) -> Any:
        return None if example_data is None else json.loads(example_data)


with warnings.catch_warnings(action="ignore"):  # that the function is experimental
    register_feature(ExactJson, "ExactJson")


def as_json(cells: list[Any]) -> list[str | None]:
    """`cells` as a column of `ExactJson` stores them."""
    return [None if cell is None else to_json(cell) for cell in cells]


def user_columns(row: Row) -> list[str]:
    return [name for name in row if name != PLACE]


def place_of(row: Row, index: int, name: str) -> str:
    return row.get(PLACE) or f"Row {index} of the {name} dataset"


def rows_of(dataset: Dataset, columns: Sequence[str]) -> Iterator[Row]:
    """Every row with its place and those of `columns` that it has. Other cells, such as images, are not read."""
    if dataset.format["type"] != "custom":
        dataset = dataset.select_columns([name for name in dataset.column_names if name in (*columns, PLACE)])
    return (row for batch in dataset.iter(1000) for row in unbatched(batch))


def unbatched(batch: Batch) -> list[Row]:
    return [dict(zip(batch, cells, strict=True)) for cells in zip(*(batch[name] for name in batch), strict=True)]


def check_size(cell: object, place: str) -> None:
    """Refuse text, or a chat, that is too long to give to a tokenizer."""
    if (size := _characters(cell)) > LONGEST_TEXT:
        raise ValueError(
            f"{place} has a cell of {size:,} characters, and at most {LONGEST_TEXT:,} can be tokenised. Split or "
            "remove the row."
        )


def _characters(cell: object) -> int:
    if isinstance(cell, dict | list):
        return sum(map(_characters, cell.values() if isinstance(cell, dict) else cell))
    return len(cell) if isinstance(cell, str) else 0


def rewritten(
    dataset: Rows, name: str, convert: Callable[[Row, str], Row], reads: list[str], writes: dict, drops: list[str]
) -> Rows:
    """`dataset` less the columns `drops`, with the cells that `convert(row, place)` returns for each row.

    Args:
        reads: The columns that `convert` needs.
        writes: The feature of each column that it returns.
    """
    if isinstance(dataset, IterableDataset):
        return dataset.map(partial(_convert_row, convert, name), with_indices=True, remove_columns=drops)
    source = dataset.select_columns([column for column in dataset.column_names if column in (*reads, PLACE)])
    features = Features(writes)
    new = source.with_format(None).map(
        partial(_convert_batch, convert, name, features, CACHE_VERSION),
        batched=True,
        with_indices=True,
        remove_columns=source.column_names,
        features=features,
        desc="Reading rows",
    )
    kept = [column for column in dataset.column_names if column not in (*drops, *writes)]
    return concatenate_datasets([new, dataset.select_columns(kept).with_format(None)], axis=1) if kept else new


def _convert_row(convert: Callable[[Row, str], Row], name: str, row: Row, index: int) -> Row:
    return convert(row, place_of(row, index, name))


def _convert_batch(
    convert: Callable[[Row, str], Row], name: str, features: Features, _version: str, batch: Batch, indices: list[int]
) -> pa.Table:
    rows = [_convert_row(convert, name, row, index) for row, index in zip(unbatched(batch), indices, strict=True)]
    # `map` writes a table as it is, where a dict would pass through the encoder of `Json`.
    columns = {column: [row.get(column) for row in rows] for column in features}
    columns |= {column: as_json(cells) for column, cells in columns.items() if isinstance(features[column], ExactJson)}
    return pa.Table.from_pydict(columns, features.arrow_schema)
