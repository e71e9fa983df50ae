"""Trains each case of `test_distributed.py` and saves the weights. It runs under torchrun, and as one process."""

import os
import sys

import tiny
import torch
from tiny import COMPLETIONS, PROMPTS, replay, trained, weights


def cases(ranks):
    split = {"per_device_train_batch_size": 8 // ranks, "use_cpu": False, "ddp_backend": "gloo" if ranks > 1 else None}
    online = split | {"optim": "sgd", "learning_rate": 0.1, "shuffle_dataset": False, "max_tokens_per_pass": 12}
    online |= {
        "trainer": replay(COMPLETIONS),
        "entropy_coef": 0.1,
        "whiten_rewards": True,
        "kl_target": 0.1,
        "kl_horizon": 8,
    }

    def first_half(prompts, completion_ids, **kwargs):
        return [
            sum(ids) / 50 if prompt in PROMPTS[:4] else None
            for prompt, ids in zip(prompts, completion_ids, strict=True)
        ]

    return {
        "separate": lambda: tiny.ppo(**online),
        "shared": lambda: tiny.ppo(critic="shared", **online),
        "one rank has no tokens": lambda: tiny.ppo(
            reward=first_half, critic="shared", num_iterations=4, max_approx_kl=1e-6, **online
        ),
        "distillation": lambda: tiny.supervised(
            "SFT", trainer={"teacher_model": tiny.model(seed=1)}, critical_tokens=[0], critical_alpha=3.0, **split
        ),
        "dpo": lambda: tiny.supervised("DPO", label_smoothing=0.1, **split),
    }


def results(ranks):
    found = {}
    for name, build in cases(ranks).items():
        trainer = trained(build())
        assert trainer.accelerator.num_processes == ranks
        assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel) == (ranks > 1)
        found[name] = weights(trainer) | (trainer.reward_stats.state_dict() if hasattr(trainer, "reward_stats") else {})
    return found


if __name__ == "__main__":
    torch.save(results(2), f"{sys.argv[1]}/rank{os.environ['RANK']}.pt")
    sampling = {"per_device_train_batch_size": 2, "use_cpu": False, "ddp_backend": "gloo"}
    whole = trained(tiny.ppo(save_strategy="steps", save_steps=3, **sampling))
    resumed = trained(tiny.ppo(**sampling), resume_from_checkpoint="out/checkpoint-3")
    torch.testing.assert_close(weights(resumed), weights(whole), atol=0, rtol=0)
