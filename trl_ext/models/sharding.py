"""Models whose weights are spread over ranks by FSDP2 or DeepSpeed ZeRO."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from peft import PeftModel
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from .backbone import Model
from .internals import layer_class_names


def own_class(cls: type) -> Any:
    """The class that a module had before FSDP2 gave it the subclass `cls`."""
    return next(base for base in cls.__mro__ if not issubclass(base, FSDPModule))


def whole(weight: Tensor, exact: bool = False) -> Tensor:
    """All of `weight`, on every rank. With `exact`, DeepSpeed's float32 original and not its rounded working copy."""
    if isinstance(weight, DTensor):
        on_device: Any = weight.detach().to(weight.device_mesh.device_type)
        return on_device.full_tensor()
    if exact and weight.requires_grad and (hasattr(weight, "_z3_optimizer") or hasattr(weight, "_hp_mapping")):
        return import_module("deepspeed.utils").safe_get_full_fp32_param(weight).detach().clone()
    if hasattr(weight, "ds_id"):
        with import_module("deepspeed").zero.GatheredParameters([weight]):
            return weight.detach().clone()
    return weight.detach()


def whole_state(model: Model, keeps: bool) -> dict[str, Tensor]:
    """What `save_pretrained` needs of `model`, gathered a weight at a time to the CPU of each rank that `keeps` it."""
    tables = {id(layer.weight) for layer in _vocabulary_layers(model)} if isinstance(model, PeftModel) else None
    gathered: dict[int, Tensor] = {}  # tied weights stay one tensor
    state = {}
    for name, weight in model.state_dict(keep_vars=True).items():
        if tables is None or weight.requires_grad or id(weight) in tables:
            if id(weight) not in gathered:
                full = whole(weight, exact=True)
                gathered[id(weight)] = full.to("cpu", copy=True) if keeps else full.new_empty(0)
            state[name] = gathered[id(weight)]
    return state if keeps else {}


def _vocabulary_layers(model: Model) -> list[nn.Module]:
    """PEFT saves these with an adapter if the vocabulary was resized."""
    return [layer for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer is not None]


def shard(module: nn.Module, device: torch.device, compute_dtype: torch.dtype | None = None) -> None:
    """Spread `module` over all ranks with FSDP2, a layer at a time, starting from rank 0's weights."""
    options = {
        "mesh": init_device_mesh(device.type, (dist.get_world_size(),)),
        "mp_policy": MixedPrecisionPolicy(compute_dtype, torch.float32),
        "reshard_after_forward": True,
    }
    layer_names = layer_class_names(module)
    for part in [*(layer for layer in reversed(list(module.modules())) if type(layer).__name__ in layer_names), module]:
        from_rank_0(part, device)
        fully_shard(part, **options)  # type: ignore[call-overload]
    module.register_load_state_dict_pre_hook(_shard_loaded)


def from_rank_0(module: nn.Module, device: torch.device) -> None:
    """FSDP may have loaded weights on rank 0 alone."""
    for weight in module.parameters():
        if not isinstance(weight, DTensor):
            weight.data = weight.data.to(device).contiguous()
            dist.broadcast(weight.data, 0)


def _shard_loaded(module: nn.Module, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
    for name, weight in module.named_parameters(prefix.removesuffix(".")):
        if name in state and isinstance(weight, DTensor):
            state[name] = distribute_tensor(state[name], weight.device_mesh, weight.placements, src_data_rank=None)


def plain_weights(model: nn.Module) -> list[nn.Parameter]:
    """The weights that a skeleton leaves empty: all but quantised ones."""
    return [
        weight for weight in model.parameters() if not hasattr(weight, "quant_state") and weight.is_floating_point()
    ]


@contextmanager
def filled(skeleton: Model, model: nn.Module, device: torch.device, dtype: torch.dtype | None) -> Iterator[Model]:
    """`skeleton` with the whole weights of the sharded `model`. It then runs without talking to other ranks."""
    try:
        for empty, weight in zip(plain_weights(skeleton), plain_weights(model), strict=True):
            empty.data = whole(weight).to(device, dtype)
        yield skeleton.to(device).eval()
    finally:
        for weight in plain_weights(skeleton):
            weight.data = weight.new_empty(0)
