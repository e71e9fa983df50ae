"""A reward model or text classifier as a reward function."""

from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from trl.trainer.utils import pad

from ..models.backbone import context_length
from ..models.sharding import unpartitioned_loading
from ..overrides import replaced


class ModelReward:
    """Scores prompt plus completion with a sequence classifier, through that model's own tokenizer.

    Text beyond the model's length limit is cut from the start, so that the end of the completion is always judged.

    Args:
        model: An id, a path or a model.
        label: The label whose probability is the reward. A model with one output needs none: its logit is the reward.
        tokenizer: By default, the one saved with the model.
        batch_size: Texts per forward pass.
        chat_template_kwargs: Passed to the tokenizer's chat template.
        model_init_kwargs: Passed to `from_pretrained`.
    """

    def __init__(
        self,
        model: str | PreTrainedModel,
        label: str | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        batch_size: int = 16,
        chat_template_kwargs: dict[str, Any] | None = None,
        **model_init_kwargs: Any,
    ) -> None:
        self.model = _load(model, model_init_kwargs) if isinstance(model, str) else model.eval()
        config = self.model.config
        self.__name__ = config.name_or_path.rstrip("/").split("/")[-1] or type(self.model).__name__
        self.label_id = self._find_label(label)
        self.batch_size = batch_size
        self.autocast_dtype: torch.dtype | None = None  # a trainer puts its own precision here
        self.chat_template_kwargs = chat_template_kwargs or {}

        self.tokenizer = tokenizer or AutoTokenizer.from_pretrained(
            config.name_or_path, trust_remote_code=model_init_kwargs.get("trust_remote_code", False)
        )
        self.max_length = min(self.tokenizer.model_max_length, context_length(config))

    def _find_label(self, label: str | None) -> int | None:
        labels = {name: index for index, name in self.model.config.id2label.items()}
        if label is None and len(labels) == 1:
            return None
        if label not in labels:
            raise ValueError(
                f"Reward model `{self.__name__}` has the labels {list(labels)}. Name the one to reward: "
                "`reward_funcs=trl_ext.rewards.ModelReward(model, label=...)`."
            )
        return labels[label]

    @torch.no_grad()
    def __call__(self, prompts: list[Any], completions: list[Any], **kwargs: Any) -> list[float]:
        rows = self._tokenize([prompt + completion for prompt, completion in zip(prompts, completions, strict=True)])
        lengths = torch.tensor([len(row) for row in rows])
        rewards = torch.empty(len(rows))
        for batch in lengths.argsort().split(self.batch_size):
            rewards[batch] = self._score([rows[index] for index in batch]).cpu()
        return rewards.tolist()

    def _tokenize(self, texts: list[Any]) -> list[list[int]]:
        is_chat = not isinstance(texts[0], str)
        has_template = is_chat and self.tokenizer.chat_template is not None
        if has_template:
            texts = self.tokenizer.apply_chat_template(texts, tokenize=False, **self.chat_template_kwargs)
        elif is_chat:
            texts = ["\n".join(message.get("content") or "" for message in messages) for messages in texts]
        with replaced(self.tokenizer, truncation_side="left"):
            # A chat template writes the special tokens itself.
            encoded = self.tokenizer(
                texts, add_special_tokens=not has_template, truncation=True, max_length=self.max_length
            )
        return encoded["input_ids"]

    def _score(self, rows: list[list[int]]) -> torch.Tensor:
        config = self.model.config.get_text_config()
        pad_id = config.pad_token_id
        if pad_id is None or any(row[-1] == pad_id for row in rows):
            # A decoder is read at its last token that is not the pad id, which must not hide a final EOS.
            pad_id = min(set(range(len(rows) + 1)) - {row[-1] for row in rows})
        input_ids = pad([torch.tensor(row) for row in rows], padding_value=pad_id).to(self.model.device)
        attention_mask = pad([torch.ones(len(row), dtype=torch.long) for row in rows]).to(self.model.device)
        precision = torch.autocast(self.model.device.type, self.autocast_dtype, enabled=bool(self.autocast_dtype))
        with precision, replaced(config, pad_token_id=pad_id, use_cache=False):
            logits = self.model(input_ids=input_ids, attention_mask=attention_mask).logits.float()
        if self.label_id is None:
            return logits[:, 0]
        independent = logits.size(1) == 1 or self.model.config.problem_type == "multi_label_classification"
        return (logits.sigmoid() if independent else logits.softmax(dim=1))[:, self.label_id]


def _load(name: str, kwargs: dict[str, Any]) -> PreTrainedModel:
    with unpartitioned_loading():
        model, report = AutoModelForSequenceClassification.from_pretrained(name, output_loading_info=True, **kwargs)
    if report["missing_keys"]:
        raise ValueError(f"`{name}` is not a trained reward model: it has no {sorted(report['missing_keys'])}.")
    return model
