"""Which rows of a rollout take a demonstration in the place of a sample."""

import random
from collections.abc import Sequence


def choose_demonstrations(has_one: Sequence[bool], share: float, group_size: int, seed: int) -> list[bool]:
    """Choose `share` of the rows, rounded, among those that have one. No group gets a second before all have one."""
    order = random.Random(seed).sample(range(len(has_one)), len(has_one))
    candidates = sorted((row for row in order if has_one[row]), key=lambda row: row % group_size)
    chosen = set(candidates[: int(share * len(has_one) + 0.5)])
    return [row in chosen for row in range(len(has_one))]
