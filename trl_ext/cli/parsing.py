"""Parsing flags and `--config`, so that a mistake in either is named in one line."""

import argparse
from dataclasses import fields
from difflib import get_close_matches
from typing import Any, NoReturn, TypeAlias

import yaml
from trl import TrlParser

from ..terminal import refusing

Settings: TypeAlias = dict[str, Any]
_MISTAKES = (ValueError, TypeError, OSError, ImportError, yaml.YAMLError)
_LEAST = dict.fromkeys(
    """
    per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps generation_batch_size
    steps_per_generation num_generations num_generations_eval num_iterations max_completion_length lora_r
    """.split(),  # noqa: SIM905
    1,
) | dict.fromkeys(("learning_rate", "weight_decay", "num_train_epochs", "beta", "seed", "ray_learners"), 0)
_YAML_TYPES: dict[object, tuple[tuple[type, ...], str]] = {
    int: ((int,), "a whole number"),
    float: ((int, float), "a number"),
}


class FlagParser(TrlParser):
    """Takes the fields of `classes` as flags, and refuses any other."""

    def __init__(self, classes: tuple[type, ...], defaults: Settings) -> None:
        super().__init__(classes, allow_abbrev=False)
        self.set_defaults(**defaults)
        self.dataclass_types: list[type] = []  # so that parsing gives plain values, and builds no config yet

    @refusing(*_MISTAKES)
    def parse(self, words: list[str]) -> argparse.Namespace:
        if words[-1:] == ["--config"]:
            self.error("`--config` needs a YAML file.")
        values, unknown = self.parse_args_and_config(words, return_remaining_strings=True)
        if unknown:
            self._refuse_unknown("flag", unknown[0].partition("=")[0], list(self._option_string_actions))
        for name, least in _LEAST.items():
            if (value := getattr(values, name, None)) is not None and not value >= least:
                self.error(f"`{name}` must be at least {least}, not {value}.")
        return values

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)

    def set_defaults_with_config(self, /, **settings: object) -> list[str]:
        actions = {action.dest: action for action in reversed(self._actions)}
        for key in settings:
            if key not in actions:
                self._refuse_unknown("key in the `--config` file", key, list(actions))
        return super().set_defaults_with_config(**{key: self._checked(actions[key], x) for key, x in settings.items()})

    def _checked(self, action: argparse.Action, value: object) -> object:
        """A value from YAML. argparse checks only text, since it takes anything else for a ready default."""
        if value is None:
            return value
        if action.nargs == "+":
            return value if isinstance(value, list) else [value]
        types, wanted = _YAML_TYPES.get(action.type, ((object,), ""))
        if action.nargs == "?":
            types, wanted = (bool, int), "true or false"
        if action.choices and value not in action.choices and not isinstance(value, bool):
            self.error(f"`{action.dest}` must be one of {list(action.choices)}, not {value!r}.")
        if not isinstance(value, (str, *types)):
            self.error(f"`{action.dest}` must be {wanted}, not {value!r}.")
        # YAML reads `save_strategy: no` as false.
        return "no" if value is False and action.dest.endswith("_strategy") else value

    def _refuse_unknown(self, what: str, name: str, names: list[str]) -> NoReturn:
        similar = get_close_matches(name, names, 1)
        self.error(f"Unknown {what}: {name}. " + (f"Did you mean {similar[0]}?" if similar else "`--help` lists them."))


@refusing(*_MISTAKES)
def build(kind: type, values: argparse.Namespace) -> Any:
    """The dataclass `kind`, from those of `values` that are its fields."""
    return kind(**{field.name: getattr(values, field.name) for field in fields(kind) if field.init})
