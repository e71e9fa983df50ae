"""The models beside the policy: a reference, a critic or a teacher."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from peft import PeftModel
from transformers import AutoTokenizer, PreTrainedTokenizerBase, TrainingArguments
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from ..fast.preparation import prepare_layers
from ..fast.scoring import add_fast_scoring, is_fast
from ..models.backbone import Model, backbone_of
from ..models.base import ModelWithValueHead, load_beside_head
from ..models.copying import twin
from ..models.engine import Engine
from ..models.internals import unpartitioned_loading
from ..models.loading import find_file
from ..models.preparation import freeze, keep_updates_exact, narrow_embeddings, run_head_in_float32
from ..models.sharding import from_rank_0, shard
from ..models.stock import is_stock
from ..models.value_head import ValueHead, read_head
from ..models.value_model import ValueModel
from ..rl.reference import Reference
from ..stateful import Plain

ModelSource = str | Path | Model | ModelWithValueHead


def loading_options(args: TrainingArguments, other_model: bool = False) -> Plain:
    """The `from_pretrained` arguments for the policy, or those of them that suit an `other_model`."""
    options = {"trust_remote_code": args.trust_remote_code, **(args.model_init_kwargs or {})}
    policy_only = ("revision", "quantization_config", "device_map") if other_model else ()
    return {name: value for name, value in options.items() if name not in policy_only}


def language_model(model: ModelSource, argument: str) -> str | Path | Model:
    """`model` without any value head."""
    if isinstance(model, ValueModel):
        raise TypeError(f"`{argument}` needs a language model. A `ValueModel` gives values and no logits.")
    return model.pretrained_model if isinstance(model, ModelWithValueHead) else model


def head_of(policy: ModelSource, args: TrainingArguments) -> ValueHead | None:
    """The value head that came with the `policy` as it was given, in memory or on disk."""
    if isinstance(policy, ModelWithValueHead):
        return policy.v_head
    saved = read_head(str(policy), **loading_options(args)) if isinstance(policy, str | Path) else None
    return saved.head if saved and not saved.separate else None


def dpo_reference(
    policy: str | Model, given: ModelSource | None, args: TrainingArguments, has_new_adapter: bool
) -> Model | None:
    """The `ref_model` to give TRL's DPO trainer, or `None` where the one that it finds by itself is right."""
    if given is not None:
        model = _loaded(language_model(given, "ref_model"), args)
        is_part_of_policy = not isinstance(policy, str) and set(model.parameters()) & set(policy.parameters())
        return twin(model).requires_grad_(False) if is_part_of_policy else model
    if isinstance(policy, PeftModel):
        # TRL copies the adapter named "default", and switches all others off for good.
        return None if policy.active_adapters == ["default"] else twin(policy).requires_grad_(False)
    if isinstance(policy, str) or has_new_adapter or args.precompute_ref_log_probs:
        return None
    # TRL would reload the reference from the policy's path, and so miss any change made in memory.
    keep_updates_exact(policy)
    return twin(policy, share_frozen=False).requires_grad_(False)


@dataclass
class Companions:
    """Opens an id, path or model. It must share the policy's token ids. Errors name the trainer's `argument`."""

    policy: Model
    tokenizer: PreTrainedTokenizerBase
    args: TrainingArguments
    engine: Engine

    def open(self, source: ModelSource, argument: str, load: Callable[..., Model] = load_beside_head) -> Model:
        with unpartitioned_loading():
            model = _loaded(source, self.args, load)
        backbone = model.pretrained_model if isinstance(model, ModelWithValueHead) else model
        prepare_layers(backbone, self.args.use_cpu, self.engine.is_sharded)
        self._check_tokens(
            model, str(source) if isinstance(source, str | Path) else model.config.name_or_path, argument
        )
        return model

    def frozen(self, source: ModelSource, argument: str, stays_fixed: bool = True) -> Model:
        """`source` frozen on the engine's device. The policy's own weights are copied first."""
        source = language_model(source, argument)
        model: Model = self.policy if source is self.policy else self.open(source, argument)
        if self.engine.is_sharded:
            return self._sharded(twin(model, share_frozen=False))
        if set(model.parameters()) & set(self.policy.parameters()):
            model = twin(model, share_frozen=stays_fixed)
        can_round = stays_fixed and model is not source and is_fast(model) and all(map(is_stock, model.modules()))
        dtype = self.engine.compute_dtype if can_round else None
        # Frozen embeddings may be shared with the policy, and a tied output layer may be asked for in float32.
        has_float32_head = getattr(self.args, "cast_lm_head_to_fp32", False)
        if dtype and model.get_input_embeddings().weight.requires_grad and not has_float32_head:
            narrow_embeddings(model, dtype)
        return freeze(model, dtype).to(self.engine.device)

    def reference(self, given: ModelSource | None) -> Reference:
        """The given model, or else the policy as it is now, sharing whatever the policy keeps frozen."""
        args, policy = self.args, self.policy
        if args.sync_ref_model and (isinstance(policy, PeftModel) or self.engine.is_sharded):
            raise ValueError("`sync_ref_model` needs a full model that is not sharded, and not an adapter.")
        model = self.frozen(policy if given is None else given, "ref_model", not args.sync_ref_model)
        if args.cast_lm_head_to_fp32:
            run_head_in_float32(model)
        add_fast_scoring(model, args.temperature, cast_lm_head_to_fp32=args.cast_lm_head_to_fp32)
        weights = policy.named_parameters(remove_duplicate=False)
        trained = {name for name, weight in weights if weight.requires_grad and given is None}
        saved = {name for name, _ in model.named_parameters() if name in trained or args.sync_ref_model}
        return Reference(model, saved, args.should_save)

    def value_model(self, source: ModelSource, head: ValueHead | None = None) -> ValueModel:
        """A separate critic. Only a `ValueModel` is trained in place: another may also be the reward model."""
        model = self.policy if source is self.policy else self.open(source, "value_model", ValueModel.from_pretrained)
        if not isinstance(model, ValueModel):
            if isinstance(model, ModelWithValueHead):
                model, head = model.pretrained_model, model.v_head
            model = ValueModel(twin(model, share_frozen=not self.engine.is_sharded), copy.deepcopy(head))
        config = model.config
        if config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False):
            raise ValueError(
                f"`value_model` is a {config.model_type} encoder, which sees later tokens. A critic must be causal."
            )
        return model

    def _sharded(self, model: Model) -> Model:
        """Whichever engine the policy has, FSDP2 spreads the backbone. The output layer stays whole."""
        for weight in model.parameters():  # not buffers, such as rotary frequencies
            weight.data = weight.data.to(self.engine.compute_dtype or weight.dtype)
        shard(backbone_of(freeze(model, None)), self.engine.device)
        from_rank_0(model, self.engine.device)
        return model

    def _check_tokens(self, model: Model, origin: str, argument: str) -> None:
        ours = self.tokenizer.get_vocab()
        theirs = _vocabulary(origin, self.args) if origin and origin != self.policy.config.name_or_path else {}
        for token, index in theirs.items():
            if ours.get(token, index) != index or (token not in ours and index < self.tokenizer.vocab_size):
                raise ValueError(
                    f"`{argument}` has another tokenizer than the policy: {token!r} is {index} there and "
                    f"{ours.get(token, 'absent')} here."
                )
        size = model.config.get_text_config().vocab_size
        if size < min(len(ours), self.policy.config.get_text_config().vocab_size):
            raise ValueError(f"`{argument}` knows {size} tokens, and the policy's tokenizer has {len(ours)}.")


def _loaded(source: ModelSource, args: TrainingArguments, load: Callable[..., Model] = load_beside_head) -> Model:
    return load(str(source), **loading_options(args, other_model=True)) if isinstance(source, str | Path) else source


def _vocabulary(origin: str, args: TrainingArguments) -> dict[str, int]:
    """The token map saved with a model, if there is one to compare."""
    try:
        if not any(find_file(origin, name) for name in ("tokenizer_config.json", "tokenizer.json")):
            return {}
    except OSError:  # a model in memory may outlive the folder it came from
        return {}
    return AutoTokenizer.from_pretrained(origin, trust_remote_code=args.trust_remote_code).get_vocab()
