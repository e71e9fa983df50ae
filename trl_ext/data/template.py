"""Turning prompts and finished completions into the tokens that the policy would read and write."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from transformers import PreTrainedTokenizerBase, ProcessorMixin
from trl.chat_template_utils import get_chat_template_end_of_turn_token_id
from trl.data_utils import prepare_multimodal_messages

from .chats import ChatWithTools, is_prefill, joined, template_options
from .prompts import Prompt


def tokenizer_of(processor: PreTrainedTokenizerBase | ProcessorMixin) -> PreTrainedTokenizerBase:
    return getattr(processor, "tokenizer", processor)


@dataclass
class Template:
    """
    Attributes:
        chat_template: One to use in the place of the processor's own.
        tools: Those that the trainer can call.
    """

    processor: PreTrainedTokenizerBase | ProcessorMixin
    chat_template: str | None = None
    options: dict[str, object] = field(default_factory=dict)
    tools: Sequence[Callable[..., object]] = ()

    @property
    def reads_images(self) -> bool:
        return isinstance(self.processor, ProcessorMixin)

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return tokenizer_of(self.processor)

    def end_of_turn_id(self) -> int | None:
        if not (self.chat_template or self.processor.chat_template):
            return None
        return get_chat_template_end_of_turn_token_id(self.processor, chat_template=self.chat_template)

    def special_ids(self, prompt: Prompt) -> list[int] | None:
        """The tokens of a prefill or of a chat with its row's tools, or `None` for a prompt that TRL writes rightly."""
        if isinstance(prompt, str) or not (is_prefill(prompt) or isinstance(prompt, ChatWithTools)):
            return None
        options = self.options | template_options(prompt) | ({"tools": self.tools} if self.tools else {})
        chat = prepare_multimodal_messages(prompt) if self.reads_images else prompt
        return self.processor.apply_chat_template(
            [chat], chat_template=self.chat_template, tokenize=True, return_dict=True, return_tensors=None, **options
        )["input_ids"][0]

    def finished(self, prompt: Prompt, completion: object, stop_ids: list[int], where: str) -> list[int]:
        """The tokens by which the policy would write `completion` (text or one message) after `prompt`, and stop."""
        if isinstance(prompt, str) and isinstance(completion, str):
            start, whole = prompt, joined(prompt, completion)
        else:
            turn = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
            if isinstance(prompt, str) or not isinstance(turn, list) or list(map(_role, turn)) != ["assistant"]:
                raise ValueError(
                    f"{where} has the completion {turn!r:.200}. It must be text, or for a chat one assistant message."
                )
            options = template_options(prompt)
            start, whole = self._text(prompt, **options), self._text(joined(prompt, turn), tools=options.get("tools"))
        if not whole.startswith(start):
            raise ValueError(f"{where}: the chat template writes a finished turn otherwise than it prompts for one.")
        encode = self.tokenizer.encode
        start_ids, ids = (encode(text, add_special_tokens=False) for text in (start, whole))
        # The prompt's last token may merge with the completion's first.
        is_split = ids[: len(start_ids)] == start_ids
        ids = ids[len(start_ids) :] if is_split else encode(whole[len(start) :], add_special_tokens=False)
        stops = [index for index, token in enumerate(ids) if token in stop_ids]
        return ids[: stops[0] + 1] if stops else [*ids, stop_ids[0]]

    def _text(self, messages: list[dict], **options: object) -> str:
        if self.reads_images:  # the images play no part in how a turn is written
            parts = [part for m in messages if isinstance(m["content"], list) for part in m["content"]]
            blanks = [None for part in parts if part["type"] == "image" and "image" not in part]
            messages = prepare_multimodal_messages(messages, blanks)
        return self.processor.apply_chat_template(
            messages, chat_template=self.chat_template, tokenize=False, **self.options | options
        )


def _role(message: object) -> object:
    return message.get("role") if isinstance(message, dict) else None
