"""The settings that PPO and GRPO share."""

from dataclasses import dataclass
from math import inf

import trl

from .config import BaseConfig, setting


@dataclass
class OnlineConfig(BaseConfig, trl.GRPOConfig):
    missing_eos_penalty: float | None = setting(
        None, "Taken off the score of a completion that no stop token ended.", bounds=(0, inf)
    )
    reward_normalization: str = setting(
        "none",
        "Standardise scores by the statistics of all rollouts so far ('running'), of this one ('batch'), or 'none'.",
        allowed=("running", "batch", "none"),
    )
    reward_clip: float | None = setting(None, "Clip normalised scores to plus or minus this.", positive=True)
    max_tokens_per_pass: int | None = setting(
        None,
        "A micro-batch with more tokens runs as several forward and backward passes. Lower it to save memory. By "
        "default it follows from the model's size and the device.",
        positive=True,
    )

    @property
    def trained_models(self) -> int:
        return 1

    def __post_init__(self) -> None:
        # The token budget bounds activations without computing them twice.
        if self.activation_checkpointing is None and self.gradient_checkpointing is None:
            self.activation_checkpointing: bool | None = False
        super().__post_init__()
        self._refuse(
            {
                "`mask_truncated_completions` removes the rows that `missing_eos_penalty` acts on. Set only one.": (
                    self.mask_truncated_completions and self.missing_eos_penalty
                ),
                "`use_transformers_continuous_batching` casts the trained weights to half precision, which rounds "
                "small updates away. Leave it off: the default sampler also drops finished rows.": (
                    self.use_transformers_continuous_batching
                ),
                "Set `temperature` on the config and not in `generation_kwargs`, so that scoring uses it too.": (
                    "temperature" in (self.generation_kwargs or {})
                ),
                "`temperature` must be above 0.": not self.temperature > 0,
                "`neftune_noise_alpha` would add noise to every probability ratio.": self.neftune_noise_alpha,
                "`label_smoothing_factor` has no effect on a policy-gradient loss.": self.label_smoothing_factor,
            }
        )
