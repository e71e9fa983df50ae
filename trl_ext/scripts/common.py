"""What every training program does around its trainer."""

from dataclasses import dataclass
from typing import Any

import trl
from transformers import TrainerCallback
from trl import ModelConfig, TrlParser, get_peft_config, get_quantization_config

from ..trainers.config import setting
from .columns import checked_for_supervision, with_known_names
from .data_files import read_dataset, train_and_held_out, with_places

DEFAULT_MODEL = "distilbert/distilgpt2"


@dataclass
class ScriptArguments(trl.ScriptArguments):
    dataset_name: str | None = setting(None, "A Hub id, folder, file or glob. By default, a small embedded set.")
    prompt_column: str | None = setting(None, "The column that holds the prompts, if it is not `prompt`.")


@dataclass
class Evaluated:
    metrics: dict[str, float]
    samples: list[dict[str, Any]]


@dataclass
class Run:
    """A parsed command line."""

    script: Any
    args: Any
    model: ModelConfig

    @staticmethod
    def peek(script_class: type, argv: list[str] | None) -> Any:
        """Just the flags of `script_class`, on which the defaults of the others depend."""
        parser = TrlParser(script_class, add_help=False, allow_abbrev=False)
        return parser.parse_args_and_config(argv, return_remaining_strings=True, fail_with_unknown_args=False)[0]

    @classmethod
    def parse(
        cls, script_class: type, config_class: type, argv: list[str] | None, output_dir: str, demo_defaults: dict
    ) -> "Run":
        """Flags win over `--config` YAML, and that over `demo_defaults`, which apply only to the embedded data."""
        script = cls.peek(ScriptArguments, argv)
        parser = TrlParser((script_class, config_class, ModelConfig))
        parser.set_defaults(model_name_or_path=DEFAULT_MODEL, output_dir=output_dir)
        parser.set_defaults(**({} if script.dataset_name else demo_defaults))
        return cls(*parser.parse_args_and_config(argv))

    def trainer_arguments(self, embedded: Any, layouts: list[tuple[str, ...]] | None = None) -> dict[str, Any]:
        """The arguments that all our trainers take. A supervised one needs the columns of one of `layouts`."""
        script, args, model = self.script, self.args, self.model
        loading = {
            "revision": model.model_revision,
            "attn_implementation": model.attn_implementation,
            "dtype": model.dtype,
        }
        args.model_init_kwargs = {name: value for name, value in loading.items() if value} | (
            args.model_init_kwargs or {}
        )
        name, text_column = script.dataset_name, "text" if layouts else "prompt"
        splits = (
            read_dataset(name, script.dataset_config, script.dataset_streaming, text_column) if name else embedded()
        )
        for split in {script.dataset_train_split, script.dataset_test_split} & splits.keys():
            where = f"{name or 'the data'}{f' ({split})' if len(splits) > 1 else ''}"
            splits[split] = with_known_names(with_places(splits[split], where), script.prompt_column)
            splits[split] = checked_for_supervision(splits[split], layouts) if layouts else splits[split]
        train, held_out = train_and_held_out(splits, script.dataset_train_split, script.dataset_test_split, args.seed)
        return {
            "model": model.model_name_or_path,
            "args": args,
            "train_dataset": train,
            "eval_dataset": held_out,
            "peft_config": get_peft_config(model),
            "quantization_config": get_quantization_config(model),
        }


class _FirstEvaluation(TrainerCallback):
    def __init__(self, trainer: Any) -> None:
        self.trainer, self.found = trainer, Evaluated({}, [])

    def on_evaluate(self, *args: Any, metrics: dict[str, float], **kwargs: Any) -> None:
        if not self.found.metrics:
            self.found = Evaluated(metrics, getattr(self.trainer, "eval_samples", []))


def train_and_save(trainer: Any) -> tuple[Evaluated, Evaluated]:
    """Returns evaluations from before and after. The first is made inside `train`, where engines have been set up."""
    first, resume = _FirstEvaluation(trainer), trainer.args.resume_from_checkpoint
    trainer.add_callback(first)
    trainer.args.eval_on_start = True
    trainer.train(resume_from_checkpoint=True if str(resume).lower() in ("true", "last") else resume)
    trainer.save_state()
    trainer.save_model()  # also pushes, under `--push_to_hub`
    last = Evaluated(trainer.evaluate(), getattr(trainer, "eval_samples", []))
    trainer.save_metrics("eval", last.metrics)
    return first.found, last
