"""Teach SmolLM2-135M-Instruct to answer sums in `<think>` and `<answer>` tags. It needs the extra `math`.

Demonstrations teach the format, and fade as the reward takes over.

accelerate launch examples/ppo_math.py
accelerate launch examples/ppo_math.py --gsm8k openai/gsm8k --config examples/recipes/verifiable.yaml
"""

import random
import re
from argparse import Namespace
from dataclasses import dataclass, field

from datasets import Dataset
from transformers import AutoTokenizer

from trl_ext import PPOConfig, PPOTrainer, cli
from trl_ext.data import read_dataset

INSTRUCTION = "Think inside <think></think>, then give only the number inside <answer></answer>."


@dataclass
class MathFlags(cli.PPOFlags):
    gsm8k: str | None = field(default=None, metadata={"help": "`openai/gsm8k`, or a folder or file with its columns."})


def settings(given: Namespace) -> dict:
    return {
        "model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "reward_funcs": ["think_answer"],  # 1 for the row's `answer` in the tags, 0.1 for the tags alone
        "max_completion_length": 192 if given.gsm8k else 40,
        "per_device_train_batch_size": 16,
        "per_device_eval_batch_size": 64,
        "num_iterations": 1,
        "max_steps": 30,
        "learning_rate": 5e-5,
        "beta": 0.0,
        "critic": "shared",
        "value_learning_rate": 1e-3,
        "demo_ratio": 0.75,
        "demo_ratio_decay": 0.85,
        "demo_advantage": 0.0,
        "demo_loss_coef": 1.0,
        "logging_steps": 2,
        "save_strategy": "no",
    }


def problem(question: str, thinking: str, answer: str) -> dict:
    prompt = [{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": question}]
    return {"prompt": prompt, "completion": f"<think>{thinking}</think><answer>{answer}</answer>", "answer": answer}


def sums() -> dict[str, Dataset]:
    pairs, rows = [(a, b) for a in range(10, 100) for b in range(2, a)], []
    for index, (a, b) in enumerate(random.Random(0).sample(pairs, 2048)):
        question, answer = (f"{a} + {b}", a + b) if index % 2 else (f"{a} - {b}", a - b)
        rows.append(problem(f"What is {question}?", f"{question} = {answer}", str(answer)))
    return {"train": Dataset.from_list(rows[64:]), "test": Dataset.from_list(rows[:64])}


def gsm8k(flags: MathFlags, args: PPOConfig) -> dict[str, Dataset]:
    """Its worked solutions are the demonstrations, except those too long to fit."""
    tokenizer = AutoTokenizer.from_pretrained(flags.model_name_or_path)
    room = args.max_completion_length - 8  # a chat template adds some tokens

    def convert(question: str, solution: str) -> dict:
        thinking, _, answer = solution.rpartition("####")
        row = problem(question, re.sub("<<.*?>>", "", thinking).strip(), answer.strip())
        return row if len(tokenizer.encode(row["completion"])) <= room else row | {"completion": ""}

    splits = read_dataset(flags.gsm8k, flags.dataset_config or ("main" if flags.gsm8k == "openai/gsm8k" else None))
    return {name: split.map(convert, input_columns=["question", "answer"]) for name, split in splits.items()}


def main(flags: MathFlags, args: PPOConfig) -> None:
    rewards = cli.load_rewards(flags, args)
    data = cli.load_data(flags, args, embedded=lambda: gsm8k(flags, args) if flags.gsm8k else sums())
    trainer_class = cli.on_tinker(PPOTrainer) if flags.tinker else PPOTrainer
    trainer = trainer_class(
        model=flags.model_name_or_path,
        reward_funcs=data.keep_text_for(rewards),
        args=args,
        train_dataset=data.train,
        eval_dataset=data.held_out,
        **cli.trainer_options(flags, data),  # LoRA, the critic's model, ...
    )
    with cli.before_and_after(trainer, data):
        if args.do_train:
            trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
            trainer.save_model()


if __name__ == "__main__":
    cli.parse_and_run(main, MathFlags, PPOConfig, tuned=settings, output_dir="outputs/ppo_math")
