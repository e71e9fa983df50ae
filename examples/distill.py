"""Fine-tune distilgpt2 on short reviews while distilling gpt2 into it.

accelerate launch examples/distill.py
accelerate launch examples/distill.py --kd_coef 0.9 --kd_temperature 2 --kd_divergence jsd
"""

from trl_ext import SFTConfig, SFTTrainer, cli
from trl_ext.cli import reviews


def main(flags: cli.SFTFlags, args: SFTConfig) -> None:
    data = cli.load_data(flags, args, embedded=reviews.completed)  # or --dataset_name
    trainer = SFTTrainer(
        model=flags.model_name_or_path,
        args=args,
        train_dataset=data.train,
        eval_dataset=data.held_out,
        **cli.trainer_options(flags, data),  # the teacher, LoRA, quantization
    )
    with cli.before_and_after(trainer, data):
        if args.do_train:
            trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
            trainer.save_model()


if __name__ == "__main__":
    defaults = {"teacher_model_name_or_path": "openai-community/gpt2", "output_dir": "outputs/distill"}
    cli.parse_and_run(main, cli.SFTFlags, SFTConfig, tuned=reviews.SFT_SETTINGS, **defaults)
