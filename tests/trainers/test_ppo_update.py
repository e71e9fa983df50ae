"""Whole updates against the plain loop, and against each other."""

import copy
from functools import partial

import pytest
import tiny
import torch
from plain_ppo import plain_ppo
from tiny import COMPLETIONS, PROMPTS, logged, ppo, replay, trained, weights
from torch.testing import assert_close

from trl_ext.rl.rollout import Rollout

ROWS = [(tiny.tokenizer()(prompt).input_ids, COMPLETIONS[prompt]) for prompt in PROMPTS]
EVERYTHING = {
    "missing_eos_penalty": 0.7,
    "reward_clip": 1.2,
    "whiten_rewards": True,
    "kl_estimator": "k3",
    "gamma": 0.9,
    "entropy_coef": 0.05,
    "epsilon": 0.05,
    "epsilon_high": 0.1,
    "temperature": 0.8,
    "max_grad_norm": 0.3,
}
CRITIC = {"lam": 0.8, "bootstrap_truncated": True, "cliprange_value": 0.05, "vf_coef": 0.7, "value_learning_rate": 0.05}


def record_orders(monkeypatch):
    """A list that receives the order of the rows, as indices into `ROWS`, after every shuffle."""
    orders, shuffled = [], Rollout.shuffled

    def spy(*args, **kwargs):
        batch = shuffled(*args, **kwargs)
        prompts = [ids[mask.bool()].tolist() for ids, mask in zip(batch.prompt_ids, batch.prompt_mask, strict=True)]
        orders.append([[prompt for prompt, _ in ROWS].index(prompt) for prompt in prompts])
        return batch

    monkeypatch.setattr(Rollout, "shuffled", spy)
    return orders


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", {"optim": "adamw_torch_fused", "learning_rate": 1e-3, "adam_epsilon": 1e-4, "lam": 0.95}),
        ("gpt2", EVERYTHING | CRITIC | {"whiten_advantages": True}),
        ("opt", EVERYTHING | CRITIC | {"critic": "shared"}),
        (
            "gemma2",
            EVERYTHING | CRITIC | {"critic": "shared", "kl_placement": "loss", "activation_checkpointing": True},
        ),
        ("qwen3", EVERYTHING | {"critic": "none", "kl_estimator": "k2", "reward_normalization": "batch"}),
        ("llama", {"kl_placement": "loss", "reward_normalization": "none", "whiten_advantages": False}),
    ],
)
def test_two_epochs_of_two_minibatches_equal_the_plain_loop(architecture, settings, monkeypatch):
    orders = record_orders(monkeypatch)
    batches = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "generation_batch_size": 8}
    trainer = ppo(
        tiny.model(architecture),
        trainer=replay(COMPLETIONS) | {"ref_model": tiny.model(architecture, seed=1)},
        **{"optim": "sgd", "learning_rate": 0.1, "max_tokens_per_pass": 12} | batches | settings,
    )
    head = torch.nn.Linear(16, 1)
    if trainer.args.critic != "none":
        trainer.critic.head.summary.load_state_dict(head.state_dict())
    trainer.train()

    args, policy = trainer.args, tiny.model(architecture)
    halves = [half for order in orders for half in (order[:4], order[4:])]
    assert len(halves) == (8 if args.critic == "separate" else 4)
    assert sorted(halves[-4]) != sorted(halves[-2]), "each epoch is shuffled anew"
    optimizer = torch.optim.SGD if args.optim == "sgd" else partial(torch.optim.AdamW, eps=1e-4, weight_decay=0)
    scores, reference = tiny.token_sum(COMPLETIONS.values()), tiny.model(architecture, seed=1)
    critic, logs = plain_ppo(policy, reference, head, ROWS, scores, args, optimizer, halves[-4:], halves[:4])

    assert_close(trainer.model.state_dict(), policy.state_dict(), atol=2e-5, rtol=0)
    for key in ("objective/scores", "objective/kl", "loss/policy"):
        assert logged(trainer, key) == pytest.approx(logs[key], abs=1e-4), key
    if args.critic != "none":
        assert_close(trainer.critic.head.summary.state_dict(), head.state_dict(), atol=2e-5, rtol=0)
        assert torch.tensor(logged(trainer, "loss/value")).mean() == pytest.approx(
            sum(logs["loss/value"]) / 4, rel=1e-4
        )
    if args.critic == "separate":
        assert_close(trainer.critic.model.backbone.state_dict(), critic[1].state_dict(), atol=2e-5, rtol=0)


def replayed(tokenizer=None, **settings):
    defaults = {"optim": "sgd", "learning_rate": 0.1, "per_device_train_batch_size": 8, "entropy_coef": 0.05}
    trainer = replay(COMPLETIONS) | {"processing_class": tokenizer or tiny.tokenizer()}
    return trained(ppo(tiny.model("gpt2"), trainer=trainer, **defaults | settings))


@pytest.mark.parametrize("critic", ["separate", "shared"])
@pytest.mark.parametrize(
    "change",
    [
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8},
        {"max_tokens_per_pass": 1},
        {"pad_to_multiple_of": 16},
        {"tokenizer": tiny.tokenizer(pad="<eos>")},
        {"activation_checkpointing": True},
    ],
    ids=lambda change: next(iter(change)),
)
def test_batch_splits_and_padding_change_no_weight_and_no_metric(critic, change):
    expected, trainer = replayed(critic=critic), replayed(critic=critic, **copy.deepcopy(change))
    assert_close(weights(trainer), weights(expected), atol=2e-5, rtol=0)
    for key in (
        "objective/kl",
        "objective/scores",
        "loss/policy",
        "loss/value",
        "policy/approx_kl",
        "value/explained_variance",
    ):
        assert logged(trainer, key) == pytest.approx(logged(expected, key), abs=1e-4), key


@pytest.mark.parametrize("loss_type", ["grpo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo"])
def test_the_token_budget_leaves_trls_other_losses_unchanged(loss_type):
    whole, split = (replayed(loss_type=loss_type, entropy_coef=0.0, max_tokens_per_pass=size) for size in (1000, 10))
    assert_close(weights(split), weights(whole), atol=2e-5, rtol=0)


def test_two_epochs_of_two_minibatches_make_four_optimiser_steps():
    trainer = trained(ppo(max_steps=-1, num_train_epochs=1, generation_batch_size=8))
    assert trainer.state.global_step == 4 and trainer.reward_stats.count == 8
    for optimizer in (trainer.optimizer, trainer.critic.learner.optimizer):
        assert {int(state["step"]) for state in optimizer.state.values()} == {4}


@pytest.mark.parametrize("critic", ["shared", "separate"])
def test_an_update_past_the_ratio_threshold_moves_no_weight(critic):
    trainer = ppo(critic=critic, ratio_threshold=0.5, weight_decay=0.1)
    before = weights(trainer)
    after = weights(trained(trainer))
    assert logged(trainer, "policy/skipped_updates") == [1] * 4
    guarded = [name for name in before if critic == "shared" or name.startswith("policy")]
    assert all(torch.equal(before[name], after[name]) for name in guarded)


def test_max_approx_kl_ends_a_rollouts_epochs_and_the_next_rollout_starts_afresh():
    trainer = trained(ppo(critic="shared", num_iterations=3, max_steps=6, max_approx_kl=1e-6))
    assert logged(trainer, "policy/skipped_updates") == [0, 1, 1, 0, 1, 1]
    assert len(logged(trainer, "policy/approx_kl")) == 4, "the third epoch is not even computed"
    assert_close(
        weights(trainer), weights(trained(ppo(critic="shared", num_iterations=3, max_steps=4, max_approx_kl=1e-6)))
    )


@pytest.mark.parametrize(("target", "factor"), [(1e-3, 1.1), (1e3, 0.9)])
def test_beta_adapts_towards_the_kl_target(target, factor):
    options = {"ref_model": tiny.model(seed=1)}
    trainer = trained(ppo(trainer=options, beta=0.1, kl_estimator="k3", kl_target=target, kl_horizon=8))
    assert logged(trainer, "objective/beta") == pytest.approx([0.1, 0.1 * factor])


def test_without_a_critic_the_normalised_score_is_the_advantage():
    trainer = ppo(
        trainer=replay(COMPLETIONS), critic="none", beta=0.0, per_device_train_batch_size=8, shuffle_dataset=False
    )
    seen = tiny.rollouts(trainer)
    trainer.train()
    scores = torch.tensor(tiny.token_sum(COMPLETIONS.values()))
    expected = (scores - scores.mean()) / scores.std(correction=0)
    assert_close(seen[0].advantages, expected[:, None] * seen[0].completion_mask)


def test_the_router_loss_reaches_the_routers():
    def router(coefficient):
        trainer = trained(
            ppo(
                tiny.model("mixtral"),
                lambda prompts, **_: [0.0] * len(prompts),
                beta=0.0,
                router_aux_loss_coef=coefficient,
            )
        )
        return trainer.model.model.layers[0].mlp.gate.weight

    start = tiny.model("mixtral").model.layers[0].mlp.gate.weight
    assert torch.equal(router(0.0), start) and not torch.equal(router(1.0), start)


@pytest.mark.parametrize("critic", ["separate", "shared", "none"])
def test_ppo_learns_to_say_a_word(critic):
    def says_a(completions, **kwargs):
        return [completion.split().count("a") / 6 for completion in completions]

    trainer = trained(
        ppo(reward=says_a, critic=critic, max_steps=40, per_device_train_batch_size=32, num_generations=4, beta=0.01)
    )
    scores = logged(trainer, "objective/scores")
    assert scores[0] < 0.15 and scores[-1] > 0.7


def test_adaptive_entropy_moves_once_an_update_however_many_passes_it_takes():
    settings = {
        "use_adaptive_entropy": True,
        "entropy_target": 9.0,
        "entropy_coef_delta": 0.01,
        "max_tokens_per_pass": 1,
    }
    assert logged(trained(ppo(**settings)), "entropy_coef") == pytest.approx([0.01, 0.02, 0.03, 0.04])
