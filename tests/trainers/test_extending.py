"""What people add to a trainer: subclasses, callbacks, sources, optimisers and metrics of their own."""

from dataclasses import replace

import pytest
import tiny
import torch
from tiny import COMPLETIONS, PROMPTS, logged, ppo, replay, trained, weights
from torch.testing import assert_close
from transformers import TrainerCallback

from trl_ext import GRPOTrainer, PPOConfig
from trl_ext.rl.rollout import Reward, Sample
from trl_ext.rl.sources import Source


def test_an_override_that_would_never_be_called_is_refused():
    with pytest.raises(TypeError, match=r"_compute_loss.*Override `make_rollout` or `loss`"):
        type("Mine", (GRPOTrainer,), {"_compute_loss": lambda self, model, inputs: 0})


def test_a_source_of_ones_own_trains_as_the_same_completions_would():
    class Stored(Source):
        def sample(self, rows, index):
            pairs = [(tiny.tokenizer().encode(row["prompt"]), COMPLETIONS[row["prompt"]]) for row in rows]
            return [Sample(prompt, ids, [Reward(tiny.token_sum([ids])[0])]) for prompt, ids in pairs]

    trainer = ppo()
    trainer.source = Stored()
    assert_close(weights(trained(trainer)), weights(trained(ppo(trainer=replay(COMPLETIONS)))), atol=0, rtol=0)


@pytest.mark.parametrize(("settings", "passes"), [({}, 0), ({"generation_batch_size": 8}, 1), ({"beta": 0.1}, 4)])
def test_log_probs_are_worked_out_ahead_only_where_they_are_needed(settings, passes):
    """Two rollouts, or one of two updates an epoch. A KL takes a pass of the policy and of the reference for each."""
    trainer, calls = ppo(critic="none", **{"beta": 0.0} | settings), []
    logps = trainer.scorer.logps
    trainer.scorer.logps = lambda *args: calls.append(1) or logps(*args)
    assert len(logged(trained(trainer), "policy/approx_kl")) == 4 and len(calls) == passes


def test_log_probs_from_the_first_update_equal_those_of_a_pass_of_their_own():
    settings = {"optim": "sgd", "gradient_accumulation_steps": 2, "max_tokens_per_pass": 12, "num_iterations": 4}
    waited, ahead = (trained(ppo(beta=beta, **settings)) for beta in (0.0, 1e-30))
    assert_close(weights(waited), weights(ahead), atol=1e-6, rtol=0)
    assert logged(waited, "policy/approx_kl") == pytest.approx(logged(ahead, "policy/approx_kl"), rel=1e-2)
    assert min(logged(waited, "policy/approx_kl")[1:]) > 0


def test_a_given_schedule_keeps_its_momentum_too_while_the_critic_warms_up():
    class Watch(TrainerCallback):
        def on_pre_optimizer_step(self, *args, **kwargs):
            seen.append(optimizer.param_groups[0]["betas"][0])

    model, seen = tiny.model(), []
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=10, max_momentum=0.95)
    trained(ppo(model, trainer={"optimizers": (optimizer, schedule), "callbacks": [Watch()]}, critic_warmup_steps=1))
    assert seen[:3] == [0.95] * 3 and seen[3] < 0.95


def test_an_optimiser_with_modes_is_training_whenever_a_rollout_is_made():
    class WithModes(torch.optim.SGD):
        is_training = False

        def train(self):
            self.is_training = True

        def eval(self):
            self.is_training = False

    def reward(**kwargs):
        modes.append((model.training, optimizer.is_training))
        return tiny.token_sum(**kwargs)

    model, modes = tiny.model(), []
    optimizer = WithModes(model.parameters(), 0.1)
    arguments = {"optimizers": (optimizer, None), "eval_dataset": tiny.dataset()}
    trained(ppo(model, reward, trainer=arguments, eval_strategy="steps", eval_steps=2))
    assert modes == [(True, True), (False, False)] * 2


def test_the_open_loop_starts_without_the_users_gradients_and_lets_callbacks_change_settings():
    class Change(TrainerCallback):
        def on_step_end(self, args, *rest, **kwargs):
            args.vf_coef = 0.5

    def stepped(has_gradients):
        trainer = ppo(trainer={"callbacks": [Change()]})
        for weight in trainer.model.parameters() if has_gradients else ():
            weight.grad = torch.ones_like(weight)
        trainer.step(PROMPTS[:4], [COMPLETIONS[prompt] for prompt in PROMPTS[:4]], [0, 1, 2, 3])
        assert trainer.args.vf_coef == 0.5
        return weights(trainer)

    assert_close(stepped(True), stepped(False), atol=0, rtol=0)


def test_a_reward_may_log_under_any_name_and_a_step_may_come_before_train():
    def reward(log_metric, **kwargs):
        log_metric("completions/has_answer", 0.25)
        return tiny.token_sum(**kwargs)

    trainer = ppo(reward=reward, log_completions=True)
    trainer.step(["a b"], ["c"], [1.0])
    assert logged(trained(trainer), "completions/has_answer") == [0.25, 0.25]


@pytest.mark.parametrize(
    ("settings", "rows", "micro_batches"),
    [
        ({"per_device_train_batch_size": 3}, 3, 1),
        ({"per_device_train_batch_size": 1, "generation_batch_size": 1}, 1, 1),
        ({"per_device_train_batch_size": 1, "steps_per_generation": 3}, 3, 3),
        ({"generation_batch_size": 32, "ray_producers": 2}, 32, 4),
    ],
)
def test_ppo_takes_rollouts_of_any_size_without_groups(settings, rows, micro_batches):
    args = PPOConfig("out", **settings)
    assert (args.num_generations, args.generation_batch_size, args.steps_per_generation) == (1, rows, micro_batches)
    with pytest.raises(ValueError, match=r"\(5\) must be divisible"):
        replace(args, per_device_train_batch_size=4, generation_batch_size=5, steps_per_generation=None)
