"""Parsing flags and `--config`, so that a mistake in either is named in one line."""

import argparse
import sys
from difflib import get_close_matches
from typing import Any, NoReturn

import yaml
from trl import TrlParser

from ..terminal import refusing

_LEAST = dict.fromkeys(
    """
    per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps generation_batch_size
    steps_per_generation num_generations num_generations_eval num_iterations max_completion_length lora_r
    """.split(),  # noqa: SIM905
    1,
) | dict.fromkeys(("learning_rate", "weight_decay", "num_train_epochs", "beta", "seed", "ray_learners"), 0)
_YAML_TYPES: dict[Any, tuple[tuple[type, ...], str]] = {
    int: ((int,), "a whole number"),
    float: ((int, float), "a number"),
}


class FlagParser(TrlParser):
    """Refuses what it does not know, unless it `is_partial` and so knows only some of the flags."""

    def __init__(self, dataclass_types: Any, is_partial: bool = False) -> None:
        super().__init__(dataclass_types, allow_abbrev=False, add_help=not is_partial)
        self.is_partial = is_partial

    def parse(self, argv: list[str] | None) -> tuple[Any, ...]:
        """An instance of each dataclass."""
        given = sys.argv[1:] if argv is None else argv
        words = [part for word in given for part in (word.split("=", 1) if word.startswith("--config=") else [word])]
        if words[-1:] == ["--config"]:
            self.error("`--config` needs a YAML file.")
        with refusing(ValueError, TypeError, OSError, ImportError, yaml.YAMLError):
            return self.parse_args_and_config(words, return_remaining_strings=True)[:-1]

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        found, unknown = super().parse_known_args(args, namespace)
        if unknown and not self.is_partial:
            self._refuse_unknown("flag", unknown[0].partition("=")[0], list(self._option_string_actions))
        for name, least in _LEAST.items():
            if (value := getattr(found, name, None)) is not None and not value >= least:
                self.error(f"`{name}` must be at least {least}, not {value}.")
        return found, unknown

    def set_defaults_with_config(self, /, **settings: Any) -> list[str]:
        actions = {action.dest: action for action in reversed(self._actions)}
        for key in settings:
            if key not in actions and not self.is_partial:
                self._refuse_unknown("key in the `--config` file", key, list(actions))
        known = {key: self._checked(actions[key], value) for key, value in settings.items() if key in actions}
        return super().set_defaults_with_config(**known)

    def _checked(self, action: argparse.Action, value: Any) -> Any:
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
