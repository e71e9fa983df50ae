"""Evaluates SFT and DPO on seven rows. As a program, it does so on each rank and saves the figures."""

import os

import tiny
import torch

CRITICAL = {"critical_tokens": [tiny.EOS], "critical_alpha": 4.0}
CASES = {
    "sft": {},
    "sft streamed": {},
    "sft packed": {"packing": True, "max_length": 12},
    "sft padding-free": {"padding_free": True, "packing": True},
    "sft distilled": CRITICAL,
    "dpo": {},
    "dpo with sft": {"loss_type": ["sigmoid", "sft"], "precompute_ref_log_probs": "RANK" not in os.environ},
}


def evaluate(name, batch_size):
    kind = name[:3].upper()
    answers = (
        {"completion": tiny.ANSWERS} if kind == "SFT" else {"chosen": tiny.ANSWERS, "rejected": tiny.ANSWERS[::-1]}
    )
    rows = tiny.dataset(**answers).select(range(7))
    arguments = {"eval_dataset": rows.to_iterable_dataset() if "streamed" in name else rows}
    if kind == "DPO" or "distilled" in name:
        arguments["ref_model" if kind == "DPO" else "teacher_model"] = tiny.model(seed=1)
    trainer = tiny.supervised(kind, trainer=arguments, per_device_eval_batch_size=batch_size, **CASES[name])
    return {key: x for key, x in trainer.evaluate().items() if not key.endswith(("time", "second"))}


if __name__ == "__main__":
    # In the last batch, the second rank has one new row of two, or none of three.
    figures = {name: [evaluate(name, size) for size in (2, 3)] for name in CASES}
    assert torch.distributed.get_world_size() == 2
    if os.environ["RANK"] == "0":
        torch.save(figures, "figures.pt")
    torch.distributed.barrier()
    os._exit(0)  # gloo's threads sometimes abort a process while Python shuts down
