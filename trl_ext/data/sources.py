"""Reading a dataset from a file, a glob, a folder or the Hub."""

import os
import re
from collections.abc import Iterator
from functools import partial
from glob import glob
from pathlib import Path

import pyarrow as pa
from datasets import DatasetDict, IterableDataset, config, load_dataset, load_dataset_builder, load_from_disk
from datasets.data_files import DataFilesDict, get_data_patterns
from datasets.exceptions import DatasetGenerationError
from huggingface_hub import DatasetCard

from .cells import Row, Rows
from .storing import stored
from .text_files import json_rows, suffix_of, table_rows, text_rows

_KINDS = {".csv": "table", ".tsv": "table", ".txt": "text", ".parquet": "parquet"}
_KINDS |= dict.fromkeys((".json", ".jsonl", ".ndjson"), "json")
# What lies beside data: notes on it, scripts, and the lock files of spreadsheets.
_NOT_DATA = re.compile(r"(read_?me|licen[cs]e|notice|changelog)(\.txt)?|.*\.(md|rst|py|sh|ipynb)|~\$.*", re.IGNORECASE)


def read_dataset(
    name: str, subset: str | None = None, streaming: bool = False, text_column: str = "text"
) -> dict[str, Rows]:
    """The splits of whatever `--dataset_name` takes. A text file's lines go into `text_column`."""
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
    has_card = card.is_file() and card.read_bytes().startswith(b"---") and DatasetCard.load(card).data.get("configs")
    found = {} if subset or has_card else DataFilesDict.from_patterns(get_data_patterns(base), base)
    # Among files of other kinds, `datasets` picks the most common kind, or pictures.
    if not found or not all(_kind(file) for files in found.values() for file in _data_among(files)):
        found = load_dataset_builder(base, subset).config.data_files or found
    return {str(split): data for split, files in found.items() if (data := _data_among(files))}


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
        read = partial(_rows, all_files=files, text_column=text_column)
        if not streaming:
            stamps = [(os.path.abspath(file), os.stat(file).st_mtime_ns, os.stat(file).st_size) for file in files]
            return stored(partial(read, files), files[0], stamps)
        stream = IterableDataset.from_generator(read, gen_kwargs={"files": files})  # each file is a shard
        return _with_every_key(stream) if kinds == {"json"} and text_column == "prompt" else stream
    except (DatasetGenerationError, pa.ArrowException) as error:
        cause = error.__cause__ or error
        raise ValueError(str(cause) if type(cause) is ValueError else f"Cannot read {files[0]}: {cause}") from error


def _rows(files: list[str], all_files: list[str], text_column: str) -> Iterator[Row]:
    """The rows of `files`. A table must have the columns of the first among `all_files`."""
    if (kind := _kind(files[0])) != "table":
        for file in files:
            yield from (json_rows if kind == "json" else text_rows)(file, text_column)
        return
    first = next((row for file in all_files for row in table_rows(file)), {})
    for file in files:
        for row in table_rows(file):
            if row.keys() != first.keys():
                raise ValueError(f"{file} has other columns than the first file.")
            yield row


def _with_every_key(stream: IterableDataset) -> IterableDataset:
    """Reward functions take columns by name, so a stream of prompts is read through once to find them all."""
    blank = dict.fromkeys(key for row in stream for key in row)
    return stream.map(lambda row: blank | row)
