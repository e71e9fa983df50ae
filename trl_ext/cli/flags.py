"""The flags that each command takes beside its config's fields."""

from dataclasses import dataclass

import trl

from ..trainers.config import setting


@dataclass
class Flags(trl.ScriptArguments, trl.ModelConfig):
    """TRL's flags for the data and the model, and how prompts reach the model."""

    model_name_or_path: str = setting("distilbert/distilgpt2", "An id or a folder that holds a model or an adapter.")
    dataset_name: str | None = setting(None, "A Hub id, folder, file or glob. By default, a small embedded set.")
    prompt_column: str | None = setting(None, "The column that holds the prompts, if it is not `prompt`.")
    system_prompt: str | None = setting(None, "The system message of each chat that has none.")
    raw_text: bool = setting(False, "Give the model text prompts as they are, and not as a user's turn of a chat.")


@dataclass
class SFTFlags(Flags):
    """The flags of `trl-ext sft`."""

    teacher_model_name_or_path: str | None = setting(None, "A model to distil from, with the student's tokenizer.")


@dataclass
class DPOFlags(Flags):
    """The flags of `trl-ext dpo`."""

    ref_model_name_or_path: str | None = setting(None, "The reference. By default, the starting policy.")


@dataclass
class GRPOFlags(Flags):
    """The flags of `trl-ext grpo`."""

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

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tinker:  # the policy is always an adapter there, without the dropout that TRL gives one by default
            self.use_peft = True
            if self.lora_dropout == trl.ModelConfig.lora_dropout:  # type: ignore[has-type]
                self.lora_dropout = 0.0


@dataclass
class PPOFlags(GRPOFlags):
    """The flags of `trl-ext ppo`: GRPO's, and two more."""

    value_model_name_or_path: str | None = setting(None, "The start of a separate critic. By default, the policy.")
    token_reward_funcs: list[str] | None = setting(None, "Functions that reward each token, named like `reward_funcs`.")
