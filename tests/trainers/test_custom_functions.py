"""A user's own advantage function, policy loss and KL estimator, each against the setting that does the same."""

import pytest
import torch
from tiny import COMPLETIONS, ppo, replay, rollouts, trained, weights
from torch.testing import assert_close

PLAIN = {"optim": "sgd", "learning_rate": 0.3, "max_tokens_per_pass": 12, "num_iterations": 2, "entropy_coef": 0.1}


def surrogate(logps, old_logps, advantages, mask):
    ratio = (logps - old_logps).exp()
    return -torch.min(ratio * advantages, ratio.clamp(0.99, 1.01) * advantages)


def monte_carlo(rewards, values, mask):
    return rewards.flip(1).cumsum(1).flip(1) - values


def squared(logps, ref_logps):
    return (logps - ref_logps) ** 2 / 2


@pytest.mark.parametrize(
    ("common", "function", "setting"),
    [
        ({}, {"policy_loss_func": surrogate}, {"epsilon": 0.01}),
        ({"kind": "GRPO", "num_generations": 2, "beta": 0.1}, {"policy_loss_func": surrogate}, {"epsilon": 0.01}),
        ({"value_lam": 0.5, "lam": 0.9}, {"advantage_func": monte_carlo}, {"lam": 1.0}),
        ({}, {"kl_func": squared}, {"kl_estimator": "k2"}),
        ({"kl_placement": "loss"}, {"kl_func": squared}, {"kl_estimator": "k2"}),
    ],
)
def test_a_function_takes_the_place_of_the_built_in_one(common, function, setting):
    ours, built_in, neither = (
        weights(trained(ppo(trainer=functions, **PLAIN | common | settings)))
        for functions, settings in [(function, {}), ({}, setting), ({}, {})]
    )
    assert_close(ours, built_in, atol=1e-5, rtol=0)
    assert not all(torch.allclose(ours[name], neither[name], atol=1e-5) for name in ours)


def test_grpo_hands_over_its_groups():
    def leave_one_out(scores):
        return scores - (scores.sum(dim=1, keepdim=True) - scores) / (scores.size(1) - 1)

    trainer = ppo(
        kind="GRPO", reward=lambda **_: [1, 4, 0, 0], num_generations=2, trainer={"advantage_func": leave_one_out}
    )
    seen = rollouts(trainer)
    trainer.train()
    assert seen[0].advantages.tolist() == [-3, 3, 0, 0]


@pytest.mark.parametrize("name", ["policy_loss_func", "advantage_func", "kl_func"])
@pytest.mark.parametrize(
    ("result", "message"), [(torch.mean, "must return a tensor"), (lambda x: x / 0, "returned NaN")]
)
def test_a_bad_result_is_named(name, result, message):
    with pytest.raises(ValueError, match=f"`{name}` {message}"):
        ppo(trainer=replay(COMPLETIONS) | {name: lambda first, *rest: result(first)}).train()
