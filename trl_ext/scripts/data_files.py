"""Reading `--dataset_name`."""

import csv
from glob import glob
from pathlib import Path
from typing import Any

from datasets import DatasetDict, Features, IterableDataset, IterableDatasetDict, Value, load_dataset

_BUILDERS = {".jsonl": "json", ".json": "json", ".csv": "csv", ".parquet": "parquet"}


def read_dataset(name: str, config: str | None, streaming: bool) -> DatasetDict | IterableDatasetDict:
    """A file or glob of a known type, or else whatever `load_dataset` makes of a Hub id or folder."""
    builder = _BUILDERS.get(Path(name).suffix.lower())
    if builder is None:
        return load_dataset(name, config, streaming=streaming)
    files = [name] if Path(name).is_file() else sorted(glob(name))
    if not files:
        raise FileNotFoundError(f"No file matches {name}.")
    options = _csv_as_text(files[0]) if builder == "csv" else {}
    return load_dataset(builder, data_files=files, streaming=streaming, **options)


def _csv_as_text(path: str) -> dict[str, Any]:
    """Options that keep every cell as it was typed. pandas would read `007` as 7, and `NA` as missing."""
    with open(path, encoding="utf-8-sig", newline="") as file:
        rows = csv.reader(file)
        header = next(filter(None, rows), [])
        if not header or any(not column or column != column.strip() for column in header):
            raise ValueError(f"The first line of {path} must name each column, with no space around it, not {header}.")
        for row in rows:
            if any(row) and len(row) != len(header):
                raise ValueError(
                    f"Line {rows.line_num} of {path} has {len(row)} cells under the header {header}. The first line "
                    "must name the columns, commas must separate them, and text that holds a comma needs quotes."
                )
    return {"features": Features({column: Value("string") for column in header}), "na_filter": False}


def train_and_held_out(splits: Any, train_split: str, test_split: str, seed: int) -> tuple[Any, Any]:
    """The two named splits. Without a test split, a tenth of the training rows (at most 64) is held out."""
    train = splits[train_split]
    if test_split in splits:
        return train, splits[test_split]
    if isinstance(train, IterableDataset):
        return train.skip(64), train.take(64)
    parts = train.train_test_split(min(max(len(train) // 10, 1), 64), seed=seed)
    return parts["train"], parts["test"]
