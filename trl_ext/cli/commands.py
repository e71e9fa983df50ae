"""`trl-ext ppo`, `grpo`, `sft` and `dpo`: the scripts in `examples/`, for any of the four trainers."""

from jinja2 import TemplateError
from transformers import TrainingArguments

import trl_ext

from ..terminal import refusing
from . import reviews
from .comparison import before_and_after
from .flags import DPOFlags, Flags, GRPOFlags, PPOFlags, SFTFlags
from .loading import load_data, on_tinker, trainer_options
from .rewards import load_rewards, sentiment
from .running import parse_and_run

_COMMANDS: dict[str, tuple] = {
    "ppo": (PPOFlags, reviews.openings, reviews.ppo_settings),
    "grpo": (GRPOFlags, reviews.openings, reviews.GRPO_SETTINGS),
    "sft": (SFTFlags, reviews.completed, reviews.SFT_SETTINGS),
    "dpo": (DPOFlags, reviews.preferences, reviews.DPO_SETTINGS),
}


def train(command: str, argv: list[str]) -> None:
    flags_class, embedded, tuned = _COMMANDS[command]

    def main(flags: Flags, args: TrainingArguments) -> None:
        trainer_class, rewards = getattr(trl_ext, f"{command.upper()}Trainer"), []
        if isinstance(flags, GRPOFlags):
            trainer_class = on_tinker(trainer_class) if flags.tinker else trainer_class
            rewards = load_rewards(flags, args, sentiment)
        data = load_data(flags, args, embedded)
        options = trainer_options(flags, data)
        options |= {"reward_funcs": data.keep_text_for(rewards)} if data.prompts_only else {}
        with refusing(ValueError, OSError, TemplateError):
            trainer = trainer_class(
                flags.model_name_or_path, args=args, train_dataset=data.train, eval_dataset=data.held_out, **options
            )
        with before_and_after(trainer, data):
            if args.do_train:
                trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
                trainer.save_model()  # also pushes, under `--push_to_hub`

    config_class = getattr(trl_ext, f"{command.upper()}Config")
    parse_and_run(main, flags_class, config_class, tuned, argv, output_dir=f"outputs/{command}")
