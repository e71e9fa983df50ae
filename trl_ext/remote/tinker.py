"""PPO and GRPO for a policy that lives on a Tinker-compatible service.

The trainers run as they do locally, with a sampler, a scorer and backward passes that ask the service.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import torch
from peft import LoraConfig
from torch import Tensor, nn
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from ..data.cells import Rows
from ..overrides import ConfigView
from ..rl.reference import Reference
from ..rl.rollout import Rollout, Sample
from ..rl.sampler import Stops
from ..stateful import Plain
from ..trainers.arguments import default_args
from ..trainers.grpo import GRPOTrainer
from ..trainers.grpo_config import GRPOConfig
from ..trainers.online import OnlineTrainer
from ..trainers.online_config import OnlineConfig
from ..trainers.ppo import PPOTrainer
from ..trainers.ppo_config import PPOConfig
from .tinker_policy import RECORD, RemoteModel, RemoteSampler, RemoteScorer, SavedRemotely, scored
from .tinker_service import Service, lora_options

# The service returns the log-probs of given tokens at temperature 1, and cannot drop gradients once it has them.
_NOT_HONOURED = """
    temperature top_k top_p min_p repetition_penalty generation_kwargs cache_implementation cast_lm_head_to_fp32
    entropy_coef use_adaptive_entropy top_entropy_quantile max_approx_kl ratio_threshold sync_ref_model use_vllm
    ray_producers push_to_hub optim_args cuda_graphs
""".split()  # noqa: SIM905
_NOT_THE_PLAIN_SURROGATE = ("loss_type", "importance_sampling_level", "delta", "off_policy_mask_threshold")


class TinkerTrainer(OnlineTrainer):
    """Takes the arguments of the local trainer, of which these differ:

    Args:
        model: The name of a base model on the service, which is also where its tokenizer and config are read.
        ref_model: Another base model on the service. By default, `model`.
        peft_config: A `LoraConfig` that sets only `r`, `target_modules` and `lora_alpha=32`.
        deadline: Seconds that any one call to the service may take.
    """

    config_class: type[OnlineConfig]

    def __init__(
        self,
        model: str,
        reward_funcs: object = None,
        args: OnlineConfig | None = None,
        train_dataset: Rows | None = None,
        eval_dataset: Rows | dict[str, Rows] | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        *,
        ref_model: str | None = None,
        peft_config: LoraConfig | None = None,
        deadline: float = 600,
        **kwargs: Any,
    ) -> None:
        args = default_args(args, self.config_class, model)
        _refuse_what_the_service_lacks(args, kwargs)
        self.service = Service(model, ref_model or model, lora_options(peft_config), args.seed, deadline)
        tokenizer = processing_class or AutoTokenizer.from_pretrained(model, trust_remote_code=args.trust_remote_code)
        policy = RemoteModel.named(model, self.service, args.trust_remote_code)
        super().__init__(policy, reward_funcs, args, train_dataset, eval_dataset, tokenizer, **kwargs)
        self.checkpoints.policy, self._tokens = SavedRemotely(policy, self.method), 0.0  # those of the update under way

    def new_scorer(self) -> RemoteScorer:
        return RemoteScorer(self.args.max_tokens_per_pass or sys.maxsize, packs=False)

    def new_sampler(self, stops: Stops) -> RemoteSampler:
        return RemoteSampler(self.model, self.args, self.engine, {}, stops, prefill_tokens=0)

    def new_reference(self, given: object) -> Reference:
        return Reference(RemoteModel(self.model.config, self.service, is_reference=True))

    def make_rollout(self, samples: list[Sample], learns: bool) -> Rollout:
        """The sampler is another program than the trainer, so even the first update has a ratio."""
        logps = self.model.logps([(*sample.prompt_ids, *sample.completion_ids) for sample in samples])
        samples = [replace(s, old_logps=row[-len(s.completion_ids) :]) for s, row in zip(samples, logps, strict=True)]
        return super().make_rollout(samples, learns)

    def backward(self, model: nn.Module, part: Rollout) -> Tensor:
        """Have the service add this loss's gradient. Its losses are sums, where ours are means over `self._tokens`."""
        rows, losses = [row.tolist() for row in part.token_rows()], []
        self._tokens = self.plan.per_update(part.tokens)

        def loss_of(logps: list[Tensor]) -> Tensor:
            losses.append(self.loss(part, scored(part, logps)))
            return losses[0] * self._tokens

        def along_rows(x: Tensor) -> list[Tensor]:
            """For each token of a row but the first, 0 in the prompt."""
            lengths, ours = part.completion_mask.sum(dim=1).tolist(), x.where(part.mask, 0.0).cpu()
            return [nn.functional.pad(ours[i, :n], (len(rows[i]) - 1 - n, 0)) for i, n in enumerate(lengths)]

        has_kl_loss = self.beta and getattr(self.args, "kl_placement", "loss") == "loss"
        if has_kl_loss or self.policy_loss_func or self.args.changed(*_NOT_THE_PLAIN_SURROGATE, "demo_loss_coef"):
            self.service.backward_custom(rows, loss_of)
        else:
            assert part.old_logps is not None
            old_logps, advantages = along_rows(part.old_logps), along_rows(part.token_advantages)
            loss_of(self.service.backward_ppo(rows, old_logps, advantages, 1 - self.epsilon_low, 1 + self.epsilon_high))
        return losses[0].detach()

    def learn(self, model: nn.Module, parts: list[Rollout], accepts: Callable[[], bool]) -> Tensor:
        loss, args = super().learn(model, parts, accepts), self.args
        if self.accelerator.sync_gradients and not self.has_dropped_update:
            self.model.sampled = {}
            self.service.step(
                learning_rate=self.optimizer.param_groups[0]["lr"],
                beta1=args.adam_beta1,
                beta2=args.adam_beta2,
                weight_decay=args.weight_decay,
                eps=args.adam_epsilon * self._tokens,
                grad_clip_norm=args.max_grad_norm * self._tokens,
            )
        return loss

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        """It only carries the learning rate, so that is all that it takes from a checkpoint."""
        optimizer = super().create_optimizer(model)
        optimizer.register_load_state_dict_pre_hook(_rates_only)
        return optimizer

    def log(self, logs: dict[str, float | None], start_time: float | None = None) -> None:
        logs.pop("grad_norm", None)  # the service does not tell it
        super().log(logs, start_time)

    def push_to_hub(self, *args: object, **kwargs: object) -> None:
        raise ValueError(f"The adapter stays on the service, at the `sampler_path` in {RECORD}, and cannot be pushed.")


class TinkerPPOTrainer(TinkerTrainer, PPOTrainer):
    """PPO on a Tinker service. The critic is a small local `value_model`, or there is none."""

    config_class = PPOConfig

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # The service cannot drop gradients.
        self.guard.args = cast(PPOConfig, ConfigView(self.args, ratio_threshold=None))


class TinkerGRPOTrainer(TinkerTrainer, GRPOTrainer):
    """GRPO on a Tinker service. It needs no local model."""

    config_class = GRPOConfig


def _refuse_what_the_service_lacks(args: OnlineConfig, trainer_kwargs: Plain) -> None:
    refused = args.changed(*(name for name in _NOT_HONOURED if hasattr(args, name)))
    refused += ["optim"] * (not args.optim.startswith("adamw_torch"))
    refused += ["quantization_config"] * (trainer_kwargs.get("quantization_config") is not None)
    refused += ["max_completion_length=None"] * (args.max_completion_length is None)
    refused += ["several processes"] * (args.world_size > 1)
    if refused:
        raise ValueError(f"A Tinker service cannot honour {refused}.")
    if getattr(args, "critic", "none") != "none" and (args.critic == "shared" or not trainer_kwargs.get("value_model")):
        raise ValueError(
            "The service gives no hidden states. Use `critic='separate'` with a small local `value_model` that shares "
            "the policy's tokenizer, or `critic='none'`."
        )


def _rates_only(optimizer: torch.optim.Optimizer, saved: Plain) -> Plain:
    groups = zip(optimizer.state_dict()["param_groups"], saved["param_groups"], strict=True)
    return {"state": {}, "param_groups": [theirs | {"params": ours["params"]} for ours, theirs in groups]}
