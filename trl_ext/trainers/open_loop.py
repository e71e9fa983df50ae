"""`generate` and `step`, for driving training from a loop of one's own."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from accelerate.utils import gather_object

from ..data.prompts import Prompt, check_prompt_list, numbered
from ..rl import schedules
from ..rl.plan import BatchPlan
from ..rl.sources import Caller, Completion
from .progress import ENDLESS

if TYPE_CHECKING:
    from .online import OnlineTrainer


class OpenLoop:
    """Sets a run up once, and then makes `Trainer`'s updates on one given rollout at a time."""

    def __init__(self, trainer: "OnlineTrainer") -> None:
        self.trainer, self.args, self.is_open = trainer, trainer.args, False

    def open(self, checkpoint: str | bool | None) -> None:
        with self.trainer.new_run(checkpoint) as folder:
            self.trainer.set_up_run(folder, self._last_step)
        self._announce(evaluates=self.args.eval_on_start)

    def finish(self) -> None:
        if self.is_open:
            self.trainer.end_run()
            self.is_open = False

    def generate(self, prompts: Sequence[Prompt]) -> list[Completion]:
        trainer = self.trainer
        _check(prompts)
        if trainer.optimizer is None and (self.args.resume_from_checkpoint or trainer.engine.is_sharded):
            self._make_open()
        with trainer.metrics.clock.running("sampling"):
            sampled = trainer.sample_turn(list(prompts))
        completions = list(map(Completion, trainer.template.tokenizer.batch_decode(sampled, skip_special_tokens=True)))
        for completion, ids in zip(completions, sampled, strict=True):
            completion.token_ids = ids
        return completions

    def step(self, prompts: Sequence[Prompt], completions: Sequence, rewards: Sequence) -> dict[str, float]:
        trainer, minibatches = self.trainer, self.trainer.minibatches
        _check(prompts)
        self._make_open()
        if trainer.state.global_step >= self._last_step:
            raise ValueError(f"The run has taken its {self._last_step} steps. Raise `max_steps`, or leave it unset.")
        if trainer.control.should_training_stop:
            raise ValueError("A callback has stopped the run, as `trainer.control.should_training_stop` shows.")
        self._check_row_counts(len(prompts), len(completions), len(rewards))
        caller = Caller(
            trainer.tokenize,
            trainer.template,
            trainer.sampler.stops,
            trainer.positions,
            vocabulary=trainer.model.config.get_text_config().vocab_size,
            takes_token_rewards=trainer.has_token_advantages,
        )
        given = zip(prompts, completions, rewards, strict=True)
        rows = [{"prompt": prompt, "completion": completion, "reward": reward} for prompt, completion, reward in given]
        samples = caller.sample(rows, index := minibatches.rollouts)

        plan = BatchPlan.for_rows(self.args, len(rows))
        self._fit_schedules(plan)
        minibatches.start(plan, rollouts=index)
        trainer.enter_training()
        trainer.clear_table()
        with trainer.metrics.apart() as noted:
            with trainer.metrics.clock.running("update"):
                minibatches.hold(trainer.roll_out(samples))
            catch_up = trainer.run_updates(plan, epoch=index)
            figures = trainer.metrics.means()
        for name, values in noted.items():
            trainer.metrics.noted[name] += values
        minibatches.start(BatchPlan.of(self.args), rollouts=index + 1)  # so that a checkpoint holds whole steps
        catch_up()
        return figures | {"num_tokens": trainer.state.num_input_tokens_seen}

    @property
    def _last_step(self) -> int:
        if self.args.max_steps < 0 and 0 < self.args.warmup_steps < 1:
            raise ValueError("A fractional `warmup_steps` needs `max_steps`.")
        return ENDLESS if self.args.max_steps < 0 else self.args.max_steps

    def _make_open(self) -> None:
        if not self.is_open and self.trainer.state.global_step:  # after `train` or `finish`, everything is set up
            self._announce(evaluates=False)
        elif not self.is_open:
            self.open(self.args.resume_from_checkpoint)

    def _announce(self, evaluates: bool) -> None:
        self.trainer.state.max_steps, self.is_open = self._last_step, True
        self.trainer.announce_run(evaluates)

    def _fit_schedules(self, plan: BatchPlan) -> None:
        """Only a rollout says how many updates it makes. Let each schedule end with the run."""
        trainer, state = self.trainer, self.trainer.state
        state.max_steps = self._last_step
        if state.global_step == 0:
            trainer.pacing.policy_updates(plan, state.max_steps)
        if not trainer.is_schedule_given:
            taken = getattr(schedules.unwrapped(trainer.lr_scheduler), "last_epoch", 0)  # none in a critic's warm-up
            schedules.stretch(trainer.lr_scheduler, self.args, taken + state.max_steps - state.global_step)
        trainer.pacing.stretch(state.max_steps)

    def _check_row_counts(self, prompts: int, completions: int, rewards: int) -> None:
        if not prompts == completions == rewards:
            raise ValueError(f"There are {prompts} prompts, {completions} completions and {rewards} rewards.")
        if len(set(counts := gather_object([prompts]))) > 1:
            raise ValueError(f"Every process must pass as many rows, not {counts}.")
        if sum(counts) % (size := self.args.num_generations):
            raise ValueError(f"{sum(counts)} rows are not whole groups of `num_generations={size}`.")


def _check(prompts: Sequence[Prompt]) -> None:
    if isinstance(prompts, str) or not len(prompts):
        raise ValueError("`prompts` must be a list of at least one prompt.")
    check_prompt_list(numbered(prompts, "`prompts`"))
