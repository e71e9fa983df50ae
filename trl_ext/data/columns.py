"""The columns that we add to a user's data: those that a trainer needs by name, and each row's place."""

from datasets import IterableDataset, concatenate_datasets

from .cells import PLACE, Rows, user_columns
from .layouts import ANSWERS, DIALOGUES, EXTRAS

_REFERENCES = ("answer", "reference", "solution")
_KNOWN = ("prompt", "instruction", "output", "response", "text", *ANSWERS, *DIALOGUES, *EXTRAS, *_REFERENCES)


def with_known_names(dataset: Rows, prompt_column: str | None) -> Rows:
    """`dataset`, in which `prompt_column` is also `prompt`, and a column such as `Answer` is also `answer`."""
    columns = user_columns(next(iter(dataset), {}))
    by_plain_name = {name.strip().lower(): name for name in columns}
    aliases = {name: by_plain_name[name] for name in _KNOWN if name in by_plain_name and name not in columns}
    if prompt_column and (prompt_column != "prompt" or "prompt" not in columns):
        aliases["prompt"] = prompt_column if prompt_column in columns else by_plain_name.get(prompt_column.lower(), "")
        if not aliases["prompt"]:
            raise ValueError(f"`--prompt_column` is {prompt_column!r}, and the dataset has only {columns}.")
    if not aliases:
        return dataset
    if isinstance(dataset, IterableDataset):
        return dataset.map(lambda row: {new: row.get(old) for new, old in aliases.items()})
    copies = [dataset.select_columns(old).rename_column(old, new) for new, old in aliases.items()]
    return concatenate_datasets(
        [dataset.remove_columns([name for name in aliases if name in columns]), *copies], axis=1
    )


def with_places(dataset: Rows, name: str) -> Rows:
    """`dataset` with each row's place in its source, which errors can name after the rows are split and shuffled."""
    first = next(iter(dataset), None)
    if first is None:
        raise ValueError(f"{name} has no rows.")
    if PLACE in first:
        return dataset
    if isinstance(dataset, IterableDataset):
        return dataset.map(lambda _, index: {PLACE: f"Row {index + 1} of {name}"}, with_indices=True)
    return dataset.add_column(PLACE, [f"Row {index + 1} of {name}" for index in range(len(dataset))])
