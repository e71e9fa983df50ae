"""What critical-token weights and distillation do to distilgpt2, measured on held-out GSM8K problems.

    python benchmarks/sft_effects.py path/to/gsm8k/train.jsonl

The file is JSON Lines with `question` and `answer`. Both measures use plain transformers, not the code under test.
"""

import sys
import tempfile

import torch
from datasets import load_dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from workloads import GPT

from trl_ext import SFTConfig, SFTTrainer
from trl_ext.hardware import has_fast_bf16

TEACHER = "openai-community/gpt2"
STEPS, HELD_OUT, NEW_TOKENS, KL_ROWS = 40, 128, 64, 32
RUNS = {
    "plain SFT": ({}, {}),
    "stop token x 10": ({"critical_tokens": ["<|endoftext|>"], "critical_alpha": 10.0}, {}),
    "distilled from gpt2": ({}, {"teacher_model": TEACHER}),
}


@torch.no_grad()
def stop_rate(model, tokenizer, rows):
    torch.manual_seed(0)
    batch = tokenizer(list(rows["prompt"]), padding=True, return_tensors="pt").to(model.device)
    with torch.autocast("cpu", enabled=has_fast_bf16(use_cpu=True)):
        sampled = model.generate(**batch, do_sample=True, top_k=0, max_new_tokens=NEW_TOKENS)
    return (sampled[:, -NEW_TOKENS:] == tokenizer.eos_token_id).any(dim=1).float().mean().item()


@torch.no_grad()
def kl_and_nll(model, teacher, tokenizer, rows):
    """For each token of the answers: KL(teacher || model), and the model's negative log-likelihood."""
    kls, nlls = [], []
    for row in rows.take(KL_ROWS):
        ids = tokenizer(row["prompt"] + row["completion"], return_tensors="pt").input_ids.to(model.device)
        start = len(tokenizer(row["prompt"]).input_ids)
        ours, theirs = (lm(ids).logits[0, start - 1 : -1].log_softmax(-1) for lm in (model, teacher.to(model.device)))
        kls.append((theirs.exp() * (theirs - ours)).sum(-1))
        nlls.append(-ours.gather(1, ids[0, start:, None]))
    return torch.cat(kls).mean().item(), torch.cat(nlls).mean().item()


def main(path):
    data = load_dataset("json", data_files=path, split="train")
    data = data.map(lambda row: {"prompt": f"{row['question']}\nAnswer:", "completion": f" {row['answer']}"})
    data = data.select_columns(["prompt", "completion"]).train_test_split(HELD_OUT, seed=0)
    tokenizer = AutoTokenizer.from_pretrained(GPT, padding_side="left", pad_token="<|endoftext|>")
    teacher = AutoModelForCausalLM.from_pretrained(TEACHER)

    def report(name, source):
        model = AutoModelForCausalLM.from_pretrained(source)
        kl, nll = kl_and_nll(model, teacher, tokenizer, data["test"])
        print(f"| {name} | {stop_rate(model, tokenizer, data['test']):.0%} | {kl:.3f} | {nll:.3f} |", flush=True)

    print(f"| model | stops within {NEW_TOKENS} tokens | KL to gpt2 | NLL |\n|---|---|---|---|")
    for name, (settings, arguments) in RUNS.items():
        with tempfile.TemporaryDirectory() as folder:
            quiet = {"save_strategy": "no", "logging_strategy": "no"}
            args = SFTConfig(
                folder, max_steps=STEPS, per_device_train_batch_size=4, learning_rate=1e-4, **quiet, **settings
            )
            trainer = SFTTrainer(GPT, args, train_dataset=data["train"], **arguments)
            trainer.train()
            trainer.save_model()
            report(name, folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
