"""Throughput with Ray's producers against synchronous training, when the reward waits as long as an update takes.

    python benchmarks/ray_overlap.py [EPOCHS MAX_STALENESS]

PPO on distilgpt2 with a separate critic, 32 prompts and up to 16 new tokens. Run nothing else meanwhile.
"""

import sys
import tempfile
import time
from statistics import mean

from datasets import Dataset
from meter import Meter
from tasks import HERE
from workloads import GPT

from trl_ext import PPOConfig, PPOTrainer

PROMPTS = (HERE.parent / "trl_ext/cli/data/review_openings.txt").read_text().splitlines()
EPOCHS, STALENESS = map(int, sys.argv[1:] or (4, 2))
WARM_UP = 2


def run(wait, rollouts, **settings):
    """Seconds for a rollout, and the mean of each metric, after the warm-up."""

    def reward(completion_ids, **kwargs):
        time.sleep(wait)
        return [sum(ids) % 10 / 10 for ids in completion_ids]

    meter = Meter(EPOCHS)
    with tempfile.TemporaryDirectory() as folder:
        settings |= {"max_steps": (WARM_UP + rollouts) * EPOCHS, "num_iterations": EPOCHS, "logging_steps": EPOCHS}
        args = PPOConfig(
            folder, max_completion_length=16, per_device_train_batch_size=32, save_strategy="no", **settings
        )
        trainer = PPOTrainer(GPT, reward, args, Dataset.from_dict({"prompt": PROMPTS}), callbacks=[meter])
        trainer.train()
    log = trainer.state.log_history[WARM_UP:-1]
    metrics = {key: mean(entry[key] for entry in log) for key in log[0] if key.startswith(("time/", "ray/"))}
    # In the last rollouts the producers have no more to do, which would flatter them.
    timed = rollouts - settings.get("max_staleness", 0)
    return (meter.marks[WARM_UP + timed] - meter.marks[WARM_UP]) / timed, metrics


if __name__ == "__main__":
    seconds, phases = run(0, 2)
    update = seconds - EPOCHS * phases["time/sampling"]
    local, _ = run(update, 2)
    remote, metrics = run(update, 9, ray_producers=2, max_staleness=STALENESS)
    print(f"\nupdate {update:.2f} s; a rollout takes {local:.2f} s synchronously and {remote:.2f} s on Ray")
    print(f"speed-up {local / remote:.2f}x", {key: round(value, 2) for key, value in metrics.items()})
