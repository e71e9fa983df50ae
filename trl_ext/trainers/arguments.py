"""From what a trainer is given as `args` to its own config."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from transformers import TrainingArguments


def default_args(args: Any, config_class: type, model: Any, takes_parents: bool = False) -> Any:
    """`args`, or a default config whose output folder is named after the model.

    Args:
        takes_parents: Copy the settings of a class that `config_class` extends, such as `TrainingArguments`.
    """
    if args is None:
        name = Path(model if isinstance(model, str | Path) else model.config.name_or_path).name or "model"
        return config_class(f"{name}-{config_class.__name__.removesuffix('Config')}")
    if isinstance(args, config_class):
        return args
    if takes_parents and isinstance(args, TrainingArguments):
        settings = {entry.name: getattr(args, entry.name) for entry in fields(args) if entry.init}
        if settings.keys() <= {entry.name for entry in fields(config_class)}:
            return config_class(**settings)
    raise TypeError(f"`args` must be a `trl_ext.{config_class.__name__}`, not {type(args)}.")
