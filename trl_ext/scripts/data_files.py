"""Reading `--dataset_name`."""

import os
from collections.abc import Iterator
from functools import partial
from glob import glob
from pathlib import Path
from typing import Any

from datasets import (
    Dataset,
    DatasetDict,
    IterableDataset,
    config,
    load_dataset,
    load_dataset_builder,
    load_from_disk,
)
from datasets.exceptions import DatasetGenerationError

from ..trainers.prompts import PLACE
from .text_files import json_rows, table_rows, text_rows

_KINDS = {".csv": "table", ".tsv": "table", ".txt": "text", ".json": "json", ".jsonl": "json", ".parquet": "parquet"}


def read_dataset(name: str, subset: str | None, streaming: bool, text_column: str = "text") -> dict[str, Any]:
    """The splits of a file, a glob, a folder or a Hub id. A text file's lines go into `text_column`."""
    path = Path(name).expanduser()
    if any((path / file).exists() for file in (config.DATASETDICT_JSON_FILENAME, config.DATASET_STATE_JSON_FILENAME)):
        saved = load_from_disk(path)
        return dict(saved) if isinstance(saved, DatasetDict) else {"train": saved}
    if path.is_dir():
        splits = load_dataset_builder(str(path), subset).config.data_files or {}
        if not splits or not all(_kind(file) for files in splits.values() for file in files):
            return dict(load_dataset(str(path), subset, streaming=streaming))
    elif files := [str(path)] if path.is_file() else sorted(filter(os.path.isfile, glob(str(path), recursive=True))):
        splits = {"train": files}
    elif _kind(name) or "*" in name or name.startswith((".", "/", "~")):
        raise FileNotFoundError(f"No file matches {name}.")
    else:
        return dict(load_dataset(name, subset, streaming=streaming))
    return {str(split): _read_files(list(files), streaming, text_column) for split, files in splits.items()}


def _kind(file: str) -> str | None:
    return _KINDS.get(Path(file).suffix.lower())


def _read_files(files: list[str], streaming: bool, text_column: str) -> Dataset | IterableDataset:
    kinds = {_kind(file) for file in files}
    if None in kinds or len(kinds) > 1:
        raise ValueError(f"The files must be all of one kind among {list(_KINDS)}, and {files[:5]} are not.")
    kind = str(kinds.pop())
    if kind in ("json", "parquet"):
        try:
            dataset = load_dataset(kind, data_files=files, split="train", streaming=streaming)
            features = dataset.features or Dataset.from_list(list(dataset.take(1))).features
        except (DatasetGenerationError, ValueError, StopIteration) as error:
            if kind == "json":
                _check_rows(files, kind, text_column)
            raise ValueError(f"Cannot read {files[0]}: {error.__cause__ or error}") from error
        # Arrow takes JSON text such as "2024-05-01" for a time.
        if kind == "parquet" or "timestamp[" not in str(features):
            return dataset
    _check_rows(files, kind, text_column)
    # The cache is keyed on these arguments, so they must change when a file does.
    stamps = tuple((os.path.abspath(file), os.stat(file).st_mtime_ns, os.stat(file).st_size) for file in files)
    arguments = {"files": tuple(files), "kind": kind, "text_column": text_column, "stamps": stamps}
    return (IterableDataset if streaming else Dataset).from_generator(_rows, gen_kwargs=arguments)


def _check_rows(files: list[str], kind: str, text_column: str) -> None:
    """Read everything once, to name a bad line now and not halfway through training."""
    if not sum(1 for _ in _rows(tuple(files), kind, text_column, ())):
        raise ValueError(f"{files[0]} has no rows.")


def _rows(files: tuple[str, ...], kind: str, text_column: str, stamps: tuple) -> Iterator[dict[str, Any]]:
    read: Any = {"table": table_rows, "json": json_rows, "text": partial(text_rows, column=text_column)}[kind]
    columns = None
    for file in files:
        for row in read(file):
            if kind == "table" and row.keys() != (columns := columns or row.keys()):
                raise ValueError(f"{file} has other columns than {files[0]}.")
            yield row


def with_places(dataset: Any, name: str) -> Any:
    """`dataset` with each row's place in its source, which errors can name after the rows are split and shuffled."""
    if PLACE in next(iter(dataset), {PLACE: ""}):
        return dataset
    if isinstance(dataset, IterableDataset):
        return dataset.map(lambda _, index: {PLACE: f"Row {index + 1} of {name}"}, with_indices=True)
    return dataset.add_column(PLACE, [f"Row {index + 1} of {name}" for index in range(len(dataset))])


def train_and_held_out(splits: Any, train_split: str, test_split: str, seed: int) -> tuple[Any, Any]:
    """The two named splits. Without a test split, a tenth of the training rows (at most 64) is held out."""
    if train_split not in splits:
        raise ValueError(f"The dataset has the splits {list(splits)}. Name one with `--dataset_train_split`.")
    train = splits[train_split]
    if test_split in splits:
        return train, splits[test_split]
    if isinstance(train, IterableDataset):
        return train.skip(64), train.take(64)
    if len(train) < 2:
        raise ValueError("The dataset needs at least two rows, since one is held out.")
    parts = train.train_test_split(min(max(len(train) // 10, 1), 64), seed=seed)
    return parts["train"], parts["test"]
