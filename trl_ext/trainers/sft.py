"""Supervised fine-tuning with critical-token weights and distillation."""

from functools import partial
from typing import Any

import torch
import trl
from torch import Tensor

from ..data.layouts import DIALOGUES, examples, in_trls_layout
from ..data.lengths import fit_examples, longest_example, sized
from ..fast.lm_head import LMHead
from ..fast.logit_loss import RunLoss, logit_loss
from ..fast.scoring import add_fast_scoring
from ..losses.kd import token_divergences
from ..losses.lm import IGNORED, token_weights
from ..overrides import ConfigView
from .arguments import default_args
from .base import BaseTrainer
from .means import Means
from .opening import allowing_adapters, open_policy
from .sft_config import DEFAULT_KD_COEF, SFTConfig
from .supervised import SupervisedTrainer, token_limit
from .teacher import Teacher, check_head

_PACKED_TOKENS = 1024


class SFTTrainer(SupervisedTrainer, trl.SFTTrainer, BaseTrainer):
    """`trl.SFTTrainer` with the loss (1 - kd_coef) * sum(w * nll) / sum(w) + kd_coef * T^2 * KL(teacher || student).

    Args:
        teacher_model: An id, path or model that shares the student's token ids, or a function from `input_ids` and
            `attention_mask` to logits. It is neither trained nor saved.
    """

    _tag_names = ["trl", "trl-ext", "sft"]  # noqa: RUF012

    def __init__(
        self,
        model: Any,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        *rest: Any,
        teacher_model: Any = None,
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
            self.check_engine("Distillation")
        if self.has_known_engine:
            add_fast_scoring(self.model, outputs=("log_probs", "entropy", "is_top1"))
        self.critical_ids = [self._token_id(token) for token in args.critical_tokens or []]
        self.kd_coef = DEFAULT_KD_COEF if args.kd_coef is None else args.kd_coef
        has_other_loss = args.loss_type != "nll" or args.label_smoothing_factor or self.compute_loss_func
        has_our_loss = self.critical_ids or teacher_model is not None
        if has_our_loss and (has_other_loss or self.get_cp_size() * self.get_sp_size() > 1):
            raise ValueError(
                "`critical_tokens` and `teacher_model` cannot be combined with `loss_type='dft'`, "
                "`label_smoothing_factor`, `compute_loss_func` or sequence parallelism."
            )
        self.teacher = None if teacher_model is None else Teacher(teacher_model, self)
        if self.teacher:
            check_head(self.model, self.is_sharded)
        self._means = {"train": Means(), "eval": Means()}

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        return super().evaluate(in_trls_layout(eval_dataset, "eval", self._layouts), *args, **kwargs)

    def _prepare_dataset(
        self, dataset: Any, processing_class: Any, args: Any, packing: bool, formatting_func: Any, dataset_name: str
    ) -> Any:
        """TRL tokenises whole rows, we fit them to the model, and TRL packs and shuffles them."""
        prepare, limit = super()._prepare_dataset, self._token_limit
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

    def _token_id(self, token: str | int) -> int:
        if not isinstance(token, str):
            size = min(len(self._tokenizer), self.model.config.get_text_config().vocab_size)
            if not 0 <= token < size:
                raise ValueError(f"Critical token id {token} is outside the vocabulary of {size} tokens.")
            return int(token)
        ids = self._tokenizer.encode(token, add_special_tokens=False)
        if len(ids) == 1 and ids[0] != self._tokenizer.unk_token_id:
            return ids[0]
        if token in (vocabulary := self._tokenizer.get_vocab()):
            return vocabulary[token]
        raise ValueError(
            f"Critical token {token!r} is not one token: it becomes {self._tokenizer.convert_ids_to_tokens(ids)}."
        )

    def _weights(self, targets: Tensor) -> Tensor:
        return token_weights(targets, self.critical_ids, self.args.critical_alpha)

    def _mean_weight(self, batches: list[dict[str, Tensor]], over_ranks: bool) -> Tensor:
        targets = torch.cat([batch["labels"][:, 1:].flatten().to(self.args.device) for batch in batches])
        totals = torch.stack([self._weights(targets).sum(), token_weights(targets, None, 1).sum()])
        weight, tokens = self.accelerator.reduce(totals, "sum") if over_ranks else totals
        return (weight / tokens).where(weight > 0, 1.0)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, tokens = super().get_batch_samples(*args, **kwargs)
        if tokens is not None and (self.critical_ids or self.teacher):
            self._step_mean_weight = self._mean_weight(batches, self.args.average_tokens_across_devices)
        return batches, tokens

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if self.critical_ids or self.teacher:
            # TRL divides by the step's tokens, so weights that average 1 over the step make that sum(w).
            mean_weight = self._mean_weight([inputs], False) if num_items_in_batch is None else self._step_mean_weight
            model = partial(self._forward, model, mean_weight)
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    def _forward(self, model: Any, mean_weight: Tensor, **inputs: Any) -> Any:
        """The model's output, with minus our summed loss in the place of the log-probs that TRL sums."""
        if not inputs.get("fused_lm_head"):
            return model(**inputs)
        if self.teacher:
            return model(**inputs, score_tokens=partial(self._distil, self.teacher, inputs, mean_weight))
        output = model(**inputs)
        weights = self._weights(inputs["labels"][:, 1:])
        logps = output.log_probs[:, -weights.size(1) :]
        self._means[self._mode].add("loss/lm", -logps, weights)
        output.log_probs = logps * weights / mean_weight
        return output

    def _distil(
        self,
        teacher: Teacher,
        inputs: dict[str, Any],
        mean_weight: Tensor,
        head: LMHead,
        hidden: Tensor,
        targets: Tensor,
    ) -> dict[str, Tensor]:
        """Both losses, from one pass over the student's logits."""
        args, weights = self.args, self._weights(targets)
        ours_only = ("labels", "fused_lm_head", "output_router_logits")
        teacher_logits = teacher.read({key: x for key, x in inputs.items() if key not in ours_only}, inputs["labels"])
        nll, divergence, entropy, is_top1 = torch.zeros(4, len(targets), device=targets.device)

        def loss_for(block: slice) -> RunLoss:
            teacher_block = teacher_logits(block)

            def run_loss(logits: Tensor, run: slice) -> Tensor:
                logps = logits.log_softmax(dim=1)
                lm = -logps.gather(1, targets[block][run, None])[:, 0]
                kd = token_divergences(logits, teacher_block(run), args.kd_temperature, args.kd_divergence)
                with torch.no_grad():
                    nll[block][run], divergence[block][run] = lm, kd
                    entropy[block][run], is_top1[block][run] = (
                        -(logps.exp() * logps).sum(dim=1),
                        -lm >= logps.amax(dim=1),
                    )
                return ((1 - self.kd_coef) * weights[block][run] / mean_weight * lm + self.kd_coef * kd).sum()

            return run_loss

        loss = logit_loss(head, hidden, loss_for)
        self._means[self._mode].add("loss/lm", nll, weights)
        self._means[self._mode].add("loss/kd", divergence, torch.ones_like(divergence))
        return {
            "log_probs": (-loss / max(len(targets), 1)).expand(len(targets)),
            "entropy": entropy,
            "is_top1": is_top1.bool(),
        }

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.has_known_engine:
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
        figures = super()._eval_figures() | self._means["eval"].pop()
        if "loss/lm" in figures:  # a mean by weight, which batches of equally many tokens differ in
            share = self.kd_coef if self.teacher else 0.0
            figures["loss"] = (1 - share) * figures["loss/lm"] + share * figures.get("loss/kd", 0.0)
            figures["loss"] += self.router_aux_loss_coef * figures["aux_loss"] if "aux_loss" in figures else 0.0
        return figures

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        self._metrics[self._mode].update({name: [mean] for name, mean in self._means[self._mode].pop().items()})
        super().log(logs, start_time)
