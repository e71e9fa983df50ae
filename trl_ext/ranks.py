"""Several processes that act as one. In a single process these do nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from accelerate import PartialState
from accelerate.utils import gather_object, reduce
from torch import Tensor

_Rows = TypeVar("_Rows", Tensor, list)
_ON_EVERY_RANK = "is_on_every_rank"


def sum_over_ranks(x: Tensor) -> Tensor:
    return reduce(x, "sum")


def own_rows(gathered: _Rows) -> _Rows:
    """This rank's part of a tensor or list that holds as many rows from every rank."""
    state = PartialState()
    size = len(gathered) // state.num_processes
    return gathered[state.process_index * size : (state.process_index + 1) * size]


def on_every_rank(error: Exception) -> Exception:
    """Mark an `error` that all ranks raise at the same point. After any other they could not save together."""
    setattr(error, _ON_EVERY_RANK, True)
    return error


def is_on_every_rank(error: Exception) -> bool:
    return PartialState().num_processes == 1 or hasattr(error, _ON_EVERY_RANK)


def raise_together(errors: list[Exception], source: str) -> None:
    """If `source` has left `errors` on any rank, raise on all of them."""
    for rank, texts in enumerate(gather_object([list(map(repr, errors))])):
        if texts:
            raise on_every_rank(errors[0] if errors else RuntimeError(f"{source} failed on rank {rank}: {texts[0]}"))


@contextmanager
def refusing_together(source: str) -> Iterator[None]:
    """If the block refuses its input on any rank, raise on all of them."""
    errors: list[Exception] = []
    try:
        yield
    except ValueError as error:
        errors.append(error)
    raise_together(errors, source)
