"""Checks on a dataset of prompts, so that a bad row stops a run before it starts."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, TypeAlias

from datasets import Dataset, IterableDataset

Prompts: TypeAlias = Dataset | IterableDataset
# An optional column that says where a row came from, as in "Line 7 of prompts.csv".
PLACE = "_place"
# The rest of a stream is checked as it is sampled.
_STREAMED_ROWS_CHECKED = 256
_ROWS_AT_ONCE = 1000


def named_datasets(train_dataset: Any, eval_dataset: Any) -> dict[str, Prompts]:
    splits = eval_dataset if isinstance(eval_dataset, dict) else {"evaluation": eval_dataset}
    named = {"training": train_dataset, **splits}
    return {name: data for name, data in named.items() if isinstance(data, Prompts)}


def check_prompts(dataset: Prompts, name: str) -> None:
    """Every row must hold a prompt that is not empty: all of them text, or all of them chat messages."""
    first = next(iter(dataset), None)
    if first is None:
        raise ValueError(f"The {name} dataset has no rows.")
    if "prompt" not in first:
        remedy = "Rename the column that holds the prompts, or name it with `--prompt_column`"
        remedy = "Decode `input_ids` to text" if "input_ids" in first else remedy
        raise ValueError(f"The {name} dataset has no `prompt` column, only {user_columns(first)}. {remedy}.")
    check_prompt_list(_placed_prompts(dataset, name))


def numbered(prompts: Iterable[Any], where: str) -> list[tuple[str, Any]]:
    return [(f"Row {row} of {where}", prompt) for row, prompt in enumerate(prompts)]


def check_prompt_list(placed_prompts: Iterable[tuple[str, Any]]) -> None:
    kind = None
    for place, prompt in placed_prompts:
        kind = kind or (str if isinstance(prompt, str) else list)
        if prompt is None or prompt == [] or (isinstance(prompt, str) and not prompt.strip()):
            raise ValueError(f"{place} has an empty prompt. Fill it in or remove the row.")
        if not isinstance(prompt, kind) or (kind is list and not all(map(_is_message, prompt))):
            raise ValueError(
                f"{place} has the prompt {prompt!r:.200}. Prompts must all be text, or all be lists of messages with "
                "a `role` and a `content`."
            )


def check_chat_template(dataset: Prompts, name: str, load_tokenizer: Callable[[], Any]) -> None:
    place, prompt = next(_placed_prompts(dataset, name))
    if not isinstance(prompt, str) and load_tokenizer().chat_template is None:
        raise ValueError(
            f"{place} is a chat, and the tokenizer has no chat template. Use an instruction-tuned "
            "model, set `tokenizer.chat_template`, or give the prompts as text."
        )


def check_lengths(dataset: Prompts, name: str, check: Callable[[list[Any], list[str]], Any]) -> None:
    """Call `check(prompts, places)` on the dataset's prompts, a batch at a time."""
    placed = _placed_prompts(dataset, name)
    while batch := list(islice(placed, _ROWS_AT_ONCE)):
        check([prompt for _, prompt in batch], [place for place, _ in batch])


def rows_to_check(dataset: Prompts, *columns: str) -> Iterator[dict[str, Any]]:
    """Every row, or the first ones of a stream, with at least those of `columns` that it has."""
    if isinstance(dataset, IterableDataset):
        return iter(dataset.take(_STREAMED_ROWS_CHECKED))
    if dataset.format["type"] != "custom":
        dataset = dataset.select_columns([name for name in (*columns, PLACE) if name in dataset.column_names])
    batches = dataset.iter(_ROWS_AT_ONCE)
    return (dict(zip(batch, row, strict=True)) for batch in batches for row in zip(*batch.values(), strict=True))


def user_columns(row: dict[str, Any]) -> list[str]:
    return [name for name in row if name != PLACE]


def place_of(row: dict[str, Any], index: int, name: str) -> str:
    return row.get(PLACE) or f"Row {index} of the {name} dataset"


def _placed_prompts(dataset: Prompts, name: str) -> Iterator[tuple[str, Any]]:
    return (
        (place_of(row, index, name), row.get("prompt")) for index, row in enumerate(rows_to_check(dataset, "prompt"))
    )


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and "role" in message
