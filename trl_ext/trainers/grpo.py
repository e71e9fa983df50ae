"""GRPO on PPO's fast path."""

from typing import Any

from torch import Tensor

from ..advantages import group_advantages
from ..losses.kl import MAX_LOG_RATIO
from ..rollout.batch import Batch
from .base import default_args
from .grpo_config import GRPOConfig
from .online import OnlineTrainer


class GRPOTrainer(OnlineTrainer):
    """`trl.GRPOTrainer` with fast sampling and scoring, shaped scores, and a `ref_model` argument."""

    _tag_names = ["trl", "trl-ext", "grpo"]  # noqa: RUF012

    def __init__(
        self, model: Any, reward_funcs: Any = None, args: GRPOConfig | None = None, *rest: Any, **kwargs: Any
    ) -> None:
        super().__init__(model, reward_funcs, default_args(args, GRPOConfig, model), *rest, **kwargs)

    def _generate_and_score_completions(self, inputs: Any) -> Batch:
        batch = super()._generate_and_score_completions(inputs)
        if self.args.shapes_scores:
            size = self.num_generations if self.model.training else self.num_generations_eval
            batch["advantages"] = self._own_rows(group_advantages(self._scores, size, self.scale_rewards))
            self._show_advantages(batch["advantages"])
        return batch

    def _compute_loss(self, model: Any, inputs: Batch) -> Tensor:
        inputs = dict(inputs)

        def watched(**model_inputs: Any) -> Any:
            output = model(**model_inputs)
            if (reference := inputs.get("ref_per_token_logps")) is not None:
                # TRL takes exp(reference - policy) after this call, and that must not overflow.
                logps = output.log_probs.detach()[:, -reference.size(1) :]
                inputs["ref_per_token_logps"] = reference.minimum(logps + MAX_LOG_RATIO)
            return output

        return super()._compute_loss(watched, inputs)
