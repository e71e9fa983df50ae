"""Runs each page's Python snippets in order, with a tiny model in the place of every model id."""

import re
from pathlib import Path

import pytest
import tiny
from tiny import ANSWERS
from transformers import AutoModelForSequenceClassification

import trl_ext

ROOT = Path(__file__).parents[1]
# A snippet marked so needs a service or a download, and is only compiled.
SNIPPET = re.compile(r"(<!-- not run -->\n)?```python[^\n]*\n(.*?)```", re.DOTALL)
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if SNIPPET.search(page.read_text())]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_snippets_run(page, monkeypatch):
    model = tiny.save(tiny.model(max_position_embeddings=1024), "model")
    judge = tiny.model("bert", auto_class=AutoModelForSequenceClassification, id2label={0: "NEGATIVE", 1: "POSITIVE"})
    stand_ins = {r"distilbert/distilbert-[\w-]+": tiny.save(judge, "judge"), r"<\|endoftext\|>": "<eos>"}
    stand_ins[r"(HuggingFaceTB|distilbert|openai-community)/[\w-]+"] = model
    columns = {"chosen": ANSWERS, "rejected": ANSWERS[::-1]} if page.stem == "dpo" else {"completion": ANSWERS}
    names = {"model": model, "reward": tiny.token_sum, "dataset": tiny.dataset(**columns)}
    monkeypatch.setattr(trl_ext.PPOTrainer, "push_to_hub", trl_ext.PPOTrainer.save_model)
    if page.stem == "critics":  # reads the output of an earlier run
        tiny.trained(tiny.ppo()).save_model()
    for is_not_run, code in SNIPPET.findall(page.read_text()):
        for pattern, stand_in in stand_ins.items():
            code = re.sub(pattern, stand_in, code)
        compiled = compile(code, page.name, "exec")
        if not is_not_run:
            exec(compiled, names)
