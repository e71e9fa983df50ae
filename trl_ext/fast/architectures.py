"""The architectures that the fast path serves. Any other takes TRL's path.

To add one, put its `model_type` in a list below and run `pytest tests/fast -k <model_type>`, which compares a tiny
model's scores, gradients and samples with those of its own forward pass and `generate`. If it has sliding windows
or scales its logits, switch that on for the tiny model, in `EXTRAS` of `tests/tiny.py`.
"""

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

# These run their own layers, which must hand their keyword arguments on to transformers' `AttentionInterface`.
_DENSE = ("cohere", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "olmo2", "phi", "phi3")
_WITH_EXPERTS = ("mixtral", "qwen3_moe")
# These have Llama's decoder layer, and also get a fused forward pass for it.
_LLAMA_LIKE = ("granite", "llama", "mistral", "qwen2", "qwen3", "smollm3")
FAST_ARCHITECTURES = _DENSE + _WITH_EXPERTS + _LLAMA_LIKE


def has_fast_path(model: PreTrainedModel) -> bool:
    config = model.config
    # These rotary embeddings depend on the longest row of the batch.
    rope_follows_batch = any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("dynamic", "longrope"))
    return (
        config.model_type in FAST_ARCHITECTURES
        and not rope_follows_batch
        and not getattr(config, "use_bidirectional_attention", False)
        and len(set(getattr(model, "hf_device_map", {}).values())) <= 1
    )


def is_llama_layer(module: nn.Module) -> bool:
    family = type(module).__module__.rpartition(".modeling_")[2]
    return family in _LLAMA_LIKE and type(module).__name__.endswith("DecoderLayer")


def logit_shaping(config: PreTrainedConfig) -> tuple[float, float | None]:
    """What a model multiplies its output layer's products by, and the soft cap that it then puts on them."""
    scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
    return scale, getattr(config, "final_logit_softcapping", None)
