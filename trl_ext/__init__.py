"""Actor-critic PPO for language models, on top of Hugging Face TRL."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .models.causal_lm import AutoModelForCausalLMWithValueHead as AutoModelForCausalLMWithValueHead
    from .models.value_model import ValueModel as ValueModel
    from .rewards.running import RunningMeanStd as RunningMeanStd
    from .trainers.dpo import DPOTrainer as DPOTrainer
    from .trainers.dpo_config import DPOConfig as DPOConfig
    from .trainers.grpo import GRPOTrainer as GRPOTrainer
    from .trainers.grpo_config import GRPOConfig as GRPOConfig
    from .trainers.ppo import PPOTrainer as PPOTrainer
    from .trainers.ppo_config import PPOConfig as PPOConfig
    from .trainers.sft import SFTTrainer as SFTTrainer
    from .trainers.sft_config import SFTConfig as SFTConfig

# Imported on first use, because torch and transformers take seconds to load.
_MODULES = {
    "AutoModelForCausalLMWithValueHead": "models.causal_lm",
    "DPOConfig": "trainers.dpo_config",
    "DPOTrainer": "trainers.dpo",
    "GRPOConfig": "trainers.grpo_config",
    "GRPOTrainer": "trainers.grpo",
    "PPOConfig": "trainers.ppo_config",
    "PPOTrainer": "trainers.ppo",
    "RunningMeanStd": "rewards.running",
    "SFTConfig": "trainers.sft_config",
    "SFTTrainer": "trainers.sft",
    "ValueModel": "models.value_model",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)
