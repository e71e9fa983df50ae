"""The closed-form critic, without a trainer."""

from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import numpy as np
import parts
import pytest
import torch
from torch.testing import assert_close

from trl_ext.metrics import Metrics
from trl_ext.rl.critics import Context, ProbeCritic
from trl_ext.rl.plan import BatchPlan
from trl_ext.rl.probe import RIDGES, Probe, thinned
from trl_ext.rl.rollout import Rollout, Sample
from trl_ext.rl.scorer import Scored


def new_probe(width=8, group=1):
    policy = SimpleNamespace(config=SimpleNamespace(get_text_config=lambda: SimpleNamespace(hidden_size=width)))
    args = parts.config(critic="probe", num_generations=group, per_device_train_batch_size=4 * group)
    return ProbeCritic(Context(args, policy, None, parts.engine(), Metrics(), None, None, None))


def values_of(critic, hidden, rewards, learns=True):
    """`hidden` is (B, T + 1, width), and `rewards` are (B, T)."""
    rollout = replace(Rollout.of([Sample([7], [8] * rewards.size(1), [])] * len(rewards)), rewards=rewards)
    critic.watcher()(Scored(rewards, hidden=hidden))
    return critic.values(rollout, BatchPlan(), learns, is_warming_up=False)[:, :-1]


def test_the_weights_are_those_of_least_squares_with_a_penalty_and_forgetting():
    x = torch.cat([torch.randn(60, 5) * torch.arange(1.0, 6) + 3, torch.ones(60, 1)], dim=1)
    y, probe = x[:, 0] - x[:, 4] + torch.randn(60), Probe.empty(4, "cpu")
    for rows in (slice(30), slice(30, 60)):
        probe = probe.after(x[rows], y[rows], torch.ones(30), torch.zeros(()), torch.tensor(10))
    x, y, age = x.double().numpy(), y.double().numpy(), np.repeat([0.9, 1.0], 30)
    age /= age.sum()
    spread = np.sqrt(age @ (x - age @ x) ** 2) * [2, 2, 2, 2, 1 / 3, 0]  # four features, the position, and the constant
    for ridge, found in zip(RIDGES[:-1], probe.solve().T, strict=False):
        design = np.vstack([x * age[:, None] ** 0.5, np.diag(spread * (ridge / 19) ** 0.5)])
        expected = np.linalg.lstsq(design, np.concatenate([y * age**0.5, np.zeros(6)]))[0]
        assert found.numpy() == pytest.approx(expected, abs=1e-8)
    assert probe.solve()[:, -1].tolist() == pytest.approx([0] * 5 + [age @ y])


def test_long_completions_are_thinned_without_losing_weight():
    positions, gaps = thinned(4096, "cpu")
    assert positions[:34].tolist() == [*range(33), 34] and len(positions) == 144
    assert (positions + gaps).tolist() == [*positions[1:].tolist(), 4096]


@pytest.mark.parametrize("group", [1, 2])
def test_the_gradient_is_unbiased(group):
    """Every rollout of two completions of two tokens from {0, 1}, under a probe that has learnt."""
    logits = torch.tensor([0.3, -0.5, 1.0], requires_grad=True)  # of a 1: at the start, after a 0, and after a 1
    scores, states = torch.tensor([[0.0, 3.0], [1.0, -2.0]]), torch.randn(4, 8)

    def episode(first, second):
        taken = torch.distributions.Bernoulli(logits=logits[[0, 1 + first]]).log_prob(
            torch.tensor([first, second]) * 1.0
        )
        return taken, states[[0, 1 + first, 3]], torch.stack([torch.tensor(0.0), scores[first, second]])

    critic, outcomes = new_probe(group=group), [episode(*actions) for actions in product((0, 1), repeat=2)]
    for _ in range(10):
        _, hidden, rewards = map(torch.stack, zip(*(outcomes[i] for i in torch.randint(4, (16,))), strict=True))
        values_of(critic, hidden, rewards)
    critic.probe.errors[2, -2] = 0  # so that both the states and the other sample count
    rewind, estimate, baselines = critic.bookmark(), 0, set()
    for pair in product(outcomes, repeat=2):
        logps, hidden, rewards = map(torch.stack, zip(*pair, strict=True))
        values = values_of(critic, hidden, rewards)
        rewind()
        baselines.add(round(float(values[0, 1]), 4))
        estimate += logps.sum().exp().detach() * (logps * (rewards[:, 1:] - values)).sum() / 2
    expected = sum(logps.sum().exp() * rewards[1] for logps, _, rewards in outcomes)
    assert_close(*(torch.autograd.grad(x, logits, retain_graph=True) for x in (estimate, expected)))
    assert len(baselines) == 8  # two first tokens of its own, and four outcomes of the other


@pytest.mark.parametrize("width", [8, 1100])
@pytest.mark.parametrize("group", [1, 4])
@pytest.mark.parametrize("is_readable", [True, False])
def test_it_beats_the_mean_of_other_samples_where_it_can_and_is_level_elsewhere(is_readable, group, width):
    critic, directions, ours, theirs = new_probe(width, group), torch.randn(4, width), [], []
    for _ in range(12):
        traits = torch.randn(32 // group, 4).repeat_interleave(group, dim=0)
        difficulty = traits[:, 0] if is_readable else torch.randn(32 // group).repeat_interleave(group)
        hidden = (traits @ directions)[:, None] + 0.1 * torch.randn(32, 2, width)
        scores = difficulty + torch.randn(32)
        ours.append(scores - values_of(critic, hidden, scores[:, None])[:, 0])
        pools = scores.view(-1, group if group > 1 else 32)
        theirs.append((pools - (pools.sum(dim=1, keepdim=True) - pools) / (pools.size(1) - 1)).flatten())
    assert_close(ours[0], theirs[0])
    assert torch.cat(ours[3:]).square().mean() < (0.9 if is_readable else 1.03) * torch.cat(theirs[3:]).square().mean()


def test_it_learns_what_is_left_of_a_dense_reward_from_the_position_alone():
    critic, rewards = new_probe(), torch.ones(4, 100)
    for _ in range(3):
        values = values_of(critic, torch.zeros(4, 101, 8), rewards)
    assert_close(values, torch.arange(100.0, 0, -1).expand(4, -1), atol=0.2, rtol=0)
    before = critic.probe
    values_of(critic, torch.zeros(4, 101, 8), -rewards, learns=False)
    assert critic.probe is before
