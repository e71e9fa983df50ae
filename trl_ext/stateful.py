"""How the parts of a run put what they own into its checkpoints. Every rank calls every method."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

Plain = dict[str, Any]  # of values that JSON can hold


class Stateful:
    """A part that a resume needs back. Override only what it has: plain values, files, or both."""

    def state(self) -> Plain:
        """Its keys must differ from those of every other part."""
        return {}

    def restore(self, state: Plain) -> None:
        """From a checkpoint, `state` also has the settings that it was written under."""

    def save(self, folder: Path) -> None:
        pass

    def load(self, folder: Path) -> None:
        """Called before `restore`."""

    def bookmark(self) -> Callable[[], None]:
        """A function that undoes what a step changes before it moves the weights."""
        return partial(self.restore, self.state())


class SavedModel:
    """Weights that go into every saved model, and not only into checkpoints."""

    def identity(self) -> Plain:
        """What a run must have in common with a checkpoint to resume from it."""
        return {}

    def modules(self) -> Sequence[nn.Module]:
        """Those that take room on the disk."""
        return ()

    def save_weights(self, folder: Path) -> None:
        pass

    def load_weights(self, folder: Path) -> None:
        pass
