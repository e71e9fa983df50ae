"""`ppo.py` with the policy on a Tinker-compatible service and a small critic here. It needs the extra `tinker`.

    export TINKER_API_KEY=...    # and TINKER_BASE_URL, for a server of your own
    python examples/ppo_tinker.py
    python examples/ppo_tinker.py --model_name_or_path Qwen/Qwen3-32B --dataset_name prompts.csv \
        --reward_funcs rewards.py:score --warmup_steps 10 --lr_scheduler_type cosine_with_min_lr \
        --lr_scheduler_kwargs '{"min_lr_rate": 0.1}'

`trl-ext ppo --tinker` and `trl-ext grpo --tinker` take the same flags.
"""

from trl_ext import PPOConfig, PPOTrainer, cli
from trl_ext.cli import reviews
from trl_ext.remote.tinker import TinkerPPOTrainer
from trl_ext.rewards import ModelReward


def sentiment(flags: cli.PPOFlags) -> ModelReward:
    return ModelReward("distilbert/distilbert-base-uncased-finetuned-sst-2-english", flags.reward_label or "POSITIVE")


def main(flags: cli.PPOFlags, args: PPOConfig) -> None:
    # The rewards that the flags name, or else the one above. A list of your own functions can stand here instead.
    rewards = cli.load_rewards(flags, args, embedded=sentiment)
    data = cli.load_data(flags, args, embedded=reviews.openings)  # or --dataset_name
    trainer_class = TinkerPPOTrainer if flags.tinker else PPOTrainer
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
    remote = {"tinker": True, "model_name_or_path": "Qwen/Qwen3-8B", "value_model_name_or_path": "Qwen/Qwen3-0.6B"}
    cli.parse_and_run(main, cli.PPOFlags, PPOConfig, tuned=reviews.ppo_settings, output_dir="outputs/ppo", **remote)
