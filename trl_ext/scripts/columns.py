"""Finding the columns that a trainer needs among those that a user's data has."""

from typing import Any

from ..trainers.prompts import PLACE, rows_to_check, user_columns

_KNOWN = ("prompt", "completion", "chosen", "rejected", "messages", "text", "answer", "reference", "solution")


def with_known_names(dataset: Any, prompt_column: str | None) -> Any:
    """`dataset`, in which `prompt_column` is also `prompt`, and a column such as `Answer` is also `answer`."""
    columns = user_columns(next(iter(dataset), {}))
    by_plain_name = {name.strip().lower(): name for name in columns}
    aliases = {name: by_plain_name[name] for name in _KNOWN if name in by_plain_name and name not in columns}
    if prompt_column:
        aliases["prompt"] = prompt_column if prompt_column in columns else by_plain_name.get(prompt_column.lower(), "")
        if not aliases["prompt"]:
            raise ValueError(f"`--prompt_column` is {prompt_column!r}, and the dataset has only {columns}.")
    if not aliases:
        return dataset
    return dataset.map(lambda rows: {new: rows[old] for new, old in aliases.items()}, batched=True)


def checked_for_supervision(dataset: Any, layouts: list[tuple[str, ...]]) -> Any:
    """`dataset` without its places, once it has the columns of one of `layouts`, with no cell missing."""
    first: dict[str, Any] = next(iter(dataset), {})
    columns = user_columns(first)
    layout = next((names for names in layouts if set(names) <= set(columns)), None)
    if layout is None:
        raise ValueError(f"The dataset has the columns {columns}, and needs one of these sets: {layouts}.")
    # Corpora of plain text often have blank rows, and cells that are lists take long to read.
    needed = [name for name in layout if len(layout) > 1 and not isinstance(first[name], list)]
    for row in rows_to_check(dataset, *needed) if needed else ():
        for name in needed:
            if row[name] is None or (name == "prompt" and not str(row[name]).strip()):
                raise ValueError(f"{row[PLACE]} has an empty `{name}`. Fill it in or remove the row.")
    return dataset.remove_columns(PLACE)
