"""Gated MLPs with adapter layers, for the tests."""

import functools

from torch import nn

import fused_peft as fp
from fused_peft import verify
from fused_peft.models.patching import call_scope

ROLES = "gate", "up", "down"
ACTIVATIONS = {"silu": nn.SiLU, "gelu": nn.GELU, "gelu_tanh": functools.partial(nn.GELU, "tanh")}


class MLP(nn.Module):
    def __init__(self, width, hidden_width, activation="silu", bias=False, device=None, dtype=None):
        super().__init__()
        self.gate, self.up = (nn.Linear(width, hidden_width, bias, device, dtype) for _ in range(2))
        self.down, self.act = nn.Linear(hidden_width, width, bias, device, dtype), ACTIVATIONS[activation]()

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


def get_orflex_factory(**options):
    options = {"rank": 4, "basis_scale": 2, "alpha": 7.0, **options}
    return functools.partial(fp.FusedORFLEXLinear.from_linear, **options)


def get_lora_factory(**options):
    return functools.partial(fp.FusedSRSALinear.from_linear, **{"rank": 5, "alpha": 3.0, "basis": None, **options})


def adapt_block(block, *factories):
    """Adapt the gate, up and down layers with one factory for all, or with a factory or None for each."""
    block.requires_grad_(False)
    for name, factory in zip(ROLES, factories * (3 // len(factories)), strict=True):
        if factory is not None:
            setattr(block, name, factory(getattr(block, name)))
    if not block.gate.weight.is_meta:
        verify.randomize_adapters(block)
    call_scope.patch_calls(block)
    return block
