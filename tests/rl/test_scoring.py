"""The scorer's log-probs, the judge's scores, and the reference with its KL."""

import json
import math
from dataclasses import replace

import pytest
import tiny
import torch
from parts import ROWS, config, policy, rollout
from pytest import approx
from torch.testing import assert_close

from trl_ext.metrics import Metrics
from trl_ext.rl.judge import Judge
from trl_ext.rl.reference import KLPenalty, Reference
from trl_ext.rl.rollout import Reward, Rollout, Sample
from trl_ext.rl.scorer import Scorer


@pytest.mark.parametrize(("budget", "passes"), [(1, 4), (1000, 1)])
@pytest.mark.parametrize("packs", [True, False])
def test_log_probs_are_those_of_each_row_alone(budget, passes, packs):
    scorer, model, batch = Scorer(budget, packs), policy(temperature=0.7), rollout()
    stock = tiny.model()
    logps, entropies = zip(*(tiny.solo_logps(stock, *row, temperature=0.7) for row in ROWS), strict=True)
    assert_close(scorer.logps(model, batch)[batch.mask], torch.cat(logps))
    parts = scorer.passes(batch)
    assert len(parts) == passes and sorted(row for part in parts for row in part.row.tolist()) == [0, 1, 2, 3]
    for part in parts:
        scored = scorer.score(model, part)
        assert_close(scored.logps[part.mask], torch.cat([logps[row] for row in part.row]))
        assert_close(scored.entropy[part.mask], torch.cat([entropies[row] for row in part.row]))


def test_chunks_keep_groups_whole():
    chunks = Scorer(7, True, group_size=2).chunks(rollout())  # with room for three rows of 9 tokens
    assert [chunk.row.tolist() for chunk in chunks] == [[0, 1], [2, 3]]


def earning(first, second=None, **fields):
    """Three tokens, with rewards of weights 2 and 0.5."""
    return Sample([7], [8, 9, 10], [Reward(first, "first", 2.0), Reward(second, "second", 0.5)], **fields)


def new_judge(normalization="none", **settings):
    return Judge(config(reward_normalization=normalization, **settings), Metrics())


def test_rewards_are_weighed_and_a_row_without_any_is_left_out():
    judge = new_judge(missing_eos_penalty=1.5)
    batch, scores = judge.score([earning(1, 4), earning(None, 2), earning(None), earning(2, is_truncated=True)])
    assert scores.last.tolist() == [4, 1, 0, 2.5] and scores.dense is None
    assert batch.mask.sum(dim=1).tolist() == [3, 3, 0, 3] and batch.tokens == 9
    expected = {"reward": 3, "objective/scores": 2.5, "rewards/first/mean": 1.5, "rewards/second/std": 2**0.5}
    assert {name: judge.metrics.means()[name] for name in expected} == approx(expected)


def test_token_rewards_go_to_the_policys_tokens():
    called_tool = earning(1, [2, 4, 8], tool_mask=[1, 0, 1])
    without_score = earning(None, [0, 2, 0], tool_mask=[1, 1, 1], is_truncated=True)
    _, scores = new_judge(missing_eos_penalty=1.5).score([called_tool, without_score])
    assert scores.dense.tolist() == [[3, 0, 4], [0, 1, 0]] and scores.last.tolist() == [2, -1.5]


def test_demonstrations_with_their_own_advantage_stay_out_of_the_statistics():
    judge = new_judge("batch", demo_ratio=0.25, demo_advantage=1.0)
    batch, scores = judge.score([earning(1), earning(50, is_demo=True), earning(3), earning(None, is_demo=True)])
    assert scores.last.tolist() == approx([-1, 0, 1, 0], abs=1e-4)
    assert batch.judged_mask.sum(dim=1).tolist() == [3, 0, 3, 0]
    assert (batch.tokens, batch.judged_tokens, batch.demo_tokens) == (12, 6, 6)


def test_running_statistics_are_restored_and_evaluation_leaves_them_alone():
    first, second = new_judge("running"), new_judge("running")
    first.score([earning(1), earning(3)])  # 2 and 6, so a mean of 4 and a deviation of 2
    second.restore(json.loads(json.dumps(first.state())))
    assert second.score([earning(2), earning(5)], learns=False)[1].last.tolist() == approx([0, 3], abs=1e-4)


@pytest.mark.parametrize(("placement", "paid", "loss"), [("reward", [0.25, 1.0], 0.0), ("loss", [0, 0], 1.25)])
def test_the_kl_is_paid_in_one_place_and_beta_follows_it(placement, paid, loss):
    args = config(
        beta=0.5, kl_estimator="k2", kl_placement=placement, kl_target=1.0, kl_horizon=2, use_bias_correction_kl=False
    )
    logps, penalty, resumed, metrics = torch.tensor([[-1.0, -1.0]]), KLPenalty(args), KLPenalty(args), Metrics()
    batch = replace(Rollout.of([Sample([7], [8, 9], [])]), old_logps=logps, ref_logps=torch.tensor([[-2.0, -3.0]]))
    assert penalty.in_loss(batch, logps, torch.full((1, 2), math.nan)) == loss
    for adapts in (False, True):
        assert penalty.in_rewards(batch, metrics, adapts).tolist() == [paid]
    assert metrics.pop() == {"objective/kl": 2.5, "objective/beta": 0.5}
    resumed.restore(penalty.state())
    assert resumed.beta == approx(0.55)  # up by a fifth, over half the horizon


def test_a_reference_saves_only_the_named_weights_and_loses_no_precision(tmp_path):
    first, second = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3).bfloat16()
    bias = second.bias.clone()
    Reference(first, {"weight"}, writes=False).save(tmp_path)
    assert not any(tmp_path.iterdir())
    Reference(first, {"weight"}).save(tmp_path)
    Reference(second, {"weight"}).load(tmp_path)
    assert second.weight.equal(first.weight) and second.bias.equal(bias)
