"""The settings that PPO and GRPO share."""

from contextlib import nullcontext
from dataclasses import dataclass
from math import inf

import trl
from transformers import PreTrainedConfig

from ..hardware import tokens_per_pass
from .bridge import checked_as_groups, parse_as_dicts
from .config import BaseConfig, setting


@dataclass
class OnlineConfig(BaseConfig, trl.GRPOConfig):
    missing_eos_penalty: float | None = setting(
        None, "Taken off the score of a completion that no stop token ended.", bounds=(0, inf)
    )
    reward_normalization: str = setting(
        "none",
        "Standardise scores by the statistics of recent rollouts ('running'), of this one ('batch'), or 'none'.",
        allowed=("running", "batch", "none"),
    )
    reward_clip: float | None = setting(None, "Clip normalised scores to plus or minus this.", positive=True)
    max_tokens_per_pass: int | None = setting(
        None,
        "A micro-batch with more tokens runs as several forward and backward passes. Lower it to save memory. By "
        "default it follows from the model's size and the device.",
        positive=True,
    )
    cuda_graphs: bool | None = setting(
        None, "Replay each decoding step from a CUDA graph. By default, wherever the device and the model allow it."
    )

    # Demonstrations
    demo_ratio: float = setting(
        0.0, "The share of each rollout that takes its row's `completion` in the place of a sample.", bounds=(0, 1)
    )
    demo_ratio_decay: float = setting(1.0, "`demo_ratio` is multiplied by this after each rollout.", bounds=(0, 1))
    demo_advantage: float | None = setting(
        None, "Give demonstrations this advantage, and keep them out of every statistic, baseline and value target."
    )
    demo_loss_coef: float = setting(0.0, "Weight of the demonstrations' mean negative log-likelihood.", bounds=(0, inf))

    # Ray
    ray_producers: int = setting(0, "Ray actors that sample and reward while the trainer learns.", bounds=(0, inf))
    ray_producer_resources: dict | str | None = setting(
        None, "Ray's options for each producer. By default one CPU, and one GPU if the trainer has one."
    )
    max_staleness: int = setting(
        1, "How many rollouts the producers' weights may lag behind the trainer's.", bounds=(0, inf)
    )

    needs_groups = True

    @property
    def trained_models(self) -> int:
        return 1

    def token_budget(self, model: PreTrainedConfig) -> int:
        checkpointing = bool(self.activation_checkpointing)
        return self.max_tokens_per_pass or tokens_per_pass(model, self.device, checkpointing, self.trained_models)

    def __post_init__(self) -> None:
        # The token budget bounds activations without computing them twice.
        if self.activation_checkpointing is None and self.gradient_checkpointing is None:
            self.activation_checkpointing: bool | None = False
        with nullcontext() if self.needs_groups or self.num_generations != 1 else checked_as_groups(self):
            super().__post_init__()
        need_demos = self.changed("demo_ratio_decay", "demo_advantage", "demo_loss_coef")
        need_ray = self.changed("ray_producer_resources", "max_staleness")
        self._refuse(
            {
                f"{need_ray} have no effect without `ray_producers`.": need_ray and not self.ray_producers,
                "`cuda_graphs` needs a CUDA device, and has no effect with vLLM.": (
                    self.cuda_graphs and (self.device.type != "cuda" or self.use_vllm)
                ),
                "Ray's producers sample by themselves, without vLLM.": self.ray_producers and self.use_vllm,
                "Each of `ray_producers` needs a prompt in every rollout. Raise `generation_batch_size`.": (
                    self.generation_batch_size // self.num_generations - self.ray_producers < 0
                ),
                f"{need_demos} have no effect without `demo_ratio`.": need_demos and not self.demo_ratio,
                "With vLLM, `top_k`, `top_p` and `min_p` score only the tokens that it could have sampled, which "
                "leaves out demonstrations.": (
                    self.demo_ratio and self.use_vllm and self.changed("top_k", "top_p", "min_p")
                ),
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


parse_as_dicts(OnlineConfig, "ray_producer_resources")
