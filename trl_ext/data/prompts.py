"""Checks on a dataset of prompts, so that a bad row stops a run before it starts."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from datasets import IterableDataset
from transformers import PreTrainedTokenizerBase

from .cells import Row, Rows, check_size, place_of, rows_of, user_columns
from .chats import with_tools

Prompt = str | list[dict[str, Any]]  # text, or chat messages
Placed = list[tuple[str, Prompt]]  # each prompt after where it is from

# The rest of a stream is checked as it is sampled.
_STREAMED_ROWS_CHECKED = 256
_ROWS_AT_ONCE = 1000


def named_datasets(train_dataset: object, eval_dataset: object) -> dict[str, Rows]:
    splits = eval_dataset if isinstance(eval_dataset, dict) else {"evaluation": eval_dataset}
    named = {"training": train_dataset, **splits}
    return {name: data for name, data in named.items() if isinstance(data, Rows)}


def check_prompts(dataset: Rows, name: str) -> None:
    """Every row must hold a prompt that is not empty: all of them text, or all of them chat messages."""
    first = next(iter(dataset), None)
    if first is None:
        raise ValueError(f"The {name} dataset has no rows.")
    if "prompt" not in first:
        remedy = "Rename the column that holds the prompts, or name it with `--prompt_column`"
        remedy = "Decode `input_ids` to text" if "input_ids" in first else remedy
        raise ValueError(f"The {name} dataset has no `prompt` column, only {user_columns(first)}. {remedy}.")
    check_prompt_list(_placed_prompts(dataset, name))


def numbered(prompts: Iterable[Prompt], where: str) -> Placed:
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
        check_size(prompt, place)


def check_chat_template(dataset: Rows, name: str, load_tokenizer: Callable[[], PreTrainedTokenizerBase]) -> None:
    place, prompt = next(_placed_prompts(dataset, name))
    if not isinstance(prompt, str) and load_tokenizer().chat_template is None:
        raise ValueError(
            f"{place} is a chat, and the tokenizer has no chat template. Use an instruction-tuned "
            "model, set `tokenizer.chat_template`, or give the prompts as text."
        )


def check_room(placed: Placed, prompt_ids: list[list[int]], positions: int, new_tokens: int) -> None:
    for (place, prompt), ids in zip(placed, prompt_ids, strict=True):
        if not 0 < len(ids) <= positions - new_tokens:
            raise ValueError(
                f"{place} ({prompt!r:.80}) has {len(ids)} tokens. It needs at least one, and must leave room for "
                f"`max_completion_length` ({new_tokens}) in the model's {positions} positions. Change or remove the "
                "row, or lower that setting."
            )


def prompt_batches(dataset: Rows, name: str) -> Iterator[Placed]:
    placed = _placed_prompts(dataset, name)
    while batch := list(islice(placed, _ROWS_AT_ONCE)):
        yield batch


def carrying_tools(rows: list[Row]) -> list[Row]:
    """A rollout's rows, in which each chat carries its row's `tools`."""
    return [row | {"prompt": with_tools(row)} if row.keys() >= {"prompt", "tools"} else row for row in rows]


def endless(stream: IterableDataset, shuffles: bool, seed: int) -> IterableDataset:
    """A stream that never ends has no epochs, whose length a resumed run could not know."""
    return (stream.shuffle(seed=seed) if shuffles else stream).repeat(None)


def rows_to_check(dataset: Rows, *columns: str) -> Iterator[Row]:
    """Every row, or the first ones of a stream, with at least those of `columns` that it has."""
    if isinstance(dataset, IterableDataset):
        return iter(dataset.take(_STREAMED_ROWS_CHECKED))
    return rows_of(dataset, columns)


def _placed_prompts(dataset: Rows, name: str) -> Iterator[tuple[str, Prompt]]:
    for index, row in enumerate(rows_to_check(dataset, "prompt", "tools")):
        place = place_of(row, index, name)
        yield place, with_tools(row, place)


def _is_message(message: object) -> bool:
    return isinstance(message, dict) and "role" in message
