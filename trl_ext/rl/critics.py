"""The critics that `PPOConfig(critic=...)` chooses from. To add one, subclass `Critic` and name it in `CRITICS`.

Values are (B, T + 1): of the state before each token of a completion, and after the last.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..advantages import adaptive_lam, explained_variance, gae
from ..fast.gradients import adding_gradients_in_place, reserve_for_update
from ..fast.scoring import is_fast, run_padded
from ..losses import clipped_value_loss
from ..metrics import Means, Metrics
from ..models.base import new_head
from ..models.engine import Engine
from ..models.loading import restore_weights
from ..models.preparation import disable_dropout, keep_updates_exact
from ..models.sharding import shard, whole, whole_state
from ..models.value_head import BACKBONE_FOLDER, ValueHead, read_head
from ..models.value_model import ValueModel
from ..ranks import sum_over_ranks
from ..stateful import Plain, SavedModel, Stateful
from .learner import Learner, NewOptimizer
from .plan import BatchPlan
from .probe import SIBLING_SHARES, Probe, mean_of_others, projection, thinned
from .rollout import Rollout
from .scorer import NO_GRAD_ROOM, Scored, Scorer

if TYPE_CHECKING:
    from ..trainers.ppo_config import PPOConfig


@dataclass
class Context:
    """What a critic is built from."""

    args: "PPOConfig"
    policy: PreTrainedModel
    scorer: Scorer
    engine: Engine
    metrics: Metrics
    new_optimizer: NewOptimizer
    step: Callable[[], int]  # the number of the run's present update
    separate_model: Callable[[], ValueModel]  # opens the `value_model`, or else copies the policy
    head: ValueHead | None = None  # one that came with the policy


class Critic(Stateful, SavedModel):
    """`critic="none"`, under which every state is worth 0. Other critics override what they need."""

    model: ValueModel | None = None  # a backbone of its own
    learner: Learner | None = None  # from `start`, if it learns by gradient steps

    def __init__(self, context: Context) -> None:
        self.context, self.args, self.metrics = context, context.args, context.metrics

    def start(self, policy_updates: int) -> None:
        """Called before each run."""

    def watcher(self) -> Callable[[Scored], None] | None:
        """Called before `values`. A function that it returns is shown the policy's results for each chunk of rows."""
        return None

    def values(self, rollout: Rollout, plan: BatchPlan, learns: bool, is_warming_up: bool) -> Tensor:
        """The values of `rollout`, whose `rewards` are set. If it `learns` from them, they are those from before."""
        return rollout.rewards.new_zeros(len(rollout), rollout.width + 1)

    def loss(self, part: Rollout, scored: Scored, plan: BatchPlan) -> Tensor | float:
        """What it adds to the loss of one of the policy's passes."""
        return 0.0

    def end_update(self, is_accepted: bool) -> None:
        """Called after the passes of each of the policy's updates."""

    def identity(self) -> Plain:
        return {"critic": self.args.critic}


def gae_of(rollout: Rollout, values: Tensor, args: "PPOConfig", lam: float | None = None) -> tuple[Tensor, Tensor]:
    """GAE's advantages and returns, under `lam` or else the policy's lambda."""
    policy_lam = adaptive_lam(rollout.mask, args.adaptive_lam_alpha) if args.adaptive_lam_alpha else args.lam
    final = values.gather(1, rollout.completion_mask.sum(dim=1, keepdim=True))[:, 0]
    final = final.where(rollout.truncated & args.bootstrap_truncated, 0.0)
    return gae(rollout.rewards, values[:, :-1], rollout.mask, args.gamma, policy_lam if lam is None else lam, final)


def with_targets(rollout: Rollout, values: Tensor, args: "PPOConfig", metrics: Metrics | None = None) -> Rollout:
    """`rollout` with its values, and the returns that a critic should have predicted. `metrics` get how well it did."""
    _, returns = gae_of(rollout, values, args, 1.0 if args.critic == "probe" else args.value_lam)
    if metrics:
        explained = explained_variance(values[:, :-1], returns, rollout.judged_mask, sum_over_ranks)
        metrics.note("value/explained_variance", explained)
    return replace(rollout, old_values=values[:, :-1], returns=returns)


class HeadCritic(Critic):
    """A linear `head` on last hidden states. `module` learns the clipped value loss, by gradient steps."""

    learner: Learner

    def __init__(self, context: Context, head: ValueHead, module: nn.Module, scorer: Scorer, is_sharded: bool) -> None:
        super().__init__(context)
        self.head, self.module, self.scorer, self.is_sharded = head, module.train(), scorer, is_sharded
        self._means = Means()
        if not is_sharded:
            context.engine.share_weights(module.to(context.engine.device))

    def hidden(self, part: Rollout) -> Tensor:
        """(B, prompt + T, width), for `head` to read."""
        raise NotImplementedError

    def start(self, policy_updates: int) -> None:
        self.learner = Learner(self.module, self.args, self.context.new_optimizer, policy_updates, self.is_sharded)

    def read(self, hidden: Tensor | None, width: int) -> Tensor:
        assert hidden is not None
        return self.head(hidden[:, -width - 1 :]).squeeze(-1)

    @adding_gradients_in_place()
    def fit(self, rollout: Rollout, plan: BatchPlan, values: Tensor, fills_values: bool = False) -> None:
        """Make the epochs over `rollout`. If it `fills_values`, the first one puts what it finds into `values`."""
        for epoch in range(self.args.value_num_iterations or plan.epochs):
            rollout = plan.shuffled(rollout)
            for index in range(plan.micro_batches):
                if self.model and self.scorer.packs and self.context.engine.is_alone:
                    reserve_for_update(self.learner.optimizer)
                for part in self.scorer.passes(plan.micro_batch(rollout, index)):
                    new, place = self.read(self.hidden(part), part.width), (part.row, slice(part.width + 1))
                    if fills_values and epoch == 0:
                        values[place] = new.detach()
                    self.value_loss(new, with_targets(part, values[place], self.args), plan).backward()
                if (index + 1) % plan.accumulation == 0:
                    self.step()

    def value_loss(self, values: Tensor, part: Rollout, plan: BatchPlan) -> Tensor:
        assert part.old_values is not None and part.returns is not None
        mask = part.judged_mask
        losses, clipped = clipped_value_loss(values[:, :-1], part.old_values, part.returns, self.args.cliprange_value)
        self._means.add("loss/value", losses, mask)
        self._means.add("value/clip_ratio", clipped, mask)
        return self.args.vf_coef * losses.where(mask, 0.0).sum() / plan.per_update(part.judged_tokens)

    def step(self, skips: bool = False) -> None:
        self.metrics.note_all(means := self._means.pop())  # there are none if the update had no tokens
        self.learner.step(skips or not means, self.metrics, self.context.step())

    def save(self, folder: Path) -> None:
        self.learner.save(folder)

    def load(self, folder: Path) -> None:
        self.learner.load(folder)

    def load_weights(self, folder: Path) -> None:
        self.head.load_state_dict(_saved_head(folder).state_dict())


class SharedCritic(HeadCritic):
    """A head on the policy's own backbone, which learns in the policy's passes."""

    def __init__(self, context: Context) -> None:
        head = context.head or new_head(context.policy)
        super().__init__(context, head, head, context.scorer, is_sharded=False)

    @torch.no_grad()
    def hidden(self, part: Rollout) -> Tensor:
        return self.scorer.hidden(self.context.policy, part)

    def watcher(self) -> Callable[[Scored], None]:
        self._watched: list[Tensor] = []
        return lambda scored: self._watched.append(self.read(scored.hidden, scored.logps.size(1)))

    def values(self, rollout: Rollout, plan: BatchPlan, learns: bool, is_warming_up: bool) -> Tensor:
        values = torch.cat(self._watched)
        if learns and is_warming_up:
            with self.metrics.clock.phase("critic"):
                self.fit(rollout, plan, values)
        return values

    def loss(self, part: Rollout, scored: Scored, plan: BatchPlan) -> Tensor:
        return self.value_loss(self.read(scored.hidden, part.width), part, plan)

    def end_update(self, is_accepted: bool) -> None:
        self.step(skips=not is_accepted)

    def save_weights(self, folder: Path) -> None:
        if self.args.should_save:
            self.head.save(folder, separate=False)


class SeparateCritic(HeadCritic):
    """A model of its own. It learns before the policy does, so that its gradients are gone when the policy's come."""

    model: ValueModel

    def __init__(self, context: Context) -> None:
        args, engine, model = context.args, context.engine, context.separate_model()
        keep_updates_exact(model)
        if args.disable_dropout:
            disable_dropout(model)
        scorer = Scorer(args.token_budget(model.config), is_fast(model.pretrained_model))
        scorer.image_inputs = context.scorer.image_inputs
        if engine.is_sharded:  # by FSDP2, whichever engine the policy has
            shard(model.backbone, engine.device, engine.compute_dtype)
            shard(model.v_head, engine.device)
        super().__init__(context, model.v_head, model, scorer, engine.is_sharded)
        self.model = model

    def start(self, policy_updates: int) -> None:
        if self.args.activation_checkpointing:
            self.model.backbone.activation_checkpointing_enable()
        super().start(policy_updates)

    def hidden(self, part: Rollout) -> Tensor:
        inputs = self.scorer.inputs(part)
        with self.context.engine.accelerator.autocast():
            return run_padded(self.model.pretrained_model, **inputs).last_hidden_state

    def values(self, rollout: Rollout, plan: BatchPlan, learns: bool, is_warming_up: bool) -> Tensor:
        values = super().values(rollout, plan, learns, is_warming_up)
        # If the first update covers the rollout, its forward passes are the ones that give the values.
        if not (come_free := learns and plan.is_epoch_one_update):
            with torch.no_grad(), self.metrics.clock.phase("values"):
                for part in replace(self.scorer, budget=NO_GRAD_ROOM * self.scorer.budget).passes(rollout):
                    values[part.row, : part.width + 1] = self.read(self.hidden(part), part.width)
        if learns:
            with self.metrics.clock.phase("critic"):
                self.fit(rollout, plan, values, fills_values=come_free)
        return values

    def modules(self) -> Sequence[nn.Module]:
        return [self.model.pretrained_model]

    def save_weights(self, folder: Path) -> None:
        head, state = self.head, None
        if self.is_sharded:
            head = ValueHead.from_weights(whole(head.summary.weight), whole(head.summary.bias))
            state = whole_state(self.model.pretrained_model, self.args.should_save)
        if self.args.should_save:
            ValueModel(self.model.pretrained_model, head).save_pretrained(folder, state_dict=state)

    def load_weights(self, folder: Path) -> None:
        super().load_weights(folder)
        restore_weights(self.model.pretrained_model, folder / BACKBONE_FOLDER)


class ProbeCritic(Critic):
    """A `Probe`. It is solved on earlier rollouts alone, so no completion's own reward is in its baseline."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.width = new_head(context.policy).summary.in_features
        self.projection = projection(self.width, context.engine.device)
        features = self.width if self.projection is None else self.projection.size(1)
        self.probe = Probe.empty(features, context.engine.device)
        self.loaded_head: ValueHead | None = None

    def weights(self, with_position: bool = True) -> Tensor:
        """(width + 2, ridges): for a hidden state, its position, and 1."""
        weights = self.probe.solve(with_position).float()
        return weights if self.projection is None else torch.cat([self.projection @ weights[:-2], weights[-2:]])

    def watcher(self) -> Callable[[Scored], None]:
        with self.metrics.clock.phase("critic"):
            weights = self.weights()
        self._values: list[Tensor] = []
        self._features: list[Tensor] = []

        def watch(scored: Scored) -> None:
            assert scored.hidden is not None
            hidden = scored.hidden[:, -scored.logps.size(1) - 1 :].to(weights)
            positions = torch.arange(hidden.size(1), device=hidden.device)
            self._values.append(hidden @ weights[:-2] + positions[:, None] * weights[-2] + weights[-1])
            kept = hidden[:, thinned(hidden.size(1) - 1, hidden.device)[0]]
            self._features.append(kept if self.projection is None else kept @ self.projection)

        return watch

    def values(self, rollout: Rollout, plan: BatchPlan, learns: bool, is_warming_up: bool) -> Tensor:
        by_ridge, features, self._values, self._features = torch.cat(self._values), torch.cat(self._features), [], []
        (ridge, share), mask = self.probe.choice, rollout.judged_mask
        _, returns = gae_of(rollout, by_ridge[..., ridge], self.args, lam=1.0)
        # What the prompt's other samples earned beyond their values. Without groups, the rollout's other rows.
        size = self.args.num_generations if learns else self.args.num_generations_eval or self.args.num_generations
        first = rollout.row, mask.int().argmax(dim=1)
        surprises = mean_of_others(returns[first][:, None] - by_ridge[first], mask.any(dim=1), size)
        offsets = surprises[:, :, None] * surprises.new_tensor(SIBLING_SHARES)  # (B, ridges, shares)
        if learns:
            with self.metrics.clock.phase("critic"):
                self._learn(features, returns, mask, by_ridge, offsets)
        return by_ridge[..., ridge] + offsets[:, ridge, share, None]

    def _learn(self, hidden: Tensor, returns: Tensor, mask: Tensor, by_ridge: Tensor, offsets: Tensor) -> None:
        positions, gaps = thinned(mask.size(1), mask.device)
        rows, kept = mask[:, positions].nonzero(as_tuple=True)
        states, weights = (rows, positions[kept]), gaps[kept]
        features = nn.functional.pad(torch.cat([hidden[rows, kept], positions[kept, None]], dim=1), (0, 1), value=1.0)
        misses = (returns[states][:, None] - by_ridge[states])[:, :, None] - offsets[rows]
        errors = (misses.double().square() * weights[:, None, None]).sum(dim=0)
        self.probe = self.probe.after(features, returns[states], weights, errors, mask.any(dim=1).sum())
        self.loaded_head = None

    def save(self, folder: Path) -> None:
        if self.args.should_save:
            self.probe.save(folder)

    def load(self, folder: Path) -> None:
        self.probe = Probe.load(folder, self.context.engine.device)

    def bookmark(self) -> Callable[[], None]:
        return partial(setattr, self, "probe", self.probe)

    def save_weights(self, folder: Path) -> None:
        """As a shared head, which knows neither where a completion starts nor the prompt's other samples."""
        if self.args.should_save:
            (self.loaded_head or self._solved_head()).save(folder, separate=False)

    def _solved_head(self) -> ValueHead:
        weights = self.weights(with_position=False)[:, self.probe.choice[0]]
        return ValueHead.from_weights(weights[None, :-2], weights[-1:])

    def load_weights(self, folder: Path) -> None:
        self.loaded_head = _saved_head(folder)


def _saved_head(folder: Path) -> ValueHead:
    saved = read_head(str(folder))
    assert saved is not None
    return saved.head


CRITICS: dict[str, Callable[[Context], Critic]] = {
    "separate": SeparateCritic,
    "shared": SharedCritic,
    "probe": ProbeCritic,
    "none": Critic,
}
