"""Teach distilgpt2 to write positive reviews with PPO, rewarded by a sentiment classifier.

    accelerate launch examples/ppo.py

Flags, or a YAML file given with `--config`, switch it to any model, dataset and reward:

    accelerate launch examples/ppo.py --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct \
        --dataset_name prompts.jsonl --reward_funcs my_rewards.py:is_polite --max_completion_length 128
"""

from trl_ext import PPOConfig, PPOTrainer, cli
from trl_ext.cli import reviews
from trl_ext.rewards import ModelReward


def sentiment(flags: cli.PPOFlags) -> ModelReward:
    return ModelReward("distilbert/distilbert-base-uncased-finetuned-sst-2-english", flags.reward_label or "POSITIVE")


def main(flags: cli.PPOFlags, args: PPOConfig) -> None:
    # The rewards that the flags name, or else the one above. A list of your own functions can stand here instead.
    rewards = cli.load_rewards(flags, args, embedded=sentiment)
    data = cli.load_data(flags, args, embedded=reviews.openings)  # or --dataset_name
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
    cli.parse_and_run(main, cli.PPOFlags, PPOConfig, tuned=reviews.ppo_settings, output_dir="outputs/ppo")
