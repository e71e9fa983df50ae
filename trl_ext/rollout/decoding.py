"""One step of decoding, run as it is or replayed from a CUDA graph."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from .attention import run_backbone
from .kv_cache import KVCache, NewTokens


class Decoder:
    """Maps the next token of each live row, and its position, to the hidden state after it."""

    round_to = 1  # for the cache

    def __init__(self, backbone: PreTrainedModel, cache: KVCache) -> None:
        self.backbone, self.cache = backbone, cache

    def is_worth_dropping(self, finished: Tensor) -> bool:
        return bool(finished.any())

    @torch.inference_mode()
    def __call__(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return run_backbone(self.backbone, tokens, positions, NewTokens(self.cache)).last_hidden_state[0]


class ReplayingDecoder(Decoder):
    """Launches a step's kernels as one graph. Each new shape needs a new graph, so shapes change seldom."""

    round_to = 128
    _shape = (0, 0)

    def is_worth_dropping(self, finished: Tensor) -> bool:
        return 2 * int(finished.sum()) >= len(finished)

    def __call__(self, tokens: Tensor, positions: Tensor) -> Tensor:
        if self._shape != (shape := (self.cache.rows, self.cache.span)):
            self._shape, self._inputs = shape, torch.stack([tokens, positions])
            self._replay = record(partial(super().__call__, *self._inputs))
        torch.stack([tokens, positions], out=self._inputs)
        return self._replay()


def record(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """A function that repeats the kernels of `step` on the same memory, without running its Python."""
    step()  # libraries set themselves up on a first call, which a graph may not hold
    graph = torch.cuda.CUDAGraph()
    # Other threads, such as NCCL's watchdog, go on making CUDA calls.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        output = step()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay
