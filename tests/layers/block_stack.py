"""A small residual model for tests of how a model's call uses its adapter layers."""

import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fused_peft as fp
from fused_peft import verify
from fused_peft.layers.lora_factors import LoRAFactors
from fused_peft.layers.orflex import ORFLEXFactors
from fused_peft.layers.srsa import FoldedWeights
from fused_peft.models.state.named_tensors import get_adapter_layers

MATMULS = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default]
CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "non-reentrant": {"use_reentrant": False},
    "selective": {
        "use_reentrant": False,
        "context_fn": functools.partial(create_selective_checkpoint_contexts, MATMULS),
    },
}
# For each method: the config's class and options, the forced plan, and the kind of operands that this uses.
METHODS = {
    "srsa": (fp.SRSAConfig, {}, "folded", FoldedWeights),
    "lora": (fp.LoRAConfig, {"rank": 2, "alpha": 3}, "direct", LoRAFactors),
    "orflex": (fp.ORFLEXConfig, {"rank": 2, "basis_scale": 2}, None, ORFLEXFactors),
}
each_method = pytest.mark.parametrize("method", METHODS)


class BlockStack(nn.Module):
    checkpoint_kind = None

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(3))

    def forward(self, x, skipped_index=None):
        """Return the output of each block that ran."""
        outputs = []
        with fp.image_mask(torch.arange(len(x)) % 2 == 0):
            for block in (block for index, block in enumerate(self.blocks) if index != skipped_index):
                options = CHECKPOINTS.get(self.checkpoint_kind)
                outputs.append(x := x + (checkpoint(block, x, **options) if options else block(x)))
        return outputs


def build_block_stack(method, checkpoint_kind=None):
    """Return the same adapted model and input on every call."""
    config_class, options, plan, _ = METHODS[method]
    torch.manual_seed(0)
    model = fp.adapt(BlockStack(), config_class(target_modules=r".*\.\d\.0", modules_to_save=[], **options))
    verify.randomize_adapters(model, gain=0.5)
    for layer in get_adapter_layers(model).values() if plan else ():
        layer.plan = plan
    model.checkpoint_kind = checkpoint_kind
    return model, torch.randn(20, 16)


def pop_gradients(model):
    """Return each trainable parameter's gradient, which may be None, and reset the gradients."""
    gradients = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}
    model.zero_grad()
    return gradients


def assert_relatively_close(actual, expected, tolerance=1e-4):
    """Bound each tensor's error relative to its own norm. A value that is None in ``expected`` must be None."""
    assert actual.keys() == expected.keys() and any(value is not None for value in expected.values())
    for name, value in expected.items():
        assert (actual[name] is None) == (value is None), name
        assert value is None or (actual[name] - value).norm() <= tolerance * value.norm(), name


def assert_step_matches_reference(method, run_step, checkpoint_kind=None):
    """Compare the gradients after ``run_step(model, x)`` with those of the reference backend without checkpoints."""
    (model, x), (reference_model, _) = build_block_stack(method, checkpoint_kind), build_block_stack(method)
    run_step(model, x)
    with fp.backend("reference"):
        run_step(reference_model, x)
    assert_relatively_close(pop_gradients(model), pop_gradients(reference_model))
