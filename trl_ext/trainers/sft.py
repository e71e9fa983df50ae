"""Supervised fine-tuning with critical-token weights and distillation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import trl
from torch import Tensor, nn
from transformers import TrainingArguments

from ..data.cells import Rows
from ..data.layouts import DIALOGUES, examples, in_trls_layout
from ..data.lengths import fit_examples, longest_example, sized
from ..fast.scoring import add_fast_scoring
from ..losses.lm import IGNORED
from ..overrides import ConfigView
from .arguments import default_args
from .base import Foundation
from .bridge import allowing_adapters
from .companions import ModelSource
from .opening import open_policy
from .sft_config import DEFAULT_KD_COEF, SFTConfig
from .sft_loss import SFTLoss, critical_id
from .supervised import SupervisedTrainer, token_limit
from .teacher import Teacher, check_head

_PACKED_TOKENS = 1024


class SFTTrainer(SupervisedTrainer, trl.SFTTrainer, Foundation):
    """`trl.SFTTrainer` with the loss (1 - kd_coef) * sum(w * nll) / sum(w) + kd_coef * T^2 * KL(teacher || student).

    Args:
        teacher_model: An id, path or model that shares the student's token ids, or a function from `input_ids` and
            `attention_mask` to logits. It is neither trained nor saved.
    """

    method = "SFT"

    def __init__(
        self,
        model: ModelSource,
        args: TrainingArguments | None = None,
        data_collator: Callable[..., object] | None = None,
        train_dataset: Rows | None = None,
        eval_dataset: Rows | dict[str, Rows] | None = None,
        *rest: object,
        teacher_model: ModelSource | Callable[..., Tensor] | None = None,
        **kwargs: Any,
    ) -> None:
        args = default_args(args, SFTConfig, model, takes_parents=True)
        if teacher_model is None and (args.kd_coef or args.kd_temperature != 1 or args.kd_divergence != "forward_kl"):
            raise ValueError("The `kd_*` settings have no effect without a `teacher_model`.")
        model = open_policy(model, args, kwargs)
        self.long_rows, self._token_limit = {}, token_limit(model, args)
        is_users_own = kwargs.get("formatting_func") or (args.dataset_kwargs or {}).get("skip_prepare_dataset")
        self._layouts = [] if is_users_own else examples(args.dataset_text_field)
        train_dataset = in_trls_layout(train_dataset, "train", self._layouts)
        eval_dataset = in_trls_layout(eval_dataset, "eval", self._layouts)
        with allowing_adapters():
            super().__init__(model, args, data_collator, train_dataset, eval_dataset, *rest, **kwargs)
        if teacher_model is not None:
            self.engine.check("Distillation", self.model)
        if self.engine.is_known:
            add_fast_scoring(self.model, outputs=("log_probs", "entropy", "is_top1"))
        self.sft_loss = self._our_loss(teacher_model) if args.critical_tokens or teacher_model is not None else None

    def _our_loss(self, teacher: ModelSource | Callable[..., Tensor] | None) -> SFTLoss:
        args, vocab_size = self.args, self.model.config.get_text_config().vocab_size
        ids = [critical_id(token, self.companions.tokenizer, vocab_size) for token in args.critical_tokens or []]
        has_other_loss = args.loss_type != "nll" or args.label_smoothing_factor or self.compute_loss_func
        if has_other_loss or self.get_cp_size() * self.get_sp_size() > 1:
            raise ValueError(
                "`critical_tokens` and `teacher_model` cannot be combined with `loss_type='dft'`, "
                "`label_smoothing_factor`, `compute_loss_func` or sequence parallelism."
            )
        if isinstance(teacher, ModelSource):
            teacher = self.companions.frozen(teacher, "teacher_model")
        if teacher is not None:
            teacher = Teacher(teacher, self.engine.is_sharded)
            check_head(self.model, self.engine.is_sharded)
        kd_coef = DEFAULT_KD_COEF if args.kd_coef is None else args.kd_coef
        return SFTLoss(ids, args.critical_alpha, teacher, kd_coef, args.kd_temperature, args.kd_divergence)

    def evaluate(self, eval_dataset: object = None, *args: object, **kwargs: object) -> dict[str, float]:
        return super().evaluate(in_trls_layout(eval_dataset, "eval", self._layouts), *args, **kwargs)

    def prepare_dataset(
        self,
        prepare: Callable[..., Rows],
        dataset: Rows,
        processing_class: object,
        args: SFTConfig,
        packing: bool,
        formatting_func: object,
        dataset_name: str,
    ) -> Rows:
        """TRL tokenises whole rows, we fit them to the model, and TRL packs and shuffles them."""
        limit = self._token_limit
        dataset = sized(dataset, dataset_name, ("prompt", "completion", *DIALOGUES, args.dataset_text_field))
        whole = ConfigView(args, max_length=None, shuffle_dataset=False)
        dataset = prepare(dataset, processing_class, whole, False, formatting_func, dataset_name)
        # Without padding, packs gain evaluation nothing, and would hide where its rows end.
        packing = packing and (dataset_name == "train" or not self.padding_free)
        splits_rows = packing and args.packing_strategy != "bfd"
        if packing and args.max_length is None:
            limit = min(limit, max(_PACKED_TOKENS, 0 if splits_rows else longest_example(dataset)))
        if not splits_rows:
            dataset = self._fitted(fit_examples, dataset, dataset_name, limit, args)
        packed = ConfigView(args, max_length=limit if packing else None)
        return prepare(dataset, processing_class, packed, packing, None, dataset_name)

    def get_batch_samples(self, *args: object, **kwargs: object) -> tuple:
        batches, tokens = super().get_batch_samples(*args, **kwargs)
        if self.sft_loss and tokens is not None:
            labels = [batch["labels"].to(self.args.device) for batch in batches]
            self._step_mean_weight = self.sft_loss.mean_weight(labels, self.args.average_tokens_across_devices)
        return batches, tokens

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Tensor],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | None = None,
    ) -> Tensor | tuple:
        if loss := self.sft_loss:
            # Without the step's count of tokens, TRL divides by those of this batch.
            weight = loss.mean_weight([inputs["labels"]]) if num_items_in_batch is None else self._step_mean_weight
            model = partial(loss.forward, model, weight, "train" if self.model.training else "eval")  # type: ignore[assignment]
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    def prediction_step(self, model: nn.Module, inputs: dict[str, Tensor], *args: object, **kwargs: object) -> tuple:
        if not self.engine.is_known:
            return super().prediction_step(model, inputs, *args, **kwargs)
        if (rows := self._rows_before_filling()) is not None:
            labels = inputs["labels"]
            row_of_token = torch.arange(len(labels), device=labels.device)[:, None]
            if self.padding_free:
                row_of_token = (inputs["position_ids"] == 0).cumsum(dim=1) - 1
            inputs = {**inputs, "labels": labels.masked_fill(row_of_token >= rows, IGNORED)}
        tokens = (inputs["labels"][:, 1:] != IGNORED).sum()
        return self._measure(partial(super().prediction_step, model, inputs, *args, **kwargs), lambda _: tokens)

    def _eval_figures(self) -> dict[str, float]:
        figures = super()._eval_figures()
        # `loss/lm` is a mean by weight, which batches of equally many tokens differ in.
        if self.sft_loss and "loss/lm" in (figures := figures | self.sft_loss.means["eval"].pop()):
            figures["loss"] = self.sft_loss.mix(figures["loss/lm"], figures.get("loss/kd", 0.0))
            figures["loss"] += self.router_aux_loss_coef * figures["aux_loss"] if "aux_loss" in figures else 0.0
        return figures

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self.sft_loss and self.model.training:
            logs |= self.sft_loss.means["train"].pop()
        super().log(logs, start_time)
