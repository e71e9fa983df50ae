"""Frozen models that are stored in less memory."""

import pytest
import tiny
import torch

from trl_ext.fast.preparation import prepare_layers
from trl_ext.fast.scoring import is_fast
from trl_ext.models.preparation import freeze, narrow_embeddings


@pytest.mark.parametrize("published_in", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_embeddings_are_narrowed_only_where_no_output_changes(architecture, published_in):
    model, ids = tiny.model(architecture).to(published_in).float().eval(), torch.arange(12).view(2, 6)
    prepare_layers(model, on_cpu=True, is_sharded=False)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        before = model(ids).logits
        narrow_embeddings(model, torch.bfloat16)
        assert torch.equal(freeze(model, torch.bfloat16)(ids).logits, before)
    assert model.get_input_embeddings().weight.dtype == published_in and is_fast(model)
