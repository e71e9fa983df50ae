"""Data files, dataset layouts, chats, splits and lengths. No trainer is needed to use them."""

from .sources import read_dataset

__all__ = ["read_dataset"]
