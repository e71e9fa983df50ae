"""DeepSpeed applies an update inside the last backward pass, before PPO has decided whether to keep it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..overrides import replaced


@contextmanager
def holding_step(engine: Any) -> Iterator[list[bool]]:
    """Keep `engine` from stepping. The list is no longer empty if it was asked to."""
    asked: list[bool] = []
    with replaced(engine, step=lambda: asked.append(True)):
        yield asked


def step_without_update(engine: Any) -> None:
    """Drop the gradients and move no weight. ZeRO does that only on an overflow, so report one."""
    optimizer = engine.optimizer

    def overflow(**kwargs: Any) -> None:
        optimizer.overflow = True

    stages_1_and_2 = {"check_grad_overflow": True, "check_overflow": overflow}
    stage_3 = {"_overflow_check_and_loss_scale_update": overflow}
    with replaced(optimizer, **stages_1_and_2, **stage_3, _update_scale=lambda overflow: None):
        engine.step()
    # As in one process, the schedule moves on and the logged norm is 0.
    optimizer.overflow, engine._global_grad_norm = False, 0.0
