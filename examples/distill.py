"""Fine-tune distilgpt2 on short reviews while distilling gpt2 into it.

accelerate launch examples/distill.py
accelerate launch examples/distill.py --kd_coef 0.9 --kd_temperature 2 --kd_divergence jsd
"""

from trl_ext.cli.supervised import distill

if __name__ == "__main__":
    distill()
