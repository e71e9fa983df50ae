"""The critics, and the pacing that keeps the policy in step with them."""

import math
from dataclasses import replace

import pytest
import tiny
import torch
from parts import ROWS, config, engine, policy, rollout
from torch.testing import assert_close

from trl_ext.metrics import Metrics
from trl_ext.models.value_head import ValueHead
from trl_ext.models.value_model import ValueModel
from trl_ext.rl.critics import CRITICS, Context, with_targets
from trl_ext.rl.minibatches import Minibatches
from trl_ext.rl.pacing import CriticPacing, UpdateGuard
from trl_ext.rl.plan import BatchPlan
from trl_ext.rl.scorer import Scorer

WEIGHT = torch.linspace(-0.2, 0.2, 16)
SCORES = torch.tensor([1.0, -1.0, 1.0, 0.5])  # the rows that share a prompt earn the same, so a critic can be exact
BATCH = replace(rollout(), tokens=11, judged_tokens=11)
BATCH.rewards[range(4), [len(completion) - 1 for _, completion in ROWS]] = SCORES
ONE_UPDATE = BatchPlan()


def new_critic(kind, seed=0, **settings):
    """A separate one has the backbone that `seed` gives."""
    args = config(critic=kind, learning_rate=0.02, lr_scheduler_type="constant", max_tokens_per_pass=8, **settings)
    head = ValueHead.from_weights(WEIGHT[None], torch.tensor([0.5]))
    parts = args, policy(), Scorer(4, packs=True), engine(), Metrics()
    critic = CRITICS[kind](Context(*parts, adam, lambda: 1, lambda: ValueModel(tiny.model(seed=seed), head), head))
    critic.start(policy_updates=100)
    return critic


def adam(module, args):
    return torch.optim.Adam(module.parameters(), args.learning_rate)


def values_of(critic, plan=ONE_UPDATE, learns=False):
    critic.context.scorer.logps(critic.context.policy, BATCH, critic.watcher())
    return critic.values(BATCH, plan, learns, is_warming_up=True)


@pytest.mark.parametrize(("plan", "learns"), [(ONE_UPDATE, False), (BatchPlan(2, 2, 2), True), (BatchPlan(2), True)])
@pytest.mark.parametrize(("kind", "seed"), [("shared", 0), ("separate", 1)])
def test_values_are_those_of_each_row_alone_before_any_learning(kind, seed, plan, learns):
    values, backbone = values_of(new_critic(kind, seed), plan, learns), tiny.model(seed=seed).model
    for row, (prompt, completion) in enumerate(ROWS):
        hidden = backbone(torch.tensor([prompt + completion])).last_hidden_state[0, len(prompt) - 1 :]
        assert_close(values[row, : len(completion) + 1], hidden @ WEIGHT + 0.5)


def test_without_a_critic_every_state_is_worth_0():
    assert values_of(new_critic("none"), learns=True).tolist() == [[0] * 6] * 4


@pytest.mark.parametrize("kind", ["shared", "separate"])
def test_a_critic_learns_the_scores_and_resumes_exactly(kind, tmp_path):
    def error(values):
        return (values[:, :-1] - SCORES[:, None])[BATCH.mask].square().mean()

    first, second = new_critic(kind, cliprange_value=None), new_critic(kind, seed=1, cliprange_value=None)
    before = values_of(first, BatchPlan(epochs=30), learns=True)
    assert error(values_of(first)) < error(before) / 10
    first.save_weights(tmp_path)
    first.save(tmp_path)
    second.load_weights(tmp_path)
    second.load(tmp_path)
    for critic in (first, second):
        torch.manual_seed(0)
        values_of(critic, learns=True)
    assert_close(values_of(second), values_of(first))


def test_a_shared_critic_adds_its_loss_to_the_policys_and_learns_only_from_accepted_updates():
    critic = new_critic("shared", vf_coef=0.4)
    values = values_of(critic)
    part = with_targets(BATCH, values, critic.args)
    for is_accepted in (False, True):
        loss = critic.loss(part, critic.scorer.score(critic.context.policy, part), ONE_UPDATE)
        assert_close(loss, 0.4 * 0.5 * (values[:, :-1] - SCORES[:, None])[BATCH.mask].square().mean())
        loss.backward()
        critic.end_update(is_accepted)
        assert values_of(critic).equal(values) != is_accepted
    assert critic.context.policy.model.norm.weight.grad.any()


def new_pacing(**settings):
    args, critic = config(**settings), new_critic("none")
    return CriticPacing(args, Minibatches(ONE_UPDATE, False), critic, UpdateGuard(args, Metrics()))


# Beside a token whose ratio is 1, a ratio of r gives a mean ratio of (r + 1) / 2 and a KL of (r - 1 - log r) / 2.
@pytest.mark.parametrize(
    ("ratio", "accepts", "stops"),
    [(1.9, True, False), (2.1, False, False), (0.1, False, True), (math.nan, False, True)],
)
def test_an_update_that_goes_too_far_is_passed_over(ratio, accepts, stops):
    pacing, resumed = new_pacing(max_approx_kl=0.5, ratio_threshold=1.5), new_pacing()
    pacing.guard.watch(torch.tensor(0.0), torch.tensor([1, ratio, 99]).log(), torch.tensor([True, True, False]))
    assert pacing.accepts_update() == accepts
    resumed.guard.restore(pacing.guard.state())
    assert pacing.is_paused == resumed.is_paused == stops


def test_the_policy_and_its_schedule_wait_for_the_critics_warm_up():
    pacing, optimizer, seen = new_pacing(critic_warmup_steps=2), torch.optim.SGD([torch.zeros(1)], 1.0), []
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
    for pacing.minibatches.rollouts in (1, 2, 3, 4):
        seen.append((pacing.is_paused, optimizer.param_groups[0]["lr"]))
        optimizer.step()
        pacing.on_optimizer_step(lr_scheduler=schedule)
        schedule.step()
        pacing.on_step_end(lr_scheduler=schedule)
    assert seen == [(True, 1), (True, 1), (False, 1), (False, 0.5)]
    assert pacing.policy_updates(BatchPlan(epochs=3), 10) == 4
    with pytest.raises(ValueError, match="takes 6 updates of the run's 5"):
        pacing.policy_updates(BatchPlan(epochs=3), 5)
