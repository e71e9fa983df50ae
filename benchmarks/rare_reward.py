"""PPO under its defaults, on a reward of 0 or 1 that is rare at first. Prints the mean reward in each quarter.

python benchmarks/rare_reward.py SEED [plain|outlier|small|offset]
"""

import random
import sys
import tempfile
from statistics import fmean

from datasets import Dataset
from inputs import NAMES, THINGS
from workloads import SMOL

from trl_ext import PPOConfig, PPOTrainer

ROLLOUTS, ROWS = 48, 8
PLACES = ["garden", "kitchen", "attic", "garage", "cellar", "office", "library", "barn"]
CHANGES = {
    "plain": lambda reward, rollout, row: reward,
    "outlier": lambda reward, rollout, row: -100.0 if (rollout, row) == (3, 0) else reward,
    "small": lambda reward, rollout, row: reward * 1e-3,
    "offset": lambda reward, rollout, row: reward + 100.0 * (rollout > 5),
}


def question(rng):
    facts = list(zip(*(rng.sample(words, 2) for words in (NAMES, THINGS, PLACES)), strict=True))
    story = " ".join(f"{name} keeps the {thing} in the {place}." for name, thing, place in facts)
    name, thing, place = rng.choice(facts)
    text = f"{story} Where does {name} keep the {thing}? Answer in one word."
    return {"prompt": [{"role": "user", "content": text}], "answer": place}


def main(seed="0", change="plain"):
    rng, means = random.Random(0), []

    def short_and_right(completions, answer, **kwargs):
        texts = [completion[0]["content"].lower() for completion in completions]
        rewards = [float(place in text and len(text.split()) <= 8) for text, place in zip(texts, answer, strict=True)]
        means.append(fmean(rewards))
        return [CHANGES[change](reward, len(means), row) for row, reward in enumerate(rewards)]

    data = Dataset.from_list([question(rng) for _ in range(ROLLOUTS * ROWS)])
    with tempfile.TemporaryDirectory() as folder:
        args = PPOConfig(folder, seed=int(seed), num_train_epochs=1, max_completion_length=16, save_strategy="no")
        PPOTrainer(SMOL, short_and_right, args, data).train()
    size = ROLLOUTS // 4
    print(seed, change, *(f"{fmean(means[start : start + size]):.2f}" for start in range(0, ROLLOUTS, size)))


if __name__ == "__main__":
    main(*sys.argv[1:])
