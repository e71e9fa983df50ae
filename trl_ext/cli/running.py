"""From a command line to a call of a script's `main`."""

import atexit
import shutil
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable
from dataclasses import fields
from typing import Any, TypeVar

from transformers import TrainingArguments
from trl import TrlParser

from ..terminal import one_line_errors
from .flags import Flags
from .parsing import FlagParser, Settings, build

_Flags = TypeVar("_Flags", bound=Flags)
_ENDLESS = 10**9


@one_line_errors()
def parse_and_run(
    main: Callable[[_Flags, Any], object],
    flags_class: type[_Flags],
    config_class: type,
    tuned: Settings | Callable[[Namespace], Settings] | None = None,
    argv: list[str] | None = None,
    **defaults: object,
) -> None:
    """Call `main(flags, args)` here, or with `--ray_learners` on each of Ray's workers. Bad input ends in one line.

    Args:
        flags_class: `PPOFlags`, `GRPOFlags`, `SFTFlags` or `DPOFlags`, or a dataclass that adds flags to one.
        config_class: The trainer's config, of which every field is a flag too.
        tuned: Defaults that suit the embedded data, and apply only without `--dataset_name`. It may be a function of
            the flags, in which those that were not given are `None`.
        argv: By default, the program's own command line.
        defaults: Defaults for any data, such as `output_dir`. They win over `tuned`, and `--config` over them.
    """
    words = sys.argv[1:] if argv is None else argv
    words = [part for word in words for part in (word.split("=", 1) if word.startswith("--config=") else [word])]
    classes = (flags_class, config_class)
    blank: Settings = dict.fromkeys(field.name for kind in classes for field in fields(kind))
    given = FlagParser(classes, blank | defaults).parse([word for word in words if word not in ("-h", "--help")])
    suited = {} if given.dataset_name else tuned(given) if callable(tuned) else tuned or {}
    values = FlagParser(classes, {"do_train": True} | suited | defaults).parse(words)

    def run(checkpoint: str | None) -> None:
        """A config belongs to one process, and so does the `env` of a `--config` file, which TRL's parser sets."""
        TrlParser().parse_args_and_config(words, return_remaining_strings=True)
        values.resume_from_checkpoint = checkpoint or values.resume_from_checkpoint
        flags, args = build(flags_class, values), build(config_class, values)
        loading = {"revision": flags.model_revision, "attn_implementation": flags.attn_implementation}
        loading = {name: value for name, value in (loading | {"dtype": flags.dtype}).items() if value}
        args.model_init_kwargs = loading | (args.model_init_kwargs or {})
        args.do_train = _trains(values)
        if not args.do_train:
            _keep_from_writing(args)
        main(flags, args)

    if getattr(values, "ray_learners", 0) and _trains(values):
        from ..remote.ray_learners import train_on_ray

        train_on_ray(run, values.output_dir, values.ray_learners)
    else:
        run(None)


def _trains(values: Namespace) -> bool:
    return values.do_train and values.max_steps != 0 and (values.max_steps > 0 or values.num_train_epochs != 0)


def _keep_from_writing(args: TrainingArguments) -> None:
    """A trainer makes its output folder and its repository as it is built, even if it will only evaluate."""
    if args.resume_from_checkpoint or args.push_to_hub:
        raise ValueError(
            "A run that does not train cannot resume or push. To evaluate a checkpoint, give it as "
            "`--model_name_or_path`."
        )
    args.output_dir, args.max_steps = tempfile.mkdtemp(), _ENDLESS  # a stream needs some number of steps
    atexit.register(shutil.rmtree, args.output_dir, ignore_errors=True)
