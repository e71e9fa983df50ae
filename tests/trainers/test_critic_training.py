"""Warm-up, decoupled and adaptive lambdas, and the critic's own epochs."""

import pytest
import tiny
import torch
from tiny import COMPLETIONS, logged, ppo, replay, rollouts, trained, weights
from torch.testing import assert_close

from trl_ext.advantages import adaptive_lam


def by_definition(rewards, values, lam):
    """GAE as the sum of its terms, for one row's lists."""
    deltas = [reward + after - before for reward, before, after in zip(rewards, values, [*values[1:], 0], strict=True)]
    return [sum(lam**k * delta for k, delta in enumerate(deltas[t:])) for t in range(len(deltas))]


def with_random_head(trainer):
    trainer.critic.head.summary.load_state_dict(torch.nn.Linear(16, 1).state_dict())
    return trainer


def test_adaptive_lambda_follows_the_length_within_0_and_1():
    mask = torch.arange(100) < torch.tensor([0, 10, 20, 40, 100])[:, None]
    assert adaptive_lam(mask, 0.05).tolist() == pytest.approx([0, 0, 0, 0.5, 0.8])


@pytest.mark.parametrize("critic", ["separate", "shared"])
@pytest.mark.parametrize("value_lam", [None, 1.0, 0.0])
def test_the_policy_and_the_critic_each_get_their_own_lambda(critic, value_lam):
    settings = {"adaptive_lam_alpha": 0.5, "value_lam": value_lam, "whiten_advantages": False, "max_steps": 1}
    trainer = with_random_head(ppo(trainer=replay(COMPLETIONS), critic=critic, max_tokens_per_pass=9, **settings))
    seen, head, backbone = rollouts(trainer), weights(trainer), tiny.model().base_model
    weight, bias = (
        next(x for name, x in head.items() if name.endswith(f"summary.{end}")) for end in ("weight", "bias")
    )
    trainer.train()
    batch = seen[0]
    for row, length in enumerate(batch.completion_mask.sum(dim=1).tolist()):
        ids = torch.cat([batch.prompt_ids[row][batch.prompt_mask[row] == 1], batch.completion_ids[row, :length]])
        values = (backbone(ids[None]).last_hidden_state[0, -length - 1 : -1] @ weight[0] + bias).tolist()
        rewards, lam = [0.0] * (length - 1) + [float(batch.rewards[row].sum())], max(1 - 2 / length, 0)
        targets = by_definition(rewards, values, lam if value_lam is None else value_lam)
        assert batch.advantages[row, :length].tolist() == pytest.approx(by_definition(rewards, values, lam), abs=1e-4)
        assert batch.returns[row, :length].tolist() == pytest.approx(
            [target + value for target, value in zip(targets, values, strict=True)], abs=1e-4
        )


def test_old_values_taken_from_the_first_update_give_the_weights_of_a_pass_of_their_own():
    """One update of 8 rows takes the shortcut. The plain loop checks the other way, with two updates."""
    from plain_ppo import plain_ppo
    from test_ppo_update import ROWS

    settings = {"optim": "sgd", "learning_rate": 0.1, "max_steps": 2, "per_device_train_batch_size": 8}
    trainer = ppo(trainer=replay(COMPLETIONS), max_tokens_per_pass=12, cliprange_value=0.01, **settings)
    head = torch.nn.Linear(16, 1)
    trainer.critic.head.summary.load_state_dict(head.state_dict())
    trainer.train()
    policy, every, scores = tiny.model(), [range(8)] * 2, tiny.token_sum(COMPLETIONS.values())
    critic, _ = plain_ppo(policy, tiny.model(), head, ROWS, scores, trainer.args, torch.optim.SGD, every, every)
    assert_close(trainer.model.state_dict(), policy.state_dict(), atol=2e-5, rtol=0)
    assert_close(trainer.critic.model.backbone.state_dict(), critic[1].state_dict(), atol=2e-5, rtol=0)


@pytest.mark.parametrize("critic", ["separate", "shared"])
def test_in_warm_up_only_the_critic_moves(critic):
    settings = {"critic_warmup_steps": 2, "weight_decay": 0.1, "lr_scheduler_type": "linear", "kl_target": 1.0}
    trainer = trained(with_random_head(ppo(critic=critic, **settings)))
    assert_close(trainer.model.state_dict(), tiny.model().state_dict(), atol=0, rtol=0)
    assert not trainer.optimizer.state and trainer.lr_scheduler.last_epoch == 0 and trainer.beta == trainer.args.beta
    assert trainer.critic.learner.scheduler.last_epoch == 4 and all(logged(trainer, "value/grad_norm"))


def test_after_warm_up_the_policy_gets_its_whole_schedule_and_a_resume_keeps_the_count():
    settings = {"critic_warmup_steps": 2, "max_steps": 8, "lr_scheduler_type": "linear", "save_strategy": "steps"}
    whole = trained(ppo(save_steps=1, **settings))
    assert logged(whole, "learning_rate")[4:] == pytest.approx([0.01, 0.0075, 0.005, 0.0025])
    assert len(logged(whole, "policy/ratio")) == 4
    for step in (3, 4, 5):
        resumed = trained(ppo(**settings), resume_from_checkpoint=f"out/checkpoint-{step}")
        assert_close(weights(resumed), weights(whole), atol=0, rtol=0)


def test_the_critic_takes_its_own_number_of_epochs_over_a_schedule_of_that_length():
    trainer = trained(ppo(value_num_iterations=3, num_iterations=1, lr_scheduler_type="linear"))
    assert {int(state["step"]) for state in trainer.critic.learner.optimizer.state.values()} == {12}
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {4}
    assert logged(trainer, "value/learning_rate")[-1] == pytest.approx(0.01 * 2 / 12)


@pytest.mark.parametrize(
    "settings",
    [
        {"critic": "none", "critic_warmup_steps": 1},
        {"critic": "shared", "value_num_iterations": 2},
        {"lam": 0.5, "adaptive_lam_alpha": 0.05},
        {"demo_loss_coef": 1.0},
    ],
)
def test_settings_that_would_do_nothing_are_refused(settings):
    with pytest.raises(ValueError, match=list(settings)[-1]):
        ppo(**settings)
