"""Teach SmolLM2-135M-Instruct to answer sums in `<think>` and `<answer>` tags. It needs the extra `math`.

accelerate launch examples/ppo_math.py
accelerate launch examples/ppo_math.py --gsm8k openai/gsm8k --config examples/recipes/verifiable.yaml
"""

from trl_ext.cli.arithmetic import ppo_math

if __name__ == "__main__":
    ppo_math()
