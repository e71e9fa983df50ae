"""The right answer, out of a dataset's cell."""

import ast
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import numpy as np

from .text import is_chat, text_of

# Where verl, SQuAD, TriviaQA and others keep the answers in a cell that is a record.
_FIELDS = ("ground_truth", "answer", "text", "value", "aliases")
_MARKS = [
    re.compile(r"<answer>((?:(?!<answer>).)*)</answer>\s*\Z", re.DOTALL),
    re.compile(r"####\s*([^\n#]*)\Z"),
]
_STATED = re.compile(r"\b(?:answer is:?|answer:)\s*(\S[^\n]*)\s*\Z", re.IGNORECASE)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*(?:\{|([^\s$]+))")
_MOST_WORDS = 20


def right_answers(cell: Any, choices: Any = None) -> list[str]:
    """The answers that `cell` accepts: none if it is empty. `choices` are a multiple-choice row's options."""
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    if cell is None:
        return []
    if isinstance(cell, bool):
        return ["true", "yes"] if cell else ["false", "no"]
    if isinstance(cell, Integral) and isinstance(choices, list) and choices and str(cell) not in map(str, choices):
        raise ValueError("It seems to be a position among the choices. Store the letter or text that is asked for.")
    if isinstance(cell, Integral | Decimal):
        return [str(cell)]
    if isinstance(cell, Real):
        return _decimals(float(cell))
    if isinstance(cell, str):
        return right_answers(listed) if (listed := _listed(cell)) else _final_answer(cell.strip())
    if is_chat(cell):
        return right_answers(text_of(cell))
    if isinstance(cell, list | tuple):
        return [answer for item in cell for answer in right_answers(item)]
    if isinstance(cell, Mapping) and cell.keys() & set(_FIELDS):
        return right_answers([cell.get(field) for field in _FIELDS])
    raise ValueError(f"It must be text, a number, a list of right answers, or a record with one of {list(_FIELDS)}.")


def _decimals(number: float) -> list[str]:
    """`number` as it was written before floating point rounded it. NaN is how pandas leaves a cell empty."""
    if math.isnan(number):
        return []
    if math.isinf(number):
        return [r"\infty" if number > 0 else r"-\infty"]
    was_float32 = not number.is_integer() and float(np.float32(number)) == number
    return [repr(number), f"{number:.15g}", *([str(np.float32(number))] if was_float32 else [])]


def _listed(cell: str) -> list[str] | None:
    """A list of texts that was saved as JSON or by Python. `[1, 2]` is not one: it may be an interval."""
    if re.match(r"""\s*\[\s*["']""", cell):
        with suppress(SyntaxError, ValueError):
            return list(ast.literal_eval(cell))
    return None


def _final_answer(text: str) -> list[str]:
    """The answer that a worked solution marks, or else all of `text`."""
    for mark in _MARKS:
        if found := mark.search(text):
            return _final_answer(found[1].strip())
    if boxed := _last_box(text):
        return [boxed]
    if found := _STATED.search(text):
        return _final_answer(found[1].strip())
    words = re.findall(r"(?<![\\\w])[^\W\d_]{2,}", text)
    if len(words) > _MOST_WORDS or ("\n" in text and "=" in text and len(words) > 3 and "\\begin" not in text):
        raise ValueError(
            r"It seems to be a worked solution, with no `####`, `\boxed{}` or `The answer is` to mark its answer."
        )
    return [text] if text else []


def _last_box(text: str) -> str | None:
    if not (boxes := list(_BOX.finditer(text))):
        return None
    if boxes[-1][1]:  # `\boxed 7`
        return boxes[-1][1]
    start, depth = boxes[-1].end(), 1
    for brace in re.finditer(r"\\.|[{}]", text[start:]):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[start : start + brace.start()].strip()
    return None
