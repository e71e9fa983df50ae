"""`ppo.py` on Ray: producers sample and reward while a learner trains. It needs the extra `ray`.

    python examples/ppo_ray.py
    RAY_ADDRESS=auto python examples/ppo_ray.py --ray_learners 8 --ray_producers 16 --max_staleness 1

`trl-ext ppo` and `trl-ext grpo` take the same flags.
"""

import sys

from trl_ext.cli.online import ppo

if __name__ == "__main__":
    ppo(
        ["--ray_learners", "1", "--ray_producers", "1", "--save_strategy", "steps", "--save_steps", "20", *sys.argv[1:]]
    )
