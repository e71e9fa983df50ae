"""From what a trainer is given as `args` to its own config."""

from dataclasses import fields
from pathlib import Path
from typing import TypeVar

from transformers import TrainingArguments

from .companions import ModelSource

_Config = TypeVar("_Config", bound=TrainingArguments)


def default_args(args: object, config_class: type[_Config], model: ModelSource, takes_parents: bool = False) -> _Config:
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
