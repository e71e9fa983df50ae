import os
import sys
from pathlib import Path

import isolation
import pytest

pytestmark = pytest.mark.skipif(not isolation.is_available(), reason="runs Ray in a Linux network namespace")


@pytest.mark.parametrize(
    "scenario",
    [
        "without_staleness_it_matches_local_training",
        "stale_samples_carry_the_log_probs_of_the_policy_that_sampled environments_run_on_the_producers",
        "it_learns_through_the_deaths_of_a_producer_and_a_learner",
        "the_command_names_bad_input",
    ],
)
def test_on_ray(scenario, tmp_path):
    script, helpers = Path(__file__).parents[1] / "on_ray.py", os.pathsep.join(sys.path)
    isolation.run(sys.executable, script, *scenario.split(), PYTHONPATH=helpers, **isolation.for_ray(tmp_path))
