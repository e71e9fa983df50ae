"""Train with SFT, distillation or DPO, and show held-out figures from before and after."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from datasets import IterableDataset
from rich.console import Console
from rich.table import Table

from ..data.layouts import PREFERENCES, examples
from ..terminal import inert, one_line_errors
from ..trainers.config import setting
from ..trainers.dpo import DPOTrainer
from ..trainers.dpo_config import DPOConfig
from ..trainers.sft import SFTTrainer
from ..trainers.sft_config import SFTConfig
from .common import NOT_TRAINED, Run, ScriptArguments, evaluations
from .embedded import review_preferences, reviews

_REVIEWS = {"max_steps": 20, "per_device_train_batch_size": 8, "learning_rate": 5e-5, "save_strategy": "no"}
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


@one_line_errors()
def sft(argv: list[str] | None = None) -> None:
    _fine_tune(Run.parse(SFTArguments, SFTConfig, argv, "outputs/sft", _REVIEWS))


@one_line_errors()
def distill(argv: list[str] | None = None) -> None:
    _fine_tune(Run.parse(DistillArguments, SFTConfig, argv, "outputs/distill", _REVIEWS))


@one_line_errors()
def dpo(argv: list[str] | None = None) -> None:
    run = Run.parse(DPOArguments, DPOConfig, argv, "outputs/dpo", _REVIEWS | {"learning_rate": 1e-5})
    data = run.read(review_preferences, lambda _: PREFERENCES)
    _train_and_compare(run.build(DPOTrainer, data, ref_model=run.script.ref_model_name_or_path))


def _fine_tune(run: Run) -> None:
    data = run.read(reviews, partial(examples, run.args.dataset_text_field))
    _train_and_compare(run.build(SFTTrainer, data, teacher_model=run.script.teacher_model_name_or_path))


def _train_and_compare(trainer: Any) -> None:
    # Only now, since TRL looks at the first row many times, and would fill the shuffle's buffer for each.
    if isinstance(trainer.train_dataset, IterableDataset):
        trainer.train_dataset = trainer.train_dataset.shuffle(seed=trainer.args.seed)
    found = evaluations(trainer)
    table = Table("held out", *found)
    for name in _SHOWN:
        if all(f"eval_{name}" in each.metrics for each in found.values()):
            table.add_row(name, *(f"{each.metrics[f'eval_{name}']:.3f}" for each in found.values()))
    if trainer.accelerator.is_main_process:
        Console().print(table)
        print(inert(f"The model is saved in {trainer.args.output_dir}") if trainer.args.do_train else NOT_TRAINED)
