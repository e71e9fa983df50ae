"""A Ray actor that samples and rewards its share of each rollout."""

import tempfile
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import TrainerState, set_seed

from ..models.sharding import plain_weights
from ..overrides import replaced
from ..trainers.given import Sample
from ..trainers.online import OnlineTrainer
from ..trainers.ppo_config import PPOConfig

# The learner's settings that shape sampling and scoring.
SETTINGS = """
    bf16 cache_implementation cast_lm_head_to_fp32 chat_template_kwargs cuda_graphs disable_dropout generation_kwargs
    max_completion_length max_tokens_per_pass max_tool_calling_iterations min_p num_generations pad_to_multiple_of
    repetition_penalty temperature top_k top_p trust_remote_code
""".split()  # noqa: SIM905


@dataclass
class Order:
    """Part of a rollout to make. An order that a dead producer dropped is given again as it is."""

    rows: list[dict[str, Any]]
    is_demo: list[bool]
    seed: int
    version: int  # of the weights: the number of rollouts that they have learnt from
    is_stale: bool  # whether the learner will have moved on by the time it uses the samples
    state: TrainerState  # for reward functions


@dataclass
class Delivery:
    samples: list[Sample]
    version: int
    metrics: dict[str, float]


def as_bytes(weights: list[Tensor]) -> list[np.ndarray]:
    """Ray shares arrays between processes without a copy, where it would pickle tensors."""
    return [weight.contiguous().flatten().view(torch.uint8).numpy() for weight in weights]


class _Sampler(OnlineTrainer):
    """A trainer that is never trained. It keeps what TRL's rollout works out on the way."""

    takes_token_rewards = True

    def _generate(self, prompts: list[Any]) -> Any:
        self.generated = super()._generate(prompts)
        return self.generated

    def _calculate_rewards(self, *args: Any) -> Tensor:
        rewards = super()._calculate_rewards(*args)
        self.own_metrics = list(self._pending_metrics)  # those that reward functions logged
        return rewards


class Producer:
    def __init__(
        self, skeleton: Any, weights: list[Tensor], settings: dict[str, Any], arguments: dict[str, Any]
    ) -> None:
        for empty, weight in zip(plain_weights(skeleton), weights, strict=True):
            empty.data = weight.clone()
        self._folder = tempfile.TemporaryDirectory()
        sampling_only: dict[str, Any] = {
            "critic": "none",
            "beta": 0.0,
            "num_iterations": 1,
            "reward_normalization": "none",
        }
        sampling_only |= {"max_steps": 1, "per_device_train_batch_size": settings["num_generations"]}
        args = PPOConfig(self._folder.name, **settings, **sampling_only)
        self._trainer = _Sampler(skeleton, args=args, **arguments)
        self._version, self._idle_since = -1, time.perf_counter()

    def produce(self, order: Order, trained_weights: list[np.ndarray]) -> Delivery:
        trainer, idle = self._trainer, time.perf_counter() - self._idle_since
        if order.version != self._version:
            trained = (weight for weight in plain_weights(trainer.model) if weight.requires_grad)
            for weight, new in zip(trained, trained_weights, strict=True):
                weight.data.copy_(torch.tensor(new).view(weight.dtype).view_as(weight))
            self._version = order.version
        set_seed(order.seed)
        trainer.model.train()
        with (
            replaced(trainer, state=order.state, _demo_rows=lambda rows: order.is_demo),
            replaced(trainer.args, demo_ratio=float(any(order.is_demo))),
        ):
            batch = trainer._generate_and_score_completions(order.rows)
        logps = trainer._policy_logps(batch).tolist() if order.is_stale else None

        prompt_ids, completion_ids, tool_masks, *_, images = trainer.generated
        samples = [
            Sample(
                prompt_ids[row],
                ids,
                [returned[row] for returned in trainer._returned],
                tool_masks and tool_masks[row],
                images and images[row],
                logps and logps[row][: len(ids)],
                order.is_demo[row],
            )
            for row, ids in enumerate(completion_ids)
        ]
        logged = trainer._metrics["train"]
        metrics = {
            name: logged[name][-1] for name in logged if name.startswith("tools/") or name in trainer.own_metrics
        }
        logged.clear()
        self._idle_since = time.perf_counter()
        return Delivery(samples, self._version, metrics | {"ray/producer_idle": idle})
