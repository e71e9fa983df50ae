"""One step of decoding, run as it is or replayed from a CUDA graph."""

from collections.abc import Callable
from functools import cache, partial

import torch
from peft import LoraConfig
from torch import Tensor
from transformers import PreTrainedModel

from ..models.stock import needs_every_call
from .attention import run_backbone
from .kv_cache import KVCache, NewTokens

# A step of up to this many rows takes about as long as a step of one.
_FREE_ROWS = 64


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

    round_to = 512
    _shape = (0, 0)

    def is_worth_dropping(self, finished: Tensor) -> bool:
        live = int((~finished).sum())
        return not live or _FREE_ROWS < len(finished) >= 2 * live

    def __call__(self, tokens: Tensor, positions: Tensor) -> Tensor:
        if self._shape != (shape := (self.cache.rows, self.cache.span)):
            self._shape, self._inputs = shape, torch.stack([tokens, positions])
            self._replay = record(partial(super().__call__, *self._inputs))
        torch.stack([tokens, positions], out=self._inputs)
        return self._replay()


def has_experts(model: PreTrainedModel) -> bool:
    """Routing to experts reads the device, which a graph cannot."""
    return hasattr(model.config, "num_experts_per_tok")


def is_replayable(model: PreTrainedModel) -> bool:
    """Whether a step of `model` is known to be nothing but its kernels. A graph would leave out any other work."""
    if has_experts(model) or getattr(model, "is_quantized", False) or needs_every_call(model):
        return False
    # Other adapters may copy from the host in each step, as `trainable_token_indices` does.
    return all(
        type(adapter) is LoraConfig and not adapter.use_dora and not adapter.trainable_token_indices
        for adapter in getattr(model, "peft_config", {}).values()
    )


class _Recorder:
    """Records graphs on one device, each in the memory of the one before.

    `torch.cuda.graph` would first hand all cached memory back to the driver, for the next update to ask for again.
    """

    def __init__(self, device: int) -> None:
        self._stream = torch.cuda.Stream(device)
        self._latest: torch.cuda.CUDAGraph | None = None

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            step()  # libraries set themselves up on a first call, which a graph may not hold
            # Other threads, such as NCCL's watchdog, go on making CUDA calls.
            graph.capture_begin(self._latest.pool() if self._latest else None, capture_error_mode="thread_local")
            try:
                output = step()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        self._latest = graph

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


_recorder_of = cache(_Recorder)


def record(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """A function that repeats the kernels of `step` on the same memory, without running its Python."""
    return _recorder_of(torch.cuda.current_device()).record(step)
