"""Trains each case of `test_distributed.py` on two CPU ranks, under the engine that `accelerate launch` was given."""

import os
import signal
import sys

import accelerate
import pytest
import tiny
import torch
from peft import LoraConfig
from safetensors.torch import load_file
from tiny import ANSWERS, COMPLETIONS, PROMPTS, logged, replay, trained
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification, TrainerCallback

from trl_ext.rl import sampler
from trl_ext.trainers import config

PLAIN = {"use_cpu": False, "optim": "sgd", "learning_rate": 0.1}


def lora():
    return {"peft_config": LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")}


def first_half(prompts, completion_ids, **kwargs):
    return [sum(ids) / 50 if p in PROMPTS[:4] else None for p, ids in zip(prompts, completion_ids, strict=True)]


def cases(ranks):
    """Each builds a trainer from models in the working directory."""
    split = PLAIN | {"per_device_train_batch_size": 4 // ranks, "gradient_accumulation_steps": 2}
    online = split | {"shuffle_dataset": False, "max_tokens_per_pass": 12}
    ppo = online | {"whiten_rewards": True, "entropy_coef": 0.1, "kl_target": 0.1, "kl_horizon": 8}
    given = replay(COMPLETIONS)
    demonstrations = {"data": tiny.dataset(completion=ANSWERS), "demo_ratio": 1.0, "max_completion_length": 8}
    return {
        "separate": lambda: tiny.ppo("model", trainer=given | {"ref_model": "other"}, critic_warmup_steps=1, **ppo),
        "shared": lambda: tiny.ppo("tied", trainer=given, critic="shared", critic_warmup_steps=1, **ppo),
        "lora": lambda: tiny.ppo("model", "judge", trainer=given | lora(), **ppo),
        "shared lora": lambda: tiny.ppo("tied", trainer=lora(), critic="shared", **ppo | demonstrations),
        "probe": lambda: tiny.ppo("tied", first_half, trainer=given, critic="probe", max_steps=8, **ppo),
        "probe with groups and lora": lambda: tiny.ppo(
            "model", critic="probe", max_steps=8, **online | _GROUPS | {"trainer": _GROUPS["trainer"] | lora()}
        ),
        "own critic": lambda: tiny.ppo("tied", trainer=given | {"value_model": "judge"}, whiten_advantages=True, **ppo),
        "one rank has no tokens, and updates are skipped": lambda: tiny.ppo(
            "model",
            first_half,
            trainer=given,
            **ppo | {"num_iterations": 3, "max_approx_kl": 1e-6, "max_steps": 7},
            lr_scheduler_type="linear",
        ),
        "grpo": lambda: tiny.ppo(
            "model", lambda prompts, **_: [row % 2 for row in range(len(prompts))], kind="GRPO", **online | _GROUPS
        ),
        "distillation": lambda: tiny.supervised(
            "SFT", "tied", trainer={"teacher_model": "other"}, critical_tokens=[0], critical_alpha=3.0, **split
        ),
        "dpo": lambda: tiny.supervised("DPO", "model", label_smoothing=0.1, **split),
    }


def alternate(prompts, trainer):
    ids = [[*COMPLETIONS[prompt][:-1], 8 + row % 2] for row, prompt in enumerate(prompts)]
    return {"prompt_ids": trainer.processing_class(prompts).input_ids, "completion_ids": ids, "logprobs": None}


_GROUPS = {"num_generations": 2, "beta": 0.1, "trainer": {"rollout_func": alternate}}


def save_models():
    tiny.save(tiny.model(), "model")
    tiny.save(tiny.model("gpt2"), "tied")
    tiny.save(tiny.model(seed=1), "other")
    tiny.save(tiny.model(seed=2, auto_class=AutoModelForSequenceClassification, num_labels=1), "judge")


def saved(trainer, folder):
    """Every tensor that `trainer` saves, and its statistics."""
    trainer.save_model(folder)
    trainer.accelerator.wait_for_everyone()
    files = sorted(os.path.join(path, name) for path, _, names in os.walk(folder) for name in names)
    found = {os.path.relpath(file, folder): load_file(file) for file in files if file.endswith(".safetensors")}
    if hasattr(trainer, "reward_stats"):
        found |= trainer.reward_stats.state_dict() | {"beta": torch.tensor(trainer.beta)}
    return found


def check_engine(trainer, engine):
    model, accelerator = trainer.model_wrapped, trainer.accelerator
    assert accelerator.num_processes == 2
    if engine == "ddp":
        assert isinstance(model, torch.nn.parallel.DistributedDataParallel)
    elif engine.startswith("zero"):
        assert type(model).__name__ == "DeepSpeedEngine" and model.zero_optimization_stage() == int(engine[-1])
    else:
        assert isinstance(model, torch.distributed.fsdp.FSDPModule)
    teacher = getattr(getattr(trainer, "sft_loss", None), "teacher", None)
    others = [getattr(getattr(trainer, name, None), "model", None) for name in ("reference", "critic")]
    for other in filter(None, [*others, teacher and teacher._source]):
        assert ("DTensor" in {type(weight).__name__ for weight in other.parameters()}) == (engine != "ddp")


class SignalOnRankOne(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == 2 and args.process_index == 1:
            os.kill(os.getpid(), signal.SIGTERM)


def check_sampling_and_resuming(engine):
    fast_samples, sample = [], sampler.sample
    sampler.sample = lambda *args, **kwargs: fast_samples.append(sample(*args, **kwargs)) or fast_samples[-1]
    for index, (policy, arguments) in enumerate([("tied", dict), ("model", lora)]):
        settings = {"use_cpu": False, "per_device_train_batch_size": 2, "output_dir": f"out{index}", "max_steps": 6}
        settings |= {"data": tiny.dataset(["a b"] * 8), "max_completion_length": 20}
        whole = trained(tiny.ppo(policy, trainer=arguments() | {"eval_dataset": tiny.dataset()}, **settings))
        assert logged(whole, "objective/kl")[0] == pytest.approx(0, abs=1e-5)
        expected = saved(whole, f"whole{index}")
        assert whole.evaluate()["eval_objective/kl"] != 0 and len(whole.eval_samples) == 8
        with pytest.raises(SystemExit):
            tiny.ppo(policy, trainer=arguments() | {"callbacks": [SignalOnRankOne()]}, **settings).train()
        resumed = trained(tiny.ppo(policy, trainer=arguments(), **settings), resume_from_checkpoint=True)
        assert_close(saved(resumed, f"resumed{index}"), expected, atol=0, rtol=0)
    first, second = accelerate.utils.gather_object([fast_samples[0]])
    assert first != second


def check_stopping():
    """Trouble on one rank alone stops both, with a checkpoint that resumes at a new learning rate."""

    def build(reward=tiny.token_sum, **settings):
        return tiny.ppo("model", reward, use_cpu=False, per_device_train_batch_size=2, output_dir="stopped", **settings)

    def strikes(trainer_state):
        return trainer_state.global_step == 2 and os.environ["RANK"] == "1"

    def fragile(trainer_state, **kwargs):
        return 1 / 0 if strikes(trainer_state) else tiny.token_sum(**kwargs)

    def poisoned(logps, old_logps, advantages, mask):
        logps.register_hook(lambda grad: grad * torch.nan if strikes(nan.state) else grad)
        return -advantages * logps

    for make, error in [
        (lambda: build(fragile), (ZeroDivisionError, RuntimeError)),
        (lambda: build(trainer={"policy_loss_func": poisoned}), FloatingPointError),
    ]:
        with pytest.raises(error):
            (nan := make()).train()
        resumed = trained(build(learning_rate=0.125), resume_from_checkpoint="stopped/checkpoint-2")
        assert logged(resumed, "learning_rate")[2:] == [0.125, 0.125]
        assert all(x.isfinite().all() for x in saved(resumed, "after")["model.safetensors"].values())


def check_models_start_alike():
    rank = int(os.environ["RANK"])
    models = {"value_model": tiny.model(seed=5 + rank)}
    trainer = trained(tiny.ppo(tiny.model(seed=rank), trainer=models, use_cpu=False, per_device_train_batch_size=2))
    assert_close(*accelerate.utils.gather_object([tiny.weights(trainer)]), atol=0, rtol=0)
    assert logged(trainer, "objective/kl")[0] == pytest.approx(0, abs=1e-5)


def use_cpus_as_gpus():
    """accelerate sets up its engines only on accelerators."""
    config.has_accelerator = lambda: True
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    accelerate.PartialState._prepare_backend = lambda *_, **__: ("gloo", accelerate.DistributedType.MULTI_GPU)


if __name__ == "__main__":
    engine, *names = sys.argv[1:]
    if engine != "ddp":
        use_cpus_as_gpus()
    found = {}
    for index, (name, build) in enumerate(cases(2).items()):
        if name in names or not names:
            trainer = trained(build())
            check_engine(trainer, engine)
            found[name] = saved(trainer, f"saved{index}")
    torch.save(found, f"rank{os.environ['RANK']}.pt")
    if not names:
        check_sampling_and_resuming(engine)
        check_stopping()
    if engine == "ddp":
        check_models_start_alike()
    # Every check has passed. gloo's threads sometimes abort a process while Python shuts down.
    torch.distributed.barrier()
    os._exit(0)
