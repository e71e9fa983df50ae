"""Loading a model or an adapter from a folder or the Hub."""

from pathlib import Path
from typing import Any

from peft import PeftConfig, PeftModel
from torch.distributed.fsdp import FSDPModule
from transformers import AutoModelForSequenceClassification, PreTrainedModel
from transformers.utils import cached_file
from trl.trainer.utils import create_model_from_path

from .sharding import unpartitioned_loading


def hub_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    """The `from_pretrained` arguments that say where to find files."""
    return {name: kwargs[name] for name in ("revision", "token", "cache_dir", "local_files_only") if name in kwargs}


def find_file(source: str, name: str, **kwargs: Any) -> str | None:
    """The local path of a file in a folder or Hub repository, or `None` if it has no such file."""
    return cached_file(source, name, _raise_exceptions_for_missing_entries=False, **hub_options(kwargs))


def is_adapter(source: str, **kwargs: Any) -> bool:
    return find_file(source, "adapter_config.json", **kwargs) is not None


def load_model(source: str | Path, **kwargs: Any) -> PreTrainedModel | PeftModel:
    """Load a model as the class that saved it, or a trainable adapter on its base. `kwargs` go to `from_pretrained`."""
    source = str(source)
    kwargs.setdefault("device_map", None)
    if not is_adapter(source, **kwargs):
        return create_model_from_path(source, **kwargs)
    adapter = PeftConfig.from_pretrained(source, **hub_options(kwargs))
    base_kwargs = {**kwargs, "revision": adapter.revision}
    if adapter.task_type == "SEQ_CLS":
        base_kwargs.update(architecture=AutoModelForSequenceClassification, num_labels=1)
    base = create_model_from_path(adapter.base_model_name_or_path, **base_kwargs)
    return PeftModel.from_pretrained(base, source, is_trainable=True, **hub_options(kwargs))


def restore_weights(model: PreTrainedModel | PeftModel, folder: str | Path) -> None:
    """Load into `model`, in place, what its `save_pretrained` wrote to `folder`."""
    if isinstance(model, PeftModel):
        model.load_adapter(str(folder), model.active_adapter, is_trainable=True)
    else:
        # Files may name and split weights otherwise than the model does (MoE experts); `from_pretrained` converts them.
        architecture: Any = next(cls for cls in type(model).__mro__ if not issubclass(cls, FSDPModule))
        with unpartitioned_loading():
            model.load_state_dict(architecture.from_pretrained(folder, dtype=model.dtype).state_dict())
