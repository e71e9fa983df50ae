"""A model that gives values and nothing else."""

import shutil
from pathlib import Path
from typing import Any, Self

import torch
from huggingface_hub import snapshot_download
from peft import PeftModel
from torch import Tensor
from transformers import PreTrainedModel

from .backbone import adapts_only_layers, backbone_of, run_whole, without_peft
from .base import ModelWithValueHead, load_beside_head, report_new_head
from .loading import hub_options, load_model
from .stock import is_stock
from .value_head import BACKBONE_FOLDER, CRITIC_FOLDER, HEAD_FILE, ValueHead, read_head


class ValueModel(ModelWithValueHead):
    """A critic. Built from a causal LM it gets a new head; from a reward model it starts with that model's head."""

    def __init__(
        self,
        pretrained_model: PreTrainedModel | PeftModel,
        v_head: ValueHead | None = None,
        summary_dropout_prob: float | None = None,
    ) -> None:
        v_head = v_head or _reward_head(pretrained_model)
        if not isinstance(pretrained_model, PeftModel):
            pretrained_model = backbone_of(pretrained_model)
        super().__init__(pretrained_model, v_head, summary_dropout_prob)

    @classmethod
    def from_pretrained(cls, source: str | Path, *, summary_dropout_prob: float | None = None, **kwargs: Any) -> Self:
        """Load the critic of a PPO run, a model with a value head, or a reward model. Warns if the head is new."""
        if Path(source).name == CRITIC_FOLDER and Path(source, HEAD_FILE).exists():
            source = Path(source).parent
        source = str(source)
        saved = read_head(source, **kwargs)
        if saved and saved.separate:
            if not Path(source).is_dir():
                source = str(snapshot_download(source, allow_patterns=f"{BACKBONE_FOLDER}/*", **hub_options(kwargs)))
            return cls(load_model(Path(source, BACKBONE_FOLDER), **kwargs), saved.head, summary_dropout_prob)
        model = load_beside_head(source, **kwargs)
        head = saved.head if saved else _reward_head(model)
        if head is None:
            report_new_head(source)
        return cls(model, head, summary_dropout_prob)

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, **images: Any) -> Tensor:
        """The value (B, T) of the state after each token. A vision model also takes its processor's `images`."""
        model = self.backbone if adapts_only_layers(self.pretrained_model) else self.pretrained_model
        _, hidden = run_whole(model, input_ids=input_ids, attention_mask=attention_mask, use_cache=False, **images)
        return self.v_head(hidden).squeeze(-1)

    def save_pretrained(self, folder: str | Path, **kwargs: Any) -> None:
        # An earlier adapter left there would be loaded in place of these weights.
        shutil.rmtree(Path(folder, BACKBONE_FOLDER), ignore_errors=True)
        self.pretrained_model.save_pretrained(str(Path(folder, BACKBONE_FOLDER)), **kwargs)
        self.v_head.save(folder, separate=True)


def _reward_head(model: PreTrainedModel | PeftModel) -> ValueHead | None:
    score = getattr(without_peft(model), "score", None)
    if score is None or is_stock(score):
        return score and ValueHead.from_weights(score.weight, score.bias)
    # An adapted layer is still linear, so what it gives for 0 and for each unit vector says what it is.
    width, was_training = score.weight.size(1), score.training
    with torch.no_grad():
        outputs = score.eval()(torch.eye(width + 1, width).to(score.weight)).float()
    score.train(was_training)
    return ValueHead.from_weights((outputs[:-1] - outputs[-1]).T, outputs[-1])
