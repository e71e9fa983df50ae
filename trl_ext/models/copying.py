"""Copying a model to serve as a reference or a critic, with its patches and hooks."""

import copy
from collections.abc import Iterable
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .backbone import Model, wrappers_of
from .sharding import plain_weights, whole
from .stock import foreign_hooks, patch_of


def twin(model: Model, share_frozen: bool = True) -> Model:
    """A copy of `model` with its own trainable weights. Frozen ones, such as a LoRA's base, stay shared."""
    shared = [parameter for parameter in model.parameters() if share_frozen and not parameter.requires_grad]
    shared += [parameter.quant_state for parameter in shared if hasattr(parameter, "quant_state")]
    partitioned = (weight for weight in model.parameters() if hasattr(weight, "ds_id"))
    gathered = {id(weight): nn.Parameter(whole(weight).cpu(), weight.requires_grad) for weight in partitioned}
    return _copy(model, {id(item): item for item in shared} | gathered)


def skeleton(model: Model) -> Model:
    """A copy of `model` whose `plain_weights` are empty."""
    empty = {
        id(weight): nn.Parameter(torch.empty(0, dtype=weight.dtype), weight.requires_grad)
        for weight in plain_weights(model)
    }
    return _copy(model, {id(weight): weight for weight in model.parameters()} | empty)


def _copy(model: Model, copies: dict[int, Any]) -> Model:
    """`deepcopy` leaves functions as they are, so a patch or hook would go on using the weights of the original."""
    patches = {module: patch for module in model.modules() if (patch := patch_of(module)) is not None}
    hooks = [(module, *hook) for module in model.modules() for hook in foreign_hooks(module)]
    # These may hold anything, such as an open file. They are remade below.
    copies |= {id(x): x for x in (*patches.values(), *(hook for *_, hook in hooks)) if not isinstance(x, nn.Module)}
    with _DetachingCopies():
        copied = copy.deepcopy(model, memo=copies)
    # What trainers have put on these belongs to their runs.
    for module in filter(None, (*wrappers_of(copied), copied.get_output_embeddings())):
        for name in ("forward", "_original_forward", "_call_impl"):
            vars(module).pop(name, None)
    redirect = _Redirect(copies)
    for module in copied.modules():
        vars(module).update({name: redirect(x) for name, x in vars(module).items() if isinstance(x, FunctionType)})
    for module, patch in patches.items():
        copies[id(module)].forward = redirect(patch)
    for module, kind, key, hook in hooks:
        getattr(copies[id(module)], kind)[key] = redirect(hook)
    for weight in model.parameters():
        if weight.requires_grad and copies[id(weight)] is not weight:
            for hook in (weight._backward_hooks or {}).values():
                copies[id(weight)].register_hook(redirect(hook))
    return copied


class _DetachingCopies(TorchFunctionMode):
    """`deepcopy` refuses a tensor that was computed from a weight, as pruning and tied adapters leave on a layer."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **kwargs or {})


class _Redirect:
    """Remakes a callable so that it uses the `copies` (by id) of what it used. What uses none stays as it is."""

    def __init__(self, copies: dict[int, Any]) -> None:
        self._copies = copies
        self._seen: dict[int, tuple[Any, Any]] = {}  # with the original, which must live for its id to stay its own

    def __call__(self, item: Any) -> Any:
        if isinstance(item, nn.Module | torch.Tensor) and id(item) in self._copies:
            return self._copies[id(item)]
        if id(item) not in self._seen:
            self._seen[id(item)] = item, item  # ends any cycle
            self._seen[id(item)] = item, self._remade(item)
        return self._seen[id(item)][1]

    def _changes(self, named: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
        return {name: new for name, old in list(named) if (new := self(old)) is not old}

    def _remade(self, item: Any) -> Any:
        if isinstance(item, FunctionType):
            return self._function(item)
        if isinstance(item, MethodType) and self._changes(enumerate((item.__func__, item.__self__))):
            return MethodType(self(item.__func__), self(item.__self__))
        if isinstance(item, partial) and self._changes(enumerate((item.func, item.args, item.keywords))):
            return partial(self(item.func), *self(item.args), **self(item.keywords))
        if type(item) in (list, tuple) and self._changes(enumerate(item)):
            return type(item)(map(self, item))
        if type(item) is dict and (self._changes(item.items()) or self._changes(enumerate(item))):
            return {self(key): self(value) for key, value in item.items()}
        if self._may_hold_parts(item) and (changes := self._changes(vars(item).items())):
            item = copy.copy(item)
            vars(item).update(changes)
        return item

    def _may_hold_parts(self, item: Any) -> bool:
        """Following every object would lead through the whole program."""
        if isinstance(item, type | ModuleType) or not hasattr(item, "__dict__"):
            return False
        return callable(item) or any(callable(x) or isinstance(x, torch.Tensor) for x in vars(item).values())

    def _function(self, function: FunctionType) -> FunctionType:
        code, cells = function.__code__, function.__closure__ or ()
        closed = self._changes((index, cell.cell_contents) for index, cell in enumerate(cells) if cell != CellType())
        # In a script or a notebook, what a patch wraps is a global. Imported functions are not followed.
        scope = function.__globals__
        read = {name: scope[name] for name in _names(code) if name in scope}
        in_globals = self._changes((name, x) for name, x in read.items() if not _is_imported(x, scope))
        if not (closed or in_globals or self._changes(enumerate((function.__defaults__, function.__kwdefaults__)))):
            return function
        closure = tuple(CellType(closed[index]) if index in closed else cell for index, cell in enumerate(cells))
        scope = scope | in_globals if in_globals else scope
        remade = FunctionType(code, scope, function.__name__, self(function.__defaults__), closure)
        remade.__kwdefaults__ = self(function.__kwdefaults__)
        vars(remade).update(self(vars(function)))
        return remade


def _is_imported(item: Any, scope: dict[str, Any]) -> bool:
    return isinstance(item, FunctionType) and item.__globals__ is not scope and not hasattr(item, "__wrapped__")


def _names(code: CodeType) -> set[str]:
    """The globals that `code` may read, in its comprehensions and inner functions too."""
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
