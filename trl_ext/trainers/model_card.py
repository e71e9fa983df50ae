"""The settings that a model card lists."""

import json
from dataclasses import fields

from transformers import TrainingArguments

from ..run_folder import CARD_MARK
from .config import is_ours

# Of TRL's and transformers' settings only these are listed: others hold paths, hosts and keys.
_INHERITED = """
    learning_rate lr_scheduler_type warmup_steps optim weight_decay max_grad_norm per_device_train_batch_size
    gradient_accumulation_steps generation_batch_size num_generations num_iterations max_completion_length temperature
    top_p top_k beta epsilon epsilon_high entropy_coef loss_type label_smoothing max_length packing bf16 seed
""".split()  # noqa: SIM905
_NEXT_HEADING = "### Framework versions"


def with_settings(card: str, args: TrainingArguments, steps: int, has_critic: bool) -> str:
    names = [entry.name for entry in fields(args) if is_ours(entry) or entry.name in _INHERITED]
    values = args.to_dict()
    settings = {name: values[name] for name in sorted(names) if values[name] is not None}
    settings |= {"steps taken": steps, "processes": args.world_size}
    section = f"### Settings\n\n{CARD_MARK}\n\n```json\n{json.dumps(settings, indent=2)}\n```\n\n"
    if has_critic:
        section += "The critic is in `critic/`. `trl_ext.ValueModel.from_pretrained` loads it.\n\n"
    return card.replace(_NEXT_HEADING, section + _NEXT_HEADING, 1)
