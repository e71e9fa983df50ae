"""The settings of `DPOTrainer`."""

from dataclasses import dataclass

import trl

from .supervised import SupervisedConfig, max_length_setting

_SMOOTHED_LOSSES = {"sigmoid", "robust", "exo_pair", "aot", "aot_unpaired", "udpo"}


@dataclass
class DPOConfig(SupervisedConfig, trl.DPOConfig):
    """`trl.DPOConfig`, in which `label_smoothing` also applies to the sigmoid loss."""

    max_length: int | None = max_length_setting()

    def __post_init__(self) -> None:
        super().__post_init__()
        self._refuse(
            {
                f"`label_smoothing` must lie in [0, 0.5), not {self.label_smoothing}.": not 0
                <= self.label_smoothing
                < 0.5,
                f"`label_smoothing` has no effect on {self.loss_type}, only on {sorted(_SMOOTHED_LOSSES)}.": (
                    self.label_smoothing and not _SMOOTHED_LOSSES.intersection(self.loss_type)
                ),
            }
        )
