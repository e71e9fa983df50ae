"""What `think_answer` pays for."""

import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tiny
from test_turns_and_images import byte_tokenizer
from tiny import logged, ppo, trained
from tokenizers import pre_tokenizers
from trl.chat_template_utils import qwen3_template

from trl_ext.rewards import ThinkAnswerReward, think_answer_format

TAGS = ["<think>", "</think>", "<answer>", "</answer>"]
QUESTION = [{"role": "user", "content": "Begin with <think>"}]
TEMPLATE = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}<|im_start|>assistant\n{{ start }}"


def paid(answer, reference, **columns):
    return ThinkAnswerReward()([f"<think>so</think><answer>{answer}</answer>"], answer=[reference], **columns)[0]


def pairs(table):
    """`answer | reference`, several to a line between double semicolons."""
    return [tuple(pair.strip().split(" | ")) for pair in re.split(r";;|\n", table.strip())]


RIGHT = r"""
    7. | 7 ;; 7 | 7. ;; 7.0 | 7 ;; +7 | 7 ;; 33 | 033 ;; $1,000.50 | 1000.5 ;; 1000 | 1,\!000 ;; 10000 | 10{,}000
    **7** | 7 ;; \boxed{7} | 7 ;; The answer is $\boxed{7}$. | 7 ;; \(7\) | 7 ;; x = 7 | 7 ;; 7 | x=7 ;; -$5 | -5
    72 clips | 72 ;; 5 | 5\text{ cm} ;; 5cm | 5 cm ;; 90 | 90^\circ ;; 90 degrees | 90° ;; 3 months | 3 ;; 18 | \$18
    50% | 50 ;; 0.5 | 50\% ;; 1/2 | 50% ;; .5 | \frac12 ;; 2/4 | \dfrac{1}{2} ;; 1 1/2 | 1.5 ;; 3/2 | 1\frac{1}{2}
    0.333333 | 1/3 ;; 1e-7 | 0.0000001 ;; 3000 | 3 \times 10^{3} ;; -0.5 | -\frac{1}{2} ;; -1/2 | \frac{-1}{2}
    9:30 | 09:30 ;; 1 : 3 | 1:3 ;; 3/4/2020 | 03/04/2020 ;; New  york. | New York ;; Evelyn | \text{Evelyn} ;; yes | Yes
    B | (B) ;; (b) | B ;; B. | B ;; B) Paris | B ;; Option B | B ;; C | \text{(C)} ;; 1, 2 | 1,2 ;; 0.5, 2 | 1/2, 2
    \sqrt{8} | 2\sqrt2 ;; 1024 | 2^{10} ;; (x+1)^2 | x^2+2x+1 ;; π/2 | \frac{\pi}{2} ;; \{2,1\} | \{1,2\} ;; 5i+6 | 6+5i
    (3, \pi/2) | \left( 3, \frac{\pi}{2} \right) ;; \sqrt{2} | \sqrt2\text{ cm} ;; 2 > x | x < 2 ;; 1+abc | abc+1
    [0.5, \infty) | [\frac{1}{2},\infty) ;; 1+\sin x | \sin(x)+1 ;; y=3+2x | y = 2x + 3 ;; 1.414214 | \sqrt{2}
    \begin{pmatrix} 0.5 \\ 2 \end{pmatrix} | \begin{pmatrix} 1/2 \\ 2 \end{pmatrix} ;; 2 xy | 2yx ;; 1+\ln 2 | \ln 2+1
    \frac{3}4 | 0.75 ;; 2 pi | 2\pi ;; 1 and 2 | 1, 2 ;; (b) | b ;; B | (B) Paris ;; √2 | \sqrt2 ;; 52_8 | 52_{8}
    \theta = 30 | 30 ;; f(x) = 1 + x | x + 1
"""
WRONG = r"""
    1:3 | 10:30 ;; 1/3 | 1:3 ;; 1:3 | 1/3 ;; 1:03 | 1:3 ;; 3 pm | 3 am ;; 3 pm | 3 ;; 2:30 PM | 4:60 PM
    2020-03-04 | 2020-04-03 ;; 04/03/2020 | 03/04/2020 ;; 4.3.2020 | 3.4.2020 ;; 2013 | 2020-03-04 ;; 01/02 | 02/04
    March 4 | 4 Charm ;; 4 April | 4 March ;; 4 | 4 March ;; 2-4 | 3-5 ;; 1.2.30 | 1.2.3 ;; 555-1234 | 556-1235
    man bites dog | dog bites man ;; York New | New York ;; on | no ;; B A | A B ;; 3 in 1 | 1 in 3 ;; HO2 | H2O
    b, a | a, b ;; 3, 1, 2 | 1, 2, 3 ;; 3 1 2 | 1 2 3 ;; 1, 2 | 1, 1, 2 ;; (2,1) | (1,2) ;; [3,1,2] | [1,2,3]
    2,1 | (1,2) ;; (3,1,2) | (1,2,3) ;; 66 Route | Route 66 ;; paper-rock | rock-paper ;; 1 | 1, 2 ;; [1,2) | [1,2]
    5 kg | 5 cm ;; 7 million | 7 ;; 7\text{ million} | 7 ;; 7 or more | 7 ;; 2m | 2 ;; 2 | 2ab ;; 2 x | 2
    0 | 0.0000001 ;; 2e-7 | 1e-7 ;; 10^{-21} | 10^{-20} ;; 0.0 | 2^{-99} ;; 7.0000001 | 7 ;; 0.33 | 1/3 ;; -7 | 7
    1 - 0.5 | 0.5 ;; 1/4 + 1/4 | 1/2 ;; \sqrt{49} | 7 ;; 14/2 | 7 ;; 5! | 120 ;; 6 = 7 | 7 ;; y = 7 | x = 7 ;; 1,2 | 12
    A | B ;; A or B | B ;; B, C | B ;; B) or C) | B ;; B. or C | B ;; Because | B ;; y} \boxed{x+1 | x+1 ;; . | 0
    x+2 | x+1 ;; 12345678901234567891 | 12345678901234567890 ;; \text{no} | \text{on} ;; 1/0 | 1 ;; 0.5% | 50%
    7 tenths | 7 ;; 52_7 | 52_8 ;; 52 | 52_8 ;; 7 eight | 7 ;; 10 - 20 | 20 - 30 ;; (555) 123-4567 | (123) 555-4567
    A. no, B | A ;; 5=x+1 | x+1 ;; 5 \approx \sqrt2 | \sqrt2 ;; f'(x)+1 | f(x)+1 ;; E | E. coli
"""


def test_other_spellings_of_the_answer_are_right():
    assert [pair for pair in pairs(RIGHT) if paid(*pair) != 1] == []


def test_what_only_looks_like_the_answer_is_wrong():
    assert [pair for pair in pairs(WRONG) if paid(*pair) != 0.1] == []


@pytest.mark.parametrize(
    ("cell", "answer"),
    [
        ("Half of 8 is <<8/2=4>>4.\n#### 1,200", "1200"),
        ("Half of 8 is 4.\n#### 12\nThe answer is: 12", "12"),
        ("#### Step 1\nNot $\\boxed{4}$, but $\\boxed{\\frac{1}{2}}$ of it.", "0.5"),
        (r"So the set is $\boxed{\{1, 2\}}$.", r"\{2, 1\}"),
        (r"We get $\boxed 9$.", "9"),
        ("<think>4 and 5</think> <answer> 9 </answer>", "9"),
        ([{"role": "assistant", "content": r"It is \boxed{9}"}], "9"),
        (["NYC", "New York"], "new york"),
        (np.array(["NYC", "New York"]), "NYC"),
        ('["\\\\frac{1}{2}"]', "1/2"),
        ("['NYC', 'New York']", "NYC"),
        ("[4, 5]", "[4,5]"),
        ({"style": "rule", "ground_truth": "9"}, "9"),
        ({"text": ["Paris"], "answer_start": [4]}, "Paris"),
        (0, "0"),
        (27.0, "27"),
        (1e-12, "0.000000000001"),
        (1e20, "100000000000000000000"),
        (0.1 + 0.2, "0.3"),
        (np.float32(1234.56), "1234.56"),
        (Decimal("3.10"), "3.1"),
        (False, "No"),
    ],
)
def test_the_answer_is_found_however_a_dataset_stores_it(cell, answer):
    assert [paid(answer, cell), paid("4", cell)] == [1, 0.1]


@pytest.mark.parametrize("cell", [None, float("nan"), " ", [], [None], "So it goes.\n####"])
def test_an_empty_cell_is_not_judged(cell):
    assert paid("nan", cell) is None


@pytest.mark.parametrize(
    ("cell", "columns"),
    [
        ({"x": 1}, {}),
        (b"7", {}),
        ("She has 3 + 4 = 7 apples.\nSo she has seven of them.", {}),
        (1, {"choices": [["Rome", "Paris"]]}),
    ],
)
def test_a_cell_that_cannot_be_compared_with_is_refused(cell, columns):
    with pytest.raises(ValueError, match=r"Row 0 .* `answer`, which `think_answer` cannot compare with"):
        paid("7", cell, **columns)


def test_an_endless_formula_is_wrong_on_any_thread_and_the_next_is_judged():
    with ThreadPoolExecutor(1) as thread:
        assert list(thread.map(paid, ["9^{9^{9^{9}}} + x", "3 + x"], ["x + 3"] * 2)) == [0.1, 1]


def scored(tokenizer, prompt, texts, start="", kind="PPO", stop="<|im_end|>"):
    """What a trainer pays for each of `texts`, by the answer and by the format alone."""
    completions = [tokenizer.encode(text + stop) for text in texts]
    rollout = {"prompt_ids": [[5]] * len(texts), "completion_ids": completions, "logprobs": None}
    rewards = pickle.loads(pickle.dumps([ThinkAnswerReward(), partial(think_answer_format)]))
    stops = list({tokenizer.eos_token_id, completions[0][-1]})
    trainer = ppo(
        tiny.model(vocab_size=len(tokenizer), max_position_embeddings=256, eos_token_id=stops),
        rewards,
        trainer={"processing_class": tokenizer, "rollout_func": lambda *_: rollout},
        data=tiny.dataset([prompt] * len(texts), answer=["7"] * len(texts)),
        kind=kind,
        num_generations=len(texts),
        per_device_train_batch_size=len(texts),
        per_device_eval_batch_size=len(texts),
        chat_template_kwargs={"start": start},
    )
    trainer.evaluate(tiny.dataset([prompt], answer=["7"]))
    return [round(sample["score"], 1) for sample in trainer.eval_samples]


def holding(tags):
    tokenizer = byte_tokenizer(TEMPLATE, "<|im_start|>")
    if tags.startswith(("added", "special")):
        tokenizer.add_tokens(TAGS, special_tokens=tags.startswith("special"))
    if tags.endswith("parsed"):
        tokenizer.response_template = qwen3_template
    return tokenizer


RIGHT_ONE, WRONG_ONE = "so</think>\n<answer>7</answer>", "so</think><answer>8</answer>"


@pytest.mark.parametrize("tags", ["plain", "added", "special", "added, parsed", "special, parsed"])
def test_the_tags_count_however_the_tokenizer_holds_them_and_whoever_opens_them(tags):
    texts = [f"<think>{RIGHT_ONE}", f"<think>{WRONG_ONE}", RIGHT_ONE, "<answer>7</answer>", f"Hm <think>{RIGHT_ONE}"]
    assert scored(holding(tags), QUESTION, texts) == [2, 1.1, 0, 0, 0]
    assert scored(holding(tags), QUESTION, texts, "<think>\n", "GRPO") == [0, 0, 2, 0, 0]
    assert scored(holding(tags), QUESTION, texts, "<think>\n\n</think>\n\n") == [2, 1.1, 0, 2, 0]
    assert scored(holding(tags), "Why?\n<think>", texts) == [0, 0, 2, 0, 0]


def test_a_stop_token_is_no_part_of_the_turn_unless_it_is_a_tag():
    tokenizer, texts = holding("special"), [f"<think>{RIGHT_ONE}", f"<think>{WRONG_ONE}"]
    tokenizer.add_tokens("<done>")
    assert scored(tokenizer, QUESTION, texts, stop="<done>") == scored(tokenizer, QUESTION, texts, stop="") == [2, 1.1]


def test_tags_that_decode_with_spaces_in_them_count():
    tokenizer = tiny.tokenizer([*tiny.WORDS, "<", ">", "/", "think", "answer", "7"])
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    ids = tokenizer.encode("<think>a</think><answer>7</answer>")
    assert ThinkAnswerReward()([tokenizer.decode(ids)], answer=[7], completion_ids=[ids], tokenizer=tokenizer) == [1]


@pytest.mark.parametrize(
    ("prompt", "reward"),
    [("Why?<think>\n", 1), ("Why?\n<think>Let me see", 1), ("Reason after <think>, please.", 0), (QUESTION, 1)],
)
def test_a_direct_call_reads_the_opening_tag_from_the_prompt_and_trusts_a_template_it_cannot_see(prompt, reward):
    assert think_answer_format([RIGHT_ONE], prompts=[prompt]) == [reward]


def test_after_tool_calls_the_last_turn_counts():
    last = {"role": "assistant", "reasoning_content": "so", "content": "<answer>7</answer>"}
    chat = [{"role": "assistant", "tool_calls": []}, {"role": "tool", "content": "7"}, last]
    tokenizer = holding("added")
    ids = tokenizer.encode(f"<think>ask</think>call<|im_end|>7<|im_end|><think>{RIGHT_ONE}")
    assert think_answer_format([chat], completion_ids=[ids], tokenizer=tokenizer) == [1]


@pytest.mark.parametrize("is_chat", [False, True])
def test_the_first_reward_function_in_the_docs_reads_text_and_chats(is_chat):
    page, names = (Path(__file__).parents[2] / "docs/rewards.md").read_text(), {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    rollout = {"prompt_ids": [[7]] * 4, "completion_ids": [[8, 0], [8, 0], [8, 0], [9, 0]], "logprobs": None}
    data = tiny.dataset([[{"role": "user", "content": "a"}] if is_chat else "a"] * 4, answer=["b"] * 4)
    trainer = ppo(reward=names["is_right"], data=data, trainer={"rollout_func": lambda *_: rollout}, max_steps=1)
    assert logged(trained(trainer), "reward") == [0.75]


def test_the_step_reward_in_the_docs_pays_on_chats():
    page = (Path(__file__).parents[2] / "docs/rewards.md").read_text()
    code = next(code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "StepReward" in code)
    names = {}
    exec(code[: code.index("args =")], names)
    rollout = {"prompt_ids": [[7]] * 4, "completion_ids": [[8, 0]] * 4, "logprobs": None}
    arguments = {"token_reward_funcs": names["StepReward"](names["short_steps"]), "rollout_func": lambda *_: rollout}
    trainer = ppo(reward=None, data=tiny.dataset([QUESTION] * 4), trainer=arguments, max_steps=1)
    assert logged(trained(trainer), "objective/token_rewards") == pytest.approx([0.1])


def test_a_bad_reference_is_refused_before_training():
    with pytest.raises(ValueError, match="Row 7 of the training dataset"):
        ppo(reward=ThinkAnswerReward(), data=tiny.dataset(answer=["7"] * 7 + ["word " * 30]))
