"""Train with SFT, distillation or DPO, and show held-out figures from before and after."""

from dataclasses import dataclass
from typing import Any

from rich.console import Console
from rich.table import Table

from ..trainers.config import setting
from ..trainers.dpo import DPOTrainer
from ..trainers.dpo_config import DPOConfig
from ..trainers.sft import SFTTrainer
from ..trainers.sft_config import SFTConfig
from .common import Run, ScriptArguments, train_and_save
from .embedded import review_preferences, reviews

_REVIEWS = {"max_steps": 20, "per_device_train_batch_size": 8, "learning_rate": 5e-5, "save_strategy": "no"}
_DPO_LAYOUTS: list[tuple[str, ...]] = [("prompt", "chosen", "rejected"), ("chosen", "rejected")]
_SHOWN = ("loss", "loss/lm", "loss/kd", "mean_token_accuracy", "rewards/accuracies", "rewards/margins")


@dataclass
class SFTArguments(ScriptArguments):
    teacher_model_name_or_path: str | None = setting(None, "A model to distil from, with the student's tokenizer.")


@dataclass
class DistillArguments(SFTArguments):
    teacher_model_name_or_path: str | None = setting("openai-community/gpt2", "The model to distil from.")


@dataclass
class DPOArguments(ScriptArguments):
    ref_model_name_or_path: str | None = setting(None, "The reference. By default, the starting policy.")


def sft(argv: list[str] | None = None) -> None:
    _fine_tune(Run.parse(SFTArguments, SFTConfig, argv, "outputs/sft", _REVIEWS))


def distill(argv: list[str] | None = None) -> None:
    _fine_tune(Run.parse(DistillArguments, SFTConfig, argv, "outputs/distill", _REVIEWS))


def dpo(argv: list[str] | None = None) -> None:
    run = Run.parse(DPOArguments, DPOConfig, argv, "outputs/dpo", _REVIEWS | {"learning_rate": 1e-5})
    _train_and_compare(
        DPOTrainer(
            **run.trainer_arguments(review_preferences, _DPO_LAYOUTS), ref_model=run.script.ref_model_name_or_path
        )
    )


def _fine_tune(run: Run) -> None:
    layouts = [
        ("input_ids",),
        ("prompt", "completion"),
        ("messages",),
        ("conversations",),
        (run.args.dataset_text_field,),
    ]
    _train_and_compare(
        SFTTrainer(**run.trainer_arguments(reviews, layouts), teacher_model=run.script.teacher_model_name_or_path)
    )


def _train_and_compare(trainer: Any) -> None:
    before, after = (evaluated.metrics for evaluated in train_and_save(trainer))
    table = Table("held out", "before", "after")
    for name in _SHOWN:
        if (key := f"eval_{name}") in after:
            table.add_row(name, f"{before[key]:.3f}", f"{after[key]:.3f}")
    if trainer.accelerator.is_main_process:
        Console().print(table)
        print(f"The model is saved in {trainer.args.output_dir}")
