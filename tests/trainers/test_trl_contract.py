"""Every private name of TRL and transformers that we extend or read. A release that moves one fails here first."""

import inspect

import pytest
import tiny
import torch
import trl

import trl_ext

EXTENDED = {
    "_calculate_rewards": "inputs prompts completions completion_ids_list",
    "_compute_loss": "model inputs",
    "_generate_and_score_completions": "inputs",
    "_generate_single_turn": "prompt_ids images num_generations",
    "_get_per_token_logps_and_entropies": "model input_ids attention_mask logits_to_keep batch_size",
    "_generate": "prompts",
    "_evaluate": "trial ignore_keys_for_eval skip_scheduler",
    "_get_grad_norm": "model grad_norm",
    "_run_epoch": "model epoch train_dataloader",
    "_maybe_log_save_evaluate": "tr_loss grad_norm model trial",
    "_push_from_checkpoint": "checkpoint_folder",
    "_prepare_dataset": "dataset processing_class args",
    "_prepare_inputs": "generation_batch",
    "_tokenize_prompts": "prompts",
    "_precompute_ref_logps": "dataset",
    "_load_best_model": "",
    "_load_from_checkpoint": "resume_from_checkpoint model",
    "_load_optimizer_and_scheduler": "checkpoint",
    "_prepare_for_training": "max_steps train_dataloader resume_from_checkpoint",
    "_save": "output_dir state_dict",
    "_save_checkpoint": "model trial",
}
READ = "_get_image_inputs _get_output_dir _is_vlm _logs _metrics _name _paper"
READ += " _finalize_training _finish_current_push _load_rng_state _step _tag_names _tokenizer"


def test_we_extend_exactly_these_private_methods_with_these_arguments():
    found = {}
    for ours, theirs in [("PPO", "GRPO"), ("GRPO", "GRPO"), ("SFT", "SFT"), ("DPO", "DPO")]:
        parent = getattr(trl, f"{theirs}Trainer")
        classes = [cls for cls in getattr(trl_ext, f"{ours}Trainer").__mro__ if cls.__module__.startswith("trl_ext")]
        for name in {name for cls in classes for name in vars(cls) if name[0] == "_" != name[1]}:
            if callable(getattr(parent, name, None)):
                found[name] = " ".join(list(inspect.signature(getattr(parent, name)).parameters)[1:])
    assert found.keys() == EXTENDED.keys()
    assert all(found[name].startswith(arguments) for name, arguments in EXTENDED.items())


@pytest.mark.parametrize("name", READ.split())
def test_the_private_names_that_we_read_exist(name):
    assert hasattr(tiny.ppo(kind="GRPO", library=trl, num_generations=2), name)


def test_torchs_private_kernels_exist():
    assert callable(torch._softmax_backward_data)
    if torch.backends.mkldnn.is_available():
        for name in ("_is_mkldnn_bf16_supported", "_linear_pointwise", "_reorder_linear_weight"):
            assert hasattr(torch.ops.mkldnn, name)
