"""The settings of `GRPOTrainer`."""

from dataclasses import dataclass

from .online_config import OnlineConfig


@dataclass
class GRPOConfig(OnlineConfig):
    """`trl.GRPOConfig`, with a missing-EOS penalty, reward normalisation and a token budget."""

    @property
    def shapes_scores(self) -> bool:
        shapes = self.missing_eos_penalty or self.reward_clip or self.reward_normalization != "none"
        return bool(shapes) or self.demo_advantage is not None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._refuse(
            {
                "`scale_rewards` standardises the scores again, which cancels `reward_normalization`. Set "
                "`scale_rewards='none'`.": (
                    self.reward_normalization != "none" and self.scale_rewards != "none" and not self.reward_clip
                ),
                "`missing_eos_penalty`, `reward_normalization`, `reward_clip` and `demo_advantage` act on the summed "
                "score, so they need `multi_objective_aggregation='sum_then_normalize'`.": (
                    self.shapes_scores and self.multi_objective_aggregation != "sum_then_normalize"
                ),
            }
        )
