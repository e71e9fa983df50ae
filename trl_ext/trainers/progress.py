"""How a run of PPO or GRPO is going: a progress bar that a person can read, and where the time goes."""

from transformers import ProgressCallback, TrainerCallback, TrainerState

from ..metrics import Clock
from ..overrides import ConfigView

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

    def on_train_begin(self, args: object, state: TrainerState, control: object, **kwargs: object) -> None:
        shown = ConfigView(state, max_steps=None if state.max_steps == ENDLESS else state.max_steps)
        super().on_train_begin(args, shown, control, **kwargs)

    def on_log(
        self, args: object, state: TrainerState, control: object, logs: dict[str, float], **kwargs: object
    ) -> None:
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


class Timing(TrainerCallback):
    """Runs `clock` during each step. What no other phase claims is the update's."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock

    def on_train_begin(self, args: object, state: TrainerState, *rest: object, **kwargs: object) -> None:
        self.clock.seconds.clear()
        self._step, self._tokens = state.global_step, state.num_input_tokens_seen

    def on_step_begin(self, *args: object, **kwargs: object) -> None:
        self.clock.switch("update")

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        self.clock.switch(None)

    def pop(self, state: TrainerState) -> dict[str, float]:
        """The figures since the last call."""
        if not (seconds := dict(self.clock.seconds)):
            return {}
        steps, tokens = max(state.global_step - self._step, 1), state.num_input_tokens_seen - self._tokens
        self.on_train_begin(None, state)
        figures = {"step_time": sum(seconds.values()) / steps, "tokens_per_second": tokens / sum(seconds.values())}
        return figures | {f"time/{phase}": total / steps for phase, total in seconds.items()}
