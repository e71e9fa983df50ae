"""Train one method on one task, and print its curves as a line of JSON. `learning.py` starts this."""

import gc
import json
import os
import sys
import tempfile
import time
from contextlib import suppress
from statistics import mean

import online
import torch
from datasets import Dataset
from tasks import TASKS
from transformers import AutoModelForCausalLM, TrainerCallback

ROWS = 32  # completions in a rollout, and in an update
WINDOW = 4  # rollouts over which training's reward and KL are averaged


class Reached(Exception):
    pass


@torch.no_grad()
def held_out(task, policy, reference, samples):
    """Mean reward and KL on held-out prompts, from a plain loop that is the same for every method.

    The KL is the exact one of each step's distribution, summed over a completion.
    """
    prompts = task.held_out * (samples // len(task.held_out))
    batch = task.tokenizer(prompts, padding=True, return_tensors="pt")
    ids, mask, caches = batch.input_ids, batch.attention_mask, [None, None]
    kl, live, completions = torch.zeros(len(ids)), torch.ones(len(ids), dtype=torch.bool), [[] for _ in prompts]
    generator, was_training = torch.Generator().manual_seed(0), policy.training
    policy.eval()
    for _ in range(task.new_tokens):
        inputs = {"input_ids": ids, "attention_mask": mask}
        inputs["position_ids"] = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, -ids.size(1) :]
        outputs = [
            model.base_model(**inputs, past_key_values=cache, use_cache=True)
            for model, cache in zip((policy, reference), caches, strict=True)
        ]
        caches = [output.past_key_values for output in outputs]
        ours, theirs = (
            (output.last_hidden_state[:, -1] @ model.lm_head.weight.T).log_softmax(dim=1)
            for model, output in zip((policy, reference), outputs, strict=True)
        )
        kl += live * (ours.exp() * (ours - theirs)).sum(dim=1)
        cdf = ours.exp().cumsum(dim=1)
        ids = torch.searchsorted(cdf, torch.rand(len(ids), 1, generator=generator) * cdf[:, -1:])
        for row in live.nonzero()[:, 0].tolist():
            completions[row].append(int(ids[row]))
        live &= ids[:, 0] != task.tokenizer.eos_token_id
        mask = torch.cat([mask, torch.ones_like(ids)], dim=1)
    policy.train(was_training)
    return {"reward": mean(task.score(task.tokenizer(prompts).input_ids, completions)), "kl": float(kl.mean())}


class Watch(TrainerCallback):
    """Scores for the trainer, and notes each rollout's figures. A race ends at a reward of 0.85 and a KL of 6."""

    def __init__(self, task, evaluate, every, is_race):
        self.task, self.evaluate, self.every, self.is_race = task, evaluate, every, is_race
        self.training, self.held_out, self.tokens = [], [], 0

    def score(self, prompts, completions):
        if self.every and len(self.training) % self.every == 0:
            self.note_held_out()
        scores = self.task.score(prompts, completions)
        self.tokens += sum(map(len, completions))
        self.training.append({"tokens": self.tokens, "reward": mean(scores)})
        return scores

    def note_held_out(self):
        self.held_out.append({"tokens": self.tokens, **self.evaluate()})

    def on_train_begin(self, *args, **kwargs):
        self.start, self.cpu_start = time.perf_counter(), time.process_time()

    def on_log(self, args, state, control, logs, **kwargs):
        if "objective/scores" not in logs:
            return
        kl = logs.get("objective/kl", logs.get("kl", 0) * logs.get("completions/mean_length", 0))
        self.training[-1] |= {"kl": kl, "explained_variance": logs.get("value/explained_variance")}
        self.training[-1] |= {"seconds": time.perf_counter() - self.start, "cpu": time.process_time() - self.cpu_start}
        reward, kl = (mean(point[key] for point in self.training[-WINDOW:]) for key in ("reward", "kl"))
        self.training[-1]["reached"] = reward >= 0.85 and kl <= 6
        if self.is_race and (self.training[-1]["reached"] or kl > 9):
            raise Reached


def ours(method, task, policy, score, rollouts, settings):
    import trl_ext

    def reward(prompts, completion_ids, **kwargs):
        return score(task.tokenizer(prompts).input_ids, completion_ids)

    args = getattr(trl_ext, f"{method}Config")(
        **settings,
        max_steps=rollouts * settings["num_iterations"],
        max_completion_length=task.new_tokens,
        disable_dropout=True,
    )
    data = Dataset.from_dict({"prompt": task.train})
    return getattr(trl_ext, f"{method}Trainer")(policy, reward, args, data, processing_class=task.tokenizer)


def peer(method, task, policy, score, rollouts, settings):
    os.environ["ACCELERATE_MIXED_PRECISION"] = "bf16" if task.bf16 else "no"
    settings["num_ppo_epochs"], settings["kl_coef"] = settings.pop("num_iterations"), settings.pop("beta")
    settings |= {"total_episodes": rollouts * ROWS, "response_length": task.new_tokens, "temperature": 1.0}
    settings |= {"use_cpu": True, "activation_checkpointing": False}
    return online.old_ppo_trainer(policy, task.tokenizer, task.train, score, settings)


def run(task_name, method, rollouts, settings, seed, bf16, evaluations=0, is_race=False):
    task = TASKS[task_name](bf16)
    policy = AutoModelForCausalLM.from_pretrained(task.model)
    reference = AutoModelForCausalLM.from_pretrained(task.model) if evaluations else None
    watch = Watch(
        task,
        lambda: held_out(task, policy, reference, 128 if task_name == "sentiment" else 256),
        evaluations and rollouts // evaluations,
        is_race,
    )
    with tempfile.TemporaryDirectory() as folder, suppress(Reached):
        common = {"output_dir": folder, "save_strategy": "no", "logging_steps": 1, "disable_tqdm": True}
        common |= {"per_device_train_batch_size": ROWS, "seed": seed, "bf16": task.bf16}
        trainer = (peer if method == "TRL 1.12" else ours)(
            method, task, policy, watch.score, rollouts, common | settings
        )
        trainer.add_callback(watch)
        if task_name != "sentiment":
            # TRL 1.12 collects garbage in each step, which would take most of a tiny model's time.
            gc.freeze()
        trainer.train()
    if evaluations:
        watch.note_held_out()
    return {"training": watch.training, "held_out": watch.held_out}


if __name__ == "__main__":
    print(json.dumps(run(**json.loads(sys.argv[1]))))
