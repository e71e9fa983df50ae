"""Giving a command's rows the form in which its model expects them, and showing that form."""

from dataclasses import replace
from typing import Any, TypeAlias

from jinja2 import TemplateError
from peft import PeftConfig
from transformers import PreTrainedTokenizerBase, ProcessorMixin, Trainer, TrainingArguments
from trl.data_utils import prepare_multimodal_messages

from ..data.cells import PLACE, Row, Rows, user_columns
from ..data.chats import Message, template_options, turn, with_tools
from ..data.layouts import PROMPTS, Layout
from ..data.template import tokenizer_of
from ..models.loading import find_file, hub_options, is_adapter
from ..rewards.text import text_of
from ..terminal import inert, refusing
from ..trainers.companions import loading_options
from ..trainers.opening import load_processor

Processor: TypeAlias = ProcessorMixin | PreTrainedTokenizerBase
_CHARACTERS_SHOWN = 1500


def chat_processor(model: str, args: TrainingArguments) -> Processor | None:
    """The model's tokenizer or processor, if the run has a chat template."""
    options = loading_options(args)
    if is_adapter(model, **options) and not find_file(model, "tokenizer_config.json", **options):
        model = PeftConfig.from_pretrained(model, **hub_options(options)).base_model_name_or_path
    processor = load_processor(model, args)
    return processor if processor.chat_template or getattr(args, "chat_template_path", None) else None


def prompted(
    dataset: Rows, choices: list[tuple[str, ...]], processor: Processor | None, system_prompt: str | None
) -> tuple[Rows, bool]:
    """`dataset` in TRL's layout, and whether its prompts were text that a `chat_processor` has made users' turns."""
    first = next(iter(dataset))
    layout = Layout.find(first, choices, prompts_only=choices is PROMPTS, from_file=True)
    if layout is None and choices is PROMPTS:
        return dataset, False  # the trainer says what is missing
    if layout is None:
        raise ValueError(f"The dataset has the columns {user_columns(first)}, and needs one of these sets: {choices}.")
    text = layout.text_prompt(first, first[PLACE])
    as_chat = text is not None and processor is not None and not _is_formatted(text, processor)
    dataset = replace(layout, as_chat=as_chat, system_prompt=system_prompt).apply(dataset, "")
    if system_prompt and not isinstance(_prompt_of(next(iter(dataset))), list):
        raise ValueError(
            "`--system_prompt` needs prompts that are chats or become chats. These stay text, as they do under "
            "`--raw_text`, without a chat template, or in a corpus."
        )
    return dataset, as_chat


def _is_formatted(text: str, processor: Processor) -> bool:
    """Whether `text` was already written by the chat template, and so starts with one of its special tokens."""
    written = _written([turn("user", "a")], {}, processor) if processor.chat_template else ""
    marks = [token for token in tokenizer_of(processor).get_added_vocab() if token.strip() and token in written]
    return text.startswith(tuple(marks))


def _prompt_of(row: Row) -> Any:
    """A row's prompt, or the part of its chat before the last answer. `None` if it has neither."""
    prompt: Any = row.get("prompt", row.get("messages"))
    is_answered = "prompt" not in row and isinstance(prompt, list) and prompt[-1]["role"] == "assistant"
    return with_tools(row | {"prompt": (prompt[:-1] or prompt) if is_answered else prompt})


@refusing(ValueError, TemplateError)
def show_first_prompt(row: Row, trainer: Trainer) -> None:
    prompt, processor = _prompt_of(row), trainer.processing_class
    if not prompt:
        return
    if isinstance(prompt, str):
        tokenizer = tokenizer_of(processor)
        adds_special_tokens = not (tokenizer.bos_token and prompt.startswith(tokenizer.bos_token))
        text = tokenizer.decode(tokenizer.encode(prompt, add_special_tokens=adds_special_tokens))
    else:
        options = getattr(trainer, "chat_template_kwargs", None) or row.get("chat_template_kwargs") or {}
        options = {"chat_template": getattr(trainer, "chat_template", None)} | options
        text = _written(prompt, row, processor, **options)
        _check_nothing_vanishes(prompt, text, row.get(PLACE, "The first row"))
    if len(text) > _CHARACTERS_SHOWN:
        text = f"{text[: _CHARACTERS_SHOWN // 2]} [...] {text[-_CHARACTERS_SHOWN // 2 :]}"
    if trainer.accelerator.is_main_process:
        print(inert(f"The first prompt, as the model reads it:\n{text}\n"))


def _written(prompt: list[Message], row: Row, processor: Processor, **options: object) -> str:
    options |= template_options(prompt)
    if isinstance(processor, ProcessorMixin):
        prompt = prepare_multimodal_messages(prompt, [row["image"]] if row.get("image") else row.get("images"))
    return processor.apply_chat_template(prompt, tokenize=False, **options)


def _check_nothing_vanishes(prompt: list[Message], written: str, place: str) -> None:
    """Some templates skip a role that they do not know. Others rightly drop or recast thoughts and tools' results."""
    for message in prompt:
        words = text_of([message]).split()
        if message["role"] not in ("assistant", "tool") and words and not any(word in written for word in words):
            raise ValueError(f"{place} has a message from {message['role']!r}, which the chat template leaves out.")
