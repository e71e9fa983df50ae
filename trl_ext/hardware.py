"""Choices that follow from the machine."""

import os

import psutil
import torch
from transformers import PreTrainedConfig

_CPU_ACTIVATION_BYTES = 2**30
_FEWEST_TOKENS = 512


def has_accelerator() -> bool:
    return torch.accelerator.is_available()


def has_fast_bf16(use_cpu: bool) -> bool:
    """Whether bfloat16 products have instructions of their own. Emulated, they are slower than float32."""
    if not use_cpu:
        return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    has_instructions = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return has_instructions and torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def bound_kernel_caches() -> None:
    """oneDNN keeps code for 1,024 shapes, hundreds of megabytes, and packed batches seldom repeat a shape."""
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "1")  # torch's own cache in front of that one


def use_all_cores() -> None:
    """Undo the one thread that `accelerate launch` gives a lone process when it expects a GPU to do the work.

    Told that the CPU does, with `--cpu`, it counts the threads itself, and any number that it passes on stands.
    """
    if torch.get_num_threads() == 1 and os.environ.get("ACCELERATE_USE_CPU") == "False":
        allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        torch.set_num_threads(min(psutil.cpu_count(logical=False) or 1, allowed))


def memory_of(device: torch.device) -> int:
    return (
        torch.cuda.get_device_properties(device).total_memory
        if device.type == "cuda"
        else psutil.virtual_memory().total
    )


def tokens_that_fit(config: PreTrainedConfig, room: int, checkpointing: bool = False) -> int:
    """About how many tokens keep a backward pass's activations within `room` bytes."""
    config = config.get_text_config()
    width = getattr(config, "intermediate_size", None)
    width = width if isinstance(width, int) else 4 * config.hidden_size
    layer_bytes = 34 * config.hidden_size + 8 * width
    layers = config.num_hidden_layers
    return room // (layer_bytes + layers * 4 * config.hidden_size if checkpointing else layers * layer_bytes)


def tokens_per_pass(config: PreTrainedConfig, device: torch.device, checkpointing: bool, trained_models: int) -> int:
    """A quarter of a GPU's memory. A CPU gains little beyond a gigabyte, and gives up half to a second model."""
    room = _CPU_ACTIVATION_BYTES // trained_models if device.type == "cpu" else memory_of(device) // 4
    return max(tokens_that_fit(config, room, checkpointing), _FEWEST_TOKENS)
