"""What all our configs share."""

from dataclasses import Field, field, fields
from typing import Any, Self

from ..hardware import bound_kernel_caches, has_accelerator, has_fast_bf16, use_all_cores


class _Help(str):
    """A field's help text, which also carries its limits: `TrlParser` hands any other metadata to argparse."""

    limits: dict[str, Any]


class _Secret(str):
    """Text that is pickled as `None`. transformers pickles the config into every saved model, and pushes it."""

    def __reduce__(self) -> Any:
        return type(None), ()

    def __deepcopy__(self, memo: Any) -> Self:
        return self


def setting(default: Any, help: str, **limits: Any) -> Any:
    """A documented config field, limited to `allowed` values, to `bounds=(low, high)`, or to be `positive`."""
    text = _Help(help)
    text.limits = limits
    return field(default=default, metadata={"help": text})


def is_ours(entry: Field[Any]) -> bool:
    return isinstance(entry.metadata.get("help"), _Help)


class BaseConfig:
    """Takes the device and precision from the hardware, and checks each `setting` against its limits.

    Not a dataclass: as one, it would put transformers' defaults back over TRL's.
    """

    def __post_init__(self: Any) -> None:
        self.use_cpu = self.use_cpu or not has_accelerator()
        if self.bf16 is None:
            self.bf16 = not self.fp16 and has_fast_bf16(self.use_cpu)
        for entry in fields(self):
            self._check(entry.name, **getattr(entry.metadata.get("help"), "limits", {}))
        super().__post_init__()  # type: ignore[misc]
        self.hide_secrets()
        if self.use_cpu:
            bound_kernel_caches()
        if self.use_cpu and self.world_size == 1:
            use_all_cores()

    def hide_secrets(self: Any) -> None:
        self.hub_token = self.hub_token and _Secret(self.hub_token)
        if isinstance(loading := self.model_init_kwargs, dict) and isinstance(loading.get("token"), str):
            self.model_init_kwargs = loading | {"token": _Secret(loading["token"])}

    def to_dict(self) -> dict[str, Any]:
        """The settings as trackers get them."""
        values = super().to_dict()  # type: ignore[misc]
        if "token" in (loading := values["model_init_kwargs"] or {}):
            values["model_init_kwargs"] = loading | {"token": "<TOKEN>"}
        return values

    def _check(self, name: str, allowed: Any = None, bounds: Any = None, positive: bool = False) -> None:
        value = getattr(self, name, None)
        if allowed and value not in allowed:
            raise ValueError(f"`{name}` must be one of {list(allowed)}, not {value!r}.")
        if bounds and value is not None and not bounds[0] <= value <= bounds[1]:
            raise ValueError(f"`{name}` must lie in [{bounds[0]}, {bounds[1]}], not {value}.")
        if positive and value is not None and not value > 0:
            raise ValueError(f"`{name}` must be above 0, not {value}.")

    def changed(self, *names: str) -> list[str]:
        """Those of `names` that are not at their defaults."""
        return [name for name in names if getattr(self, name) != getattr(type(self), name)]

    def _refuse(self, conflicts: dict[str, Any]) -> None:
        """Raise the first message whose condition holds, so that no setting is silently ignored."""
        for message, holds in conflicts.items():
            if holds:
                raise ValueError(message)
