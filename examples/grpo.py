"""Teach distilgpt2 to write positive reviews with GRPO. It takes the flags of `ppo.py`, less those of the critic.

accelerate launch examples/grpo.py
"""

from trl_ext import GRPOConfig, GRPOTrainer, cli
from trl_ext.cli import reviews
from trl_ext.rewards import ModelReward


def sentiment(flags: cli.GRPOFlags) -> ModelReward:
    return ModelReward("distilbert/distilbert-base-uncased-finetuned-sst-2-english", flags.reward_label or "POSITIVE")


def main(flags: cli.GRPOFlags, args: GRPOConfig) -> None:
    # The rewards that the flags name, or else the one above. A list of your own functions can stand here instead.
    rewards = cli.load_rewards(flags, args, embedded=sentiment)
    data = cli.load_data(flags, args, embedded=reviews.openings)  # or --dataset_name
    trainer_class = cli.on_tinker(GRPOTrainer) if flags.tinker else GRPOTrainer
    trainer = trainer_class(
        model=flags.model_name_or_path,
        reward_funcs=data.keep_text_for(rewards),
        args=args,
        train_dataset=data.train,
        eval_dataset=data.held_out,
        **cli.trainer_options(flags, data),  # LoRA, the reference, ...
    )
    with cli.before_and_after(trainer, data):
        if args.do_train:
            trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
            trainer.save_model()


if __name__ == "__main__":
    cli.parse_and_run(main, cli.GRPOFlags, GRPOConfig, tuned=reviews.GRPO_SETTINGS, output_dir="outputs/grpo")
