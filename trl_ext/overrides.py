"""Ways to show library code another setting, without changing the user's objects for good."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


@contextmanager
def replaced(target: Any, **attributes: Any) -> Iterator[None]:
    """Set instance attributes of `target` for the length of the block."""
    previous = {name: vars(target).get(name, _ABSENT) for name in attributes}
    for name, value in attributes.items():
        setattr(target, name, value)
    try:
        yield
    finally:
        for name, value in previous.items():
            if value is _ABSENT:
                delattr(target, name)
            else:
                setattr(target, name, value)


class ConfigView:
    """Reads like `config`, except for `overrides`."""

    def __init__(self, config: Any, /, **overrides: Any) -> None:
        vars(self).update(overrides, viewed=config)

    def __getattr__(self, name: str) -> Any:
        # Copying and unpickling look attributes up before `viewed` is set.
        return getattr(vars(self).get("viewed"), name)
