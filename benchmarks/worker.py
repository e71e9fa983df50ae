"""Run one side of one workload, and print its figures as a line of JSON. `run.py` starts this."""

import json
import os
import sys
import tempfile
import time
from dataclasses import replace

STARTED = time.perf_counter()


def main(name, side, changes="{}", options="{}"):
    import online
    import torch
    from meter import Meter
    from workloads import WORKLOADS

    workload, meter = replace(WORKLOADS[name], **json.loads(changes)), Meter()
    with tempfile.TemporaryDirectory() as folder:
        common = {"output_dir": folder, "learning_rate": 1e-6, "save_strategy": "no", "disable_tqdm": True}
        common |= json.loads(options)
        if side == "peer":
            # Its best settings. Ours keeps the defaults that a user gets.
            common |= {
                "use_cpu": not torch.cuda.is_available(),
                "activation_checkpointing": False,
            }
            common["bf16"] = os.environ["ACCELERATE_MIXED_PRECISION"] == "bf16"
        if (workload.method, side) == ("ppo", "peer"):
            trainer = online.old_ppo(workload, common, meter)
        else:
            trainer = online.grpo_family(workload, side, common, meter)

        if workload.timed == "train":
            trainer.add_callback(meter)
            trainer.train()
        else:
            meter.mark()
            for _ in range(workload.iterations + 1):
                trainer.evaluate() if workload.timed == "evaluate" else trainer.save_model()
                meter.mark()
    print(json.dumps(meter.report(STARTED)))


if __name__ == "__main__":
    main(*sys.argv[1:])
