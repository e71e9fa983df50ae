"""Rewards for reasoning in `<think>` tags and answering in `<answer>` tags."""

import re
import threading
from dataclasses import dataclass
from typing import Any

from .text import column, text_of

_NO_TAG = r"(?:(?!</?think>|</?answer>).)*"
_FORMAT = re.compile(rf"\s*<think>({_NO_TAG})</think>\s*<answer>({_NO_TAG})</answer>\s*", re.DOTALL)
_NUMBER = re.compile(r"-?\d+(?:,\d{3})*(?:\.\d+)?")
_SECONDS_TO_CHECK = 5


def tagged_answer(completion: Any) -> str | None:
    """The answer, if the completion is just one `<think>` and one `<answer>` block, neither of them empty."""
    # A tokenizer that parses responses has moved the thinking into a field of its own.
    thinking = None if isinstance(completion, str) else completion[-1].get("reasoning_content")
    match = _FORMAT.fullmatch((f"<think>{thinking}</think>" if thinking else "") + text_of(completion))
    return match[2].strip() if match and match[1].strip() and match[2].strip() else None


def think_answer_format(completions: list[Any], **kwargs: Any) -> list[float]:
    """1 for `<think>...</think><answer>...</answer>` with nothing around it, and otherwise 0."""
    return [float(tagged_answer(completion) is not None) for completion in completions]


def same_answer(answer: str, reference: str) -> bool:
    """Whether two answers are the same text, or are equal as mathematics by math-verify (the extra `math`)."""
    from math_verify import LatexExtractionConfig, parse, verify

    if answer.casefold() == reference.casefold():
        return True
    # As LaTeX, a run of letters is a product, in which "dog" equals "god".
    if answer.isalpha() and reference.isalpha():
        return False
    # A number is answered by a number, or a fraction if it is not whole: repeating "3 + 4" does not answer it.
    if _NUMBER.fullmatch(reference) and len(_NUMBER.findall(answer)) > (2 if "." in reference else 1):
        return False
    # Its time limit is a signal, which only the main thread can receive.
    limit = _SECONDS_TO_CHECK if threading.current_thread() is threading.main_thread() else None
    # Each is read whole, so that listing several numbers does not count as giving the right one.
    expected, given = (
        parse(rf"\boxed{{{text.strip('$')}}}", [LatexExtractionConfig()], parsing_timeout=limit)
        for text in (reference, answer)
    )
    return verify(expected, given, timeout_seconds=limit)


@dataclass
class ThinkAnswerReward:
    """1 for the right answer in the strict format, `format_reward` for a wrong one in it, and 0 without the format.

    Args:
        reference_column: The right answer. In GSM8K's style, only what follows `####` counts. A row whose cell is empty
            is not judged.
        format_reward: What the format alone earns.
    """

    reference_column: str = "answer"
    format_reward: float = 0.1
    __name__ = "think_answer"

    def __call__(self, completions: list[Any], **columns: Any) -> list[float | None]:
        references = column(columns, self.reference_column, self.__name__)
        return [self._reward(*pair) for pair in zip(map(tagged_answer, completions), references, strict=True)]

    def _reward(self, answer: str | None, reference: Any) -> float | None:
        reference = "" if reference is None else str(reference).rpartition("####")[2].strip()
        if not reference:
            return None
        if answer is None:
            return 0.0
        return 1.0 if same_answer(answer, reference) else self.format_reward
