"""What goes wrong around a run: signals, failing rewards, full disks, damage, leaks and old checkpoints."""

import gc
import os
import resource
import signal
import tracemalloc
from pathlib import Path

import pytest
import tiny
import torch
from peft import LoraConfig
from safetensors.torch import load_file
from tiny import COMPLETIONS, ppo, replay, supervised, trained, weights
from torch.testing import assert_close
from transformers import TrainerCallback

STORED = Path(__file__).parents[1] / "stored"


class At(TrainerCallback):
    def __init__(self, action, *steps):
        self.action, self.steps = action, steps

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step in self.steps:
            self.action()


def checkpoints():
    return sorted(path.name for path in Path("out").iterdir() if path.name.startswith(("checkpoint", "_saving")))


@pytest.mark.parametrize(("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
@pytest.mark.parametrize("build", [ppo, lambda **kwargs: supervised("SFT", max_steps=4, **kwargs)], ids=["PPO", "SFT"])
def test_a_signal_leaves_a_checkpoint_that_resumes(number, raised, build):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a test runner in the background ignores it
    handler = signal.getsignal(number)
    with pytest.raises(raised):
        build(trainer={"callbacks": [At(lambda: os.kill(os.getpid(), number), 2)]}).train()
    assert checkpoints() == ["checkpoint-3"] and signal.getsignal(number) == handler
    assert_close(weights(trained(build(), resume_from_checkpoint=True)), weights(trained(build())), atol=0, rtol=0)


def test_a_write_that_fails_leaves_the_last_checkpoint_whole_and_nothing_else():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    no_room = At(lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1])), 1)
    try:
        with pytest.raises((OSError, RuntimeError)):
            ppo(
                trainer={"callbacks": [no_room]},
                save_strategy="steps",
                save_steps=1,
                save_total_limit=1,
                logging_steps=9,
            ).train()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert checkpoints() == ["checkpoint-1"]
    assert_close(weights(trained(ppo(), resume_from_checkpoint=True)), weights(trained(ppo())), atol=0, rtol=0)


def test_changed_bytes_and_another_base_model_are_refused():
    def build(seed):
        return ppo(tiny.model(seed=seed), trainer={"peft_config": LoraConfig()}, save_strategy="steps", save_steps=2)

    build(0).train()
    with pytest.raises(ValueError, match="checkpoint-4 is from another run: its base model"):
        build(1).train(resume_from_checkpoint=True)
    file = Path("out/checkpoint-4/adapter_model.safetensors")
    file.write_bytes(file.read_bytes()[:-4] + bytes(4))
    with pytest.raises(ValueError, match=r"checkpoint-4 is damaged: adapter_model\.safetensors has changed"):
        build(0).train(resume_from_checkpoint=True)


def test_a_checkpoint_of_release_0_1_0_resumes_to_that_releases_weights():
    then = {"lam": 0.95, "whiten_advantages": True, "optim": "adamw_torch_fused"}
    trainer = ppo(trainer=replay(COMPLETIONS), kl_target=0.1, kl_horizon=8, **then)
    trainer.train(resume_from_checkpoint=STORED / "0.1.0/checkpoint-1")
    assert trainer.minibatches.rollouts == 2
    assert_close(weights(trainer), load_file(STORED / "0.1.0/final.safetensors"), atol=1e-3, rtol=0)


def test_memory_stays_flat_over_500_iterations():
    sizes = []

    def measure():
        gc.collect()
        tensors = [x for x in gc.get_objects() if type(x) is torch.Tensor]
        sizes.append((len(tensors), tracemalloc.get_traced_memory()[0]))

    watchers = [At(measure, 20, 499), At(tracemalloc.start, 470)]
    settings = {"max_steps": 500, "num_iterations": 1, "logging_steps": 10, "max_completion_length": 2}
    try:
        ppo(tiny.model(num_hidden_layers=1), trainer={"callbacks": watchers}, **settings).train()
    finally:
        tracemalloc.stop()
    assert sizes[1][0] <= sizes[0][0] + 10 and sizes[1][1] < 1e6
