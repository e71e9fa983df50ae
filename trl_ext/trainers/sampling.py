"""How PPO and GRPO sample and score tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import trl
from datasets import IterableDataset
from torch import Tensor
from transformers import GenerationConfig

from ..fast.decoding import Decoder, ReplayingDecoder, has_experts, is_replayable
from ..fast.sampling import can_sample, sample
from ..fast.scoring import is_fast
from ..fast.stopping import StopStrings
from ..models.backbone import without_peft
from ..models.sharding import filled
from ..overrides import replaced
from ..rl.batch import Batch, whole_rows
from .clock import PhaseClock
from .prompts import end_of_turn_id, own_prompt_ids
from .reward_sources import as_list

# A pass without gradients keeps one layer's activations, and so has room for more tokens.
NO_GRAD_ROOM = 4


class FastSampling(trl.GRPOTrainer):
    """Puts our sampler in the place of `generate`, wherever it gives the same distribution."""

    clock: PhaseClock
    positions: int
    tokens_per_pass: int
    skeleton: Any  # the policy as it was before any engine wrapped it, without weights
    _gathered: Any = None

    def _find_stop_tokens(self, declared: int | list[int] | None) -> None:
        """Add to TRL's stop tokens those that the model's config `declared`, and those of `generation_kwargs`."""
        settings = self.args.generation_kwargs or {}
        found = [*self.eos_token_ids, *as_list(declared), end_of_turn_id(self), *as_list(settings.get("eos_token_id"))]
        self.eos_token_ids: list[int] = [token for token in dict.fromkeys(found) if token is not None]
        strings = as_list(settings.get("stop_strings"))
        if not all(isinstance(string, str) and string for string in strings):
            raise ValueError(f"Each of `stop_strings` must be text that is not empty, unlike {strings}.")
        self.stop_strings = StopStrings(self._tokenizer, strings) if strings else None
        if not self.use_vllm:
            self.generation_kwargs["eos_token_id"] = self.generation_config.eos_token_id = self.eos_token_ids

    def get_train_dataloader(self) -> Any:
        dataset, needed = self.train_dataset, self.args.generation_batch_size // self.num_generations
        if dataset is None:
            raise ValueError("`train()` needs a `train_dataset`. Without one, use `generate` and `step`.")
        if not isinstance(dataset, IterableDataset):
            if len(dataset) < needed:
                raise ValueError(
                    f"A rollout takes {needed} prompts, and the training dataset has {len(dataset)}. Lower "
                    "`generation_batch_size` or `per_device_train_batch_size`, or raise `num_generations`."
                )
            return super().get_train_dataloader()
        with replaced(self, train_dataset=self._endless(dataset), shuffle_dataset=False):
            return super().get_train_dataloader()

    def _endless(self, stream: IterableDataset) -> IterableDataset:
        """A stream that never ends has no epochs, whose length a resumed run could not know."""
        return (stream.shuffle(seed=self.args.seed) if self.shuffle_dataset else stream).repeat(None)

    @property
    def _has_spread_weights(self) -> bool:
        return self.is_fsdp_enabled or self._dist.is_zero3

    @property
    def _has_own_sampler(self) -> bool:
        return is_fast(self.model) and not self.use_vllm and can_sample(self.generation_kwargs)

    @property
    def _decoder(self) -> type[Decoder]:
        wanted = self.args.cuda_graphs
        if wanted is None:
            wanted = self.accelerator.device.type == "cuda" and is_replayable(self.skeleton or self.model)
        return ReplayingDecoder if wanted else Decoder

    def _check_cuda_graphs(self) -> None:
        stays_spread = self._has_spread_weights and not self.args.ds3_gather_for_generation
        if self.args.cuda_graphs and (has_experts(self.model) or stays_spread or not self._has_own_sampler):
            raise ValueError("`cuda_graphs` needs a model without experts, and settings that the fast sampler serves.")

    @contextmanager
    def _whole_policy(self) -> Iterator[None]:
        """Gather a sharded policy once for all turns, in which ranks may then take different numbers of steps."""
        if not (self._has_spread_weights and self.args.ds3_gather_for_generation) or self.use_vllm or self.rollout_func:
            yield
            return
        with (
            filled(self.skeleton, self.model, self.accelerator.device, self.compute_dtype) as policy,
            replaced(self, _gathered=policy),
            replaced(policy, generate=partial(policy.generate, synced_gpus=False)),
        ):
            yield

    def _generate(self, prompts: list[Any]) -> Any:
        with self._whole_policy():
            results = super()._generate(prompts)
        self._truncated = torch.tensor([not self._has_ended(ids) for ids in results[1]], device=self.accelerator.device)
        # TRL's figures know of no stop strings, and count a last pad token as an end.
        lengths = torch.tensor([sum(mask) for mask in results[2]] if results[2] else list(map(len, results[1])))
        lengths, truncated = self.accelerator.gather((lengths.to(self._truncated.device).float(), self._truncated))
        metrics, ended = self._metrics[self._mode], lengths.new_zeros(1) if truncated.all() else lengths[~truncated]
        metrics["completions/clipped_ratio"][-1] = float(truncated.float().mean())
        for name in ("mean", "min", "max"):
            metrics[f"completions/{name}_terminated_length"][-1] = float(getattr(ended, name)())
        return results

    def _has_ended(self, ids: list[int]) -> bool:
        ends_in_string = self.stop_strings is not None and self.stop_strings.end_in(ids)
        return ends_in_string or (bool(ids) and ids[-1] in self.eos_token_ids)

    def _tokenize_prompts(self, prompts: list[Any], places: list[str] | None = None) -> Any:
        prompt_ids, images = super()._tokenize_prompts(prompts)
        prompt_ids = [own_prompt_ids(prompt, self) or ids for prompt, ids in zip(prompts, prompt_ids, strict=True)]
        positions, new_tokens = self.positions, self.max_completion_length or 1
        for row, ids in enumerate(prompt_ids):
            if not 0 < len(ids) <= positions - new_tokens:
                place = places[row] if places else f"Row {row} of the batch"
                raise ValueError(
                    f"{place} ({prompts[row]!r:.80}) has {len(ids)} tokens. It needs at least "
                    f"one, and must leave room for `max_completion_length` ({new_tokens}) in the model's {positions} "
                    "positions. Change or remove the row, or lower that setting."
                )
        return prompt_ids, images

    def _generate_single_turn(self, prompt_ids: list[list[int]], images: Any, num_generations: int) -> Any:
        sampled = self._sample_turn(prompt_ids, images, num_generations)
        if self.stop_strings is None:
            return sampled
        lengths = [self.stop_strings.length(ids) for ids in sampled[0]]
        return tuple(rows and [row[:length] for row, length in zip(rows, lengths, strict=True)] for rows in sampled)

    def _sample_turn(self, prompt_ids: list[list[int]], images: Any, num_generations: int) -> Any:
        policy = self._gathered or self.model
        lm, was_training = without_peft(policy), policy.training
        policy.eval()
        try:
            with self.clock.phase("sampling"):
                if self._has_own_sampler and (self._gathered or not self._has_spread_weights):
                    return self._sample(lm, prompt_ids), None, None
                # `generate` would take each setting that the trainer leaves unset from the model's own config.
                with (
                    replaced(lm, generation_config=GenerationConfig()),
                    replaced(self, model_wrapped=self._gathered or self.model_wrapped),
                ):
                    return super()._generate_single_turn(prompt_ids, images, num_generations)
        finally:
            policy.train(was_training)

    def _sample(self, policy: Any, prompt_ids: list[list[int]]) -> list[list[int]]:
        with self.accelerator.autocast():
            room, precise = NO_GRAD_ROOM * self.tokens_per_pass, self.args.cast_lm_head_to_fp32
            settings, stops = self.generation_kwargs, self.stop_strings
            return sample(policy, prompt_ids, settings, room, precise, decoder=self._decoder, stop_strings=stops)

    def _get_per_token_logps_and_entropies(
        self, model: Any, ids: Tensor, mask: Tensor, width: int, **kwargs: Any
    ) -> Any:
        if torch.is_grad_enabled():
            return super()._get_per_token_logps_and_entropies(model, ids, mask, width, **kwargs)
        # Whole groups go together, so that their prompt is read once.
        longest = int(self.accelerator.gather(torch.tensor(ids.size(1), device=ids.device)).max())
        rows = max(NO_GRAD_ROOM * self.tokens_per_pass // longest, 1)
        kwargs["batch_size"] = rows // self.num_generations * self.num_generations or rows
        with self.clock.phase("scoring"):
            return super()._get_per_token_logps_and_entropies(model, ids, mask, width, **kwargs)

    @torch.no_grad()
    def _policy_logps(self, batch: Batch) -> Tensor:
        extras = {name: batch.get(name) for name in ("images", "sampling_mask")}
        (ids, mask), width = whole_rows(batch), batch["completion_ids"].size(1)
        return self._get_per_token_logps_and_entropies(self.model, ids, mask, width, **extras)[0]
