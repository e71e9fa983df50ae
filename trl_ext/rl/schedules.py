"""Making an optimiser and its schedule follow the present settings, from the step that they have reached."""

import torch
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from transformers import TrainingArguments, get_scheduler

from ..stateful import Plain

_SETTINGS = ("initial_lr", "betas", "eps", "weight_decay")


def follows_metric(scheduler_type: str | None) -> bool:
    """Whether this kind of schedule moves on each evaluation, and not on each update."""
    return scheduler_type in ("reduce_lr_on_plateau", "greedy")


def new_schedule(optimizer: torch.optim.Optimizer, args: TrainingArguments, steps: int) -> LambdaLR:
    warmup = args.get_warmup_steps(steps)
    return get_scheduler(args.lr_scheduler_type, optimizer, warmup, steps, args.lr_scheduler_kwargs)


def unwrapped(scheduler: LRScheduler) -> LRScheduler:
    return getattr(scheduler, "scheduler", scheduler)


def groups_of(scheduler: LRScheduler) -> list[Plain]:
    return unwrapped(scheduler).optimizer.param_groups


def stretch(scheduler: LRScheduler, args: TrainingArguments, steps: int) -> None:
    """Let the schedule that `args` describe end after `steps` updates in all."""
    if isinstance(scheduler := unwrapped(scheduler), LambdaLR):
        template = new_schedule(torch.optim.SGD([torch.zeros(1)], args.learning_rate), args, steps)
        scheduler.lr_lambdas = template.lr_lambdas * len(scheduler.lr_lambdas)
        _catch_up(scheduler)


def settings_of(scheduler: LRScheduler) -> list[Plain]:
    """What the user has set on the optimiser that `scheduler` drives."""
    return [{name: group[name] for name in _SETTINGS if name in group} for group in groups_of(scheduler)]


def restore_settings(scheduler: LRScheduler, settings: list[Plain]) -> None:
    """Put `settings` in the place of those that came with a checkpoint's state."""
    scheduler = unwrapped(scheduler)
    for group, ours in zip(groups_of(scheduler), settings, strict=True):
        if not isinstance(scheduler, LambdaLR) and group.get("initial_lr") != ours.get("initial_lr"):
            raise ValueError(f"`learning_rate` cannot change when resuming a {type(scheduler).__name__} schedule.")
        group.update(ours)
    if isinstance(scheduler, LambdaLR):
        scheduler.base_lrs = [ours["initial_lr"] for ours in settings]
        _catch_up(scheduler)


def _catch_up(scheduler: LambdaLR) -> None:
    shares = (share(scheduler.last_epoch) for share in scheduler.lr_lambdas)
    scheduler._last_lr = [peak * share for peak, share in zip(scheduler.base_lrs, shares, strict=True)]
    for group, rate in zip(groups_of(scheduler), scheduler._last_lr, strict=True):
        group["lr"] = rate
