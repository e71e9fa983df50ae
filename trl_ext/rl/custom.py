"""Taking in what a user gives, and what their own functions return."""

from torch import Tensor


def as_list(given: object) -> list:
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def checked_like(result: object, mask: Tensor, name: str) -> Tensor:
    """`result`, which must have the shape of `mask` and be finite under it. The rest becomes 0."""
    if not isinstance(result, Tensor) or result.shape != mask.shape:
        found = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise ValueError(f"`{name}` must return a tensor of shape {tuple(mask.shape)}, not {found}.")
    result = result.float().where(mask, 0.0)
    if not result.isfinite().all():
        raise ValueError(f"`{name}` returned NaN or infinity for row {int((~result.isfinite()).nonzero()[0, 0])}.")
    return result
