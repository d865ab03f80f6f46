"""A call whose argument would be ignored, or whose gradient would be missing, raises."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fused_peft as fp
from tests.layers.block_stack import assert_step_matches_reference, build_block_stack
from tests.tiny_models import build_tiny_llama


def test_adapter_names_argument_raises():
    model, input_ids = fp.adapt(build_tiny_llama(), fp.SRSAConfig()).eval(), torch.arange(8).view(2, 4)
    for call in (model, model.model, model.generate):
        with pytest.raises(ValueError, match="adapter_names"):
            call(input_ids, adapter_names=["default", "__base__"])
    assert torch.equal(model(input_ids, adapter_names=None).logits, model(input_ids).logits)


def test_reentrant_checkpoint_around_the_model_needs_an_input_with_a_gradient():
    model, x = build_block_stack("srsa")
    with pytest.raises(RuntimeError, match="reentrant checkpoint none of whose inputs"):
        checkpoint(lambda x: model(x)[-1], x, use_reentrant=True)
    assert torch.equal(checkpoint(lambda x: model.eval()(x)[-1], x, use_reentrant=True), model(x)[-1])

    def run_step(model, x):
        scale = torch.ones((), requires_grad=True)
        checkpoint(lambda scale: scale * model(x)[-1], scale, use_reentrant=True).square().sum().backward()

    assert_step_matches_reference("srsa", run_step)


@pytest.mark.parametrize("config", [fp.SRSAConfig, fp.LoRAConfig])
def test_base_layer_that_is_not_differentiable_raises(config):
    class InferenceLinear(nn.Linear):
        forward = torch.no_grad()(nn.Linear.forward)

    model = nn.Sequential(nn.Linear(8, 8), InferenceLinear(8, 8))
    fp.adapt(model, config(target_modules=["0", "1"], modules_to_save=[]))
    with pytest.raises(RuntimeError, match="InferenceLinear is not differentiable"):
        model(torch.randn(4, 8))
    with torch.no_grad():
        assert model(torch.randn(4, 8)).shape == (4, 8)
