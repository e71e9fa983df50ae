"""Teach distilgpt2 to prefer kind reviews with DPO. The second command starts from the output of `sft.py`.

accelerate launch examples/dpo.py
accelerate launch examples/dpo.py --model_name_or_path outputs/sft --label_smoothing 0.1
"""

from trl_ext import DPOConfig, DPOTrainer, cli
from trl_ext.cli import reviews


def main(flags: cli.DPOFlags, args: DPOConfig) -> None:
    data = cli.load_data(flags, args, embedded=reviews.preferences)  # or --dataset_name
    trainer = DPOTrainer(
        model=flags.model_name_or_path,
        args=args,
        train_dataset=data.train,
        eval_dataset=data.held_out,
        **cli.trainer_options(flags, data),  # LoRA, quantization, the reference
    )
    with cli.before_and_after(trainer, data):
        if args.do_train:
            trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
            trainer.save_model()


if __name__ == "__main__":
    cli.parse_and_run(main, cli.DPOFlags, DPOConfig, tuned=reviews.DPO_SETTINGS, output_dir="outputs/dpo")
