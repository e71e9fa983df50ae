"""Fitting tokenised rows into a model's positions, with an account of each that does not fit."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import TypeAlias

import numpy as np
import pyarrow.compute as pc
from datasets import Dataset, IterableDataset

from ..terminal import inert
from .cells import LONGEST_TEXT, Row, Rows, check_size, place_of, rows_of

_PLACES_NAMED = 20
_STREAMED_ROWS_MEASURED = 256
_PAIR = ("prompt_ids", "chosen_ids", "rejected_ids")
_TOKENS = (*_PAIR, "input_ids", "labels")
# Gives the cells of a row that change, or `None` if the row would teach nothing.
_Cut: TypeAlias = Callable[[Row], Row | None]
logger = logging.getLogger(__name__)


@dataclass
class LongRows:
    """The places of one dataset's rows that have more than `limit` tokens."""

    limit: int
    cut: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)

    def describe(self, name: str, total: int) -> str:
        fates = {"cut to that": self.cut, "left out, since nothing to learn would remain": self.left_out}
        lines = [f"{len(self.cut) + len(self.left_out)} of the {total} {name} rows have more than {self.limit} tokens."]
        for fate, places in fates.items():
            more = f" and {len(places) - _PLACES_NAMED} more" if len(places) > _PLACES_NAMED else ""
            lines += [f"{len(places)} {fate}: {', '.join(places[:_PLACES_NAMED])}{more}."] if places else []
        return inert(" ".join(lines))


def sized(dataset: Rows, name: str, columns: tuple[str, ...]) -> Rows:
    """`dataset`, once no cell of `columns` is too long to tokenise. A stream is checked as it is read."""
    if isinstance(dataset, IterableDataset):
        return dataset.filter(partial(_check_row, columns, name), with_indices=True)
    if dataset.format["type"] != "custom" and (present := [c for c in dataset.column_names if c in columns]):
        batches = dataset.select_columns(present).with_format("arrow").iter(1000)
        if any(batch.nbytes > LONGEST_TEXT for batch in batches):
            for index, row in enumerate(rows_of(dataset, present)):
                _check_row(columns, name, row, index)
    return dataset


def _check_row(columns: tuple[str, ...], name: str, row: Row, index: int) -> bool:
    for column in columns:
        check_size(row.get(column), place_of(row, index, name))
    return True


def longest_example(dataset: Rows) -> int:
    if isinstance(dataset, IterableDataset):
        return max(len(row["input_ids"]) for row in islice(dataset, _STREAMED_ROWS_MEASURED))
    return int(_lengths(dataset, "input_ids").max())


def fit_examples(dataset: Rows, name: str, limit: int, keep_end: bool, says: bool) -> tuple[Rows, LongRows]:
    """SFT's rows, with `input_ids` and `labels` of at most `limit` tokens."""
    cut = partial(_cut_example, limit, keep_end)
    return _fit(dataset, name, limit, cut, lambda: _lengths(dataset, "input_ids"), says)


def fit_pairs(dataset: Rows, name: str, limit: int, keep_end: bool, says: bool) -> tuple[Rows, LongRows]:
    """DPO's rows, in which the prompt and either answer have at most `limit` tokens."""

    def lengths() -> np.ndarray:
        prompt, chosen, rejected = (_lengths(dataset, column) for column in _PAIR)
        return prompt + np.maximum(chosen, rejected)

    return _fit(dataset, name, limit, partial(_cut_pair, limit, keep_end), lengths, says)


def _cut_example(limit: int, keep_end: bool, row: Row) -> Row | None:
    if len(row["input_ids"]) <= limit:
        return {}
    cells = {name: row[name][-limit:] if keep_end else row[name][:limit] for name in ("input_ids", "labels")}
    return cells if any(label != -100 for label in cells["labels"][1:]) else None


def _cut_pair(limit: int, keep_end: bool, row: Row) -> Row | None:
    prompt, chosen, rejected = (row[name] for name in _PAIR)
    if (excess := len(prompt) + max(len(chosen), len(rejected)) - limit) <= 0:
        return {}
    prompt = prompt[min(excess, len(prompt) - 1) :] if keep_end else prompt
    room = max(limit - len(prompt), 0)
    chosen, rejected = chosen[:room], rejected[:room]
    return None if chosen == rejected else dict(zip(_PAIR, (prompt, chosen, rejected), strict=True))


def _lengths(dataset: Dataset, column: str) -> np.ndarray:
    return pc.list_value_length(dataset.select_columns(column).with_format("arrow")[:][column]).to_numpy()


def _fit(
    dataset: Rows, name: str, limit: int, cut: _Cut, lengths: Callable[[], np.ndarray], says: bool
) -> tuple[Rows, LongRows]:
    account = LongRows(limit)
    if isinstance(dataset, IterableDataset):
        keeps = partial(_keeps_streamed_row, account, set(), cut, name, says)
        return dataset.filter(keeps, with_indices=True).map(cut), account
    long, is_kept = np.flatnonzero(lengths() > limit), np.ones(len(dataset), dtype=bool)
    if not len(long):
        return dataset, account
    rows = rows_of(dataset.select(long).with_format(None), _TOKENS)
    for index, row in zip(long.tolist(), rows, strict=True):
        is_kept[index] = cut(row) is not None
        (account.cut if is_kept[index] else account.left_out).append(place_of(row, index, name))
    if not is_kept.any():
        raise ValueError(f"{account.describe(name, len(dataset))} Shorten the prompts, or allow more tokens.")
    if says:
        logger.warning(account.describe(name, len(dataset)))
    return dataset.select(np.flatnonzero(is_kept)).map(partial(_cut_cells, cut), desc="Cutting long rows"), account


def _cut_cells(cut: _Cut, row: Row) -> Row:
    return cut(row) or {name: row[name] for name in _TOKENS if name in row}


def _keeps_streamed_row(
    account: LongRows, seen: set[str], cut: _Cut, name: str, says: bool, row: Row, index: int
) -> bool:
    cells, place = cut(row), place_of(row, index, name)
    if cells != {} and place not in seen:
        seen.add(place)
        (account.cut if cells else account.left_out).append(place)
        if says:
            logger.warning(
                inert(f"{place} has more than {account.limit} tokens, and is {'cut' if cells else 'left out'}.")
            )
    return cells is not None
