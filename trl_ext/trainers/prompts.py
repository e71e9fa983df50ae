"""Checks on a dataset of prompts, so that a bad row stops a run before it starts."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from datasets import IterableDataset
from trl.chat_template_utils import get_chat_template_end_of_turn_token_id
from trl.data_utils import prepare_multimodal_messages

from ..data.cells import Rows, check_size, place_of, rows_of, user_columns
from ..data.chats import ChatWithTools, is_prefill, template_options, with_tools

# The rest of a stream is checked as it is sampled.
_STREAMED_ROWS_CHECKED = 256
_ROWS_AT_ONCE = 1000


def named_datasets(train_dataset: Any, eval_dataset: Any) -> dict[str, Rows]:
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
        check_size(prompt, place)


def check_chat_template(dataset: Rows, name: str, load_tokenizer: Callable[[], Any]) -> None:
    place, prompt = next(_placed_prompts(dataset, name))
    if not isinstance(prompt, str) and load_tokenizer().chat_template is None:
        raise ValueError(
            f"{place} is a chat, and the tokenizer has no chat template. Use an instruction-tuned "
            "model, set `tokenizer.chat_template`, or give the prompts as text."
        )


def check_lengths(dataset: Rows, name: str, check: Callable[[list[Any], list[str]], Any]) -> None:
    """Call `check(prompts, places)` on the dataset's prompts, a batch at a time."""
    placed = _placed_prompts(dataset, name)
    while batch := list(islice(placed, _ROWS_AT_ONCE)):
        check([prompt for _, prompt in batch], [place for place, _ in batch])


def carrying_tools(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A rollout's rows, in which each chat carries its row's `tools`."""
    return [row | {"prompt": with_tools(row)} if row.keys() >= {"prompt", "tools"} else row for row in rows]


def own_prompt_ids(prompt: Any, trainer: Any) -> list[int] | None:
    """The tokens of a prefill or of a chat with its row's tools, or `None` for a prompt that TRL writes rightly."""
    if trainer.environment_factories or not (is_prefill(prompt) or isinstance(prompt, ChatWithTools)):
        return None
    # The trainer's own tools are those that it can call.
    options = (
        trainer.chat_template_kwargs | template_options(prompt) | ({"tools": trainer.tools} if trainer.tools else {})
    )
    chat = prepare_multimodal_messages(prompt) if trainer._is_vlm else prompt
    return trainer.processing_class.apply_chat_template(
        [chat], chat_template=trainer.chat_template, tokenize=True, return_dict=True, return_tensors=None, **options
    )["input_ids"][0]


def end_of_turn_id(trainer: Any) -> int | None:
    """The token that ends a turn, if the prompts are chats. TRL judges that by any one of several columns."""
    prompt = trainer.train_dataset is not None and next(iter(trainer.train_dataset)).get("prompt")
    if not isinstance(prompt, list) or not (trainer.chat_template or trainer.processing_class.chat_template):
        return None
    return get_chat_template_end_of_turn_token_id(trainer.processing_class, chat_template=trainer.chat_template)


def rows_to_check(dataset: Rows, *columns: str) -> Iterator[dict[str, Any]]:
    """Every row, or the first ones of a stream, with at least those of `columns` that it has."""
    if isinstance(dataset, IterableDataset):
        return iter(dataset.take(_STREAMED_ROWS_CHECKED))
    return rows_of(dataset, columns)


def _placed_prompts(dataset: Rows, name: str) -> Iterator[tuple[str, Any]]:
    for index, row in enumerate(rows_to_check(dataset, "prompt", "tools")):
        place = place_of(row, index, name)
        yield place, with_tools(row, place)


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and "role" in message
