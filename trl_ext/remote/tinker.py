"""PPO and GRPO for a policy that lives on a Tinker-compatible service.

The trainers run as they do locally, around a stand-in for the policy whose forward pass asks the service.
"""

import json
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, GPT2Config, GPT2LMHeadModel

from ..fast.packing import unpadded_rows
from ..fast.scoring import ScoredTokens
from ..files import write_whole
from ..hardware import tokens_per_pass
from ..models.backbone import context_length
from ..overrides import replaced
from ..rl.batch import Batch, policy_mask, whole_rows
from ..trainers.arguments import default_args
from ..trainers.grpo import GRPOTrainer
from ..trainers.grpo_config import GRPOConfig
from ..trainers.online import OnlineTrainer
from ..trainers.ppo import PPOTrainer
from ..trainers.ppo_config import PPOConfig
from .tinker_service import Service, lora_options

FORMAT_VERSION = 1
RECORD = "tinker.json"
# The service returns the log-probs of given tokens at temperature 1, and cannot drop gradients once it has them.
_NOT_HONOURED = """
    temperature top_k top_p min_p repetition_penalty generation_kwargs cache_implementation cast_lm_head_to_fp32
    entropy_coef use_adaptive_entropy top_entropy_quantile max_approx_kl ratio_threshold sync_ref_model use_vllm
    ray_producers push_to_hub optim_args cuda_graphs
""".split()  # noqa: SIM905
_NOT_THE_PLAIN_SURROGATE = (
    "loss_type",
    "importance_sampling_level",
    "delta",
    "off_policy_mask_threshold",
    "demo_loss_coef",
)


class TinkerTrainer(OnlineTrainer):
    """Takes the arguments of the local trainer, of which these differ:

    Args:
        model: The name of a base model on the service, which is also where its tokenizer and config are read.
        ref_model: Another base model on the service. By default, `model`.
        peft_config: A `LoraConfig` that sets only `r`, `target_modules` and `lora_alpha=32`.
        deadline: Seconds that any one call to the service may take.
    """

    config_class: type

    def __init__(
        self,
        model: str,
        reward_funcs: Any = None,
        args: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        ref_model: str | None = None,
        peft_config: Any = None,
        deadline: float = 600,
        **kwargs: Any,
    ) -> None:
        args = default_args(args, self.config_class, model)
        _refuse_what_the_service_lacks(args, kwargs)
        self.service = Service(model, ref_model or model, lora_options(peft_config), args.seed, deadline)
        tokenizer = processing_class or AutoTokenizer.from_pretrained(model, trust_remote_code=args.trust_remote_code)
        with replaced(args, model_init_kwargs=None):
            super().__init__(
                _stand_in(model, args), reward_funcs, args, train_dataset, eval_dataset, tokenizer, **kwargs
            )
        self.model.forward = partial(self._forward, False)
        self._sampled: dict[tuple[int, ...], list[float]] = {}  # the sampler's log-probs, by prompt plus completion
        self._trained_logps: list[Tensor] | None = None
        self._tokens = 0.0  # in the update under way

    def _set_up_reference(self, ref_model: Any) -> None:
        self.reference, self.ref_model = None, partial(self._forward, True) if self.beta else None

    # Sampling and scoring

    def _sample(self, policy: Any, prompt_ids: list[list[int]]) -> list[list[int]]:
        sequences = self.service.sample(prompt_ids, self.max_completion_length, self.eos_token_ids)
        self._sampled = {
            (*prompt, *sequence.tokens): [0.0] * (len(prompt) - 1) + sequence.logprobs
            for prompt, sequence in zip(prompt_ids, sequences, strict=True)
        }
        return [list(sequence.tokens) for sequence in sequences]

    def _forward(self, is_reference: bool, input_ids: Tensor, attention_mask: Tensor, **kwargs: Any) -> ScoredTokens:
        """Log-probs from the service. It gives no entropy, which minus the log-prob of a sample estimates."""
        logps = self._trained_logps
        if logps is None:
            rows = [tuple(row.tolist()) for row in unpadded_rows(input_ids, attention_mask)]
            known = {} if is_reference else dict(self._sampled)
            if asked := [row for row in dict.fromkeys(rows) if row not in known]:
                sampler = self.service.reference if is_reference else self.service.sampler
                known |= zip(asked, self.service.logps(sampler, list(map(list, asked))), strict=True)
            logps = [torch.tensor(known[row]) for row in rows]
        padded = torch.zeros(input_ids[:, 1:].shape, device=input_ids.device)
        padded = padded.masked_scatter(_predicted(attention_mask), torch.cat(logps).to(padded))
        return ScoredTokens(log_probs=padded, entropy=-padded.detach())

    def _generate_and_score_completions(self, inputs: Any) -> Batch:
        batch = super()._generate_and_score_completions(inputs)
        if "old_per_token_logps" not in batch:
            batch["old_per_token_logps"] = self._policy_logps(batch)
        return batch | {"is_stale": torch.tensor(True)}  # the sampler is another program than the trainer

    # Updates

    def _pass_loss(self, model: Any, part: Batch, share: float) -> Tensor:
        """Have the service add this loss's gradient. Its losses are sums, where ours are means over `self._tokens`."""
        local_loss, (input_ids, attention_mask) = super()._pass_loss, whole_rows(part)
        if not self.model.training:
            return local_loss(model, part, share)
        rows = [row.tolist() for row in unpadded_rows(input_ids, attention_mask)]
        self._tokens, losses = float(self._tokens_per_update(part)), []

        def loss_of(logps: list[Tensor]) -> Tensor:
            with replaced(self, _trained_logps=logps):
                losses.append(local_loss(model, part, share))
            return losses[0] * self._tokens

        def along_rows(x: Tensor) -> list[Tensor]:
            x = x.view(len(rows), -1).where(policy_mask(part), 0.0)
            whole = torch.nn.functional.pad(x, (part["prompt_ids"].size(1) - 1, 0))
            return list(whole[_predicted(attention_mask)].cpu().split([len(row) - 1 for row in rows]))

        has_kl_loss = self.beta and getattr(self.args, "kl_placement", "loss") == "loss"
        if has_kl_loss or self.policy_loss_func or self.args.changed(*_NOT_THE_PLAIN_SURROGATE):
            self.service.backward_custom(rows, loss_of)
        else:
            old_logps, advantages = along_rows(part["old_per_token_logps"]), along_rows(part["advantages"])
            loss_of(self.service.backward_ppo(rows, old_logps, advantages, 1 - self.epsilon_low, 1 + self.epsilon_high))
        return losses[0].detach()

    def _accepts_update(self) -> bool:
        args = self.args
        with replaced(args, ratio_threshold=None):
            accepts = super()._accepts_update()
        if accepts:
            self._sampled = {}
            self.service.step(
                learning_rate=self.optimizer.param_groups[0]["lr"],
                beta1=args.adam_beta1,
                beta2=args.adam_beta2,
                weight_decay=args.weight_decay,
                eps=args.adam_epsilon * self._tokens,
                grad_clip_norm=args.max_grad_norm * self._tokens,
            )
        return accepts

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        logs.pop("grad_norm", None)  # the stand-in's
        super().log(logs, start_time)

    # Saving and resuming

    def _identity(self) -> dict[str, Any]:
        return super()._identity() | {
            "engine": "Tinker",
            "base model": self.service.model,
            "adapter": self.service.lora,
        }

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        record = {"format_version": FORMAT_VERSION, "base_model": self.service.model, **self.service.save()}
        with replaced(self.model, save_pretrained=lambda *_, **__: None):
            super()._save(output_dir, state_dict)
        write_whole(Path(output_dir or self.args.output_dir, RECORD), json.dumps(record, indent=2))

    def _restore_policy(self, checkpoint: str) -> None:
        self._sampled = {}
        self.service.load(json.loads(Path(checkpoint, RECORD).read_bytes())["state_path"])

    def push_to_hub(self, *args: Any, **kwargs: Any) -> None:
        raise ValueError(f"The adapter stays on the service, at the `sampler_path` in {RECORD}, and cannot be pushed.")


class TinkerPPOTrainer(TinkerTrainer, PPOTrainer):
    """PPO on a Tinker service. The critic is a small local `value_model`, or there is none."""

    config_class = PPOConfig

    def _value_and_fit(self, critic: Any, batch: Batch, fits: bool) -> Tensor:
        args = self.args
        fitting = tokens_per_pass(critic.model.config, self.accelerator.device, bool(args.activation_checkpointing), 1)
        with replaced(self, tokens_per_pass=args.max_tokens_per_pass or fitting):
            return super()._value_and_fit(critic, batch, fits)


class TinkerGRPOTrainer(TinkerTrainer, GRPOTrainer):
    """GRPO on a Tinker service. It needs no local model."""

    config_class = GRPOConfig


def _refuse_what_the_service_lacks(args: Any, trainer_kwargs: dict[str, Any]) -> None:
    refused = args.changed(*(name for name in _NOT_HONOURED if hasattr(args, name)))
    refused += ["optim"] * (not args.optim.startswith("adamw_torch"))
    refused += ["quantization_config"] * (trainer_kwargs.get("quantization_config") is not None)
    refused += ["max_completion_length=None"] * (args.max_completion_length is None)
    refused += ["several processes"] * (args.world_size > 1)
    if refused:
        raise ValueError(f"A Tinker service cannot honour {refused}.")
    if getattr(args, "critic", "none") != "none" and (args.critic == "shared" or not trainer_kwargs.get("value_model")):
        raise ValueError(
            "The service gives no hidden states. Use `critic='separate'` with a small local `value_model` that shares "
            "the policy's tokenizer, or `critic='none'`."
        )


def _stand_in(name: str, args: Any) -> GPT2LMHeadModel:
    """A model of width 1 with the policy's vocabulary, positions and stop tokens, for the schedule to run on."""
    config = AutoConfig.from_pretrained(name, trust_remote_code=args.trust_remote_code).get_text_config()
    sizes = {"vocab_size": config.vocab_size, "n_positions": min(context_length(config), 2**22)}
    model = GPT2LMHeadModel(
        GPT2Config(**sizes, n_embd=1, n_layer=1, n_head=1, bos_token_id=None, eos_token_id=config.eos_token_id)
    )
    model.config.name_or_path = name
    with suppress(OSError):  # not every model has one
        model.generation_config.eos_token_id = GenerationConfig.from_pretrained(name).eos_token_id
    return model


def _predicted(attention_mask: Tensor) -> Tensor:
    """(B, T - 1), true where a token follows another: the places of a row's log-probs."""
    return (attention_mask[:, 1:] * attention_mask[:, :-1]).bool()
