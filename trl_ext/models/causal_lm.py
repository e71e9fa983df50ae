"""A causal language model with a value head."""

from pathlib import Path
from typing import Any, Self

from peft import PeftConfig, PeftModel, get_peft_model
from torch import Tensor
from transformers import PreTrainedModel

from .backbone import run_whole
from .base import ModelWithValueHead, load_beside_head, report_new_head
from .value_head import read_head


class AutoModelForCausalLMWithValueHead(ModelWithValueHead):
    """A causal LM that also gives a value at each position. It is saved as a plain LM or adapter, plus the head."""

    @classmethod
    def from_pretrained(
        cls,
        source: str | Path | PreTrainedModel | PeftModel,
        peft_config: PeftConfig | None = None,
        *,
        is_trainable: bool = True,
        summary_dropout_prob: float | None = None,
        **kwargs: Any,
    ) -> Self:
        """Load an id or path with the value head saved there, or wrap a model. Warns if the head has to be new.

        Args:
            peft_config: A new adapter to add.
            is_trainable: Whether a saved adapter can go on learning.
            summary_dropout_prob: Dropout on the states that the head reads, in training mode. By default, none.
            **kwargs: For transformers' `from_pretrained`. As there, `dtype` is by default the one that was saved.
        """
        model: Any = source
        head = None
        if isinstance(source, str | Path):
            kwargs.setdefault("dtype", kwargs.pop("torch_dtype", "auto"))
            model = load_beside_head(str(source), is_trainable=is_trainable, **kwargs)
            saved = read_head(str(source), **kwargs)
            head = saved.head if saved and not saved.separate else None
        if head is None:
            report_new_head(model.name_or_path or "The model")
        loaded = cls(model if peft_config is None else get_peft_model(model, peft_config), head, summary_dropout_prob)
        loaded.source = str(source) if isinstance(source, str | Path) else None
        return loaded

    def forward(
        self, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """Logits (B, T, V), the LM loss if `labels` are given, and the value (B, T) of the state after each token."""
        inputs = {**kwargs, "input_ids": input_ids, "attention_mask": attention_mask, "return_dict": True}
        output, hidden = run_whole(self.pretrained_model, **inputs)
        return output.logits.float(), output.loss, self.v_head(hidden).squeeze(-1)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        return self.pretrained_model.generate(*args, **kwargs)

    def save_pretrained(self, folder: str | Path, **kwargs: Any) -> None:
        self.pretrained_model.save_pretrained(str(folder), **kwargs)
        self.v_head.save(folder, separate=False)
