"""Train with PPO or GRPO, and show the model before and after."""

import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..data.layouts import PROMPTS
from ..rewards.text import text_of
from ..terminal import inert, one_line_errors
from ..trainers.config import setting
from ..trainers.grpo import GRPOTrainer
from ..trainers.grpo_config import GRPOConfig
from ..trainers.ppo import PPOTrainer
from ..trainers.ppo_config import PPOConfig
from .common import NOT_TRAINED, Evaluated, Run, ScriptArguments, evaluations, trains
from .embedded import review_openings
from .rewards import given_text, load_function, load_metric, load_rewards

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
SENTIMENT_PPO = _SENTIMENT | {"critic": "shared", "value_learning_rate": 1e-3, "lam": 0.95}
SENTIMENT_GRPO = _SENTIMENT | {"num_generations": 4, "beta": 0.3, "disable_dropout": True}
_PPO_DIR, _GRPO_DIR = "outputs/ppo", "outputs/grpo"
_SAMPLES_SHOWN = 5


@dataclass
class OnlineArguments(ScriptArguments):
    reward_funcs: list[str] | None = setting(
        None, "Each `file.py:function`, `module.function`, `metric:NAME[:KEY]` or a built-in name."
    )
    reward_model_name_or_path: str | None = setting(None, "A reward model or classifier.")
    reward_label: str | None = setting(None, "The classifier's label whose probability is the reward.")
    ref_model_name_or_path: str | None = setting(None, "The reference for the KL. By default, the starting policy.")
    ray_learners: int = setting(0, "Train on this many Ray Train workers, which resume if one dies.")
    tinker: bool = setting(False, "Train a LoRA policy on a Tinker service. TINKER_API_KEY holds the key.")
    tinker_deadline: float = setting(600, "Seconds that a call to the Tinker service may take.")
    eval_metrics: list[str] | None = setting(None, "Names or paths of `evaluate` metrics to report in evaluation.")
    reference_column: str | None = setting(
        None, "What metrics (`reference`) and `think_answer` (`answer`) compare with."
    )


@dataclass
class PPOArguments(OnlineArguments):
    value_model_name_or_path: str | None = setting(None, "The start of a separate critic. By default, the policy.")
    token_reward_funcs: list[str] | None = setting(None, "Functions that reward each token, named like `reward_funcs`.")


@dataclass
class _Early:
    """The flags that are needed before the rest can be parsed."""

    ray_learners: int = 0
    tinker: bool = False
    critic: str | None = None
    adaptive_lam_alpha: float | None = None
    value_model_name_or_path: str | None = None
    output_dir: str | None = None
    do_train: bool = True
    max_steps: int = -1
    num_train_epochs: float = 1


@one_line_errors()
def ppo(argv: list[str] | None = None) -> None:
    def build(flags: list[str]) -> PPOTrainer:
        early = Run.peek(_Early, flags)
        # The critic's tuned settings suit only a shared head, which a Tinker service cannot have.
        is_shared = early.critic in (None, "shared") and not (early.tinker or early.value_model_name_or_path)
        defaults = SENTIMENT_PPO if is_shared and not early.adaptive_lam_alpha else _SENTIMENT
        return build_ppo(Run.parse(PPOArguments, PPOConfig, flags, _PPO_DIR, defaults))

    launch(build, argv, _PPO_DIR)


@one_line_errors()
def grpo(argv: list[str] | None = None) -> None:
    def build(flags: list[str]) -> GRPOTrainer:
        return _build(
            GRPOTrainer, Run.parse(OnlineArguments, GRPOConfig, flags, _GRPO_DIR, SENTIMENT_GRPO), review_openings
        )

    launch(build, argv, _GRPO_DIR)


def launch(build: Callable[[list[str]], Any], argv: list[str] | None, output_dir: str) -> None:
    """Train here, or on Ray's workers. Those parse the flags themselves, since a config belongs to its process."""
    flags = sys.argv[1:] if argv is None else argv

    def train(checkpoint: str | None) -> None:
        train_and_compare(build([*flags, "--resume_from_checkpoint", checkpoint] if checkpoint else flags))

    early = Run.peek(_Early, flags)
    if early.ray_learners and trains(early):
        from ..remote.ray_learners import train_on_ray

        train_on_ray(train, early.output_dir or output_dir, early.ray_learners)
    else:
        train(None)


def build_ppo(run: Run, embedded: Any = review_openings) -> PPOTrainer:
    token_reward_funcs = [load_function(name, run.script) for name in run.script.token_reward_funcs or []]
    return _build(PPOTrainer, run, embedded, token_reward_funcs, value_model=run.script.value_model_name_or_path)


def _build(trainer_class: Any, run: Run, embedded: Any, token_reward_funcs: Any = (), **arguments: Any) -> Any:
    script = run.script
    if script.tinker:
        trainer_class = getattr(import_module("..remote.tinker", __package__), f"Tinker{trainer_class.__name__}")
        arguments["deadline"] = script.tinker_deadline
        # The policy is always an adapter there, without the dropout that TRL's flags give one by default.
        run.model.use_peft = True
        if run.model.lora_dropout == type(run.model).lora_dropout:
            run.model.lora_dropout = 0.0
    rewards = load_rewards(script, run.args)
    data = run.read(embedded, lambda _: PROMPTS)
    return run.build(
        trainer_class,
        data,
        reward_funcs=[given_text(function, data.text_tokenizer) for function in rewards],
        token_reward_funcs=[given_text(function, data.text_tokenizer) for function in token_reward_funcs],
        ref_model=script.ref_model_name_or_path,
        eval_metrics=[load_metric(name, script) for name in script.eval_metrics or []],
        **arguments,
    )


def train_and_compare(trainer: Any) -> None:
    found = evaluations(trainer)
    if trainer.accelerator.is_main_process:
        _show(found, trainer.num_generations_eval, list(trainer.evaluation.results))
        folder = trainer.args.output_dir
        saved = f"The model is saved in {folder}. To see how it went: trl-ext report {shlex.quote(folder)}"
        print(inert(saved) if trainer.args.do_train else NOT_TRAINED)


def _show(found: dict[str, Evaluated], samples_per_prompt: int, metrics: list[str]) -> None:
    rows = list(zip(*(each.samples for each in found.values()), strict=True))
    table = Table("prompt", *found, title=f"{len(rows)} completions of held-out prompts", show_lines=True)
    for samples in rows[::samples_per_prompt][:_SAMPLES_SHOWN]:
        table.add_row(_text(samples[0]["prompt"]), *(_text(sample["completion"]) for sample in samples))
    shown = {"mean reward": "eval_reward", "KL": "eval_objective/kl", "KL per token": "eval_kl"}
    for name, key in (shown | {name: f"eval_{name}" for name in metrics}).items():
        if all(each.metrics.get(key) is not None for each in found.values()):
            table.add_row(_text(name), *(f"{each.metrics[key]:.3f}" for each in found.values()), style="bold")
    Console().print(table)


def _text(sample: Any) -> Text:
    """Text, or a chat's last message, shown as it is: never as markup or terminal codes."""
    return Text(inert(" ".join(text_of(sample).split())))
