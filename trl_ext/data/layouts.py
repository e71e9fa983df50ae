"""From the columns that a dataset has to those that TRL's trainers take, by the same rules for every stage."""

import json
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Any

import pyarrow as pa
from datasets import Dataset, Features, List, Value

from .cells import ExactJson, Row, Rows, check_size, place_of, rewritten, user_columns
from .chats import Message, is_prefill, is_written_chat, joined, read_chat, read_tools, turn

DIALOGUES = ("messages", "conversations")
TOKEN_COLUMNS = ("input_ids", "labels", "attention_mask", "completion_mask", "assistant_masks", "seq_lengths")
ANSWERS = ("completion", "chosen", "rejected")
# Read beside a layout's own columns, where a dataset has them.
EXTRAS = ("input", "context", "history", "system", "tools", "chat_template_kwargs")
# TRL tells layouts apart by these names, so one that is not part of the layout would mislead it.
_TELLING = ("prompt", *ANSWERS, *DIALOGUES, "tools")

# The sets of columns that each stage can train on. The first set that a dataset has is used.
_ALPACA = [("instruction", "output"), ("instruction", "response"), ("instruction", "completion")]
_DIALOGUE = [(name,) for name in DIALOGUES]
PROMPTS: list[tuple[str, ...]] = [("prompt",), *_DIALOGUE, *_ALPACA, ("instruction",)]
PREFERENCES: list[tuple[str, ...]] = [
    *((name, "chosen", "rejected") for name in ("prompt", "conversations", "instruction")),
    ("chosen", "rejected"),
]


def examples(text_field: str, as_chat: bool = False) -> list[tuple[str, ...]]:
    """SFT's sets. Alpaca's rows often come with a `text` that is formatted for a model without a chat template."""
    last = [*_ALPACA, (text_field,)] if as_chat and text_field == "text" else [(text_field,), *_ALPACA]
    return [("input_ids",), ("prompt", "completion"), *_DIALOGUE, *last]


@dataclass(frozen=True)
class Layout:
    """How the rows of one dataset are read.

    Args:
        columns: One of the sets above.
        prompts_only: The stage samples its own answers, so any in the data are optional.
        from_file: Text may spell out a chat, and a blank prompt is a mistake. In Python, text is only text.
        as_chat: Text becomes a user's turn, and its answer the assistant's.
        system_prompt: Starts each chat that has no system message.
    """

    columns: tuple[str, ...]
    prompts_only: bool = False
    from_file: bool = False
    as_chat: bool = False
    system_prompt: str | None = None

    @classmethod
    def find(cls, row: Row, choices: list[tuple[str, ...]], **options: Any) -> "Layout | None":
        return next((cls(columns, **options) for columns in choices if row.keys() >= set(columns)), None)

    @property
    def has_prompts(self) -> bool:
        """Whether rows can be chats. A corpus, tokens and pairs of whole texts cannot."""
        return self.columns[0] in ("prompt", "instruction", "chosen", *DIALOGUES)

    def text_prompt(self, row: Row, place: str) -> str | None:
        """The row's prompt, if the row is flat text."""
        prompt = replace(self, as_chat=False, system_prompt=None).read(row, place).get("prompt")
        return prompt if isinstance(prompt, str) else None

    def apply(self, dataset: Rows, name: str) -> Rows:
        """`dataset` in TRL's layout. Its first row decides between text and chats."""
        first = next(iter(dataset))
        reads = [column for column in first if column in (*self.columns, *EXTRAS, *TOKEN_COLUMNS, "completion")]
        stored = {column: dataset.features[column] for column in reads} if isinstance(dataset, Dataset) else {}
        if _holds_bytes(Features(stored).type):  # pictures inside the messages
            return dataset
        cells = self.read(first, place_of(first, 0, name))
        drops = [] if self.prompts_only else [column for column in first if column in (*_TELLING, "text")]
        if not self.has_prompts and not any(isinstance(feature, ExactJson) for feature in stored.values()):
            return dataset.remove_columns([column for column in drops if column not in cells])
        writes = {column: self._feature(column, cell) for column, cell in cells.items()}
        is_chat = _is_chat(cells)
        read = partial(replace(self, as_chat=self.as_chat or is_chat)._read_like_first, is_chat)
        return rewritten(dataset, name, read, reads, writes, drops)

    def _read_like_first(self, is_chat: bool, row: Row, place: str) -> Row:
        if _is_chat(cells := self.read(row, place)) != is_chat:
            raise ValueError(f"{place} is a chat, and the first row is text. Write them all the same way.")
        return cells

    def _feature(self, column: str, first: object) -> List | Value | ExactJson:
        if column in TOKEN_COLUMNS:
            return List(Value("int64"))
        is_text = column == "tools" or (isinstance(first, str) and (column == "prompt" or not self.prompts_only))
        return Value("string") if is_text else ExactJson()

    def read(self, row: Row, place: str) -> Row:
        """The cells that TRL's trainer reads."""
        if self.columns == ("input_ids",):
            return {name: _token_ids(row, name, place) for name in TOKEN_COLUMNS if name in row}
        if not self.has_prompts:
            return {self.columns[0]: _text(row, self.columns[0], place)}
        prompt, answers = self._prompt_and_answers(row, place)
        parts = [prompt, *answers.values()]
        if not any(isinstance(part, list) for part in (parts[:1] if self.prompts_only else parts)):
            if prompt is None:  # TRL finds what two whole texts have in common
                return answers
            if not self.as_chat:
                # Alpaca's answers begin with no space, and would run on from the instruction.
                return {"prompt": prompt + "\n" * (self.columns[0] == "instruction"), **answers}
        cells = self._chats(row, prompt, answers, place)
        if not self.prompts_only:
            if "tools" in row:
                tools = read_tools(row["tools"], place)
                cells["tools"] = json.dumps(tools) if tools else None
            if "chat_template_kwargs" in row:
                cells["chat_template_kwargs"] = row["chat_template_kwargs"] or {}
        return cells

    def _prompt_and_answers(self, row: Row, place: str) -> tuple[Any, Row]:
        source = self.columns[0]
        names = {name if name in ANSWERS else "completion": name for name in self.columns if name != source}
        if source == "chosen":
            return None, {name: self._cell(row, name, place) for name in self.columns}
        prompt = self._instruction(row, place) if source == "instruction" else self._cell(row, source, place)
        if not self.prompts_only:
            return prompt, {name: self._cell(row, column, place) for name, column in names.items()}
        if source in DIALOGUES:
            is_answered = len(prompt) > 1 and is_prefill(prompt)
            return (prompt[:-1], {"completion": prompt[-1:]}) if is_answered else (prompt, {"completion": None})
        column = names.get("completion", "completion")
        is_given = isinstance(row.get(column), str | list | dict | int) and str(row[column]).strip() not in ("", "[]")
        return prompt, {"completion": self._cell(row, column, place) if is_given else None} if column in row else {}

    def _cell(self, row: Row, name: str, place: str) -> Any:
        cell = row.get(name)
        if name not in ANSWERS and name not in ("output", "response") and self.from_file:
            is_blank = cell in (None, []) or (isinstance(cell, str) and not cell.strip())
            if is_blank:
                what = "prompt" if self.prompts_only and name == "prompt" else f"`{name}`"
                raise ValueError(f"{place} has an empty {what}. Fill it in or remove the row.")
        if name in DIALOGUES or isinstance(cell, list | dict) or (self.from_file and is_written_chat(cell)):
            check_size(cell, place)
            return read_chat(cell, place)
        return _text(row, name, place)

    def _instruction(self, row: Row, place: str) -> Any:
        """Alpaca's `instruction` and `input`, after any earlier exchanges."""
        instruction = self._cell(row, "instruction", place)
        if not isinstance(instruction, str):
            return instruction
        given = [_text(row, name, place) for name in ("input", "context") if row.get(name) is not None]
        text = "\n\n".join([instruction, *filter(str.strip, given)])
        if not isinstance(history := row.get("history"), list) or not history:
            return text
        earlier = [turn(role, said) for pair in history for role, said in zip(("user", "assistant"), pair, strict=True)]
        return read_chat([*earlier, turn("user", text)], place)

    def _chats(self, row: Row, prompt: Any, answers: Row, place: str) -> Row:
        answers = {name: [turn("assistant", x)] if isinstance(x, str) else x for name, x in answers.items()}
        prompt, answers = _apart(prompt, answers, place)
        system = row.get("system") if self.columns[0] in ("instruction", "conversations") else None
        if (system := system or self.system_prompt) and prompt[0]["role"] not in ("system", "developer"):
            prompt = [turn("system", system), *prompt]
        if not answers and not self.prompts_only:
            return {"messages": prompt}
        if is_prefill(prompt) and len(prompt) > 1 and not self.prompts_only:  # TRL would open a second turn after it
            prompt, answers = prompt[:-1], {name: joined(prompt[-1:], answer) for name, answer in answers.items()}
        return {"prompt": prompt, **answers}


def _holds_bytes(kind: pa.DataType) -> bool:
    parts = (kind.field(index).type for index in range(kind.num_fields))
    return kind in (pa.binary(), pa.large_binary()) or any(map(_holds_bytes, parts))


def _is_chat(cells: Row) -> bool:
    return isinstance(cells.get("prompt", cells.get("messages")), list)


def _apart(prompt: Any, answers: Row, place: str) -> tuple[list[Message], Row]:
    """The prompt as a chat, and the answers without it. UltraFeedback's answers are whole chats that repeat it."""
    given = [answer for answer in answers.values() if answer]
    is_whole = given and all(len(answer) > 1 and answer[0]["role"] != "assistant" for answer in given)
    if prompt is None or (is_whole and isinstance(prompt, str)):
        columns = zip(*(answer[:-1] for answer in given), strict=False)
        prompt = [messages[0] for messages in takewhile(lambda messages: messages[0] == messages[-1], columns)]
        if not prompt:
            raise ValueError(f"{place} has answers that do not start with the same prompt.")
    elif isinstance(prompt, str):
        return [turn("user", prompt)], answers
    elif not is_whole or any(answer[: len(prompt)] != prompt for answer in given):
        return prompt, answers
    return prompt, {name: answer and answer[len(prompt) :] for name, answer in answers.items()}


def _text(row: Row, name: str, place: str) -> str:
    cell = row.get(name)
    if cell is None:
        raise ValueError(f"{place} has an empty `{name}`. Fill it in or remove the row.")
    if type(cell) not in (str, int):  # 3.10 would be read as 3.1
        raise ValueError(f"{place} has {cell!r:.200} as its `{name}`, which must be text. Put it in quotes.")
    check_size(cell, place)
    return str(cell)


def _token_ids(row: Row, name: str, place: str) -> list[int]:
    if not isinstance(ids := row[name], list) or not all(isinstance(number, int) for number in ids):
        raise ValueError(f"{place} has {ids!r:.200} as its `{name}`, which must be a list of whole numbers.")
    return ids


def in_trls_layout(dataset: Any, name: str, choices: list[tuple[str, ...]]) -> Any:
    """A dataset given in Python. One of plain text that TRL reads rightly is returned as it is."""
    if isinstance(dataset, dict):
        return {key: in_trls_layout(split, key, choices) for key, split in dataset.items()}
    if not isinstance(dataset, Rows) or (isinstance(dataset, Dataset) and dataset.format["type"] == "custom"):
        return dataset
    first: Row = next(iter(dataset), {})
    layout = Layout.find(first, choices)
    if layout is None or layout.columns == ("input_ids",) or "prompt_ids" in first:
        return dataset
    others = set(user_columns(first)) & {*_TELLING, "text"} - set(layout.columns)
    is_plain = all(isinstance(first[column], str) for column in layout.columns)
    if is_plain and not others and layout.columns[0] not in ("instruction", *DIALOGUES):
        return dataset
    return layout.apply(dataset, name)
