"""The fast path against each model's own forward pass and `generate`."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from trl.trainer.utils import pad

from trl_ext.fast import cpu_attention, lm_head, packing, padded_blocks, sampling
from trl_ext.fast.architectures import FAST_ARCHITECTURES
from trl_ext.fast.attention import Attention, run_backbone
from trl_ext.fast.lm_head import STATISTICS, LMHead
from trl_ext.fast.packing import Packing, split_by_tokens
from trl_ext.fast.preparation import prepare_layers
from trl_ext.fast.sampling import sample
from trl_ext.fast.scoring import add_fast_scoring, is_fast

# Shared prompts, a shared opening, a repeated row, and rows longer than the sliding window.
PROMPTS = [[7, 8, 9, 10, 11, 12], [7, 8, 9, 10, 11, 12], [7, 13], [14], [7, 8, 9, 10, 11, 12], [7, 15, 16, 17, 18]]
COMPLETIONS = [[20, 21, 0], [22], [23, 24, 25, 26, 27, 28, 29], [0], [20, 21, 0], [30, 1, 31]]
SETTINGS = {"max_new_tokens": 10, "eos_token_id": [0, 9], "do_sample": True}


def padded_batch(prompts=PROMPTS, completions=COMPLETIONS):
    def padded(fill, value=None):
        parts = [
            [torch.tensor(row if value is None else [value] * len(row)) for row in rows]
            for rows in (prompts, completions)
        ]
        return pad(parts[0], fill, "left"), pad(parts[1], fill)

    prompt_ids, completion_labels = padded(-100)
    labels = torch.cat([torch.full_like(prompt_ids, -100), completion_labels], dim=1)
    return {
        "input_ids": torch.cat(padded(1), dim=1),
        "attention_mask": torch.cat(padded(0, 1), dim=1),
        "labels": labels,
    }


def fast_model(architecture, temperature=1.0, **changes):
    model = tiny.model(architecture, **changes)
    prepare_layers(model, on_cpu=True, is_sharded=False)
    add_fast_scoring(model, temperature, ("log_probs", "entropy"))
    return model


@contextmanager
def tokens_fed():
    """A list that receives how many tokens each pass embeds. A hook would send the model down the plain path."""
    counts, embed = [], F.embedding
    with patch.object(F, "embedding", lambda ids, *args: counts.append(ids.numel()) or embed(ids, *args)):
        yield counts


def gradients(model, logps, entropy):
    (logps * torch.linspace(-1, 2, len(logps)) + 0.3 * entropy).sum().backward()
    return {name: weight.grad for name, weight in model.named_parameters()}


def plain_results(architecture):
    model = tiny.model(architecture)
    rows = [tiny.solo_logps(model, *row, temperature=0.7) for row in zip(PROMPTS, COMPLETIONS, strict=True)]
    logps, entropy = (torch.cat(column) for column in zip(*rows, strict=True))
    return logps, entropy, gradients(model, logps, entropy)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("architecture", [*FAST_ARCHITECTURES, "opt", "mamba"])
def test_log_probs_and_gradients_equal_those_of_each_row_alone(architecture, checkpointing):
    model = fast_model(architecture, temperature=0.7)
    assert is_fast(model) == (architecture in FAST_ARCHITECTURES)
    if checkpointing:
        model.activation_checkpointing_enable()
    output = model(**padded_batch(), fused_lm_head=True)
    logps, entropy = output.log_probs[output.label_mask], output.entropy[output.label_mask]
    assert_close((logps, entropy, gradients(model, logps, entropy)), plain_results(architecture), atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gemma2", "qwen3"])
def test_bf16_gradients_point_the_same_way(architecture):
    model = fast_model(architecture, temperature=0.7)
    with torch.autocast("cpu", torch.bfloat16):
        output = model(**padded_batch(), fused_lm_head=True)
    logps, entropy = output.log_probs[output.label_mask], output.entropy[output.label_mask]
    plain_logps, _, plain_gradients = plain_results(architecture)
    assert logps.dtype == torch.float32
    assert_close(logps, plain_logps, atol=0.1, rtol=0)
    for name, gradient in gradients(model, logps, entropy).items():
        assert (gradient - plain_gradients[name]).norm() < 0.1 * plain_gradients[name].norm(), name


@pytest.mark.parametrize("architecture", ["mixtral", "qwen3_moe"])
def test_the_router_loss_counts_a_shared_prompt_for_every_row(architecture):
    batch = padded_batch()
    positions = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    expected = tiny.model(architecture)(**batch, position_ids=positions, output_router_logits=True).aux_loss
    assert_close(fast_model(architecture)(**batch, fused_lm_head=True, output_router_logits=True).aux_loss, expected)


@given(st.lists(st.lists(st.integers(7, 9), min_size=1, max_size=9), min_size=1, max_size=5), st.booleans())
@torch.no_grad()
def test_any_rows_pack_into_their_distinct_prefixes(rows, as_on_a_cpu):
    backbone = fast_model("qwen3").base_model
    with short_runs(), patch.object(packing, "_OWN_KERNEL_DEVICES", ("cpu",) * as_on_a_cpu):
        packed = Packing([np.array(row) for row in rows], torch.device("cpu"))
        hidden = run_backbone(backbone, packed.tokens, packed.positions, packed).last_hidden_state[0]
    assert len(packed.tokens) == len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})
    for row, slots in zip(rows, packed.slots, strict=True):
        assert_close(hidden[slots], backbone(torch.tensor([row])).last_hidden_state[0], atol=1e-4, rtol=0)


@contextmanager
def short_runs():
    with (
        patch.multiple(cpu_attention, _ROUND_TO=2, _RUN_SIZES=(2, 4), _RUN_OVERHEAD=4),
        patch.object(padded_blocks, "_ROUND_TO", 4),
    ):
        yield


def test_passes_are_as_even_as_their_number_allows():
    rows = [np.array([token] * 10) for token in range(4)]
    assert split_by_tokens(rows, budget=30) == [[0, 1], [2, 3]]


def test_a_token_budget_counts_a_shared_prefix_once_and_leaves_a_long_row_alone():
    rows = [np.array(row) for row in ([1, 2, 3, 4], [5] * 20, [1, 2, 3, 6], [7, 8])]
    assert split_by_tokens(rows, budget=5) == [[0, 2], [1], [3]]


@pytest.mark.parametrize("softcap", [None, 2.0])
def test_the_tiled_head_equals_full_logits(softcap, monkeypatch):
    monkeypatch.setattr(lm_head, "_TILE_WORDS", 16)
    monkeypatch.setattr(lm_head, "_TILE_TOKENS", 4)
    hidden, weight, bias = inputs = [torch.randn(shape, requires_grad=True) for shape in ((10, 8), (37, 8), (37,))]
    logits = (hidden @ weight.T + bias) * 0.5
    logits = (logits if softcap is None else softcap * torch.tanh(logits / softcap)) / 0.7
    targets = torch.cat([torch.randint(37, (7,)), logits[7:].argmax(1)])
    plain = torch.distributions.Categorical(logits=logits)
    expected = (
        plain.log_prob(targets),
        plain.entropy(),
        plain.probs.square().sum(1).log(),
        logits.mean(1),
        logits.argmax(1) == targets,
    )

    results = tuple(LMHead(weight, bias, 0.5, softcap).statistics(hidden, targets, 0.7, STATISTICS).values())
    assert_close(results, expected)
    found = []
    for logps, entropy, *_ in (results, expected):
        (logps - 2 * entropy).sum().backward()
        found.append([x.grad for x in inputs])
        hidden.grad = weight.grad = bias.grad = None
    assert_close(*found, atol=1e-4, rtol=0)


def test_bf16_log_probs_stay_sharp_when_all_logits_are_far_from_zero():
    hidden, weight, targets = torch.ones(64, 8) + torch.randn(64, 8) / 4, torch.randn(500, 8) / 4 - 12, torch.arange(64)
    expected = (hidden @ weight.T).log_softmax(1)[targets, targets]
    with torch.autocast("cpu", torch.bfloat16):
        results = LMHead(weight, None).statistics(hidden, targets, 1.0, STATISTICS)
    assert_close(results["log_probs"], expected, atol=0.02, rtol=0)
    assert_close(results["mean_logits"], (hidden @ weight.T).mean(1), atol=0.02, rtol=0)


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_the_largest_tensor_does_not_grow_with_the_batch_or_the_prompt():
    def largest(rows, prompt_length):
        model = fast_model("llama", vocab_size=8000, num_attention_heads=2)
        batch = padded_batch(
            torch.randint(8000, (rows, prompt_length)).tolist(), torch.randint(8000, (rows, 32)).tolist()
        )
        with LargestTensor() as watch:
            model(**batch, fused_lm_head=True).loss.backward()
        return watch.size

    assert largest(32, 2) == largest(96, 30) < 32 * 32 * 8000 / 4


@pytest.mark.parametrize("check_every", [1, 3])
@pytest.mark.parametrize("architecture", FAST_ARCHITECTURES)
def test_the_likeliest_completions_equal_those_of_generate(architecture, check_every):
    model = tiny.model(architecture).eval()
    shaping = {"repetition_penalty": 1.5, "min_new_tokens": 2, "suppress_tokens": [20]}
    settings = SETTINGS | shaping | {"eos_token_id": list(range(0, 32, 5))}
    expected = [
        model.generate(torch.tensor([prompt]), **settings | {"do_sample": False}, pad_token_id=1)[
            0, len(prompt) :
        ].tolist()
        for prompt in PROMPTS
    ]
    model = fast_model(architecture).eval()
    assert sample(model, PROMPTS, settings | {"top_k": 1}, prefill_tokens=8, check_every=check_every) == expected


@pytest.mark.parametrize(
    "shaping", [{"temperature": 0.6}, {"top_k": 5}, {"top_p": 0.7, "temperature": 1.5}, {"min_p": 0.3}]
)
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "qwen3", "gemma2", "mixtral"])
def test_samples_follow_the_distribution_of_generate(architecture, shaping):
    model, draws = tiny.model(architecture).eval(), 4000
    settings = SETTINGS | {"top_k": 0, "max_new_tokens": 2, "eos_token_id": [-1]} | shaping

    def next_token(prompts):
        options = settings | {"max_new_tokens": 1, "eos_token_id": None, "output_scores": True}
        return model.generate(torch.tensor(prompts), **options, return_dict_in_generate=True).scores[0].softmax(1)

    joint = next_token([PROMPTS[0]]).T * next_token([[*PROMPTS[0], token] for token in range(tiny.VOCABULARY)])
    first, second = torch.tensor(sample(model, [PROMPTS[0]] * draws, settings, prefill_tokens=64)).T
    counts = torch.zeros_like(joint).index_put_((first, second), torch.tensor(1.0), accumulate=True)
    assert not counts[joint == 0].any()
    for axis in (0, 1):
        expected = draws * joint.sum(axis)
        assert ((counts.sum(axis) - expected).abs() <= 4.5 * expected.sqrt() + 1).all()


def test_sampling_reads_each_prompt_once_and_drops_finished_rows():
    with tokens_fed() as fed:
        completions = sample(tiny.model().eval(), [[7, 8, 9]] * 20 + [[10, 11]] * 20, SETTINGS, prefill_tokens=64)
    assert len(set(map(len, completions))) > 3
    assert fed[0] == 5
    assert sum(fed[1:]) == sum(len(completion) - 1 for completion in completions)


def test_a_model_works_as_before_after_the_fast_path_has_run():
    model, batch = fast_model("gemma2").eval(), padded_batch()
    sample(model, PROMPTS, SETTINGS, prefill_tokens=64)
    model(**batch, fused_lm_head=True)
    assert_close(model(**batch).logits, tiny.model("gemma2")(**batch).logits)


def test_rotary_embeddings_that_depend_on_the_batch_take_the_plain_path():
    assert not is_fast(tiny.model(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}))


@pytest.mark.parametrize(("window", "softcap", "dropout"), [(None, None, 0.0), (3, 1.5, 0.0), (None, None, 0.4)])
def test_cpu_attention_over_several_runs_equals_plain_attention(window, softcap, dropout):
    rows = [np.array(row) for row in ([1, 2, 3, 4, 5, 6], [1, 2, 3, 7, 8], [1, 9], [10, 11, 12, 13])]
    packed, size = Packing(rows, torch.device("cpu")), 13
    visible = torch.zeros(size, size, dtype=torch.bool)
    for slots in packed.slots:
        for end, slot in enumerate(slots, start=1):
            visible[slot, slots[:end][-(window or end) :]] = True
    query, key = torch.randn(size, 4, size, requires_grad=True), torch.randn(size, 2, size, requires_grad=True)
    value = torch.eye(size)[:, None].repeat(1, 2, 1).requires_grad_()  # so the output shows which weights were dropped
    with short_runs():
        output = packed.attend(Attention(0, 0.5, window, softcap, dropout), query, key, value).transpose(0, 1)
    kept = output != 0
    assert kept[:, visible].float().mean() == pytest.approx(1 - dropout, abs=0.1)

    keys, values = (x.repeat_interleave(2, 1).transpose(0, 1) for x in (key, value))
    scores = 0.5 * query.transpose(0, 1) @ keys.mT
    weights = (
        (softcap * torch.tanh(scores / softcap) if softcap else scores).masked_fill(~visible, -torch.inf).softmax(-1)
    )
    expected, direction = (weights * kept / (1 - dropout)) @ values, torch.randn_like(output)
    assert_close(output, expected)
    assert_close(*(torch.autograd.grad(x, (query, key, value), direction) for x in (output, expected)))


def test_bf16_attention_tells_apart_scores_that_are_all_large():
    query, key, value = (torch.randn(40, 1, 8).bfloat16() for _ in range(3))
    query[..., 0] = key[..., 0] = 32  # adds 1,024 to every score, where bfloat16 counts in eights
    expected = F.scaled_dot_product_attention(*(x[:, 0].double() for x in (query, key, value)), is_causal=True, scale=1)
    with torch.autocast("cpu", torch.bfloat16):
        output = Packing([np.arange(40)], query.device).attend(Attention(0, 1.0, None, None, 0.0), query, key, value)
    assert_close(output[:, 0].double(), expected, atol=0.03, rtol=0)
    assert torch.backends.mkldnn.matmul.fp32_precision == "none"


def test_a_draw_over_several_blocks_of_words_follows_the_probabilities():
    probabilities = torch.zeros(600)
    probabilities[[0, 255, 256, 511, 599]] = torch.tensor([0.1, 0.3, 0.05, 0.15, 0.4])
    shares = sampling._draw(probabilities.log().expand(20_000, -1)).bincount(minlength=600) / 20_000
    assert torch.equal(shares > 0, probabilities > 0)
    assert_close(shares, probabilities, atol=0.015, rtol=0)


def test_the_head_sees_only_completion_tokens(monkeypatch):
    rows, statistics = [], LMHead.statistics
    monkeypatch.setattr(
        LMHead,
        "statistics",
        lambda head, x, *args, **kwargs: rows.append(len(x)) or statistics(head, x, *args, **kwargs),
    )
    fast_model("llama")(**padded_batch(), fused_lm_head=True)
    assert rows == [sum(map(len, COMPLETIONS))]


def test_filler_tokens_change_no_result(monkeypatch):
    monkeypatch.setattr(packing, "_ROUND_TO", 2)
    model = fast_model("llama", temperature=0.7)
    with tokens_fed() as fed:
        output = model(**padded_batch(), fused_lm_head=True)
    logps, entropy = output.log_probs[output.label_mask], output.entropy[output.label_mask]
    assert_close((logps, entropy, gradients(model, logps, entropy)), plain_results("llama"), atol=2e-4, rtol=1e-3)
    assert fed == [28]  # for 27 distinct prefixes


def test_the_masks_of_a_long_row_grow_no_faster_than_it_does():
    def mask_size(length):
        rows, x = cpu_attention.TreeRuns([np.arange(length)], np.arange(length)), torch.zeros(length, 1, 2)
        rows.attend(Attention(0, 1.0, None, None, 0.0), x, x, x)
        return sum(run.bias.numel() for run in rows._runs[None])

    assert mask_size(4000) < 20 * mask_size(400)
