"""Checks on a dataset of prompts, so that a bad row stops a run before it starts."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, TypeAlias

from datasets import Dataset, IterableDataset

Prompts: TypeAlias = Dataset | IterableDataset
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
        remedy = "Decode `input_ids` to text" if "input_ids" in first else "Rename the column that holds the prompts"
        raise ValueError(f"The {name} dataset has no `prompt` column, only {list(first)}. {remedy}.")
    kind = str if isinstance(first["prompt"], str) else list
    for row, prompt in enumerate(_prompts(dataset)):
        if prompt is None or prompt == [] or (isinstance(prompt, str) and not prompt.strip()):
            raise ValueError(f"Row {row} of the {name} dataset has an empty prompt. Fill it in or remove the row.")
        if not isinstance(prompt, kind) or (kind is list and not all(map(_is_message, prompt))):
            raise ValueError(
                f"Row {row} of the {name} dataset has the prompt {prompt!r:.200}. Prompts must all be text, or all "
                "be lists of messages with a `role` and a `content`."
            )


def check_chat_template(dataset: Prompts, name: str, load_tokenizer: Callable[[], Any]) -> None:
    if not isinstance(next(_prompts(dataset)), str) and load_tokenizer().chat_template is None:
        raise ValueError(
            f"Row 0 of the {name} dataset is a chat, and the tokenizer has no chat template. Use an instruction-tuned "
            "model, set `tokenizer.chat_template`, or give the prompts as text."
        )


def check_lengths(dataset: Prompts, name: str, check: Callable[[list[Any], str, int], Any]) -> None:
    """Call `check(prompts, where, first_row)` on the dataset's prompts, a batch at a time."""
    prompts, first_row = _prompts(dataset), 0
    while batch := list(islice(prompts, _ROWS_AT_ONCE)):
        check(batch, f"the {name} dataset", first_row)
        first_row += len(batch)


def _prompts(dataset: Prompts) -> Iterator[Any]:
    if isinstance(dataset, IterableDataset):
        return (row.get("prompt") for row in dataset.take(_STREAMED_ROWS_CHECKED))
    if "prompt" in dataset.column_names and dataset.format["type"] != "custom":
        dataset = dataset.select_columns("prompt")
    return (prompt for batch in dataset.iter(_ROWS_AT_ONCE) for prompt in batch["prompt"])


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and "role" in message
