"""Rewards for reasoning in `<think>` tags and answering in `<answer>` tags."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from .answers import same_answer
from .references import right_answers
from .tags import tagged_answers
from .text import column

CHOICE_COLUMNS = ("choices", "options")


def think_answer_format(completions: list[Any], **kwargs: Any) -> list[float]:
    """1 for `<think>...</think><answer>...</answer>` with nothing around it, and otherwise 0."""
    return [float(answer is not None) for answer in tagged_answers(completions, kwargs)]


@dataclass
class ThinkAnswerReward:
    """1 for the right answer in the strict format, `format_reward` for a wrong one in it, and 0 without the format.

    Args:
        reference_column: The right answer, a list of right answers, or a worked solution that marks its answer. A row
            whose cell is empty is not judged.
        format_reward: What the format alone earns.
    """

    reference_column: str = "answer"
    format_reward: float = 0.1
    __name__ = "think_answer"

    def __post_init__(self) -> None:
        if find_spec("math_verify") is None:  # or a run would stop at its first formula
            raise ImportError("`think_answer` needs math-verify: `pip install 'trl-ext[math]'`.")

    def __call__(self, completions: list[Any], **columns: Any) -> list[float | None]:
        column(columns, self.reference_column, self.__name__)
        read = {name: columns[name] for name in (self.reference_column, *CHOICE_COLUMNS) if name in columns}
        references = [
            self.right_answers(dict(zip(read, cells, strict=True)), f"Row {row} of the batch")
            for row, cells in enumerate(zip(*read.values(), strict=True))
        ]
        return [self._reward(*pair) for pair in zip(tagged_answers(completions, columns), references, strict=True)]

    def right_answers(self, row: Mapping[str, Any], place: str = "The row") -> list[str]:
        """The answers that earn 1 on a dataset's `row`. `place` names the row if its cell cannot be read."""
        cell = row[self.reference_column]
        try:
            return right_answers(cell, next(filter(None, map(row.get, CHOICE_COLUMNS)), None))
        except ValueError as error:
            raise ValueError(
                f"{place} has {cell!r:.200} as its `{self.reference_column}`, which `{self.__name__}` cannot compare "
                f"with. {error} Change the cell, empty it, or name another reference column."
            ) from None

    def _reward(self, answer: str | None, references: list[str]) -> float | None:
        if not references:
            return None
        if answer is None:
            return 0.0
        return 1.0 if any(same_answer(answer, reference) for reference in references) else self.format_reward
