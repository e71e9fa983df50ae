"""One run of PPO under its defaults with one critic. Prints its reward, explained variance, seconds and memory.

python benchmarks/critics.py mixed|dense CRITIC SEED
"""

import json
import random
import resource
import sys
import tempfile
from statistics import fmean, median

from datasets import Dataset
from rare_reward import question
from workloads import GPT, SMOL

from trl_ext import PPOConfig, PPOTrainer
from trl_ext.cli import reviews

ROLLOUTS, ROWS = 48, 8
CAPITALS = {"France": "paris", "Japan": "tokyo", "Italy": "rome", "Spain": "madrid", "Germany": "berlin"}
CAPITALS |= {"Egypt": "cairo", "China": "beijing", "Russia": "moscow", "England": "london", "Greece": "athens"}


def easy_or_hard(rng):
    """A capital, a small sum, a product that the model cannot do, or a reading question."""
    country, (a, b), (c, d) = rng.choice(list(CAPITALS)), rng.choices(range(1, 9), k=2), rng.choices(range(23, 99), k=2)
    asked = {f"the capital of {country}": CAPITALS[country], f"{a} + {b}": str(a + b), f"{c} times {d}": str(c * d)}
    rows = [{"prompt": [{"role": "user", "content": f"What is {what}?"}], "answer": x} for what, x in asked.items()]
    return rng.choice([*rows, question(rng)])


def has_answer(completions, answer, **kwargs):
    return [float(right in turns[0]["content"].lower()) for turns, right in zip(completions, answer, strict=True)]


def has_an_e(completion_ids, tokenizer, **kwargs):
    return [[float("e" in tokenizer.decode([token])) for token in ids] for ids in completion_ids]


def main(task, critic, seed="0"):
    rng, rows = random.Random(0), ROLLOUTS * ROWS
    if task == "mixed":
        model, data, rewards = SMOL, [easy_or_hard(rng) for _ in range(rows)], {"reward_funcs": has_answer}
    else:
        model, data, rewards = GPT, rng.choices(reviews.openings()["train"], k=rows), {"token_reward_funcs": has_an_e}
    with tempfile.TemporaryDirectory() as folder:
        settings = {"num_train_epochs": 1, "max_completion_length": 16, "save_strategy": "no", "logging_steps": 2}
        args = PPOConfig(folder, critic=critic, seed=int(seed), **settings)
        trainer = PPOTrainer(model, args=args, train_dataset=Dataset.from_list(data), **rewards)
        seconds = trainer.train().metrics["train_runtime"]

    log, quarter = trainer.state.log_history[:ROLLOUTS], ROLLOUTS // 4
    explained = [x for entry in log[quarter:] if (x := entry.get("value/explained_variance")) is not None]
    figures = {
        "reward": [fmean(entry["reward"] for entry in log[at : at + quarter]) for at in range(0, ROLLOUTS, quarter)],
        "kl": fmean(entry["objective/kl"] for entry in log[-quarter:]),
        "explained_variance": median(explained) if explained else None,
        "seconds": seconds,
        "critic_share": sum(entry.get("time/critic", 0) for entry in log) / sum(entry["step_time"] for entry in log),
        "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
    }
    print(json.dumps({"task": task, "critic": critic, "seed": int(seed)} | figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
