"""The tasks of the learning benchmark. This imports neither trl-ext nor TRL, so that every method gets the same."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import inputs
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    LlamaConfig,
    PreTrainedTokenizerFast,
)
from workloads import GPT

HERE = Path(__file__).parent
JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NUMBERS = 32  # in the tiny models' vocabulary, where a number is its own id
EOS, PAD, EQUALS = range(NUMBERS, NUMBERS + 3)


@dataclass
class Task:
    model: str
    tokenizer: object
    train: list[str]
    held_out: list[str]
    score: Callable  # from the token ids of prompts and completions
    new_tokens: int
    bf16: bool = False


def sentiment(bf16):
    """Go on with a review. The reward is an SST-2 classifier's P(positive)."""
    tokenizer, judge_tokenizer = inputs.load_tokenizer(GPT), AutoTokenizer.from_pretrained(JUDGE)
    judge = AutoModelForSequenceClassification.from_pretrained(JUDGE, dtype=torch.bfloat16 if bf16 else torch.float32)

    @torch.no_grad()
    def score(prompts, completions):
        rows = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        texts = tokenizer.batch_decode(rows, skip_special_tokens=True)
        logits = judge(**judge_tokenizer(texts, padding=True, return_tensors="pt")).logits
        return logits.float().softmax(dim=1)[:, 1].tolist()

    openings = (HERE.parent / "trl_ext/cli/data/review_openings.txt").read_text().splitlines()
    return Task(GPT, tokenizer, openings[:96], openings[96:], score, 24, bf16)


def sorting(bf16):
    """Sort five digits, then stop. The model has been trained for too short a time to do it well."""
    rng = random.Random(0)
    prompts = [[int(digit) for digit in f"{n:05}"] + [EQUALS] for n in rng.sample(range(100_000), 4352)]

    def answer(prompt):
        return [*sorted(prompt[:-1]), EOS]

    return tiny_task("sorting", prompts, lambda prompt, ids: ids == answer(prompt), answer, steps=60)


def counting(bf16):
    """Count 64 steps from a start by a stride, modulo 32. The model learnt from texts that slip at 4% of steps.

    A prompt begins with a number that means nothing, which makes enough prompts to hold some out.
    """
    rng = random.Random(0)
    prompts = [[tag, stride, start] for tag in range(8) for stride in (1, 3, 5, 7) for start in range(NUMBERS)]

    rng.shuffle(prompts)

    def count(prompt, slips=0.0):
        _, stride, number = prompt
        return [number := (number + stride * (1 + (rng.random() < slips))) % NUMBERS for _ in range(64)]

    return tiny_task(
        "counting", prompts, lambda prompt, ids: ids == count(prompt), partial(count, slips=0.04), steps=600
    )


def walking(bf16):
    """Walk 64 steps along a line of 32 places, and end within two of the 20th. The model learnt to wander at random."""
    rng = random.Random(0)
    prompts = [[tag, start] for tag in range(NUMBERS) for start in range(NUMBERS)]
    rng.shuffle(prompts)

    def wander(prompt):
        place = prompt[-1]
        return [place := min(max(place + rng.choice((-1, 1)), 0), NUMBERS - 1) for _ in range(64)]

    def arrives(prompt, path):
        is_walk = (
            len(path) == 64 and max(path) < NUMBERS and all(abs(a - b) <= 1 for a, b in pairwise([prompt[-1], *path]))
        )
        return is_walk and abs(path[-1] - 20) <= 2

    return tiny_task("walking", prompts, arrives, wander, steps=300)


def tiny_task(name, prompts, is_right, example, steps, held_out=256):
    """A two-layer model, trained for `steps` on `example(prompt)`. The reward is 1 if `is_right`, else 0."""
    words = [*map(str, range(NUMBERS)), "<eos>", "<pad>", "="]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eos>", pad_token="<pad>", padding_side="left"
    )
    folder = HERE / ".cache" / name
    if not folder.exists():
        pretrain(prompts[held_out:], example, steps).save_pretrained(folder)

    def score(prompts, completions):
        return [float(is_right(prompt, completion)) for prompt, completion in zip(prompts, completions, strict=True)]

    texts = [" ".join(words[token] for token in prompt) for prompt in prompts]
    return Task(str(folder), tokenizer, texts[held_out:], texts[:held_out], score, len(example(prompts[0])))


def pretrain(prompts, example, steps):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=NUMBERS + 3, eos_token_id=EOS, pad_token_id=PAD, bos_token_id=None, **sizes)
    model, rng = AutoModelForCausalLM.from_config(config), random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, steps)
    for _ in range(steps):
        rows = torch.tensor([prompt + example(prompt) for prompt in rng.choices(prompts, k=32)])
        labels = rows.clone()
        labels[:, : len(prompts[0])] = -100
        model(input_ids=rows, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return model


TASKS = {"sentiment": sentiment, "sorting": sorting, "counting": counting, "walking": walking}
