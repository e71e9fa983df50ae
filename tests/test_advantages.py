import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from trl_ext import RunningMeanStd
from trl_ext.advantages import explained_variance, gae, whiten
from trl_ext.losses import clipped_value_loss, kl_estimate
from trl_ext.losses.kl import adapt_kl_coefficient
from trl_ext.rewards.scale import RewardScale
from trl_ext.rewards.shaping import token_rewards, total_scores

NAN = float("nan")
numbers = st.floats(-10, 10, width=32)
fractions = st.floats(0, 1)


def test_gae_on_paper():
    # The deltas are 0 + 0.5 * 2 - 1 = 0, 0 + 0.5 * 4 - 2 = 0 and 8 - 4 = 4, and each step back takes a quarter.
    advantages, returns = gae(torch.tensor([[0.0, 0, 8]]), torch.tensor([[1.0, 2, 4]]), torch.ones(1, 3), 0.5, 0.5)
    assert advantages.tolist() == [[0.25, 1, 4]]
    assert returns.tolist() == [[1.25, 3, 8]]


@given(st.lists(st.tuples(numbers, numbers, st.booleans()), min_size=1, max_size=12), fractions, fractions, numbers)
def test_gae_is_the_discounted_sum_of_deltas_over_policy_tokens_only(steps, gamma, lam, final):
    kept = [(reward, value) for reward, value, chosen in steps if chosen]
    following = [value for _, value in kept[1:]] + [final]
    deltas = [reward + gamma * after - value for (reward, value), after in zip(kept, following, strict=False)]
    expected = [sum((gamma * lam) ** k * delta for k, delta in enumerate(deltas[t:])) for t in range(len(kept))]

    rewards, values, mask = (torch.tensor([column]) for column in zip(*steps, strict=True))
    junk = [x.masked_fill(~mask, NAN) for x in (rewards, values)]
    advantages, returns = gae(*junk, mask, gamma, lam, torch.tensor([final]))
    assert advantages[mask].tolist() == pytest.approx(expected, abs=1e-3)
    assert not advantages[~mask].any() and not returns[~mask].any()


def test_gae_works_in_float32_on_half_precision_inputs():
    advantages, returns = gae(
        torch.ones(1, 300).bfloat16(), torch.zeros(1, 300).bfloat16(), torch.ones(1, 300), lam=1.0
    )
    assert advantages.dtype == returns.dtype == torch.float32
    assert advantages[0, :3].tolist() == [300, 299, 298]


def test_whitening_ignores_masked_entries():
    x, mask = torch.tensor([[1.0, 5.0, NAN]]), torch.tensor([[True, True, False]])
    assert_close(whiten(x, mask), torch.tensor([[-1.0, 1.0, 0.0]]))
    assert_close(whiten(x, mask, keep_mean=True), torch.tensor([[2.0, 4.0, 0.0]]))
    assert whiten(x[:, :1], mask[:, :1]).tolist() == [[0.0]]


def test_explained_variance_on_paper():
    returns, mask = torch.tensor([[0.0, 4.0]]), torch.ones(1, 2, dtype=torch.bool)
    assert explained_variance(torch.tensor([[1.0, 3.0]]), returns, mask) == 0.75
    assert explained_variance(returns, torch.ones(1, 2), mask).isnan()


@given(
    st.lists(st.lists(st.floats(-1e3, 1e3), max_size=5), min_size=1, max_size=6).filter(any), st.sampled_from([0, 1e6])
)
def test_running_statistics_match_numpy_for_any_chunks(chunks, offset):
    stats, everything = RunningMeanStd(), np.concatenate(chunks) + offset
    for chunk in chunks:
        stats.update(torch.tensor(chunk, dtype=torch.float64) + offset)
    assert stats.count == len(everything)
    assert stats.mean.item() == pytest.approx(everything.mean(), abs=1e-8)
    assert stats.var.item() == pytest.approx(everything.var(), abs=1e-6)
    expected = (everything - everything.mean()) / np.sqrt(everything.var() + 1e-5)
    assert stats(torch.tensor(everything)).tolist() == pytest.approx(expected, abs=1e-5)


def test_running_statistics_stay_float64_and_refuse_nan():
    stats = RunningMeanStd().bfloat16()
    with pytest.raises(ValueError, match="element 1"):
        stats.update(torch.tensor([1.0, NAN]))
    assert stats.mean.dtype == torch.float64 and stats.count == 0


def test_scores_are_weighted_and_nan_when_unscored():
    rewards = torch.tensor([[1.0, 2.0], [NAN, 2.0], [NAN, NAN]])
    scores = total_scores(rewards, torch.tensor([1.0, 0.5]))
    assert_close(scores, torch.tensor([2.0, 1.0, NAN]), equal_nan=True)


@pytest.mark.parametrize(
    ("method", "update", "clip", "expected"),
    [
        ("none", True, 4, [3, 4]),
        ("batch", False, None, [-1, 1]),
        ("running", False, None, [3, 5]),  # seen so far: -1 and 1
        ("running", True, 1, [1 / math.sqrt(5), 1]),  # mean 2, variance 5
    ],
)
def test_normalisation(method, update, clip, expected):
    scale = RewardScale(method, clip)
    scale.scores.update(torch.tensor([-1.0, 1.0]))
    scores = scale(torch.tensor([3.0, 5.0, NAN]), torch.full([3], NAN), update).scores
    assert scores.tolist() == pytest.approx([*expected, NAN], abs=1e-4, nan_ok=True)


def test_the_score_lands_once_on_the_last_policy_token():
    mask = torch.tensor([[1, 0, 1, 0], [0, 0, 0, 0]]).bool()
    assert token_rewards(torch.tensor([10.0, 10.0]), torch.ones(2, 4), mask).tolist() == [[-1, 0, 9, 0], [0, 0, 0, 0]]


@pytest.mark.parametrize(("name", "expected"), [("k1", -2), ("k2", 2), ("k3", math.exp(2) - 3), ("abs", 2)])
def test_kl_estimators(name, expected):
    assert kl_estimate(torch.tensor(-3.0), torch.tensor(-1.0), name).item() == pytest.approx(expected)


def test_k3_has_finite_gradients_at_extreme_ratios():
    logps = torch.tensor([100.0, -100.0], requires_grad=True)
    kl = kl_estimate(logps, torch.zeros(2), "k3")
    kl.sum().backward()
    assert kl.isfinite().all() and logps.grad.isfinite().all()


@pytest.mark.parametrize(("kl", "expected"), [(6.6, 1.01), (60, 1.02), (0, 0.98)])
def test_adaptive_kl(kl, expected):
    assert adapt_kl_coefficient(1.0, kl, target=6, samples=10, horizon=100) == pytest.approx(expected)


def test_value_loss_on_paper():
    values, old, returns = torch.tensor([1.0, -1.0]), torch.zeros(2), torch.tensor([2.0, 2.0])
    losses, clipped = clipped_value_loss(values, old, returns, 0.5)
    assert losses.tolist() == [0.5 * 1.5**2, 0.5 * 3**2] and clipped.tolist() == [True, False]
    assert clipped_value_loss(values, old, returns, None)[0].tolist() == [0.5, 4.5]
