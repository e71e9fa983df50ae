"""Direct preference optimisation, with each pair's prompt computed once."""

from typing import Any

import trl

from ..models.preparation import disable_dropout
from ..rollout.scoring import add_fast_scoring
from .base import BaseTrainer, default_args
from .dpo_config import DPOConfig
from .opening import allowing_adapters, open_companion, open_policy
from .reference import dpo_reference
from .supervised import SupervisedTrainer


class DPOTrainer(SupervisedTrainer, trl.DPOTrainer, BaseTrainer):
    """`trl.DPOTrainer` on the fast path, in which `label_smoothing` also applies to the sigmoid loss."""

    _tag_names = ["trl", "trl-ext", "dpo"]  # noqa: RUF012
    _is_on_fast_path = False

    def __init__(
        self, model: Any, ref_model: Any = None, args: DPOConfig | None = None, *rest: Any, **kwargs: Any
    ) -> None:
        args = default_args(args, DPOConfig, model)
        model = open_policy(model, args, kwargs)
        ref_model = dpo_reference(model, ref_model, args, kwargs.get("peft_config"))
        with allowing_adapters(ref_model):
            super().__init__(model, ref_model, args, *rest, **kwargs)
        self._take_fast_path()
        if self.label_smoothing:
            self._smooth_sigmoid_loss(self.label_smoothing)

    def _take_fast_path(self) -> None:
        if self._is_on_fast_path or not self.has_known_engine:
            return
        self._is_on_fast_path = True
        if self.args.disable_dropout:
            disable_dropout(self.model)
        statistics = ("log_probs", "entropy", "mean_logits", "is_top1") + ("log_sum_sq_probs",) * self.use_weighting
        add_fast_scoring(self.model, outputs=statistics)
        if self.ref_model is not None:
            reference = self.accelerator.unwrap_model(self.ref_model).eval()
            add_fast_scoring(open_companion(reference, self, "ref_model"), autocast=self.accelerator.autocast)

    def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Any:
        self._take_fast_path()  # TRL calls this from its constructor
        return super()._precompute_ref_logps(*args, **kwargs)

    def _smooth_sigmoid_loss(self, e: float) -> None:
        """Write (1 - e) L(z) + e L(-z) as a sum of TRL's losses: sigmoid, L(z), and robust, which is
        ((1 - e) L(z) - e L(-z)) / (1 - 2e). That way TRL's weighting and divergences apply to it too.
        """
        terms = []
        for name, weight in zip(self.loss_types, self.loss_weights, strict=True):
            terms += (
                [(name, weight * (2 - 2 * e)), ("robust", weight * (2 * e - 1))]
                if name == "sigmoid"
                else [(name, weight)]
            )
        self.loss_types: list[str] = [name for name, _ in terms]
        self.loss_weights: list[float] = [weight for _, weight in terms]
