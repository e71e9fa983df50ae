"""How a rollout is cut into updates, micro-batches and passes."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from math import gcd
from typing import Any

import numpy as np
import torch
import trl
from accelerate.utils import DistributedType, gather, pad_across_processes
from torch import Tensor

from ..fast.gradients import reserve_for_update
from ..overrides import replaced
from ..rl.batch import Batch, pass_rows, policy_mask, row_count, select, shuffled
from .deepspeed_steps import holding_step, step_without_update

_AVERAGED_BY_ROW = ("grpo", "sapo", "dr_grpo", "luspo")


def _gather_uneven(x: Tensor) -> Tensor:
    """TRL gathers a metric for each row and skips NaN, and a pass may have other numbers of rows on other ranks."""
    return gather(pad_across_processes(x, pad_index=torch.nan) if x.is_floating_point() else x)


class Minibatches(trl.GRPOTrainer):
    """Feeds `transformers.Trainer` the micro-batches of a rollout, each run in passes that fit a token budget."""

    reshuffles_each_epoch = False
    is_fast: bool
    tokens_per_pass: int
    _rollout: Batch | None = None

    @property
    def _step_in_rollout(self) -> int:
        """The number of micro-batches that the current rollout has been through."""
        return self._step % (self.args.steps_per_generation * self.num_iterations)

    def _drop_rollout(self) -> None:
        self._step, self._rollout = 0, None

    def _prepare_inputs(self, prompts: Any) -> Batch:
        if not self.model.training:
            return self._generate_and_score_completions(prompts)
        step_in_epoch = self._step % self.args.steps_per_generation
        if self._rollout is None or self._step_in_rollout == 0:
            self._rollout = self._shuffled(self._generate_and_score_completions(prompts))
        elif step_in_epoch == 0 and self.reshuffles_each_epoch:
            self._rollout = self._shuffled(self._rollout)
        return self._micro_batch(self._rollout, step_in_epoch)

    def _shuffled(self, rollout: Batch) -> Batch:
        per_epoch = self.args.steps_per_generation
        return shuffled(rollout, parts=per_epoch // gcd(per_epoch, self.args.gradient_accumulation_steps))

    def _micro_batch(self, rollout: Batch, index: int) -> Batch:
        rows = np.array_split(np.arange(row_count(rollout)), self.args.steps_per_generation)[index]
        return select(rollout, rows.tolist(), self.pad_to_multiple_of)

    def _passes(self, batch: Batch, budget: int) -> list[Batch]:
        """Cut `batch` by tokens, into as many passes on every rank, since each pass talks to the others."""
        groups = pass_rows(batch, budget, self.is_fast)
        count = self.accelerator.gather(torch.tensor(len(groups), device=self.accelerator.device)).max()
        while len(groups) < count:
            groups.append([max(groups, key=len).pop()])
        return [select(batch, rows, self.pad_to_multiple_of) for rows in groups]

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        backward = self.accelerator.backward
        holding: Any = holding_step(model) if self.is_deepspeed_enabled else nullcontext()
        # A loss that no weight went into, as in warm-up, has no backward pass.
        with (
            replaced(self.accelerator, backward=lambda loss, **kwargs: loss.grad_fn and backward(loss, **kwargs)),
            holding as is_held,
        ):
            loss = super().training_step(model, inputs, num_items_in_batch)
        if self.accelerator.sync_gradients:
            accepts = self._accepts_update()
            if is_held and accepts:
                model.step()
            elif is_held:
                step_without_update(model)
            elif not accepts:
                model.zero_grad()  # optimisers pass over a weight that has no gradient
        return loss

    def _accepts_update(self) -> bool:
        return True

    def compute_loss(self, model: Any, inputs: Batch, *args: Any, **kwargs: Any) -> Tensor:
        """The loss of a micro-batch. All its passes but the last have been backpropagated already."""
        if self.model.training and self.is_fast:
            self._reserve_for_update(self.optimizer)
        *earlier, last = parts = self._passes(inputs, self.tokens_per_pass)
        total: Any = 0.0
        with self._merging_metrics(parts):
            for part in earlier:
                # A sharded model would have to hold whole gradients to put off adding them up.
                unsynced = nullcontext() if self.is_sharded else self.accelerator.no_sync(model)
                with unsynced, replaced(self.accelerator.gradient_state, sync_gradients=False):
                    loss = self._pass_loss(model, part, self._share(part, inputs))
                    if loss.requires_grad:
                        self.accelerator.backward(loss, **{"scale_wrt_gas": False} if self.is_deepspeed_enabled else {})
                total += loss.detach()
            return total + self._pass_loss(model, last, self._share(last, inputs))

    def _reserve_for_update(self, optimizer: Any) -> None:
        """Only for a model on the fast path, in which every weight gets a gradient anyway."""
        if self.accelerator.distributed_type == DistributedType.NO and optimizer is not None:
            reserve_for_update(getattr(optimizer, "optimizer", optimizer))

    @contextmanager
    def _merging_metrics(self, parts: list[Batch]) -> Iterator[None]:
        """TRL notes its metrics for each pass. Make them one entry, in which a pass counts by its tokens."""
        kept, noted = self._metrics[self._mode], defaultdict[str, list[float]](list)
        with replaced(self, _metrics={self._mode: noted}):
            yield
        tokens = self.accelerator.reduce(torch.stack([policy_mask(part).sum() for part in parts]), "sum").tolist()
        for name, values in noted.items():
            extreme = np.fmin if name.endswith("min") else np.fmax if name.endswith("max") else None
            weights = tokens if len(values) == len(tokens) and any(tokens) else None
            kept[name].append(float(extreme.reduce(values) if extreme else np.average(values, weights=weights)))

    def _tokens_per_update(self, batch: Batch, count: str = "num_items_in_batch") -> Tensor:
        """What each rank divides its sums by, so that every token of the rollout's `count` weighs the same."""
        updates = self.args.steps_per_generation / self.args.gradient_accumulation_steps if self.model.training else 1
        return batch[count].clamp(min=1) / (updates * self.accelerator.num_processes)

    def _share(self, part: Batch, micro_batch: Batch) -> float:
        """How much a mean over `part` weighs in the mean over its micro-batch."""
        if self.loss_type in _AVERAGED_BY_ROW:
            return row_count(part) / row_count(micro_batch)
        return float(policy_mask(part).sum() / policy_mask(micro_batch).sum().clamp(min=1))

    def _pass_loss(self, model: Any, part: Batch, share: float) -> Tensor:
        """TRL's loss, with `part` counted as `share` of a micro-batch."""
        parts = 1 / max(share, 1e-9)
        accumulated = getattr(self, "current_gradient_accumulation_steps", 1)
        with (
            replaced(self, current_gradient_accumulation_steps=accumulated * parts),
            replaced(self.args, steps_per_generation=self.args.steps_per_generation * parts),
            replaced(self.accelerator, gather=_gather_uneven),
        ):
            loss = self._compute_loss(model, part)
        # In evaluation TRL takes no account of accumulation.
        return loss if self.model.training or self.loss_type not in (*_AVERAGED_BY_ROW, "bnpo") else loss * share
