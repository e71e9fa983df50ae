"""GRPO on PPO's fast path."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..advantages import group_advantages
from ..losses.kl import MAX_LOG_RATIO
from ..rl.batch import Batch
from .arguments import default_args
from .custom import checked_like
from .grpo_config import GRPOConfig
from .online import OnlineTrainer


class GRPOTrainer(OnlineTrainer):
    """`trl.GRPOTrainer` with fast sampling and scoring, shaped scores and demonstrations. It also takes:

    Args:
        advantage_func: `(scores) -> advantages`, each (prompts, `num_generations`), in the place of the group baseline.
            A completion without a score is NaN.
        **kwargs: `ref_model`, `policy_loss_func` and `eval_metrics`, as in `OnlineTrainer`.
    """

    _tag_names = ["trl", "trl-ext", "grpo"]  # noqa: RUF012

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: GRPOConfig | None = None,
        *rest: Any,
        advantage_func: Callable[[Tensor], Tensor] | None = None,
        **kwargs: Any,
    ) -> None:
        args = default_args(args, GRPOConfig, model)
        if advantage_func and args.changed("multi_objective_aggregation"):
            raise ValueError("`advantage_func` gets the summed score, so `multi_objective_aggregation` has no effect.")
        super().__init__(model, reward_funcs, args, *rest, **kwargs)
        self.advantage_func = advantage_func

    def _generate_and_score_completions(self, inputs: Any) -> Batch:
        batch = super()._generate_and_score_completions(inputs)
        if self.args.multi_objective_aggregation == "sum_then_normalize":
            batch["advantages"] = self._with_demo_advantage(self._own_rows(self._group_advantages()), batch)
        self._note_advantages(batch)
        return batch

    def _group_advantages(self) -> Tensor:
        size = self.num_generations if self.model.training else self.num_generations_eval
        if self.advantage_func is None:
            return group_advantages(self._scores, size, self.scale_rewards)
        groups = self._scores.view(-1, size)
        return checked_like(self.advantage_func(groups), ~groups.isnan(), "advantage_func").flatten()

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
