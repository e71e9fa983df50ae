"""The private names of TRL and transformers that we use are in two files, and each still exists as we use it."""

import ast
import inspect
import re
from functools import cache
from pathlib import Path

import pytest
import torch
import transformers
import trl

import trl_ext
from trl_ext.models import internals
from trl_ext.trainers import bridge

PACKAGE = Path(trl_ext.__file__).parent
BRIDGE, INTERNALS = Path(bridge.__file__), Path(internals.__file__)
TRAINERS = {
    trl_ext.PPOTrainer: trl.GRPOTrainer,
    trl_ext.GRPOTrainer: trl.GRPOTrainer,
    trl_ext.SFTTrainer: trl.SFTTrainer,
    trl_ext.DPOTrainer: trl.DPOTrainer,
}
CLASSES = {cls for trainer in TRAINERS.values() for cls in trainer.__mro__[:-1]} | {transformers.TrainingArguments}
MODULES = [transformers.modeling_utils, transformers.configuration_utils, transformers.utils.hub]
MODULES += [transformers.integrations.deepspeed]


def private_names(source):
    """Every attribute, keyword, method and `getattr` name that begins with one underscore."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ClassDef):
            names |= {item.name for item in node.body if isinstance(item, ast.FunctionDef)}
        elif isinstance(node, ast.Call) and getattr(node.func, "id", None) in ("getattr", "hasattr"):
            names.add(getattr(node.args[1], "value", None))
        names.add(node.attr if isinstance(node, ast.Attribute) else node.arg if isinstance(node, ast.keyword) else None)
    return {name for name in names if isinstance(name, str) and re.match("_[a-zA-Z]", name)}


@cache
def words_in(*libraries):
    return {word for library in libraries for word in re.findall(r"\b_\w+", inspect.getsource(library))}


@pytest.mark.parametrize("name", sorted(private_names(BRIDGE.read_text()) | private_names(INTERNALS.read_text())))
def test_each_private_name_is_still_in_the_libraries(name):
    assert name in words_in(*CLASSES, *MODULES)


def test_no_other_file_uses_one():
    of_trainers = {name for cls in CLASSES for name in private_names(inspect.getsource(cls))}
    theirs = of_trainers | private_names(INTERNALS.read_text())
    for path in set(PACKAGE.rglob("*.py")) - {BRIDGE, INTERNALS}:
        source = path.read_text()
        if not re.search(r"^class \w+\(.*(Trainer|Bridge|Config)\b", source, re.MULTILINE):
            source = re.sub(r"\b(self\.|def )_", r"\1own_", source)  # a plain object's own names
        assert not private_names(source) & theirs, path


@pytest.mark.parametrize(("ours", "theirs"), TRAINERS.items())
def test_each_override_takes_the_librarys_arguments(ours, theirs):
    classes = [cls for cls in ours.__mro__ if cls.__module__ == bridge.__name__]
    overrides = [
        (name, x) for cls in classes for name, x in vars(cls).items() if re.match("_[a-z]", name) and callable(x)
    ]
    assert len(overrides) > 10
    for name, method in overrides:
        named = [x.name for x in inspect.signature(method).parameters.values() if x.kind == x.POSITIONAL_OR_KEYWORD]
        assert named == list(inspect.signature(getattr(theirs, name)).parameters)[: len(named)], name


def test_the_arguments_that_we_pass_by_position_are_in_this_order():
    expected = {
        "_run_epoch": "model epoch train_dataloader steps_in_epoch num_update_steps_per_epoch trial "
        "ignore_keys_for_eval start_time resume_from_checkpoint epochs_trained steps_trained_in_current_epoch",
        "_init_training_state": "max_steps num_update_steps_per_epoch num_train_epochs resume_from_checkpoint trial",
        "_prepare_for_training": "max_steps train_dataloader resume_from_checkpoint",
        "_finalize_training": "trial num_train_samples start_time",
        "_compute_loss": "model inputs",
    }
    found = {name: list(inspect.signature(getattr(trl.GRPOTrainer, name)).parameters)[1:] for name in expected}
    assert found == {name: arguments.split() for name, arguments in expected.items()}


def test_torchs_private_kernels_exist():
    assert callable(torch._softmax_backward_data)
    if torch.backends.mkldnn.is_available():
        for name in ("_is_mkldnn_bf16_supported", "_linear_pointwise", "_reorder_linear_weight"):
            assert hasattr(torch.ops.mkldnn, name)
