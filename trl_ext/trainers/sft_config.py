"""The settings of `SFTTrainer`."""

from dataclasses import dataclass

import trl

from ..losses.kd import DIVERGENCES
from .config import setting
from .supervised import SupervisedConfig, max_length_setting

DEFAULT_KD_COEF = 0.4


@dataclass
class SFTConfig(SupervisedConfig, trl.SFTConfig):
    """`trl.SFTConfig`, with critical-token weights and distillation."""

    max_length: int | None = max_length_setting()
    critical_tokens: list[str] | None = setting(None, "Tokens to weight, as strings or (in Python and YAML) as ids.")
    critical_alpha: float = setting(1.0, "The weight of a critical token. Others weigh 1.", bounds=(0, float("inf")))
    kd_coef: float | None = setting(
        None, f"The teacher's share of the loss, {DEFAULT_KD_COEF} by default.", bounds=(0, 1)
    )
    kd_temperature: float = setting(1.0, "Softens both models' distributions for distillation.", positive=True)
    kd_divergence: str = setting("forward_kl", "What distillation minimises.", allowed=DIVERGENCES)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._refuse(
            {
                "`critical_alpha` has no effect without `critical_tokens`.": self.critical_alpha != 1
                and not self.critical_tokens,
                "`critical_tokens` must be a list.": isinstance(self.critical_tokens, str | int),
            }
        )
