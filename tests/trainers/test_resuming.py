"""Errors save the last whole step, and a resume takes a changed setting or refuses it."""

import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file
from test_faults import STORED, At, checkpoints
from tiny import ANSWERS, COMPLETIONS, PROMPTS, logged, ppo, replay, supervised, trained, weights
from torch.testing import assert_close

EVERY_STEP = {"save_strategy": "steps", "save_steps": 1}
BUILDS = {
    "PPO": lambda **settings: ppo(**{"critic": "none"} | settings),
    "GRPO": lambda **settings: ppo(kind="GRPO", num_generations=2, **settings),
    "SFT": lambda **settings: supervised("SFT", **{"max_steps": 4, "per_device_train_batch_size": 4} | settings),
    "DPO": lambda **settings: supervised("DPO", **{"max_steps": 4, "per_device_train_batch_size": 4} | settings),
}


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("step", [2, 4])  # inside an epoch of the data, and between two
def test_a_reward_that_raises_saves_the_last_whole_step(step, is_async):
    def fragile(trainer_state, completion_ids, **kwargs):
        return [1 / (trainer_state.global_step != step) * score for score in tiny.token_sum(completion_ids)]

    async def fragile_async(**kwargs):
        return fragile(**kwargs)

    settings = {"max_steps": 6, "kl_target": 0.1, "kl_horizon": 8}
    with pytest.raises(ZeroDivisionError):
        ppo(reward=fragile_async if is_async else fragile, **settings).train()
    assert checkpoints() == [f"checkpoint-{step}"]
    resumed = trained(ppo(**settings), resume_from_checkpoint=True)
    assert_close(weights(resumed), weights(trained(ppo(**settings))), atol=0, rtol=0)


def poison(trainer, weight, step):
    weight.register_hook(lambda grad: grad * torch.nan if trainer.state.global_step == step else grad)
    return trainer


@pytest.mark.parametrize("kind", BUILDS)
@pytest.mark.parametrize("max_grad_norm", [0, 1])
def test_a_nan_gradient_stops_the_run_before_it_reaches_the_weights(kind, max_grad_norm):
    settings = {"max_grad_norm": max_grad_norm, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}
    trainer = BUILDS[kind](**settings)
    with pytest.raises(FloatingPointError, match="gradient in step 3 is NaN"):
        poison(trainer, trainer.model.model.norm.weight, 2).train()
    assert checkpoints() == ["checkpoint-2"]
    resumed = trained(BUILDS[kind](**settings), resume_from_checkpoint=True)
    assert_close(weights(resumed), weights(trained(BUILDS[kind](**settings))), atol=0, rtol=0)


@pytest.mark.parametrize("critic", ["separate", "shared"])
def test_so_does_one_of_the_critic(critic):
    trainer = ppo(critic=critic)
    with pytest.raises(FloatingPointError, match="critic's gradient"):
        poison(trainer, trainer.critic.head.summary.weight, 2).train()
    resumed = trained(ppo(critic=critic), resume_from_checkpoint="out/checkpoint-2")
    assert_close(weights(resumed), weights(trained(ppo(critic=critic))), atol=0, rtol=0)


def test_an_error_while_the_weights_move_saves_nothing():
    trainer = ppo()
    trainer.add_callback(At(lambda: trainer.optimizer.optimizer.register_step_post_hook(lambda *_: 1 / 0), 2))
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert checkpoints() == []


def test_closing_the_terminal_saves_a_checkpoint():
    program = (
        "import fcntl, signal, termios, tiny\n"
        "signal.signal(signal.SIGHUP, signal.SIG_DFL); fcntl.ioctl(0, termios.TIOCSCTTY, 0)\n"
        "tiny.ppo(max_steps=10**6, disable_tqdm=False).train()"
    )
    window, terminal = pty.openpty()
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    with subprocess.Popen([sys.executable, "-c", program], env=environment, start_new_session=True, **streams) as run:
        os.close(terminal)
        shown = b""
        while b"score" not in shown:
            shown += os.read(window, 4096)
        os.close(window)
        assert run.wait(60) == 128 + signal.SIGHUP
    assert len(list(Path("out").glob("checkpoint-*/trl_ext_checkpoint.json"))) == 1


@pytest.mark.parametrize("kind", BUILDS)
def test_a_new_learning_rate_and_schedule_take_effect(kind):
    trained(BUILDS[kind](max_steps=2, lr_scheduler_type="linear", optim="adamw_torch", **EVERY_STEP))
    changes = {"learning_rate": 0.5, "weight_decay": 0.25, "adam_beta1": 0.5, "max_steps": 5, "save_steps": 4}
    resumed = BUILDS[kind](lr_scheduler_type="linear", optim="adamw_torch", **EVERY_STEP | changes)
    resumed.train(resume_from_checkpoint=True)
    assert logged(resumed, "learning_rate")[2:] == pytest.approx([0.3, 0.2, 0.1])
    group = resumed.optimizer.param_groups[0]
    assert (group["weight_decay"], group["betas"][0]) == (0.25, 0.5)
    assert "checkpoint-3" not in checkpoints()


def test_so_does_the_critics_and_one_set_on_a_trainer_that_has_run():
    trainer = trained(ppo(max_steps=2, **EVERY_STEP))
    trainer.args.max_steps, trainer.args.learning_rate, trainer.args.value_learning_rate = 4, 0.25, 0.125
    trainer.train(resume_from_checkpoint=True)
    assert logged(trainer, "learning_rate")[2:] == [0.25, 0.25]
    assert logged(trainer, "value/learning_rate")[-1] == 0.125


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("PPO", {"per_device_train_batch_size": 2}),
        ("PPO", {"gradient_accumulation_steps": 2}),
        ("PPO", {"generation_batch_size": 8}),
        ("PPO", {"num_iterations": 3}),
        ("PPO", {"temperature": 0.5}),
        ("PPO", {"optim": "sgd"}),
        ("GRPO", {"seed": 1}),
        ("SFT", {"per_device_train_batch_size": 2}),
        ("DPO", {"gradient_accumulation_steps": 2}),
    ],
)
def test_a_change_that_cannot_take_effect_is_refused_by_name(kind, change):
    trained(BUILDS[kind](max_steps=1, **EVERY_STEP))
    with pytest.raises(ValueError, match=f"Cannot resume .*`{next(iter(change))}`"):
        BUILDS[kind](**change).train(resume_from_checkpoint=True)


@pytest.mark.parametrize("step", [1, 2])
def test_the_same_update_in_smaller_micro_batches_goes_on_through_the_data(step):
    def run(resume=None, **settings):
        def reward(prompts, **kwargs):
            seen.append(sorted(prompts))
            return tiny.token_sum(**kwargs)

        seen, plain = [], {"optim": "sgd", "max_steps": 8}
        trainer = ppo(reward=reward, trainer=replay(COMPLETIONS), **plain | settings)
        return weights(trained(trainer, resume_from_checkpoint=resume)), seen

    whole, prompts = run(**EVERY_STEP)
    resumed, rest = run(f"out/checkpoint-{step}", per_device_train_batch_size=2, gradient_accumulation_steps=2)
    assert rest == prompts[1:]
    assert_close(resumed, whole, atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", ["PPO", "SFT"])
def test_a_finished_run_takes_no_step_when_resumed(kind):
    whole = trained(BUILDS[kind](max_steps=3, **EVERY_STEP))
    assert_close(weights(trained(BUILDS[kind](max_steps=3), resume_from_checkpoint=True)), weights(whole))


def test_a_checkpoint_of_release_0_3_0_resumes_to_that_releases_weights():
    def resumed(**changes):
        trainer = ppo(trainer=replay(COMPLETIONS), kl_target=0.1, kl_horizon=8, whiten_advantages=True, **changes)
        return trained(trainer, resume_from_checkpoint=STORED / "0.3.0/checkpoint-1")

    assert_close(weights(resumed()), load_file(STORED / "0.3.0/final.safetensors"), atol=1e-3, rtol=0)
    with pytest.raises(ValueError, match="`num_iterations` was 2 and is now 3"):
        resumed(num_iterations=3)


def test_a_checkpoint_of_release_0_4_0_resumes_to_that_releases_weights():
    # The stored rollout has two samples and two demonstrations. The next is all demonstrations: nothing is sampled.
    data = tiny.dataset(completion=[None, ANSWERS[1], None, *ANSWERS[3:]])
    demonstrations = {"demo_ratio": 1.0, "demo_advantage": 1.5, "demo_loss_coef": 0.5, "max_completion_length": 8}
    batches = {"shuffle_dataset": False, "per_device_train_batch_size": 2, "generation_batch_size": 4, "max_steps": 6}
    trainer = ppo(data=data, critic="shared", **demonstrations | batches)
    trained(trainer, resume_from_checkpoint=STORED / "0.4.0/checkpoint-1").save_model()
    saved = load_file("out/model.safetensors") | load_file("out/critic/value_head.safetensors")
    assert_close(saved, load_file(STORED / "0.4.0/final.safetensors"), atol=1e-3, rtol=0)


def test_step_goes_on_from_train():
    trainer = trained(
        ppo(max_steps=-1, num_train_epochs=1, lr_scheduler_type="linear", disable_tqdm=False, **EVERY_STEP)
    )
    first, before = Path("out/checkpoint-2/model.safetensors").read_bytes(), weights(trainer)
    for _ in range(2):
        trainer.step(PROMPTS[:4], [[7], [8], [9], [10]], [0, 1, 2, 3])
        trainer.finish()
    assert trainer.state.global_step == 8 and checkpoints()[-2:] == ["checkpoint-6", "checkpoint-8"]
    assert Path("out/checkpoint-2/model.safetensors").read_bytes() == first
    assert logged(trainer, "learning_rate")[-1] == pytest.approx(1e-2) == logged(trainer, "value/learning_rate")[-1]
    assert not torch.equal(weights(trainer)["policy.lm_head.weight"], before["policy.lm_head.weight"])
    assert len(Path("out/_report/log.jsonl").read_text().splitlines()) == 1 + len(trainer.state.log_history)
    with pytest.raises(ValueError, match="has taken its 4 steps"):
        trained(ppo()).step(PROMPTS[:1], [[7]], [1])
