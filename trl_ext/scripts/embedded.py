"""The data that the examples train on when given none."""

from importlib.resources import files

from datasets import Dataset, DatasetDict

_HELD_OUT = 32


def _lines(name: str) -> list[str]:
    return files(__package__).joinpath("data", name).read_text(encoding="utf-8").splitlines()


def _split(rows: list[dict]) -> DatasetDict:
    return DatasetDict(train=Dataset.from_list(rows[:-_HELD_OUT]), test=Dataset.from_list(rows[-_HELD_OUT:]))


def review_openings() -> DatasetDict:
    return _split([{"prompt": line} for line in _lines("review_openings.txt")])
