"""Run one side of one workload, and print its figures as a line of JSON. `run.py` starts this."""

import json
import os
import sys
import tempfile
import time

from workloads import WORKLOADS


def plain_flop(workload, side, model, figures):
    """The matrix work of an iteration done plainly: each row's tokens without padding, and the head on completions."""
    if workload.timed != "train" or workload.lora or workload.avx2 or workload.teacher:
        return 0
    head = model.get_output_embeddings().weight.numel()
    body = model.num_parameters(exclude_embeddings=True)
    trained = 3 * (1 if workload.method in ("sft", "dpo") else workload.epochs)
    # Forward passes of the policy or the reference: to sample, for the old log-probs, and for the KL.
    passes = trained + {"ppo": 3, "grpo": 1 + bool(workload.beta), "dpo": 1, "sft": 0}[workload.method]
    has_critic = workload.method == "ppo" and (side == "peer" or workload.critic == "separate")
    tokens = figures["prompt_tokens"] + figures["completion_tokens"]
    return 2 * ((passes + has_critic * (trained + 1)) * body * tokens + passes * head * figures["completion_tokens"])


def main(name, side, options="{}"):
    started = time.perf_counter()  # imports are part of the start-up
    import online
    import torch
    from meter import Meter

    workload, meter = WORKLOADS[name], Meter()
    with tempfile.TemporaryDirectory() as folder:
        common = {"output_dir": folder, "learning_rate": 1e-6, "save_strategy": "no", "disable_tqdm": True}
        common |= json.loads(options)
        if side == "peer":
            # Its best settings. Ours keeps the defaults that a user gets.
            common |= {"use_cpu": not torch.cuda.is_available(), "activation_checkpointing": False}
            common["bf16"] = os.environ["ACCELERATE_MIXED_PRECISION"] == "bf16"
        if (workload.method, side) == ("ppo", "peer"):
            trainer = online.old_ppo(workload, common, meter)
        elif workload.method in ("ppo", "grpo"):
            trainer = online.grpo_family(workload, side, common, meter)
        else:
            import supervised

            trainer = supervised.trainer(workload, side, common, meter)

        if workload.timed == "train":
            trainer.add_callback(meter)
            trainer.train()
        else:
            if workload.timed == "save":  # people save trained weights, which are no longer mapped from their file
                trainer.train()
            meter.mark()
            for _ in range(workload.iterations + 1):
                trainer.evaluate() if workload.timed == "evaluate" else trainer.save_model()
                meter.mark()
    figures = meter.report(started)
    print(
        json.dumps(
            figures | {"flop": plain_flop(workload, side, getattr(trainer, "policy_model", trainer.model), figures)}
        )
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
