"""The tokens that a reward model reads."""

import json
from typing import Any

from transformers import PreTrainedTokenizerBase

from .text import text_of


class ModelInput:
    """Tokenizes text and chats as `trl.RewardTrainer` does, with each special token once, and cuts from the start.

    Args:
        adds_eos: Whether text that no chat template has written ends with the EOS token.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, max_length: int, adds_eos: bool) -> None:
        self.tokenizer, self.max_length = tokenizer, max_length
        # What the tokenizer puts around any text, such as [CLS] and [SEP].
        probe = tokenizer("a", return_special_tokens_mask=True)
        ids, is_added = probe["input_ids"], [*probe["special_tokens_mask"]]
        self.opening, self.closing = ids[: is_added.index(0)], ids[len(ids) - is_added[::-1].index(0) :]
        self.eos = (tokenizer.eos_token or "") if adds_eos and tokenizer.eos_token_id not in self.closing else ""

    def __call__(self, samples: list[Any], template_options: list[dict[str, Any]]) -> list[list[int]]:
        texts, is_templated = zip(*map(self._written, samples, template_options), strict=True)
        rows = self.tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]
        return list(map(self._framed, rows, is_templated))

    def _written(self, sample: Any, options: dict[str, Any]) -> tuple[str, bool]:
        """The text of `sample`, and whether the chat template wrote it."""
        if not isinstance(sample, str):
            if self.tokenizer.chat_template is not None:
                tools = json.loads(tools or "[]") if isinstance(tools := options.get("tools"), str) else tools
                options = options | {"tools": tools or None}
                return self.tokenizer.apply_chat_template(sample, tokenize=False, **options), True
            sample = "\n".join(text_of([message]) for message in sample)
        return sample.removesuffix(self.eos) + self.eos, False

    def _framed(self, ids: list[int], is_templated: bool) -> list[int]:
        # A chat template writes the special tokens itself.
        opening, closing = ([], []) if is_templated else (self.opening, self.closing)
        if ids[:1] == [self.tokenizer.bos_token_id]:
            opening = ids[:1]
        if ids[: len(opening)] == opening:
            ids = ids[len(opening) :]
        if closing and ids[-len(closing) :] == closing:
            ids = ids[: -len(closing)]
        return opening + ids[-(self.max_length - len(opening) - len(closing)) :] + closing
