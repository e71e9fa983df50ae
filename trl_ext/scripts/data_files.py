"""Reading `--dataset_name`."""

from glob import glob
from pathlib import Path
from typing import Any

from datasets import DatasetDict, IterableDataset, IterableDatasetDict, load_dataset

_BUILDERS = {".jsonl": "json", ".json": "json", ".csv": "csv", ".parquet": "parquet", ".txt": "text"}


def read_dataset(name: str, config: str | None, streaming: bool) -> DatasetDict | IterableDatasetDict:
    if builder := _BUILDERS.get(Path(name).suffix):
        return load_dataset(builder, data_files=sorted(glob(name)), streaming=streaming)
    return load_dataset(name, config, streaming=streaming)


def train_and_held_out(splits: Any, train_split: str, test_split: str, seed: int) -> tuple[Any, Any]:
    """The two named splits. Without a test split, a tenth of the training rows (at most 64) is held out."""
    train = splits[train_split]
    if test_split in splits:
        return train, splits[test_split]
    if isinstance(train, IterableDataset):
        return train.skip(64), train.take(64)
    parts = train.train_test_split(min(max(len(train) // 10, 1), 64), seed=seed)
    return parts["train"], parts["test"]
