"""A reward model or text classifier as a reward function."""

from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from peft.utils import ModulesToSaveWrapper
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from trl.trainer.utils import pad

from ..data.chats import joined
from ..models.backbone import backbone_of, context_length, without_peft
from ..models.internals import unpartitioned_loading
from ..models.loading import find_file, hub_options, is_adapter, load_model
from ..overrides import replaced
from .model_input import ModelInput


class ModelReward:
    """Scores prompt plus completion with a sequence classifier, through that model's own tokenizer.

    A model with one output gives the score that `trl.RewardTrainer` gives the same text. Text beyond the model's length
    limit is cut from the start, so that the end of the completion is always judged.

    Args:
        model: An id, a path or a model. It may be an adapter that holds its trained head.
        label: The label whose probability is the reward. A model with one output needs none: its logit is the reward.
        tokenizer: By default, the one saved with the model.
        batch_size: Texts per forward pass.
        chat_template_kwargs: Passed to the tokenizer's chat template.
        model_init_kwargs: Passed to `from_pretrained`.
    """

    def __init__(
        self,
        model: str | Path | PreTrainedModel | PeftModel,
        label: str | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        batch_size: int = 16,
        chat_template_kwargs: dict[str, Any] | None = None,
        **model_init_kwargs: Any,
    ) -> None:
        source = str(model) if isinstance(model, str | Path) else None
        self.model: PreTrainedModel = _load(str(model), model_init_kwargs) if isinstance(model, str | Path) else model
        config = self.model.config
        self.__name__ = Path(source or config.name_or_path).name or type(self.model).__name__
        self.label_id = self._find_label(label)
        # Prompt tuning hides the token ids from the model, which then cannot tell padding from text.
        virtual_tokens = getattr(getattr(self.model, "active_peft_config", None), "num_virtual_tokens", 0)
        self.batch_size = 1 if virtual_tokens else batch_size
        self.autocast_dtype: torch.dtype | None = None  # a trainer puts its own precision here
        self.chat_template_kwargs = chat_template_kwargs or {}

        self.tokenizer = tokenizer or _load_tokenizer(source, config.name_or_path, model_init_kwargs)
        self.max_length = min(self.tokenizer.model_max_length, context_length(config) - virtual_tokens)
        self._input = ModelInput(self.tokenizer, self.max_length, adds_eos=config.num_labels == 1)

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
        samples = [joined(*pair) for pair in zip(prompts, completions, strict=True)]
        tools, own_options = (kwargs.get(name) or [None] * len(samples) for name in ("tools", "chat_template_kwargs"))
        options = [
            self.chat_template_kwargs | ({"tools": row_tools} if row_tools else {}) | (own or {})
            for row_tools, own in zip(tools, own_options, strict=True)
        ]
        rows = self._input(samples, options)
        self._check_vocabulary(rows)
        self.model.eval()
        lengths = torch.tensor([len(row) for row in rows])
        rewards = torch.empty(len(rows))
        for batch in lengths.argsort().split(self.batch_size):
            rewards[batch] = self._score([rows[index] for index in batch]).cpu()
        return rewards.tolist()

    def _knows(self, token: int | None) -> bool:
        return token is not None and 0 <= token < self.model.config.get_text_config().vocab_size

    def _check_vocabulary(self, rows: list[list[int]]) -> None:
        for row, ids in enumerate(rows):
            if not self._knows(token := max(ids, default=0)):
                raise ValueError(
                    f"Reward model `{self.__name__}` has no embedding for {self.tokenizer.decode(token)!r} (id {token})"
                    f" in row {row} of the batch. Give it the tokenizer that it was trained with."
                )

    def _pad_id(self, rows: list[list[int]]) -> int:
        """A decoder is read at its last token that is not this one, so it must be the one that training padded with."""
        candidates = [self.model.config.get_text_config().pad_token_id]
        if self.model.config.num_labels == 1:  # `trl.RewardTrainer`'s choice, which an adapter's config does not record
            candidates = [self.tokenizer.pad_token_id, self.tokenizer.eos_token_id, *candidates]
        ends_no_row = min(set(range(len(rows) + 1)) - {row[-1] for row in rows})
        return next(filter(self._knows, candidates), ends_no_row)

    def _score(self, rows: list[list[int]]) -> torch.Tensor:
        config, pad_id = self.model.config.get_text_config(), self._pad_id(rows)
        input_ids = pad([torch.tensor(row) for row in rows], padding_value=pad_id).to(self.model.device)
        attention_mask = pad([torch.ones(len(row), dtype=torch.long) for row in rows]).to(self.model.device)
        precision = torch.autocast(self.model.device.type, self.autocast_dtype, enabled=bool(self.autocast_dtype))
        with precision, replaced(config, pad_token_id=pad_id, use_cache=False):
            logits = self.model(input_ids=input_ids, attention_mask=attention_mask).logits.float()
        if self.label_id is None:
            return logits[:, 0]
        independent = logits.size(1) == 1 or self.model.config.problem_type == "multi_label_classification"
        return (logits.sigmoid() if independent else logits.softmax(dim=1))[:, self.label_id]


def _load(name: str, kwargs: dict[str, Any]) -> PreTrainedModel | PeftModel:
    with unpartitioned_loading():
        if is_adapter(name, **kwargs):
            if PeftConfig.from_pretrained(name, **hub_options(kwargs)).task_type not in (None, "SEQ_CLS"):
                raise ValueError(f"`{name}` is not a trained reward model: its adapter's `task_type` is not SEQ_CLS.")
            scorer: dict[str, Any] = {"architecture": AutoModelForSequenceClassification, "num_labels": 1}
            model = load_model(name, **kwargs | scorer)
            missing = _untrained_head(model)
        else:
            model, report = AutoModelForSequenceClassification.from_pretrained(name, output_loading_info=True, **kwargs)
            missing = sorted(report["missing_keys"])
    if missing:
        raise ValueError(f"`{name}` is not a trained reward model: it has no {missing}.")
    return model


def _untrained_head(model: PeftModel) -> list[str]:
    """The layers above the backbone that neither the adapter nor its base has saved."""
    if any(name.endswith("ForSequenceClassification") for name in model.config.architectures or ()):
        return []
    return [
        name
        for name, layer in without_peft(model).named_children()
        if layer is not backbone_of(model) and list(layer.parameters()) and not isinstance(layer, ModulesToSaveWrapper)
    ]


def _load_tokenizer(source: str | None, base: str, kwargs: dict[str, Any]) -> PreTrainedTokenizerBase:
    """The tokenizer saved at `source`. An adapter may have left it with its base."""
    options = hub_options(kwargs) | {"trust_remote_code": kwargs.get("trust_remote_code", False)}
    if source and (source == base or find_file(source, "tokenizer_config.json", **kwargs)):
        return AutoTokenizer.from_pretrained(source, **options)
    return AutoTokenizer.from_pretrained(base, **options | {"revision": None})
