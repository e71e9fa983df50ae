"""What the parts of a run are built from, without a trainer."""

import tiny
import torch
from accelerate import Accelerator

from trl_ext import PPOConfig
from trl_ext.fast.scoring import add_fast_scoring
from trl_ext.models.engine import Engine
from trl_ext.rl.rollout import Rollout, Sample

# Prompts and completions of uneven lengths. Two share a prompt, and some hold the ids that padding might use.
ROWS = [([7, 8], [9, 10, 0]), ([0, 1, 9, 4], [0]), ([7, 8], [1, 12, 13, 14, 15]), ([20], [21, 0])]


def config(**settings):
    return PPOConfig("out", **{"use_cpu": True, "bf16": False, "per_device_train_batch_size": 4} | settings)


def engine():
    return Engine(Accelerator(cpu=True, mixed_precision="no"))


def policy(temperature=1.0):
    add_fast_scoring(model := tiny.model(), temperature, ("log_probs", "entropy"))
    return model


def rollout(multiple_of=1):
    return Rollout.of([Sample(*row, rewards=[]) for row in ROWS], multiple_of=multiple_of)


def unpadded(batch):
    sides = (batch.prompt_ids, batch.prompt_mask), (batch.completion_ids, batch.completion_mask)
    return [tuple(ids[row][mask[row] == 1].tolist() for ids, mask in sides) for row in range(len(batch))]


def plain(batch):
    return {name: torch.as_tensor(x).tolist() for name, x in vars(batch).items() if x is not None}
