"""Learning depends on neither a reward's unit or offset, nor on one outlier, nor on the critic's noise."""

import numpy as np
import pytest
import tiny
from test_open_loop import IDS, bare
from tiny import PROMPTS, logged, ppo, trained, weights
from torch.testing import assert_close


def seen_by_critic(rollouts, **settings):
    """The sum of each row's rewards in the last of `rollouts`, as `advantage_func` gets them."""
    seen = []
    trainer = ppo(
        trainer={"advantage_func": lambda rewards, values, mask: seen.append(rewards.sum(dim=1).tolist()) or rewards},
        **{"beta": 0.0, "critic": "none", "max_steps": -1, "num_iterations": 1} | settings,
    )
    for rewards in rollouts:
        trainer.step(PROMPTS[: len(rewards)], [[7, 8]] * len(rewards), rewards)
    return seen[-1]


def standardised(scores, among):
    return pytest.approx(list((np.array(scores) - np.mean(among)) / np.std(among)), abs=1e-5)


def test_scores_are_standardised_among_the_last_twenty_rollouts():
    rollouts = np.random.default_rng(0).normal(size=(23, 4)).tolist()
    assert seen_by_critic(rollouts) == standardised(rollouts[-1], rollouts[3:])


@pytest.mark.parametrize("place", [0, 1])
def test_an_outlier_is_forgotten_after_its_own_rollout(place):
    usual = [[0, 1, 0, 0], [1, 1, 0, 0]]
    assert seen_by_critic([*usual[:place], [0, -100, 1, 0], *usual[place:]]) == standardised(usual[1], usual)


def test_the_statistics_start_again_when_the_reward_jumps():
    assert seen_by_critic([[0, 1, 0, 0], [50, 51, 51, 51]]) == standardised([0, 1, 1, 1], [0, 1, 1, 1])


def test_a_row_with_token_rewards_alone_has_no_score():
    assert seen_by_critic([[10, 11, 12, [0, 0]]]) == pytest.approx([-(1.5**0.5), 0, 1.5**0.5, 0])
    assert seen_by_critic([[10, 12, [0.5, 0.25]]], missing_eos_penalty=2.0) == pytest.approx([-1, 1, -1.25])


@pytest.mark.parametrize(("unit", "offset"), [(2**-20, 0), (2**20, 0), (1, 64)])
@pytest.mark.parametrize("settings", [{}, {"critic": "none"}, {"reward_normalization": "batch"}])
def test_another_unit_or_offset_gives_the_same_weights(settings, unit, offset):
    def run(unit, offset):
        def reward(completion_ids, **kwargs):
            return [sum(ids) % 4 * unit + offset for ids in completion_ids]

        return weights(trained(ppo(reward=reward, optim="sgd", **settings)))

    assert_close(run(unit, offset), run(1, 0), atol=1e-6, rtol=0)


@pytest.mark.parametrize("kind", ["token rewards", "GRPO"])
def test_so_it_does_for_token_rewards_alone_and_for_grpo(kind):
    def run(unit):
        def per_token(completion_ids, **kwargs):
            return [[token % 3 * unit for token in ids] for ids in completion_ids]

        def summed(**kwargs):
            return list(map(sum, per_token(**kwargs)))

        grpo = {"reward": summed, "kind": "GRPO", "num_generations": 4, "beta": 0.1}
        settings = grpo if kind == "GRPO" else {"reward": None, "trainer": {"token_reward_funcs": per_token}}
        return weights(trained(ppo(optim="sgd", max_steps=2, **settings)))

    assert_close(run(2**-20), run(1), atol=2e-4, rtol=0)


@pytest.mark.parametrize("flat", [[1] * 8, [1e-4, 0] * 4])
@pytest.mark.parametrize(
    "settings", [{}, {"whiten_advantages": True}, {"critic": "none"}, {"reward_normalization": "none"}]
)
def test_a_rollout_of_equal_scores_hardly_moves_the_policy(settings, flat):
    trainer = bare(**settings, learning_rate=1e-4)
    for rewards in ([1, 0, 0, 0, 1, 0, 0, 0], [0, 1, 0, 0, 0, 0, 0, 0], flat):
        trainer.step(PROMPTS, IDS, rewards)
    _, informed, uninformed = logged(trainer, "grad_norm")
    assert uninformed < 0.05 * informed


def test_rollouts_of_one_row_still_teach():
    trainer = bare(beta=0.0, num_iterations=1)
    for reward in (0, 0, 1):
        trainer.step(["a"], [[7 + reward]], [reward])
    assert logged(trainer, "grad_norm")[-1] > 0.1


@pytest.mark.parametrize("change", ["outlier", "offset"])
def test_ppo_learns_through(change):
    means = []

    def reward(completion_ids, **kwargs):
        scores = [float(ids[0] in (7, 8)) for ids in completion_ids]
        means.append(np.mean(scores))
        if change == "outlier":
            return [-100, *scores[1:]] if len(means) == 3 else scores
        return [score + 100 * (len(means) > 5) for score in scores]

    settings = {"per_device_train_batch_size": 16, "data": tiny.dataset(PROMPTS * 2), "max_completion_length": 2}
    ppo(reward=reward, max_steps=80, learning_rate=5e-3, logging_steps=80, **settings).train()
    assert np.mean(means[:3]) < 0.2 and np.mean(means[-10:]) > 0.7
