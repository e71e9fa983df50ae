"""Teach distilgpt2 to write positive reviews with GRPO. It takes the flags of `ppo.py`, less those of the critic.

accelerate launch examples/grpo.py
"""

from trl_ext.cli.online import grpo

if __name__ == "__main__":
    grpo()
