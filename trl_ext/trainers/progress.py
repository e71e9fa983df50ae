"""A progress bar that a person can read."""

from typing import Any

from transformers import ProgressCallback

from ..overrides import replaced

# The `max_steps` of an open loop that sets none. Schedules stretched this far never decay.
ENDLESS = 10**12
_HEADLINES = {
    "objective/scores": "score",
    "objective/token_rewards": "token rewards",
    "objective/kl": "KL",
    "entropy": "entropy",
    "completions/mean_length": "length",
    "value/explained_variance": "explained variance",
}


class BriefProgress(ProgressCallback):
    """Prints the few numbers worth watching. Trackers and `trainer.state.log_history` get all forty."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        with replaced(state, max_steps=None if state.max_steps == ENDLESS else state.max_steps):
            super().on_train_begin(args, state, control, **kwargs)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **kwargs: Any) -> None:
        if self.training_bar is None:
            return
        for key in [key for key in logs if key.endswith("objective/scores")]:
            prefix = key.removesuffix("objective/scores")
            numbers = [
                f"{name} {logs[prefix + key]:.3f}"
                for key, name in _HEADLINES.items()
                if logs.get(prefix + key) is not None
            ]
            self.training_bar.write(f"{prefix.rstrip('_') or 'step'} {state.global_step:>4}   " + "   ".join(numbers))
