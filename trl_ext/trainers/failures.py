"""An error in a reward function on one rank becomes an error on all, which can then save together."""

from collections.abc import Callable
from typing import Any

from accelerate.utils import gather_object
from trl.trainer.utils import is_async_callable

from .interrupts import on_every_rank


class Failures:
    def __init__(self) -> None:
        self._error: Exception | None = None

    def put_off(self, reward_func: Callable[..., Any]) -> Callable[..., Any]:
        """`reward_func`, whose error is kept until the ranks have exchanged their rewards."""

        def keep(error: Exception, prompts: list[Any]) -> list[float]:
            self._error = self._error or error
            return [0.0] * len(prompts)

        def call(**kwargs: Any) -> Any:
            try:
                return reward_func(**kwargs)
            except Exception as error:
                return keep(error, kwargs["prompts"])

        async def call_async(**kwargs: Any) -> Any:
            try:
                return await reward_func(**kwargs)
            except Exception as error:
                return keep(error, kwargs["prompts"])

        return call_async if is_async_callable(reward_func) else call

    def raise_on_every_rank(self) -> None:
        for rank, text in enumerate(gather_object([self._error and repr(self._error)])):
            if text:
                raise on_every_rank(self._error or RuntimeError(f"A reward function failed on rank {rank}: {text}"))
