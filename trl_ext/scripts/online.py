"""Train with PPO or GRPO, and show the model before and after."""

from dataclasses import dataclass
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..trainers.config import setting
from ..trainers.grpo import GRPOTrainer
from ..trainers.grpo_config import GRPOConfig
from ..trainers.ppo import PPOTrainer
from ..trainers.ppo_config import PPOConfig
from .common import Run, ScriptArguments, train_and_save
from .embedded import review_openings
from .rewards import load_rewards

_SENTIMENT = {
    "max_completion_length": 24,
    "per_device_train_batch_size": 32,
    "per_device_eval_batch_size": 128,
    "num_generations_eval": 8,
    "num_iterations": 1,
    "max_steps": 36,
    "learning_rate": 1e-4,
    "beta": 0.1,
    "logging_steps": 2,
    "save_strategy": "no",
}
SENTIMENT_PPO = _SENTIMENT | {"critic": "shared", "value_learning_rate": 1e-3}
SENTIMENT_GRPO = _SENTIMENT | {"num_generations": 4, "beta": 0.3, "disable_dropout": True}
_SAMPLES_SHOWN = 5


@dataclass
class OnlineArguments(ScriptArguments):
    reward_funcs: list[str] | None = setting(None, "Reward functions, each `module.function` or `file.py:function`.")
    reward_model_name_or_path: str | None = setting(None, "A reward model or classifier. By default, SST-2 sentiment.")
    reward_label: str | None = setting(None, "The classifier's label whose probability is the reward.")
    ref_model_name_or_path: str | None = setting(None, "The reference for the KL. By default, the starting policy.")


@dataclass
class PPOArguments(OnlineArguments):
    value_model_name_or_path: str | None = setting(None, "The start of a separate critic. By default, the policy.")


def ppo(argv: list[str] | None = None) -> None:
    run = Run.parse(PPOArguments, PPOConfig, argv, "outputs/ppo", SENTIMENT_PPO)
    trainer = PPOTrainer(
        **run.trainer_arguments(review_openings),
        reward_funcs=load_rewards(run.script, run.args),
        ref_model=run.script.ref_model_name_or_path,
        value_model=run.script.value_model_name_or_path,
    )
    train_and_compare(trainer)


def grpo(argv: list[str] | None = None) -> None:
    run = Run.parse(OnlineArguments, GRPOConfig, argv, "outputs/grpo", SENTIMENT_GRPO)
    trainer = GRPOTrainer(
        **run.trainer_arguments(review_openings),
        reward_funcs=load_rewards(run.script, run.args),
        ref_model=run.script.ref_model_name_or_path,
    )
    train_and_compare(trainer)


def train_and_compare(trainer: Any) -> None:
    before = trainer.evaluate(), trainer.eval_samples
    train_and_save(trainer)
    after = trainer.evaluate(), trainer.eval_samples
    trainer.save_metrics("eval", after[0])
    if trainer.accelerator.is_main_process:
        _show(before, after, trainer.num_generations_eval)
        print(f"The model is saved in {trainer.args.output_dir}")


def _show(before: tuple[dict, list], after: tuple[dict, list], samples_per_prompt: int) -> None:
    table = Table(
        "prompt", "before", "after", title=f"{len(after[1])} completions of held-out prompts", show_lines=True
    )
    for old, new in list(zip(before[1], after[1], strict=True))[::samples_per_prompt][:_SAMPLES_SHOWN]:
        table.add_row(_text(old["prompt"]), _text(old["completion"]), _text(new["completion"]))
    for name, key in (("mean reward", "eval_reward"), ("KL", "eval_objective/kl"), ("KL per token", "eval_kl")):
        if key in after[0]:
            table.add_row(name, f"{before[0][key]:.3f}", f"{after[0][key]:.3f}", style="bold")
    Console().print(table)


def _text(sample: Any) -> Text:
    """Text, or a chat's last message, shown as it is: never as markup or terminal codes."""
    text = sample if isinstance(sample, str) else str(sample[-1].get("content"))
    return Text("".join(character if character.isprintable() else " " for character in text).strip())
