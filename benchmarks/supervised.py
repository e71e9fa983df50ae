"""The trainers of the SFT, distillation and DPO workloads."""

import random

import inputs
import online
import torch
import torch.nn.functional as F
import trl
from datasets import Dataset


class FullLogitsDistillation(trl.SFTTrainer):
    """Distillation as it is usually written: both models' logits for the whole batch."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")[:, 1:]
        student = model(**inputs, use_cache=False).logits[:, :-1][labels != -100].float().log_softmax(-1)
        with torch.no_grad(), self.accelerator.autocast():
            teacher = self.teacher(**inputs, use_cache=False).logits[:, :-1][labels != -100].float().log_softmax(-1)
        kd = F.kl_div(student, teacher, log_target=True, reduction="batchmean")
        return 0.6 * F.nll_loss(student, labels[labels != -100]) + 0.4 * kd


def dataset(workload, tokenizer):
    rng, prompts = random.Random(1), inputs.prompts(workload, tokenizer)
    if workload.method == "kd":
        length = workload.prompt_tokens[1]
        return Dataset.from_dict({"input_ids": [(tokenizer(text).input_ids * 2)[:length] for text in prompts]})

    def answers():
        lengths = [rng.randint(workload.new_tokens // 2, workload.new_tokens) for _ in prompts]
        return [[{"role": "assistant", "content": inputs.text(workload, tokenizer, rng, n)}] for n in lengths]

    columns = ("chosen", "rejected") if workload.method == "dpo" else ("completion",)
    return Dataset.from_dict({"prompt": prompts} | {column: answers() for column in columns})


def trainer(workload, side, common, meter):
    tokenizer = inputs.load_tokenizer(workload.model)
    name, options = "DPO" if workload.method == "dpo" else "SFT", {}
    settings = common | {"max_steps": workload.iterations + 1, "per_device_train_batch_size": workload.rows}
    if side == "ours":
        import trl_ext as library

        if workload.method == "sft":
            settings |= {"critical_tokens": [tokenizer.eos_token], "critical_alpha": 5.0}
        options = {"teacher_model": workload.teacher} if workload.teacher else {}
    else:
        library, settings = trl, settings | online.peer_batches(workload) | common
    is_plain_kd = side == "peer" and workload.teacher
    trainer_class = FullLogitsDistillation if is_plain_kd else getattr(library, f"{name}Trainer")
    args = getattr(library, f"{name}Config")(**settings)
    built = trainer_class(
        workload.model, args=args, train_dataset=dataset(workload, tokenizer), processing_class=tokenizer, **options
    )
    if is_plain_kd:
        built.teacher = inputs.load_model(workload, workload.teacher).to(args.device)

    step = built.training_step

    def counted(model, batch, *args):
        labelled = batch["completion_mask"].sum() if name == "DPO" else (batch["labels"] != -100).sum()
        meter.count(int(batch["attention_mask"].sum() - labelled), int(labelled))
        return step(model, batch, *args)

    built.training_step = counted
    return built
