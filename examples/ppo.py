"""Teach distilgpt2 to write positive reviews with PPO, rewarded by a sentiment classifier.

    accelerate launch examples/ppo.py

Flags, or a YAML file given with `--config`, switch it to any model, dataset and reward:

    accelerate launch examples/ppo.py --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct \
        --dataset_name prompts.jsonl --reward_funcs my_rewards.py:is_polite --max_completion_length 128
"""

from trl_ext.cli.online import ppo

if __name__ == "__main__":
    ppo()
