"""The one rule for shortcuts: they may go round only code that we know.

A module is *altered* if a call of it runs anyone's code but the libraries': its class, a patch or a hook. Nothing is
assumed about such code, so it gets the calls and the batches that the model's own forward pass would give it.
"""

import inspect
import sys
from collections.abc import Iterator
from functools import cache, partial
from types import FunctionType, MethodType
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module
from transformers import PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.pytorch_utils import Conv1D

from .internals import attention_name, beneath_fused_head
from .sharding import own_class

LINEAR_TYPES = (nn.Linear, Conv1D)
# Each ends in a dot, and covers that package or module with all below it.
_STOCK = ("torch.", "transformers.", "kernels.", "huggingface_hub.")
_ADAPTERS_AND_QUANTISERS = ("peft.", "bitsandbytes.")
_OURS, _TRL = "trl_ext.", "trl.trainer."
# These hooks bring a module its weights, or move its activations, and so need it to be called.
_ENGINE_HOOKS = ("torch.distributed.fsdp.", "deepspeed.", "trl.models.activation_offloading.")
# These note outputs, or set an embedding's dtype or `requires_grad`.
_HARMLESS_HOOKS = (_OURS, "transformers.utils.output_capturing.", "transformers.modeling_utils.")
_BOUND = partial | MethodType
_HOOK_KINDS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def is_altered(module: Any) -> bool:
    """Whether a call of `module` runs code that we do not know. Its children are not looked at."""
    return (
        not _is_written_in(module.__class__, module.__class__.forward, _STOCK + _ADAPTERS_AND_QUANTISERS)
        or _has_hooks_beyond(module, _HARMLESS_HOOKS + _ENGINE_HOOKS)
        or patch_of(module) is not None
    )


def is_stock(module: Any) -> bool:
    """Whether we may do the work of `module` without calling it: it is not altered, adapted, quantised or sharded."""
    return (
        _is_written_in(module.__class__, module.__class__.forward, _STOCK)
        and not _has_hooks_beyond(module, _HARMLESS_HOOKS)
        and "_hf_hook" not in vars(module)
        and patch_of(module) is None
    )


def is_stock_linear(layer: nn.Module) -> bool:
    """Whether `layer` is no more than a product with its weight: stock, and with no quantised or computed weight."""
    return type(layer) in LINEAR_TYPES and type(layer.weight) is nn.Parameter and is_stock(layer)


def is_altered_anywhere(model: nn.Module) -> bool:
    """Whether any part of `model` is altered, or any function that its parts share."""
    if any(getattr(torch_module, f"_global{kind}") for kind in _HOOK_KINDS):
        return True
    return any(
        is_altered(module) or (isinstance(module, PreTrainedModel) and _has_altered_functions(module))
        for module in model.modules()
    )


def needs_every_call(model: nn.Module) -> bool:
    """Whether an engine acts on calls of `model` or its parts, so that all ranks must make the same ones."""
    return any(home.startswith(_ENGINE_HOOKS) for module in model.modules() for home in _hook_homes(module))


def foreign_hooks(module: nn.Module) -> Iterator[tuple[str, int, Any]]:
    """Each hook of a user's on `module`, after the name of the dictionary that holds it and its key there."""
    for kind in _HOOK_KINDS:
        for key, hook in getattr(module, kind).items():
            if not _home(inspect.unwrap(hook)).startswith(_HARMLESS_HOOKS + _ENGINE_HOOKS):
                yield kind, key, hook


def patch_of(module: nn.Module) -> Any:
    """The `forward` that a user has put on `module`, from beneath any that trainers have put over it, or `None`."""
    forward = vars(module).get("forward")
    while forward is not None:
        home = _home(forward)
        if home.startswith(_OURS):
            forward = getattr(forward, "beneath", None)
        elif home.startswith(_TRL):
            forward = beneath_fused_head(forward)
        elif (inner := _without_accelerate(module, forward)) is not forward:
            forward = inner
        else:
            return None if forward == MethodType(type(module).forward, module) else forward
    return None


def is_held_by_trl(module: nn.Module) -> bool:
    """Whether the last to patch `module` was one of TRL's trainers."""
    return _home(_without_accelerate(module, vars(module).get("forward"))).startswith(_TRL)


def _without_accelerate(module: Any, forward: Any) -> Any:
    """`forward` without the wrappers that accelerate adds for autocast and for moving inputs to a device."""
    while forward is not None:
        home = _home(forward)
        if home.startswith(("accelerate.utils.", "torch.amp.")):
            wrapped = forward.__wrapped__
            forward = MethodType(wrapped, module) if isinstance(forward, MethodType) else wrapped
        elif home == "accelerate.hooks." and _home(vars(module).get("_hf_hook")) == home:
            forward = module._old_forward
        else:
            break
    return forward


def _home(code: Any) -> str:
    """The module in which a callable was written, and a dot. `functools.wraps` makes `__module__` name another."""
    while isinstance(code, _BOUND):
        code = code.func if isinstance(code, partial) else code.__func__
    return f"{code.__globals__.get('__name__') if isinstance(code, FunctionType) else type(code).__module__}."


def _homes(function: Any) -> Iterator[str]:
    """Of `function` and of each one that it decorates."""
    while function is not None:
        yield _home(function)
        function = getattr(function, "__wrapped__", None)


@cache
def _is_written_in(cls: type, forward: Any, libraries: tuple[str, ...]) -> bool:
    return all(home.startswith(libraries) for home in (f"{own_class(cls).__module__}.", *_homes(forward)))


def _hook_homes(module: nn.Module) -> Iterator[str]:
    return (_home(inspect.unwrap(hook)) for kind in _HOOK_KINDS for hook in getattr(module, kind).values())


def _has_hooks_beyond(module: nn.Module, homes: tuple[str, ...]) -> bool:
    # Asked for each layer of each decoding step, so the usual answer comes first.
    if not (module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks):
        return False
    return not all(home.startswith(homes) for home in _hook_homes(module))


def _has_altered_functions(model: PreTrainedModel) -> bool:
    """Its attention function, and those of its file, such as `apply_rotary_pos_emb`."""
    file = inspect.unwrap(type(model).forward).__globals__
    # `torch.compile` keeps functions of its own there, under names that start with two underscores.
    functions = [x for name, x in file.items() if isinstance(x, FunctionType) and not name.startswith("__")]
    functions.append(ALL_ATTENTION_FUNCTIONS.get(attention_name(model.config)))
    homes = {home for function in functions for home in _homes(function)}
    return any(not home.startswith(_STOCK) and home.partition(".")[0] not in sys.stdlib_module_names for home in homes)
