"""Finding `<think>` and `<answer>` blocks, wherever the prompt, the tokenizer or a response parser has put the tags."""

import re
import warnings
from itertools import groupby
from typing import Any

from .text import text_of

_TAGS = ("<think>", "</think>", "<answer>", "</answer>")
_TAG = re.compile("|".join(_TAGS))
_NO_TAG = rf"(?:(?!{_TAG.pattern}).)*"
_FORMAT = re.compile(rf"\s*<think>({_NO_TAG})</think>\s*<answer>({_NO_TAG})</answer>\s*", re.DOTALL)
# A tag in the middle of a prompt's sentence is only being talked about.
_BEGUN = re.compile(rf"<think>\s*\Z|^ *<think>{_NO_TAG}\Z", re.DOTALL | re.MULTILINE)
_ENDED = re.compile(r"(?:^|[|\uff5c]>) *(?:<think> *)?</think>\s*\Z", re.MULTILINE)
_FINISHED_THOUGHT = "<think>...</think>"
_THINKING_FIELDS = ("reasoning_content", "thinking", "reasoning")


class TagDecoder:
    """Decodes without special tokens, as TRL does for reward functions, except that the tags stay."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.tag_tokens = {index: token for token, index in tokenizer.get_added_vocab().items() if _TAG.search(token)}
        # Some tokenizers give `<think>` back as `< think >`.
        self._spellings = {tag: self._decode(tokenizer.encode(tag, add_special_tokens=False)).strip() for tag in _TAGS}
        if lost := [tag for tag, spelling in self._spellings.items() if spelling.replace(" ", "") != tag]:
            warnings.warn(f"The tokenizer does not give {lost} back as it was written.", stacklevel=1)
            self._spellings = {tag: spelling for tag, spelling in self._spellings.items() if tag not in lost}

    def __call__(self, ids: list[int]) -> str:
        text = self._decode(ids)
        for tag, spelling in self._spellings.items():
            text = text.replace(spelling, tag)
        return text

    def _decode(self, ids: list[int]) -> str:
        return "".join(
            "".join(map(self.tag_tokens.__getitem__, run))
            if is_tag
            else self._tokenizer.decode(list(run), skip_special_tokens=True)
            for is_tag, run in groupby(ids, self.tag_tokens.__contains__)
        )


def tagged_answers(completions: list[Any], kwargs: dict[str, Any]) -> list[str | None]:
    """Each completion's answer, if its turn is just one `<think>` and one `<answer>` block, neither of them empty.

    Of a reward function's `kwargs`, it reads `prompts`, and with a `tokenizer`, `completion_ids`, `prompt_ids`
    and `stop_ids`.
    """
    prompts = kwargs.get("prompts") or [""] * len(completions)
    written: list[Any] = [None] * len(completions)
    rendered = written
    if (tokenizer := kwargs.get("tokenizer")) is not None and kwargs.get("completion_ids"):
        decode = TagDecoder(tokenizer)
        stops = set(kwargs.get("stop_ids", ())) - decode.tag_tokens.keys()
        written = [decode(ids[:-1] if ids and ids[-1] in stops else ids) for ids in kwargs["completion_ids"]]
        rendered = [decode(ids) for ids in kwargs.get("prompt_ids") or ()] or rendered
    rows = zip(prompts, rendered, completions, written, strict=True)
    return [_answer(*row) for row in rows]


def _answer(prompt: Any, rendered: str | None, completion: Any, written: str | None) -> str | None:
    message = {} if isinstance(completion, str) else completion[-1]
    thinking = next(filter(None, map(message.get, _THINKING_FIELDS)), None)
    if message and len(completion) > 1:  # after tool calls, the last turn counts, and the ids hold all of them
        written = None
    if thinking and "</think>" not in (written or ""):  # a parser moved it, and there are no tags to check
        turns = [f"<think>{thinking}</think>{text_of(completion)}"]
    else:
        text = text_of(completion) if written is None else written
        turns = [start + text for start in _starts(prompt, rendered)]
    for match in filter(None, map(_FORMAT.fullmatch, turns)):
        if match[1].strip() and match[2].strip():
            return match[2].strip()
    return None


def _starts(prompt: Any, rendered: str | None) -> list[str]:
    """What the prompt may already have written of the turn."""
    if isinstance(prompt, str):
        is_begun, is_ended = bool(_BEGUN.search(prompt)), bool(_ENDED.search(prompt))
    elif rendered is None or (prompt[-1].get("role") == "assistant" and _BEGUN.search(text_of(prompt))):
        return ["", "<think>"]  # the chat template is unknown, or may continue the last message
    else:
        is_begun, is_ended = (rendered.rstrip().endswith(tag) for tag in ("<think>", "</think>"))
    # A template with thinking turned off ends the block itself, which leaves only the answer to write.
    return ["<think>"] if is_begun else ["", _FINISHED_THOUGHT] if is_ended else [""]
