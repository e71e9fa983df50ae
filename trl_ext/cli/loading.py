"""What the flags name, as a trainer's arguments."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase, TrainingArguments
from trl import get_peft_config, get_quantization_config

from ..data.cells import Row, Rows
from ..data.columns import with_known_names, with_places
from ..data.layouts import PREFERENCES, PROMPTS, examples
from ..data.sources import read_dataset
from ..data.splits import hold_out
from ..data.template import tokenizer_of
from ..terminal import refusing
from .flags import DPOFlags, Flags, GRPOFlags, PPOFlags
from .prompting import chat_processor, prompted
from .rewards import Reward, given_text, load_function, load_metric


@dataclass
class Data:
    """A run's rows in TRL's layout: `train` and `held_out`."""

    train: Rows
    held_out: Rows
    first: Row  # of the training split, before any is held out
    prompts_only: bool  # the trainer samples its own answers
    text_tokenizer: PreTrainedTokenizerBase | None  # the model's, if the prompts were text and have become chats

    def keep_text_for(self, rewards: list[Reward]) -> list[Reward]:
        """`rewards`, of which your own functions go on receiving text even if the prompts have become chats."""
        return [given_text(reward, self.text_tokenizer) for reward in rewards]


@refusing(ValueError, OSError, TemplateError)
def load_data(flags: Flags, args: TrainingArguments, embedded: Callable[[], Mapping[str, Rows]]) -> Data:
    """The splits of `--dataset_name`, or else of `embedded()`. Without a test split, some rows are held out."""
    name, field = flags.dataset_name, getattr(args, "dataset_text_field", "text")
    prompts_only = isinstance(flags, GRPOFlags)
    text_column = "prompt" if prompts_only else field
    splits = read_dataset(name, flags.dataset_config, flags.dataset_streaming, text_column) if name else embedded()
    if flags.dataset_train_split not in splits:
        raise ValueError(f"The dataset has the splits {list(splits)}. Name one with `--dataset_train_split`.")
    # The embedded reviews are openings to go on from, and not questions.
    raw_text = flags.raw_text or not (name or flags.system_prompt)
    processor = None if raw_text else chat_processor(flags.model_name_or_path, args)
    with_answers = PREFERENCES if isinstance(flags, DPOFlags) else examples(field, as_chat=processor is not None)
    choices = PROMPTS if prompts_only else with_answers

    def ready(split: str) -> tuple[Rows, bool]:
        rows = with_places(splits[split], f"{name or 'the data'}{f' ({split})' if len(splits) > 1 else ''}")
        return prompted(with_known_names(rows, flags.prompt_column), choices, processor, flags.system_prompt)

    train, was_text = ready(flags.dataset_train_split)
    first = next(iter(train))
    if flags.dataset_test_split in splits:
        held_out = ready(flags.dataset_test_split)[0]
    else:
        train, held_out = hold_out(train, args.seed, field)
    return Data(train, held_out, first, prompts_only, tokenizer_of(processor) if was_text else None)


def trainer_options(flags: Flags, data: Data) -> dict[str, Any]:
    """The trainer's other arguments: LoRA, quantization, the reference, critic or teacher, metrics, token rewards."""
    options = {"peft_config": get_peft_config(flags), "quantization_config": get_quantization_config(flags)}
    for model in ("ref_model", "value_model", "teacher_model"):
        if name := getattr(flags, f"{model}_name_or_path", None):
            options[model] = name
    if isinstance(flags, PPOFlags):
        functions = [load_function(name, flags) for name in flags.token_reward_funcs or []]
        options["token_reward_funcs"] = data.keep_text_for(functions)
    if isinstance(flags, GRPOFlags):
        options["eval_metrics"] = [load_metric(name, flags) for name in flags.eval_metrics or []]
        options |= {"deadline": flags.tinker_deadline} if flags.tinker else {}
    return options


def on_tinker(trainer_class: type) -> type:
    """The counterpart of `PPOTrainer` or `GRPOTrainer` for `--tinker`. Only this call needs the extra."""
    return getattr(import_module("..remote.tinker", __package__), f"Tinker{trainer_class.__name__}")
