"""Sizes in whole multiples."""


def round_up(size: int, multiple: int) -> int:
    """The least multiple of `multiple` that is at least `size`."""
    return size + -size % multiple


def slices(length: int, size: int) -> list[slice]:
    """Cut `length` items into parts of `size`. The last may be shorter."""
    return [slice(first, min(first + size, length)) for first in range(0, length, size)]
