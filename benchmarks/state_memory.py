"""The bytes of weights, gradients and optimiser states that a rank holds, against the formula in docs/scaling.md.

    accelerate launch --config_file examples/accelerate_configs/fsdp2.yaml --num_processes 2 \
        benchmarks/state_memory.py separate    # or shared

It counts every live tensor at the moment before each optimiser step, so activations are left out. On a CPU it uses the
tests' way of giving accelerate's engines two ranks.
"""

import gc
import os
import sys
import tempfile
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor
from transformers import training_args

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import tiny
import two_ranks

SIZES = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 8, "head_dim": 64}


def live_bytes():
    gc.collect()
    tensors = [x for x in gc.get_objects() if issubclass(type(x), torch.Tensor)]
    tensors += [x.grad for x in tensors if x.is_leaf and x.grad is not None]
    storages = [(x.to_local() if isinstance(x, DTensor) else x).untyped_storage() for x in tensors if not x.is_meta]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def measure(critic):
    peaks = [0]
    with tempfile.TemporaryDirectory() as folder:
        settings = {"critic": critic, "use_cpu": False, "bf16": True, "output_dir": folder, "num_iterations": 1}
        trainer = tiny.ppo(tiny.model(**SIZES), max_steps=2, learning_rate=1e-5, logging_steps=1, **settings)

        parameters, accepts = trainer.model.num_parameters(), trainer.pacing.accepts_update
        trainer.pacing.accepts_update = lambda: peaks.append(live_bytes()) or accepts()
        trainer.train()
    first_kl = tiny.logged(trainer, "objective/kl")[0]
    found = f"{max(peaks) / parameters:.1f} bytes a parameter, first KL {first_kl:.4f}"
    trainer.accelerator.print(f"{trainer.accelerator.mixed_precision}, critic={critic}: {found}")


if __name__ == "__main__":
    is_sharded = os.environ.get("ACCELERATE_USE_FSDP") or os.environ.get("ACCELERATE_USE_DEEPSPEED")
    if is_sharded and not torch.accelerator.is_available():
        two_ranks.use_cpus_as_gpus()
        training_args.is_torch_bf16_gpu_available = lambda: True
    measure(sys.argv[-1])
