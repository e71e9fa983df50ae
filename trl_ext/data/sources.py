"""Reading `--dataset_name`."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from functools import partial
from glob import glob
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from datasets import (
    Dataset,
    DatasetDict,
    Features,
    IterableDataset,
    List,
    Value,
    config,
    load_dataset,
    load_dataset_builder,
    load_from_disk,
)
from datasets.data_files import DataFilesDict, get_data_patterns
from datasets.exceptions import DatasetGenerationError
from huggingface_hub import DatasetCard

from .cells import CACHE_VERSION, PLACE, ExactJson, Row, Rows, table_of, to_json
from .text_files import json_rows, suffix_of, table_rows, text_rows

_KINDS = {".csv": "table", ".tsv": "table", ".txt": "text", ".parquet": "parquet"}
_KINDS |= dict.fromkeys((".json", ".jsonl", ".ndjson"), "json")
# What lies beside data: notes on it, scripts, and the lock files of spreadsheets.
_NOT_DATA = re.compile(r"(read_?me|licen[cs]e|notice|changelog)(\.txt)?|.*\.(md|rst|py|sh|ipynb)|~\$.*", re.IGNORECASE)
_PACKED = Features(names=List(Value("string")), rows=Value("large_string"))
_ROWS_IN_BLOCK = 500


def read_dataset(name: str, subset: str | None, streaming: bool, text_column: str = "text") -> dict[str, Rows]:
    """The splits of a file, a glob, a folder or a Hub id. A text file's lines go into `text_column`."""
    path = Path(name).expanduser()
    if any((path / file).exists() for file in (config.DATASETDICT_JSON_FILENAME, config.DATASET_STATE_JSON_FILENAME)):
        saved = load_from_disk(path)
        return dict(saved) if isinstance(saved, DatasetDict) else {"train": saved}
    if path.is_dir():
        splits = _files_in(path, subset)
        if not splits or not all(_kind(file) for files in splits.values() for file in files):
            return dict(load_dataset(str(path), subset, streaming=streaming))
    elif files := [str(path)] if path.is_file() else _data_among(sorted(glob(str(path), recursive=True))):
        splits = {"train": files}
    elif _kind(name) or "*" in name or name.startswith((".", "/", "~")):
        raise FileNotFoundError(f"No file matches {name}.")
    else:
        return dict(load_dataset(name, subset, streaming=streaming))
    return {split: _read_files(files, streaming, text_column) for split, files in splits.items()}


def _files_in(folder: Path, subset: str | None) -> dict[str, list[str]]:
    """The files of each split, as the folder's dataset card or else their names say."""
    card, base = folder / "README.md", str(folder.resolve())
    if subset or (
        card.is_file() and card.read_bytes().startswith(b"---") and DatasetCard.load(card).data.get("configs")
    ):
        found = load_dataset_builder(base, subset).config.data_files or {}
    else:
        found = DataFilesDict.from_patterns(get_data_patterns(base), base)
    splits = {str(split): _data_among(files) for split, files in found.items()}
    if not all(map(_kind, everything := [file for files in splits.values() for file in files])):
        # Among other files, `datasets` picks the most common kind, or pictures.
        found = load_dataset_builder(base, subset).config.data_files or {"train": everything}
        splits = {str(split): _data_among(files) for split, files in found.items()}
    return {split: files for split, files in splits.items() if files}


def _data_among(paths: list[str]) -> list[str]:
    return [path for path in paths if os.path.isfile(path) and not _NOT_DATA.fullmatch(Path(path).name)]


def _kind(file: str) -> str | None:
    return _KINDS.get(suffix_of(file))


def _read_files(files: list[str], streaming: bool, text_column: str) -> Rows:
    kinds = {_kind(file) for file in files}
    if None in kinds or len(kinds) > 1:
        raise ValueError(f"The files must be all of one kind among {list(_KINDS)}, and {files[:5]} are not.")
    try:
        if kinds == {"parquet"}:
            return load_dataset("parquet", data_files=files, split="train", streaming=streaming)
        first = next(_rows(files, text_column), None)
        if first is None:
            raise ValueError(f"{files[0]} has no rows.")
        arguments: dict[str, Any] = {"text_column": text_column, "header": tuple(first) if kinds == {"table"} else ()}
        if streaming:  # `datasets` makes a shard of each item of a list
            stream = IterableDataset.from_generator(_rows, gen_kwargs=arguments | {"files": files})
            return _with_every_key(stream) if kinds == {"json"} and text_column == "prompt" else stream
        # The cache is keyed on these arguments, so they must change when a file does.
        stamps = tuple((os.path.abspath(file), os.stat(file).st_mtime_ns, os.stat(file).st_size) for file in files)
        arguments |= {"files": tuple(files), "stamps": (CACHE_VERSION, stamps)}
        if kinds == {"json"}:
            return _unpacked(Dataset.from_generator(_packed_rows, _PACKED, gen_kwargs=arguments, writer_batch_size=1))
        return Dataset.from_generator(_rows, gen_kwargs=arguments)
    except (DatasetGenerationError, pa.ArrowException) as error:
        cause = error.__cause__ or error
        raise ValueError(str(cause) if type(cause) is ValueError else f"Cannot read {files[0]}: {cause}") from error


def _rows(files: Sequence[str], text_column: str, header: tuple[str, ...] = (), stamps: Any = None) -> Iterator[Row]:
    for file in files:
        kind = _kind(file)
        for row in (
            table_rows(file) if kind == "table" else (json_rows if kind == "json" else text_rows)(file, text_column)
        ):
            if header and row.keys() != set(header):
                raise ValueError(f"{file} has other columns than the first file.")
            yield row


def _packed_rows(**arguments: Any) -> Iterator[Row]:
    """Blocks of JSON's rows, in a shape that is the same for all, since the keys are known only once all are read."""
    rows = _rows(**arguments)
    while block := list(islice(rows, _ROWS_IN_BLOCK)):
        yield {"names": list(dict.fromkeys(name for row in block for name in row)), "rows": to_json(block)}


def _unpacked(packed: Dataset) -> Dataset:
    names = pc.unique(pc.list_flatten(packed.data.column("names"))).to_pylist()
    features = Features({name: ExactJson() for name in names} | {PLACE: Value("string")})
    unpack = partial(_unpack_block, features)
    return packed.map(
        unpack, batched=True, batch_size=1, remove_columns=list(_PACKED), features=features, desc="Finding columns"
    )


def _unpack_block(features: Features, batch: Any) -> pa.Table:
    return table_of(json.loads(batch["rows"][0]), features)


def _with_every_key(stream: IterableDataset) -> IterableDataset:
    """Reward functions take columns by name, so a stream of prompts is read through once to find them all."""
    blank = dict.fromkeys(key for row in stream for key in row)
    return stream.map(lambda row: blank | row)


def with_places(dataset: Any, name: str) -> Any:
    """`dataset` with each row's place in its source, which errors can name after the rows are split and shuffled."""
    first = next(iter(dataset), None)
    if first is None:
        raise ValueError(f"{name} has no rows.")
    if PLACE in first:
        return dataset
    if isinstance(dataset, IterableDataset):
        return dataset.map(lambda _, index: {PLACE: f"Row {index + 1} of {name}"}, with_indices=True)
    return dataset.add_column(PLACE, [f"Row {index + 1} of {name}" for index in range(len(dataset))])
