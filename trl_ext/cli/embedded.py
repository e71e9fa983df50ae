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


def _review_pairs() -> list[dict]:
    """Each opening that ends in "is" or "was", with a kind and an unkind way to go on."""
    openings = [line for line in _lines("review_openings.txt") if line.endswith((" is", " was"))]
    endings = [line.split(" | ") for line in _lines("review_endings.txt")]
    return [
        {"prompt": opening, "chosen": f" {kind}", "rejected": f" {unkind}"}
        for row, opening in enumerate(openings)
        for kind, unkind in endings[row % 4 :: 4]
    ]


def review_preferences() -> DatasetDict:
    return _split(_review_pairs())


def reviews() -> DatasetDict:
    pairs = enumerate(_review_pairs())
    return _split(
        [{"prompt": pair["prompt"], "completion": pair["chosen" if row % 2 else "rejected"]} for row, pair in pairs]
    )
