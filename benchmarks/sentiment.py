"""Time to teach distilgpt2 positive sentiment: one run of one side. `run.py sentiment` starts this.

A run is over when its last 128 training completions average a reward of at least 0.85 at a KL of at most 6.
"""

import json
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from statistics import mean

import inputs
import online
import torch
from datasets import Dataset
from meter import now
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback
from workloads import GPT

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PROMPTS = (Path(__file__).parents[1] / "trl_ext/scripts/data/review_openings.txt").read_text().splitlines()[:96]
NEW_TOKENS, WINDOW, MOST_COMPLETIONS = 24, 128, 1024


class Reached(Exception):
    pass


class Watch(TrainerCallback):
    def __init__(self, rows):
        self.window, self.rewards, self.kls = WINDOW // rows, [], []

    def on_train_begin(self, *args, **kwargs):
        self.start = now()

    def on_log(self, args, state, control, logs, **kwargs):
        if "objective/scores" in logs:
            self.rewards.append(logs["objective/scores"])
            self.kls.append(logs["objective/kl"])
            self.result = {"reward": mean(self.rewards[-self.window :]), "kl": mean(self.kls[-self.window :])}
            self.result |= {"seconds": now() - self.start, "rollouts": len(self.rewards)}
            self.result["reached"] = self.result["reward"] >= 0.85 and self.result["kl"] <= 6
            if self.result["reached"] or self.result["kl"] > 9:
                raise Reached


def ours(common, tokenizer, rows, epochs, beta, **options):
    from trl_ext import PPOConfig, PPOTrainer
    from trl_ext.rewards import ModelReward

    steps = MOST_COMPLETIONS // rows * epochs
    args = PPOConfig(
        **common, **options, max_steps=steps, num_iterations=epochs, beta=beta, max_completion_length=NEW_TOKENS
    )
    return PPOTrainer(GPT, ModelReward(JUDGE, "POSITIVE"), args, Dataset.from_dict({"prompt": PROMPTS}))


def peer(common, tokenizer, rows, epochs, beta, **options):
    judge, judge_tokenizer = (
        AutoModelForSequenceClassification.from_pretrained(JUDGE),
        AutoTokenizer.from_pretrained(JUDGE),
    )
    bf16 = os.environ["ACCELERATE_MIXED_PRECISION"] == "bf16"

    def score(prompts, completions):
        texts = tokenizer.batch_decode(
            [a + b for a, b in zip(prompts, completions, strict=True)], skip_special_tokens=True
        )
        with torch.autocast("cpu", enabled=bf16):
            return (
                judge(**judge_tokenizer(texts, padding=True, return_tensors="pt"))
                .logits.float()
                .softmax(1)[:, 1]
                .tolist()
            )

    settings = common | options | {"use_cpu": True, "bf16": bf16, "activation_checkpointing": False, "temperature": 1.0}
    settings |= {
        "total_episodes": MOST_COMPLETIONS,
        "num_ppo_epochs": epochs,
        "kl_coef": beta,
        "response_length": NEW_TOKENS,
    }
    return online.old_ppo_trainer(AutoModelForCausalLM.from_pretrained(GPT), tokenizer, PROMPTS, score, settings)


def main(side, settings):
    settings = json.loads(settings)
    watch = Watch(settings["rows"])
    with tempfile.TemporaryDirectory() as folder, suppress(Reached):
        common = {"output_dir": folder, "save_strategy": "no", "logging_steps": 1, "disable_tqdm": True}
        common["per_device_train_batch_size"] = settings["rows"]
        trainer = {"ours": ours, "peer": peer}[side](common, inputs.load_tokenizer(GPT), **settings)
        trainer.add_callback(watch)
        trainer.train()
    print(json.dumps(watch.result))


if __name__ == "__main__":
    main(*sys.argv[1:])
