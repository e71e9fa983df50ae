"""What every training program does around its trainer."""

import atexit
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import trl
from jinja2 import TemplateError
from transformers import TrainerCallback
from trl import ModelConfig, get_peft_config, get_quantization_config

from ..data.cells import Row, Rows
from ..data.columns import with_known_names
from ..data.layouts import PROMPTS
from ..data.sources import read_dataset, with_places
from ..data.splits import hold_out
from ..terminal import refusing
from ..trainers.config import setting
from .flags import FlagParser
from .prompting import Prompting, show_first_prompt

DEFAULT_MODEL = "distilbert/distilgpt2"
NOT_TRAINED = "Nothing was trained or saved."
_ENDLESS = 10**9


@dataclass
class ScriptArguments(trl.ScriptArguments):
    dataset_name: str | None = setting(None, "A Hub id, folder, file or glob. By default, a small embedded set.")
    prompt_column: str | None = setting(None, "The column that holds the prompts, if it is not `prompt`.")
    system_prompt: str | None = setting(None, "The system message of each chat that has none.")
    raw_text: bool = setting(False, "Give the model text prompts as they are, and not as a user's turn of a chat.")


@dataclass
class Evaluated:
    metrics: dict[str, float]
    samples: list[dict[str, Any]]


@dataclass
class Data:
    train: Rows
    held_out: Rows
    first: Row  # of the training split, before any is held out
    text_tokenizer: Any  # the model's, if the prompts were text and have become chats


@dataclass
class Run:
    """A parsed command line."""

    script: Any
    args: Any
    model: ModelConfig

    def __post_init__(self) -> None:
        args, model = self.args, self.model
        loading = {
            "revision": model.model_revision,
            "attn_implementation": model.attn_implementation,
            "dtype": model.dtype,
        }
        args.model_init_kwargs = {name: value for name, value in loading.items() if value} | (
            args.model_init_kwargs or {}
        )
        args.do_train = trains(args)
        if not args.do_train:
            _keep_from_writing(args)

    @staticmethod
    def peek(script_class: type, argv: list[str] | None) -> Any:
        """Just the flags of `script_class`, on which the defaults of the others depend."""
        return FlagParser(script_class, is_partial=True).parse(argv)[0]

    @classmethod
    def parse(
        cls, script_class: type, config_class: type, argv: list[str] | None, output_dir: str, demo_defaults: dict
    ) -> "Run":
        """Flags win over `--config` YAML, and that over `demo_defaults`, which apply only to the embedded data."""
        script = cls.peek(ScriptArguments, argv)
        parser = FlagParser((script_class, config_class, ModelConfig))
        parser.set_defaults(model_name_or_path=DEFAULT_MODEL, output_dir=output_dir, do_train=True)
        parser.set_defaults(**({} if script.dataset_name else demo_defaults))
        return cls(*parser.parse(argv))

    @refusing(ValueError, OSError, TemplateError)
    def read(self, embedded: Callable[[], Any], layouts: Callable[[bool], list[tuple[str, ...]]]) -> Data:
        """The rows in the first of `layouts(has a chat template)` that they have the columns for."""
        script, name = self.script, self.script.dataset_name
        field = getattr(self.args, "dataset_text_field", "text")
        text_column = "prompt" if layouts(False) is PROMPTS else field
        splits = (
            read_dataset(name, script.dataset_config, script.dataset_streaming, text_column) if name else embedded()
        )
        if script.dataset_train_split not in splits:
            raise ValueError(f"The dataset has the splits {list(splits)}. Name one with `--dataset_train_split`.")
        # The embedded reviews are openings to go on from, and not questions.
        raw_text = script.raw_text or not (name or script.system_prompt)
        prompting = Prompting.open(self.model.model_name_or_path, self.args, raw_text, script.system_prompt)

        def ready(split: str) -> tuple[Rows, bool]:
            rows = with_places(splits[split], f"{name or 'the data'}{f' ({split})' if len(splits) > 1 else ''}")
            return prompting.apply(with_known_names(rows, script.prompt_column), layouts(prompting.has_template))

        train, was_text = ready(script.dataset_train_split)
        first = next(iter(train))
        if script.dataset_test_split in splits:
            held_out = ready(script.dataset_test_split)[0]
        else:
            train, held_out = hold_out(train, self.args.seed, field)
        return Data(train, held_out, first, prompting.tokenizer if was_text else None)

    @refusing(ValueError, OSError, TemplateError)
    def build(self, trainer_class: Any, data: Data, **arguments: Any) -> Any:
        trainer = trainer_class(
            model=self.model.model_name_or_path,
            args=self.args,
            train_dataset=data.train,
            eval_dataset=data.held_out,
            peft_config=get_peft_config(self.model),
            quantization_config=get_quantization_config(self.model),
            **arguments,
        )
        show_first_prompt(data.first, trainer)
        return trainer


def trains(flags: Any) -> bool:
    return flags.do_train and flags.max_steps != 0 and (flags.max_steps > 0 or flags.num_train_epochs != 0)


def _keep_from_writing(args: Any) -> None:
    """A trainer makes its output folder and its repository as it is built, even if it will only evaluate."""
    if args.resume_from_checkpoint or args.push_to_hub:
        raise ValueError(
            "A run that does not train cannot resume or push. To evaluate a checkpoint, give it as "
            "`--model_name_or_path`."
        )
    args.output_dir, args.max_steps = tempfile.mkdtemp(), _ENDLESS  # a stream needs some number of steps
    atexit.register(shutil.rmtree, args.output_dir, ignore_errors=True)


def evaluations(trainer: Any) -> dict[str, Evaluated]:
    """Trains and saves unless the flags say not to. Returns the held-out figures, by the heading to show them under."""
    if trainer.args.do_train:
        return dict(zip(("before", "after"), train_and_save(trainer), strict=True))
    if trainer.is_sharded:
        raise ValueError("A run that does not train evaluates in one process or under DDP, and not under FSDP or ZeRO.")
    return {"as it is": Evaluated(trainer.evaluate(), getattr(trainer, "eval_samples", []))}


class _FirstEvaluation(TrainerCallback):
    def __init__(self, trainer: Any) -> None:
        self.trainer, self.found = trainer, Evaluated({}, [])

    def on_evaluate(self, *args: Any, metrics: dict[str, float], **kwargs: Any) -> None:
        if not self.found.metrics:
            self.found = Evaluated(metrics, getattr(self.trainer, "eval_samples", []))


def train_and_save(trainer: Any) -> tuple[Evaluated, Evaluated]:
    """Returns evaluations from before and after. The first is made inside `train`, where engines have been set up."""
    first = _FirstEvaluation(trainer)
    trainer.add_callback(first)
    trainer.args.eval_on_start = True
    trainer.train(resume_from_checkpoint=trainer.args.resume_from_checkpoint)
    trainer.save_model()  # also pushes, under `--push_to_hub`
    trainer.save_state()
    last = Evaluated(trainer.evaluate(), getattr(trainer, "eval_samples", []))
    trainer.save_metrics("eval", last.metrics)
    return first.found, last
