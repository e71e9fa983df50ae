"""From the rewards of a rollout's samples to each one's normalised score."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from accelerate.utils import gather
from torch import Tensor
from trl.trainer.utils import nanstd

from ..metrics import Metrics
from ..ranks import own_rows, sum_over_ranks
from ..rewards.scale import RewardScale, Scaled
from ..rewards.shaping import credit_to_policy, total_scores
from ..stateful import Plain, Stateful
from .rollout import Reward, Rollout, Sample

if TYPE_CHECKING:
    from ..trainers.online_config import OnlineConfig


@dataclass
class Scores:
    """
    Attributes:
        last: (B,), what each of this rank's rows earns on its last token.
        dense: (B, T), its rewards for each token, unscaled, if any rank has some.
        scaled: The normalised scores of all ranks' rows, and their scale.
        by_function: (rows of all ranks, functions), the rewards as they were given, with NaN for none.
        weights: (functions,).
    """

    last: Tensor
    dense: Tensor | None
    scaled: Scaled
    by_function: Tensor
    weights: Tensor

    @property
    def totals(self) -> Tensor:
        """What TRL calls the reward: the weighted sum, before any penalty."""
        return total_scores(self.by_function, self.weights)


class Judge(Stateful):
    """Sums the rewards, takes off the missing-EOS penalty, normalises, and leaves out the rows that earned nothing."""

    def __init__(self, args: "OnlineConfig", metrics: Metrics) -> None:
        self.args, self.metrics = args, metrics
        self.scale = RewardScale(args.reward_normalization, args.reward_clip)

    def score(self, samples: list[Sample], learns: bool = True) -> tuple[Rollout, Scores]:
        """Only a rollout that the policy `learns` from moves the running statistics."""
        args, penalty = self.args, self.args.missing_eos_penalty or 0.0
        rollout = Rollout.of(samples, args.device, args.pad_to_multiple_of or 1)
        table = gather(rollout.rewards.new_tensor([[x.total for x in sample.rewards] for sample in samples]))
        is_dense = gather(rollout.is_demo.new_tensor([list(map(_is_dense, sample.rewards)) for sample in samples]))
        weights = table.new_tensor([reward.weight for reward in samples[0].rewards])
        truncated, is_demo = gather((rollout.truncated, rollout.is_demo))

        raw = total_scores(table.masked_fill(is_dense, math.nan), weights) - penalty * truncated
        # A row without a score pays the penalty out of its token rewards.
        token_sums = total_scores(table.where(is_dense, math.nan), weights) - penalty * (truncated & raw.isnan())
        apart = is_demo & (args.demo_advantage is not None)
        scaled = self.scale(raw.masked_fill(apart, math.nan), token_sums.masked_fill(apart, math.nan), update=learns)
        last = scaled.scores.where(~scaled.scores.isnan(), -penalty * truncated / scaled.token_unit)

        is_kept = (apart | ~table.isnan().all(dim=1)) & ~(truncated & args.mask_truncated_completions)
        rollout = self._counted(rollout, own_rows(is_kept), own_rows(raw))
        dense = credit_to_policy(_dense_rewards(samples, rollout), rollout.judged_mask) if is_dense.any() else None
        scores = Scores(own_rows(last), dense, scaled, table, weights)

        self._note_rewards(scores, [reward.name for reward in samples[0].rewards])
        self.metrics.note("objective/scores", raw.nanmean())
        if args.demo_ratio and learns:
            self.metrics.note_all(
                {"demo/ratio": is_demo.float().mean(), "demo/sampled_scores": raw[~is_demo].nanmean()}
            )
        return rollout, scores

    def _counted(self, rollout: Rollout, is_kept: Tensor, raw_scores: Tensor) -> Rollout:
        rollout = replace(rollout, completion_mask=rollout.completion_mask * is_kept[:, None], raw_scores=raw_scores)
        lengths = rollout.mask.sum(dim=1)
        tokens, demo_tokens = sum_over_ranks(torch.stack([lengths.sum(), (lengths * rollout.is_demo).sum()])).tolist()
        judged_tokens = tokens if self.args.demo_advantage is None else tokens - demo_tokens
        return replace(rollout, tokens=tokens, judged_tokens=judged_tokens, demo_tokens=demo_tokens)

    def _note_rewards(self, scores: Scores, names: list[str]) -> None:
        for name, column in zip(names, scores.by_function.T, strict=True):
            if name:
                self.metrics.note_all({f"rewards/{name}/mean": column.nanmean(), f"rewards/{name}/std": nanstd(column)})
        self.metrics.note_all({"reward": scores.totals.nanmean(), "reward_std": nanstd(scores.totals)})

    def state(self) -> Plain:
        return {"reward_scale": self.scale.state()}

    def restore(self, state: Plain) -> None:
        self.scale.load(state["reward_scale"])


def note_lengths(samples: list[Sample], metrics: Metrics, device: torch.device) -> int:
    """Note the lengths of all ranks' completions, without tool output. Returns their tokens and their prompts'."""
    counts = [
        (len(s.prompt_ids), len(s.completion_ids) if s.tool_mask is None else sum(s.tool_mask), s.is_truncated)
        for s in samples
    ]
    prompts, lengths, truncated = gather(torch.tensor(counts, device=device)).T
    ended = lengths.new_zeros(1) if truncated.all() else lengths[truncated == 0]
    for kind, x in (("length", lengths.float()), ("terminated_length", ended.float())):
        metrics.note_all({f"completions/{name}_{kind}": getattr(x, name)() for name in ("mean", "min", "max")})
    metrics.note("completions/clipped_ratio", truncated.float().mean())
    return int(prompts.sum() + lengths.sum())


def _is_dense(reward: Reward) -> bool:
    return isinstance(reward.value, list)


def _dense_rewards(samples: list[Sample], rollout: Rollout) -> Tensor:
    dense = torch.zeros(rollout.completion_ids.shape)
    for row, sample in enumerate(samples):
        for reward in filter(_is_dense, sample.rewards):
            dense[row, : len(sample.completion_ids)] += reward.weight * torch.tensor(reward.value)
    return dense.to(rollout.row.device)
