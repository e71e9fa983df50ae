"""What ends a completion."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase


@dataclass
class StopStrings:
    """Text that ends a completion, which keeps the token that completes it. Text in the prompt does not count."""

    tokenizer: PreTrainedTokenizerBase
    strings: Sequence[str]

    def are_in(self, ids: list[int]) -> bool:
        text = self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return any(string in text for string in self.strings)

    def end_in(self, ids: list[int], last: int = 1) -> bool:
        """Whether one ends within the `last` tokens, given that none ended before them."""
        # Each token holds at least a byte, and one more keeps a leading space from being dropped.
        return self.are_in(ids[-last - max(len(string.encode()) for string in self.strings) :])

    def length(self, ids: list[int]) -> int:
        """The number of `ids` up to the end of the first one."""
        return min(bisect_left(range(len(ids) + 1), True, key=lambda length: self.are_in(ids[:length])), len(ids))
