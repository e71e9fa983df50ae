"""Direct preference optimisation, with each pair's prompt computed once."""

from collections.abc import Callable
from functools import partial
from typing import Any

import trl
from torch import Tensor, nn
from transformers import TrainingArguments

from ..data.cells import Rows
from ..data.layouts import PREFERENCES, in_trls_layout
from ..data.lengths import fit_pairs, sized
from ..fast.scoring import add_fast_scoring
from ..models.preparation import disable_dropout
from ..overrides import ConfigView
from .arguments import default_args
from .base import Foundation
from .bridge import DPOBridge, allowing_adapters
from .companions import ModelSource, dpo_reference
from .dpo_config import DPOConfig
from .opening import open_policy
from .supervised import SupervisedTrainer, token_limit


class DPOTrainer(SupervisedTrainer, DPOBridge, trl.DPOTrainer, Foundation):
    """`trl.DPOTrainer` on the fast path, in which `label_smoothing` also applies to the sigmoid loss."""

    method = "DPO"
    _is_on_fast_path = False

    def __init__(
        self,
        model: ModelSource,
        ref_model: ModelSource | None = None,
        args: TrainingArguments | None = None,
        data_collator: Callable[..., object] | None = None,
        train_dataset: Rows | None = None,
        eval_dataset: Rows | dict[str, Rows] | None = None,
        *rest: object,
        **kwargs: Any,
    ) -> None:
        args = default_args(args, DPOConfig, model, takes_parents=True)
        model = open_policy(model, args, kwargs)
        self.long_rows, self._token_limit = {}, token_limit(model, args)
        train_dataset = in_trls_layout(train_dataset, "train", PREFERENCES)
        eval_dataset = in_trls_layout(eval_dataset, "eval", PREFERENCES)
        ref_model = dpo_reference(model, ref_model, args, kwargs.get("peft_config") is not None)
        with allowing_adapters(ref_model):
            super().__init__(model, ref_model, args, data_collator, train_dataset, eval_dataset, *rest, **kwargs)
        self.take_fast_path()
        if self.label_smoothing:
            self._smooth_sigmoid_loss(self.label_smoothing)

    def evaluate(self, eval_dataset: object = None, *args: object, **kwargs: object) -> dict[str, float]:
        return super().evaluate(in_trls_layout(eval_dataset, "eval", PREFERENCES), *args, **kwargs)

    def prepare_dataset(
        self, prepare: Callable[..., Rows], dataset: Rows, processing_class: object, args: DPOConfig, dataset_name: str
    ) -> Rows:
        dataset = sized(dataset, dataset_name, ("prompt", "chosen", "rejected"))
        dataset = prepare(dataset, processing_class, ConfigView(args, max_length=None), dataset_name)
        return self._fitted(fit_pairs, dataset, dataset_name, self._token_limit, args)

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Tensor], prediction_loss_only: bool, *args: object, **kwargs: object
    ) -> tuple:
        step = partial(super().prediction_step, model)
        whole = partial(step, inputs, prediction_loss_only, *args, **kwargs)
        if not self.engine.is_known:
            return whole()
        pairs, new_pairs = len(inputs["input_ids"]) // 2, self._rows_before_filling()
        share = 1.0 if new_pairs is None else new_pairs / pairs
        # The `sft` loss is a mean over a batch's tokens. Pictures cannot be told apart by pair.
        if (new_pairs is None and "sft" not in self.loss_types) or self.has_pictures:
            return self._measure(whole, partial(_weight, inputs, share))
        for index in range(pairs):  # a repeat runs too, since a sharded model needs every rank
            pair = {name: rows[index::pairs] for name, rows in inputs.items()}
            is_new = new_pairs is None or index < new_pairs
            result = self._measure(partial(step, pair, True), partial(_weight, pair, float(is_new)))
        return result if prediction_loss_only else self._measure(whole, lambda _: 0.0)

    def take_fast_path(self) -> None:
        if self._is_on_fast_path or not self.engine.is_known:
            return
        self._is_on_fast_path = True
        if self.args.disable_dropout:
            disable_dropout(self.model)
        statistics = ("log_probs", "entropy", "mean_logits", "is_top1") + ("log_sum_sq_probs",) * self.use_weighting
        # Before training begins, accelerate has not yet put the policy under autocast.
        add_fast_scoring(self.model, outputs=statistics, autocast=self.accelerator.autocast)
        if self.ref_model is not None:
            reference = self.accelerator.unwrap_model(self.ref_model).eval()
            add_fast_scoring(self.companions.open(reference, "ref_model"), autocast=self.accelerator.autocast)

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


def _weight(batch: dict[str, Tensor], share: float, figure: str) -> Tensor | float:
    """How many tokens or pairs of `batch` one of TRL's figures is a mean over, times `share`."""
    chosen, rejected = (mask.sum() for mask in batch["completion_mask"][:, 1:].chunk(2))
    tokens = {
        "entropy": chosen + rejected,
        "mean_token_accuracy": chosen,
        "logits/chosen": chosen,
        "logits/rejected": rejected,
    }
    return share * tokens.get(figure, len(batch["input_ids"]) // 2)
