"""What our two value-head models have in common."""

import json
import re
import tempfile
import warnings
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo, HfApi
from peft import PeftModel
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_utils import load_state_dict

from .. import hub
from ..files import files_in
from .backbone import backbone_of, count_positions_after_prompts
from .internals import forget_key_mapping
from .loading import load_model
from .value_head import ValueHead

_WRAPPED = "pretrained_model."


class ModelWithValueHead(nn.Module):
    """A transformers or PEFT model (`pretrained_model`) and a value head on its last hidden states (`v_head`).

    Args:
        summary_dropout_prob: Dropout on the states that the head reads, in training mode. By default, none.
    """

    source: str | None = None  # the id or path that it was loaded from

    def __init__(
        self,
        pretrained_model: PreTrainedModel | PeftModel,
        v_head: ValueHead | None = None,
        summary_dropout_prob: float | None = None,
    ) -> None:
        super().__init__()
        if pretrained_model.config.is_encoder_decoder:
            raise ValueError(f"{type(pretrained_model).__name__} is an encoder-decoder; a causal model is needed.")
        self.pretrained_model = pretrained_model
        count_positions_after_prompts(pretrained_model)
        self.v_head = (v_head or new_head(pretrained_model)).to(pretrained_model.device)
        if summary_dropout_prob is not None:
            self.v_head.dropout = nn.Dropout(summary_dropout_prob)
        self.training = pretrained_model.training
        self.v_head.train(self.training)

    @property
    def config(self) -> PreTrainedConfig:
        return self.pretrained_model.config

    @property
    def backbone(self) -> PreTrainedModel:
        return backbone_of(self.pretrained_model)

    def save_pretrained(self, folder: str | Path) -> None:
        raise NotImplementedError

    def push_to_hub(
        self, repo_id: str, private: bool | None = None, token: str | None = None, **commit: Any
    ) -> CommitInfo:
        """Upload what `save_pretrained` writes. `commit` takes `commit_message`, `revision`, `create_pr` and so on."""
        repo_id = HfApi(token=token).create_repo(repo_id, private=private, exist_ok=True).repo_id
        with tempfile.TemporaryDirectory() as folder:
            self.save_pretrained(folder)
            files = hub.publishable(Path(folder), files_in(Path(folder)))
            return hub.upload(repo_id, files, token, **{"commit_message": "Upload model"} | commit)


def new_head(model: PreTrainedModel | PeftModel) -> ValueHead:
    config = model.config.get_text_config()
    # OPT projects its last hidden states to another width.
    return ValueHead(getattr(config, "word_embed_proj_dim", config.hidden_size))


def load_beside_head(source: str, **kwargs: Any) -> PreTrainedModel | PeftModel:
    """Load a model that may have been saved from inside TRL's wrapper, which prefixes its keys under ZeRO-3."""
    pattern = f"^{re.escape(_WRAPPED)}"
    model = load_model(source, key_mapping={pattern: ""}, **kwargs)
    forget_key_mapping(model, pattern)  # so that it is saved as a plain model
    return model


def has_wrapped_keys(folder: str) -> bool:
    """Whether the weights in a local `folder` have that prefix. transformers would put random ones in their place."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (index := Path(folder, f"{name}.index.json")).is_file():
            return any(key.startswith(_WRAPPED) for key in json.loads(index.read_bytes())["weight_map"])
        if (file := Path(folder, name)).is_file():
            return any(key.startswith(_WRAPPED) for key in load_state_dict(str(file), map_location="meta"))
    return False


def report_new_head(source: object) -> None:
    warnings.warn(
        f"{source} has no value head of its own. A new one is added, which gives 0 until trained.", stacklevel=3
    )
