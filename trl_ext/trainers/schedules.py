"""Making an optimiser and its schedule follow the present settings, from the step that they have reached."""

from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR
from transformers import get_scheduler

_SETTINGS = ("initial_lr", "betas", "eps", "weight_decay")


def follows_metric(scheduler_type: str | None) -> bool:
    """Whether this kind of schedule moves on each evaluation, and not on each update."""
    return scheduler_type in ("reduce_lr_on_plateau", "greedy")


def new_schedule(optimizer: torch.optim.Optimizer, args: Any, steps: int) -> Any:
    warmup = args.get_warmup_steps(steps)
    return get_scheduler(args.lr_scheduler_type, optimizer, warmup, steps, args.lr_scheduler_kwargs)


def unwrapped(scheduler: Any) -> Any:
    return getattr(scheduler, "scheduler", scheduler)


def stretch(scheduler: Any, args: Any, steps: int) -> None:
    """Let the schedule that `args` describe end after `steps` updates in all."""
    if isinstance(scheduler := unwrapped(scheduler), LambdaLR):
        template = new_schedule(torch.optim.SGD([torch.zeros(1)], args.learning_rate), args, steps)
        scheduler.lr_lambdas = template.lr_lambdas * len(scheduler.lr_lambdas)
        _set_rates(scheduler)


def settings_of(scheduler: Any) -> list[dict[str, Any]]:
    """What the user has set on the optimiser that `scheduler` drives."""
    groups = unwrapped(scheduler).optimizer.param_groups
    return [{name: group[name] for name in _SETTINGS if name in group} for group in groups]


def restore_settings(scheduler: Any, settings: list[dict[str, Any]]) -> None:
    """Put `settings` in the place of those that came with a checkpoint's state."""
    scheduler = unwrapped(scheduler)
    for group, ours in zip(scheduler.optimizer.param_groups, settings, strict=True):
        if not isinstance(scheduler, LambdaLR) and group.get("initial_lr") != ours.get("initial_lr"):
            raise ValueError(f"`learning_rate` cannot change when resuming a {type(scheduler).__name__} schedule.")
        group.update(ours)
    if isinstance(scheduler, LambdaLR):
        scheduler.base_lrs = [ours["initial_lr"] for ours in settings]
        _set_rates(scheduler)


def _set_rates(scheduler: LambdaLR) -> None:
    shares = (share(scheduler.last_epoch) for share in scheduler.lr_lambdas)
    scheduler._last_lr = [peak * share for peak, share in zip(scheduler.base_lrs, shares, strict=True)]
    for group, rate in zip(scheduler.optimizer.param_groups, scheduler._last_lr, strict=True):
        group["lr"] = rate
