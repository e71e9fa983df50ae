"""The settings that a model card lists."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

from transformers import Trainer

from .config import is_ours

# Of TRL's and transformers' settings only these are listed: others hold paths, hosts and keys.
_INHERITED = """
    learning_rate lr_scheduler_type warmup_steps optim weight_decay max_grad_norm per_device_train_batch_size
    gradient_accumulation_steps generation_batch_size num_generations num_iterations max_completion_length temperature
    top_p top_k beta epsilon epsilon_high entropy_coef loss_type label_smoothing max_length packing bf16 seed
""".split()  # noqa: SIM905


class SettingsInCard(Trainer):
    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        super().create_model_card(*args, **kwargs)
        if not self.is_world_process_zero():
            return
        names = [entry.name for entry in fields(self.args) if is_ours(entry) or entry.name in _INHERITED]
        values = self.args.to_dict()
        settings = {name: values[name] for name in sorted(names) if values[name] is not None}
        settings |= {"steps taken": self.state.global_step, "processes": self.accelerator.num_processes}
        section = f"### Settings\n\nTrained with trl-ext.\n\n```json\n{json.dumps(settings, indent=2)}\n```\n\n"
        if getattr(self, "critic", None):
            section += "The critic is in `critic/`. `trl_ext.ValueModel.from_pretrained` loads it.\n\n"
        card, heading = Path(self.args.output_dir, "README.md"), "### Framework versions"
        card.write_text(card.read_text(encoding="utf-8").replace(heading, section + heading, 1), encoding="utf-8")
