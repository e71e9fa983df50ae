"""PPO on sums that can be checked. Demonstrations teach the format, and fade as the reward takes over."""

import random
import re
from dataclasses import dataclass
from typing import Any

from datasets import Dataset
from transformers import AutoTokenizer

from ..data.cells import ExactJson, rewritten
from ..data.sources import read_dataset
from ..terminal import one_line_errors
from ..trainers.config import setting
from ..trainers.ppo_config import PPOConfig
from .common import Run
from .online import PPOArguments, build_ppo, launch

_INSTRUCTION = "Think inside <think></think>, then give only the number inside <answer></answer>."
_OUTPUT_DIR = "outputs/ppo_math"
_HELD_OUT = 64
_TURN_TOKENS = 8  # room for what a chat template adds to a demonstration
_DEFAULTS = {
    "model_name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "reward_funcs": ["think_answer"],
    "max_completion_length": 40,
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


@dataclass
class MathArguments(PPOArguments):
    gsm8k: str | None = setting(None, "Train on GSM8K: `openai/gsm8k`, or a folder or file with its columns.")


@one_line_errors()
def ppo_math(argv: list[str] | None = None) -> None:
    gsm8k = Run.peek(MathArguments, argv).gsm8k
    defaults = _DEFAULTS | ({"max_completion_length": 192} if gsm8k else {})

    def build(flags: list[str]) -> Any:
        run = Run.parse(MathArguments, PPOConfig, flags, _OUTPUT_DIR, defaults)
        return build_ppo(run, (lambda: _gsm8k(run)) if gsm8k else _sums)

    launch(build, argv, _OUTPUT_DIR)


def _row(question: str, thinking: str, answer: str) -> dict[str, Any]:
    prompt = [{"role": "system", "content": _INSTRUCTION}, {"role": "user", "content": question}]
    return {"prompt": prompt, "completion": f"<think>{thinking}</think><answer>{answer}</answer>", "answer": answer}


def _sums() -> dict[str, Dataset]:
    pairs = [(a, b) for a in range(10, 100) for b in range(2, a)]
    rows = []
    for index, (a, b) in enumerate(random.Random(0).sample(pairs, 2048)):
        question, answer = (f"{a} + {b}", a + b) if index % 2 else (f"{a} - {b}", a - b)
        rows.append(_row(f"What is {question}?", f"{question} = {answer}", str(answer)))
    return {"train": Dataset.from_list(rows[_HELD_OUT:]), "test": Dataset.from_list(rows[:_HELD_OUT])}


def _gsm8k(run: Run) -> dict[str, Dataset]:
    """Its worked solutions are the demonstrations, except those too long to fit."""
    tokenizer = AutoTokenizer.from_pretrained(run.model.model_name_or_path)

    def convert(problem: dict[str, str], place: str) -> dict[str, Any]:
        thinking, _, answer = problem["answer"].rpartition("####")
        row = _row(problem["question"], re.sub("<<.*?>>", "", thinking).strip(), answer.strip())
        fits = len(tokenizer.encode(row["completion"])) + _TURN_TOKENS <= run.args.max_completion_length
        return row if fits else row | {"completion": ""}

    source = run.script.gsm8k
    splits = read_dataset(source, run.script.dataset_config or ("main" if source == "openai/gsm8k" else None), False)
    writes = dict.fromkeys(("prompt", "completion", "answer"), ExactJson())
    return {name: rewritten(split, name, convert, ["question", "answer"], writes, []) for name, split in splits.items()}
