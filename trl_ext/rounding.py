"""Rounding sizes."""


def round_up(size: int, multiple: int) -> int:
    """The least multiple of `multiple` that is at least `size`."""
    return size + -size % multiple
