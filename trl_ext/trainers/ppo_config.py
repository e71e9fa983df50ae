"""The settings of `PPOTrainer`."""

from dataclasses import dataclass
from math import inf

from ..losses.kl import KL_ESTIMATORS
from ..rl.critics import CRITICS
from ..rl.schedules import follows_metric
from .bridge import parse_as_dicts
from .config import setting
from .online_config import OnlineConfig


@dataclass
class PPOConfig(OnlineConfig):
    """`trl.GRPOConfig` with PPO's defaults and the settings of a critic. Each field's `help` describes it."""

    # TRL's settings, with other defaults
    learning_rate: float = setting(1e-5, "The policy's peak learning rate.")
    beta: float = setting(0.05, "Weight of the KL to the reference. At 0 no reference is kept.", bounds=(0, inf))
    num_generations: int = setting(1, "Completions sampled for each prompt.", positive=True)
    num_iterations: int = setting(2, "Epochs over each rollout.", positive=True)
    per_device_eval_batch_size: int = setting(32, "Completions that each device samples at once in evaluation.")
    disable_dropout: bool = setting(True, "Switch off dropout, which would add noise to every probability ratio.")
    reward_normalization: str = setting(
        "running",
        "Standardise scores by the statistics of recent rollouts ('running'), of this one ('batch'), or 'none'.",
        allowed=("running", "batch", "none"),
    )

    # Advantages
    critic: str = setting(
        "separate",
        "A 'separate' model, a head 'shared' with the policy's backbone, a 'probe' that is solved in closed form on "
        "the policy's hidden states, or 'none': the score is the advantage.",
        allowed=CRITICS,
    )
    gamma: float = setting(1.0, "Discount for each token.", bounds=(0, 1))
    lam: float = setting(1.0, "GAE's lambda. Below 1 it relies on the critic to carry a score back.", bounds=(0, 1))
    adaptive_lam_alpha: float | None = setting(
        None, "In the place of `lam`, use 1 - 1 / (this x the completion's length), within [0, 1].", positive=True
    )
    whiten_rewards: bool = setting(False, "Scale a rollout's per-token rewards to unit variance, keeping their mean.")
    whiten_advantages: bool | None = setting(
        None, "Standardise a rollout's advantages. By default they are only centred, and only if its rewards are equal."
    )
    bootstrap_truncated: bool = setting(False, "Let a cut-off completion end on the value of its last state, not 0.")

    # Staying near the reference
    kl_estimator: str = setting("k1", "How each token's KL is estimated.", allowed=KL_ESTIMATORS)
    kl_placement: str = setting("reward", "Put the KL in the 'reward' or in the 'loss'.", allowed=("reward", "loss"))
    kl_target: float | None = setting(None, "Adapt `beta` to bring a completion's KL to this.", positive=True)
    kl_horizon: int = setting(10_000, "`beta` moves by at most a fifth over this many completions.", positive=True)

    # Guards on the policy's updates
    max_approx_kl: float | None = setting(
        None, "Skip the rest of a rollout's updates once mean(ratio - 1 - log ratio) passes this.", positive=True
    )
    ratio_threshold: float | None = setting(10.0, "Skip an update whose mean ratio passes this.", positive=True)

    # The critic's training. `None` takes the policy's setting.
    critic_warmup_steps: int = setting(0, "Rollouts at the start from which only the critic learns.", bounds=(0, inf))
    value_lam: float | None = setting(None, "The lambda of the critic's targets.", bounds=(0, 1))
    value_num_iterations: int | None = setting(None, "A separate critic's epochs over each rollout.", positive=True)
    vf_coef: float = setting(0.1, "Weight of the value loss.", bounds=(0, inf))
    cliprange_value: float | None = setting(0.2, "Clip range of the value loss; None for no clipping.", positive=True)
    value_learning_rate: float | None = setting(None, "The critic's `learning_rate`.", bounds=(0, inf))
    value_adam_beta1: float | None = setting(None, "The critic's `adam_beta1`.")
    value_adam_beta2: float | None = setting(None, "The critic's `adam_beta2`.")
    value_weight_decay: float | None = setting(None, "The critic's `weight_decay`.")
    value_max_grad_norm: float | None = setting(None, "The critic's `max_grad_norm`.")
    value_warmup_steps: float | None = setting(None, "The critic's `warmup_steps`, for its learning rate.")
    value_lr_scheduler_type: str | None = setting(None, "The critic's `lr_scheduler_type`.")
    value_lr_scheduler_kwargs: dict | str | None = setting(None, "The critic's `lr_scheduler_kwargs`.")

    needs_groups = False

    @property
    def trained_models(self) -> int:
        return 2 if self.critic == "separate" else 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._refuse(self._conflicts())

    def _conflicts(self) -> dict[str, object]:
        value_settings = [name for name in vars(self) if name.startswith("value_")]
        need_steps = self.changed("vf_coef", "cliprange_value", *value_settings, "critic_warmup_steps")
        need_critic = self.changed("lam", "adaptive_lam_alpha", "bootstrap_truncated") + need_steps
        need_groups = self.changed("scale_rewards", "multi_objective_aggregation", "off_policy_mask_threshold")
        need_groups += ["loss_type='vespo'"] * (self.loss_type == "vespo")
        return {
            f"{need_critic} have no effect with `critic='none'`.": self.critic == "none" and need_critic,
            f"{need_steps} have no effect on a probe, which takes no steps.": self.critic == "probe" and need_steps,
            f"{need_groups} assume one advantage for each completion, and PPO has one for each token.": need_groups,
            "`adaptive_lam_alpha` takes the place of `lam`. Set only one.": (
                self.adaptive_lam_alpha and self.changed("lam")
            ),
            "A shared head learns in the policy's passes, so `value_num_iterations` needs `critic='separate'`.": (
                self.critic == "shared" and self.value_num_iterations
            ),
            f"`value_lr_scheduler_type={self.value_lr_scheduler_type!r}` follows evaluations, so it needs an "
            "`eval_strategy` and a `metric_for_best_model`.": follows_metric(self.value_lr_scheduler_type)
            and (self.eval_strategy == "no" or not self.metric_for_best_model),
            "`kl_target` scales `beta`, so `beta` must start above 0.": self.kl_target and not self.beta,
            "`mask_truncated_completions` removes the rows that `bootstrap_truncated` acts on. Set only one.": (
                self.mask_truncated_completions and self.bootstrap_truncated
            ),
            "k1 in the loss has no expected gradient without `use_bias_correction_kl`. Use `kl_estimator='k3'`.": (
                self.kl_placement == "loss" and self.kl_estimator == "k1" and not self.use_bias_correction_kl
            ),
            f"A rollout of {self.generation_batch_size} completions must be a whole number of updates of "
            f"`per_device_train_batch_size` x `gradient_accumulation_steps` x {self.world_size} process(es).": (
                self.steps_per_generation % self.gradient_accumulation_steps or not self.steps_per_generation
            ),
            "PPO does not support fp16's loss scaling. Use bf16, or neither.": self.mixed_precision == "fp16",
        }


parse_as_dicts(PPOConfig, "value_lr_scheduler_kwargs")
