"""What looks wrong in a run, and the setting to try. The thresholds are rules of thumb."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil, isfinite, nan
from statistics import fmean, pstdev

from .record import SAMPLED, RunRecord

FEWEST_POINTS = 4


@dataclass
class Finding:
    title: str
    evidence: str
    remedy: str


def quarter(run: RunRecord, key: str, which: int = -1) -> float:
    """The mean of `key` over one of the run's four quarters, by default the last. NaN if it was not logged."""
    values = run.curve(key)[1]
    which %= 4
    part = values[len(values) * which // 4 : ceil(len(values) * (which + 1) / 4)]
    return fmean(part) if part else nan


def points(run: RunRecord) -> int:
    """How often the run has logged the figure that shows whether it learns."""
    return len(run.curve("reward" if run.is_online else "loss")[0])


def _now(run: RunRecord, name: str) -> str:
    value = run.settings.get(name)
    return name if value is None else f"{name} (now {value:g})"


def diagnose(run: RunRecord) -> Iterator[Finding]:
    """A comparison with NaN is false, so a rule about something that was not logged finds nothing."""
    slower = f"lower {_now(run, 'learning_rate')}"
    has_trend = points(run) >= FEWEST_POINTS
    watched = ("loss", "grad_norm", "loss/value", "value/grad_norm")
    if broken := [key for key in watched if not all(isfinite(entry.get(key) or 0) for entry in run.log)]:
        yield Finding(
            "Numbers overflowed", f"{' and '.join(broken)} became NaN or infinite.", f"Resume earlier, and {slower}."
        )

    kl, middle_kl = quarter(run, "objective/kl"), quarter(run, "objective/kl", 1)
    per_token = kl / max(quarter(run, "completions/mean_length"), 1) if isfinite(kl) else quarter(run, "kl")
    if per_token > 1 or (kl > 20 and kl > 2.5 * middle_kl):
        evidence = f"The KL ends at {per_token:.2f} for each token" + (f", {kl:.0f} in all." if isfinite(kl) else ".")
        yield Finding("Runaway KL", evidence, f"Raise {_now(run, 'beta')}, set PPO's kl_target, or {slower}.")
    if kl < -1:
        evidence = f"The KL ends at {kl:.1f}, so completions do not come from the distribution that is scored."
        yield Finding("Negative KL", evidence, "Turn off top_k, top_p and repetition_penalty, or set kl_estimator=k3.")

    if has_trend and (explained := quarter(run, "value/explained_variance")) < 0.1:
        remedy = f"Raise {_now(run, 'value_learning_rate')}, set critic_warmup_steps, or save its cost: critic=none."
        if run.settings.get("critic") == "probe":
            remedy = "A probe then acts as a mean baseline. Larger rollouts give it more to learn from."
        yield Finding("The critic explains nothing", f"Explained variance ends at {explained:.2f}.", remedy)

    if (cut_off := quarter(run, "completions/clipped_ratio")) > 0.5:
        remedy = (
            f"If they should end, raise {_now(run, 'max_completion_length')} or {_now(run, 'missing_eos_penalty')}."
        )
        yield Finding("Most answers are truncated", f"{cut_off:.0%} of late completions have no stop token.", remedy)

    first, last = quarter(run, "entropy", 0), quarter(run, "entropy")
    if has_trend and last < 0.1 * first:
        evidence = f"Entropy fell from {first:.2f} to {last:.2f}."
        yield Finding(
            "Entropy collapsed",
            evidence,
            f"Unless the task is solved, raise epsilon_high or entropy_coef, or {slower}.",
        )

    if (clipped := quarter(run, "clip_ratio/region_mean")) > 0.3:
        yield Finding(
            "Updates are too large", f"{clipped:.0%} of tokens are clipped.", f"Lower num_iterations, or {slower}."
        )
    if (skipped := quarter(run, "policy/skipped_updates")) > 0.5:
        evidence = f"{skipped:.0%} of late updates were skipped."
        yield Finding("Most updates are skipped", evidence, f"Raise max_approx_kl or ratio_threshold, or {slower}.")

    if has_trend:
        yield from _reward_trend(run) if run.is_online else _loss_trend(run)


def _reward_trend(run: RunRecord) -> Iterator[Finding]:
    """It reads the reward that the page shows, of which the score lacks the token rewards."""
    rewards, gain = run.curve("reward")[1], quarter(run, "reward") - quarter(run, "reward", 0)
    subject = "It"
    # Demonstrations earn more than samples do, so the reward falls as they fade.
    if len(run.curve(SAMPLED)[0]) >= FEWEST_POINTS and not run.curve("objective/token_rewards")[0]:
        subject, gain = "The score without demonstrations", quarter(run, SAMPLED) - quarter(run, SAMPLED, 0)
    if pstdev(rewards) == 0 and not any(run.curve("reward_std")[1]):
        remedy = "Check the reward function. If the task is too hard to stumble on, set demo_ratio."
        yield Finding("The reward never varies", f"Every completion's reward was {rewards[0]:g}.", remedy)
    elif gain <= 0:
        evidence = f"{subject} changed by {gain:+.3g} from the first quarter to the last."
        remedy = f"Raise generation_batch_size, or try another {_now(run, 'learning_rate')}."
        yield Finding("The reward is not rising", evidence, remedy)


def _loss_trend(run: RunRecord) -> Iterator[Finding]:
    if (change := quarter(run, "loss") - quarter(run, "loss", 0)) >= 0:
        evidence = f"It changed by {change:+.3g} from the first quarter to the last."
        yield Finding("The loss is not falling", evidence, f"Try another {_now(run, 'learning_rate')}.")
