"""What every training program does around its trainer."""

from dataclasses import dataclass
from typing import Any

import trl
from trl import ModelConfig, TrlParser, get_peft_config, get_quantization_config

from ..trainers.config import setting
from .data_files import read_dataset, train_and_held_out

DEFAULT_MODEL = "distilbert/distilgpt2"


@dataclass
class ScriptArguments(trl.ScriptArguments):
    dataset_name: str | None = setting(None, "A Hub id, folder, file or glob. By default, a small embedded set.")


@dataclass
class Run:
    """A parsed command line."""

    script: Any
    args: Any
    model: ModelConfig

    @classmethod
    def parse(
        cls, script_class: type, config_class: type, argv: list[str] | None, output_dir: str, demo_defaults: dict
    ) -> "Run":
        """Flags win over `--config` YAML, and that over `demo_defaults`, which apply only to the embedded data."""
        probe = TrlParser(ScriptArguments, add_help=False, allow_abbrev=False)
        script, _ = probe.parse_args_and_config(argv, return_remaining_strings=True, fail_with_unknown_args=False)
        parser = TrlParser((script_class, config_class, ModelConfig))
        parser.set_defaults(model_name_or_path=DEFAULT_MODEL, output_dir=output_dir)
        parser.set_defaults(**({} if script.dataset_name else demo_defaults))
        return cls(*parser.parse_args_and_config(argv))

    def trainer_arguments(self, embedded: Any) -> dict[str, Any]:
        """The arguments that all our trainers take, from TRL's usual model and dataset flags."""
        script, args, model = self.script, self.args, self.model
        loading = {
            "revision": model.model_revision,
            "attn_implementation": model.attn_implementation,
            "dtype": model.dtype,
        }
        args.model_init_kwargs = {name: value for name, value in loading.items() if value} | (
            args.model_init_kwargs or {}
        )
        splits = (
            read_dataset(script.dataset_name, script.dataset_config, script.dataset_streaming)
            if script.dataset_name
            else embedded()
        )
        train, held_out = train_and_held_out(splits, script.dataset_train_split, script.dataset_test_split, args.seed)
        return {
            "model": model.model_name_or_path,
            "args": args,
            "train_dataset": train,
            "eval_dataset": held_out,
            "peft_config": get_peft_config(model),
            "quantization_config": get_quantization_config(model),
        }


def train_and_save(trainer: Any) -> None:
    resume = trainer.args.resume_from_checkpoint
    trainer.train(resume_from_checkpoint=True if str(resume).lower() in ("true", "last") else resume)
    trainer.save_state()
    trainer.save_model()  # also pushes, under `--push_to_hub`
