"""Teach distilgpt2 to prefer kind reviews with DPO. The second command starts from the output of `sft.py`.

accelerate launch examples/dpo.py
accelerate launch examples/dpo.py --model_name_or_path outputs/sft --label_smoothing 0.1
"""

from trl_ext.cli.supervised import dpo

if __name__ == "__main__":
    dpo()
