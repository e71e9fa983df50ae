"""`ppo.py` with the policy on a Tinker-compatible service and a small critic here. It needs the extra `tinker`.

    export TINKER_API_KEY=...    # and TINKER_BASE_URL, for a server of your own
    python examples/ppo_tinker.py
    python examples/ppo_tinker.py --model_name_or_path Qwen/Qwen3-32B --dataset_name prompts.csv \
        --reward_funcs rewards.py:score --warmup_steps 10 --lr_scheduler_type cosine_with_min_lr \
        --lr_scheduler_kwargs '{"min_lr_rate": 0.1}'

`trl-ext ppo --tinker` and `trl-ext grpo --tinker` take the same flags.
"""

import sys

from trl_ext.cli.online import ppo

MODELS = ["--model_name_or_path", "Qwen/Qwen3-8B", "--value_model_name_or_path", "Qwen/Qwen3-0.6B"]

if __name__ == "__main__":
    ppo(["--tinker", "true", *MODELS, *sys.argv[1:]])
