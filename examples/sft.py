"""Fine-tune distilgpt2 on short reviews. The second command gives the stop token five times the weight.

accelerate launch examples/sft.py
accelerate launch examples/sft.py --critical_tokens "<|endoftext|>" --critical_alpha 5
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
        **cli.trainer_options(flags, data),  # LoRA, quantization, a teacher
    )
    with cli.before_and_after(trainer, data):
        if args.do_train:
            trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
            trainer.save_model()


if __name__ == "__main__":
    cli.parse_and_run(main, cli.SFTFlags, SFTConfig, tuned=reviews.SFT_SETTINGS, output_dir="outputs/sft")
