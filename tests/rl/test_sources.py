"""Where completions come from: the sampler, demonstrations, the caller and Ray's producers."""

from itertools import islice

import pytest
import tiny
import torch
from parts import ROWS, config, engine, policy
from tiny import EOS

from trl_ext.data.template import Template
from trl_ext.rl.ray_source import Order, Producer, _rollout_rows
from trl_ext.rl.sampler import Sampler, Stops, Turn
from trl_ext.rl.sources import Caller, Completion, Demonstrations, choose_demonstrations

A, B, C, D = map(tiny.WORDS.index, "abcd")
TOKENIZER = tiny.tokenizer()
PROMPT_IDS = [prompt for prompt, _ in ROWS]


def test_the_fast_sampler_writes_what_generate_does_except_where_tokens_are_given():
    settings = {"do_sample": True, "top_k": 1, "max_new_tokens": 5, "eos_token_id": [EOS]}
    sampler, stock = Sampler(policy().train(), config(), engine(), settings, Stops([EOS]), 4), tiny.model()
    greedy = [stock.generate(torch.tensor([ids]), max_new_tokens=5)[0, len(ids) :].tolist() for ids in PROMPT_IDS]
    sampler.given = {1: [A, EOS]}
    assert sampler.turn(PROMPT_IDS, generate=None).ids == [greedy[0], [A, EOS], *greedy[2:]]
    assert sampler.turn(PROMPT_IDS, generate=None).ids == greedy and sampler.policy.training


def test_other_settings_go_to_generate_and_stop_strings_cut_what_it_writes():
    settings = {"num_beams": 2, "eos_token_id": [D, EOS], "stop_strings": "b c"}
    stops = Stops.of([EOS, None], settings, TOKENIZER)
    sampler, written = Sampler(policy(), config(), engine(), settings, stops, 4), [[A, B, C, A], [A, D], [C, B]]
    ids = sampler.turn(PROMPT_IDS[:3], lambda rows: Turn([written[row] for row in rows])).ids
    assert stops.ids == [EOS, D] and ids == [[A, B, C], [A, D], [C, B]]
    assert list(map(stops.has_ended, ids)) == [True, True, False]


def demonstrations(**settings):
    """Its "samples" are the tokens that it gives."""
    return Demonstrations(lambda rows, given: given, config(**settings), Template(TOKENIZER), Stops([EOS]))


def test_demonstrations_spread_over_the_groups_that_have_one_and_decay():
    source = demonstrations(demo_ratio=0.5, demo_ratio_decay=0.5, num_generations=2)
    rows = [{"prompt": "a", "completion": text} for text in (" b c", " ", " d", None) for _ in range(2)]
    rollouts = [source.sample(rows, index) for index in range(5)]
    assert rollouts[0] == [[B, C, EOS]] * 2 + [None] * 2 + [[D, EOS]] * 2 + [None] * 2
    assert list(filter(None, rollouts[1])) == [[B, C, EOS], [D, EOS]]
    assert [8 - given.count(None) for given in rollouts] == [4, 2, 1, 1, 0]
    assert [source.given(rows, index) for index in range(5)] == rollouts  # as Ray's producers get them
    for seed in range(10):
        assert torch.tensor(choose_demonstrations([True] * 12, 0.5, 4, seed)).view(3, 4).sum(dim=1).tolist() == [2] * 3


@pytest.mark.parametrize(("texts", "error"), [([" b", " b c"], "demonstration of 3 tokens"), (["", None], "no row")])
def test_unusable_demonstrations_are_refused(texts, error):
    with pytest.raises(ValueError, match=error):
        demonstrations(demo_ratio=0.5, max_completion_length=2).check(tiny.dataset(["a", "a"], completion=texts))


def called_with(*pairs):
    parts = lambda prompts: (TOKENIZER(prompts).input_ids, None), Template(TOKENIZER), Stops([EOS])
    caller = Caller(*parts, positions=4, vocabulary=tiny.VOCABULARY, takes_token_rewards=True)
    return caller.sample([{"prompt": "a", "completion": x, "reward": reward} for x, reward in pairs], 0)


def test_a_caller_may_give_text_ids_or_what_was_sampled():
    sampled = Completion("b")
    sampled.token_ids = [tiny.PAD, B]
    samples = called_with((" b c", 1), (torch.tensor([D, EOS]), torch.tensor([0.5, 2])), (sampled, None))
    assert [(s.completion_ids, s.completion, s.rewards[0].value, s.is_truncated) for s in samples] == [
        ([B, C, EOS], "b c", 1, False),
        ([D, EOS], "d", [0.5, 2], False),
        ([tiny.PAD, B], "b", None, True),
    ]


@pytest.mark.parametrize(
    ("ids", "reward", "error"),
    [([], 1, "Row 1 .* 0 tokens"), ([B] * 4, 1, "Row 1 .* 4 tokens"), ([32], 1, "Row 1 .* id"), ([B], [1, 2], "row 1")],
)
def test_a_callers_bad_row_is_named(ids, reward, error):
    with pytest.raises(ValueError, match=error):
        called_with(([B], 1), (ids, reward))


def prompts_for_ray(dataset, **settings):
    rollouts = islice(_rollout_rows(dataset, config(num_generations=2, **settings)), 4)
    return ["".join(row["prompt"] for row in read()) for read in list(rollouts)]


def test_ray_reads_whole_groups_epoch_after_epoch():
    odd, even = tiny.dataset([*"abcde"]), tiny.dataset([*"abcd"])
    assert prompts_for_ray(odd, shuffle_dataset=False) == ["aabb", "ccdd", "aabb", "ccdd"]
    assert prompts_for_ray(odd.to_iterable_dataset(), shuffle_dataset=False) == ["aabb", "ccdd", "eeaa", "bbcc"]
    a, b, c, d = prompts_for_ray(even)
    assert sorted(a + b) == sorted(c + d) == [*"aabbccdd"] and a + b != c + d and prompts_for_ray(even) == [a, b, c, d]


def test_a_producer_takes_each_version_of_the_trained_weights_once_and_follows_the_seed():
    def build(model):
        return lambda *order: ([model.weight.item(), model.bias.item(), torch.rand(1).item()], {})

    def produced(version, weight, seed):
        as_bytes = torch.tensor([weight]).bfloat16().view(torch.uint8).numpy()
        return producer.produce(Order([], [], seed, version, is_stale=False, state=None), [as_bytes])[0]

    layer = torch.nn.Linear(1, 1, dtype=torch.bfloat16)
    layer.bias.requires_grad_(False)
    producer = Producer(layer, [torch.ones_like(layer.weight), torch.full_like(layer.bias, 7)], build)
    one, two = (torch.rand(1, generator=torch.Generator().manual_seed(seed)).item() for seed in (1, 2))
    assert [produced(0, 2.0, 1), produced(0, 3.0, 2), produced(1, 4.0, 1)] == [[2, 7, one], [2, 7, two], [4, 7, one]]
