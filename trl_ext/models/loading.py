"""Loading a model or an adapter from a folder or the Hub."""

import re
import warnings
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel, load_peft_weights
from transformers import AutoModelForSequenceClassification, PreTrainedModel
from trl.trainer.utils import create_model_from_path

from .backbone import Model
from .internals import file_if_present, unpartitioned_loading
from .sharding import own_class

_MISSING_WEIGHTS = "Found missing adapter keys"


def hub_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    """The `from_pretrained` arguments that say where to find files."""
    return {name: kwargs[name] for name in ("revision", "token", "cache_dir", "local_files_only") if name in kwargs}


def find_file(source: str, name: str, **kwargs: Any) -> str | None:
    """The local path of a file in a folder or Hub repository, or `None` if it has no such file."""
    return file_if_present(source, name, **hub_options(kwargs))


def is_adapter(source: str, **kwargs: Any) -> bool:
    return find_file(source, "adapter_config.json", **kwargs) is not None


def load_model(source: str | Path, is_trainable: bool = True, **kwargs: Any) -> Model:
    """Load a model as the class that saved it, or an adapter on its base. `kwargs` go to `from_pretrained`.

    Args:
        is_trainable: Whether an adapter can go on learning.
    """
    source = str(source)
    kwargs.setdefault("device_map", None)
    if "torch_dtype" in kwargs:  # the older name, which TRL's float32 default would override
        kwargs.setdefault("dtype", kwargs.pop("torch_dtype"))
    if not is_adapter(source, **kwargs):
        return create_model_from_path(source, **kwargs)
    adapter = PeftConfig.from_pretrained(source, **hub_options(kwargs))
    base_kwargs = {**kwargs, "revision": adapter.revision}
    if adapter.task_type == "SEQ_CLS":
        base_kwargs.update(architecture=AutoModelForSequenceClassification, num_labels=1)
    base = create_model_from_path(adapter.base_model_name_or_path, **base_kwargs)
    _resize_for_adapter(base, source, **hub_options(kwargs))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", _MISSING_WEIGHTS)  # PEFT would go on with new ones
        try:
            return PeftModel.from_pretrained(base, source, is_trainable=is_trainable, **hub_options(kwargs))
        except UserWarning as warning:
            raise ValueError(f"{source} does not hold all the weights of its adapter. {warning}") from None


def _resize_for_adapter(base: PreTrainedModel, source: str, **options: Any) -> None:
    """Give `base` the vocabulary that it had under the adapter, whose files then hold the resized embeddings."""
    tables = (base.get_input_embeddings(), base.get_output_embeddings())
    names = "|".join(re.escape(name) for name, module in base.named_modules() if module in tables)
    table_key = re.compile(rf"(base_model\.)?(model\.)?({names})(\.token_adapter)?(\.base_layer)?\.weight")
    sizes = {len(x) for key, x in load_peft_weights(source, "cpu", **options).items() if table_key.fullmatch(key)}
    if sizes and max(sizes) != base.config.get_text_config().vocab_size:
        with torch.random.fork_rng():
            base.resize_token_embeddings(max(sizes))


def restore_weights(model: Model, folder: str | Path) -> None:
    """Load into `model`, in place, what its `save_pretrained` wrote to `folder`."""
    if isinstance(model, PeftModel):
        for name in model.active_adapters:
            model.load_adapter(str(folder if name == "default" else Path(folder, name)), name, is_trainable=True)
    else:
        # Files may name and split weights otherwise than the model does (MoE experts); `from_pretrained` converts them.
        with unpartitioned_loading():
            model.load_state_dict(own_class(type(model)).from_pretrained(folder, dtype=model.dtype).state_dict())
