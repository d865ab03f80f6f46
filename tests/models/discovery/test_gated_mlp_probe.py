"""The probe detects a gated MLP by the function that it computes, and has no side effects."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fused_peft.models.discovery.gated_mlp_probe import detect_gated_mlp

SEPARATE, PACKED = ("gate", "up", "down"), ("gate", None, "down")


def build_block(forward, packed=False, **children):
    block = type("MLP", (nn.Module,), {"forward": forward})()
    layers = {"gate": nn.Linear(16, 48)} if packed else {"gate": nn.Linear(16, 24), "up": nn.Linear(16, 24)}
    for name, child in (layers | {"down": nn.Linear(24, 16), "act": nn.SiLU()} | children).items():
        block.add_module(name, child)
    return block


def detect(block):
    return detect_gated_mlp(block, type(block))


def compute_hidden(block, x):
    return block.act(block.gate(x)) * block.up(x)


GATED_FORWARDS = {
    "swapped factors": (lambda m, x: m.down(m.up(x) * m.act(m.gate(x))), SEPARATE),
    "swapped roles": (lambda m, x: m.down(m.gate(x) * m.act(m.up(x))), ("up", "gate", "down")),
    "in place": (lambda m, x: m.down(F.silu(m.gate(x), inplace=True) * m.up(x)), SEPARATE),
    "zero dropout": (lambda m, x: m.down(F.dropout(compute_hidden(m, x), 0.0, m.training)), SEPARATE),
}
OTHER_FORWARDS = {
    "clamp": lambda m, x: m.down(m.act(m.gate(x)) * m.up(x).clamp(-60000, 60000)),
    "residual": lambda m, x: x + m.down(compute_hidden(m, x)),
    "multiplier": lambda m, x: m.down(compute_hidden(m, x) * 1.0001),
    "scaled input": lambda m, x: m.down(compute_hidden(m, 0.5 * x)),
    "tiny dropout": lambda m, x: m.down(F.dropout(compute_hidden(m, x), 1e-9, m.training)),
    "detached gate": lambda m, x: m.down(m.act(m.gate(x).detach()) * m.up(x)),
    "quick GELU": lambda m, x: m.down((lambda g: g * torch.sigmoid(1.702 * g))(m.gate(x)) * m.up(x)),
    "weight read": lambda m, x: m.down(compute_hidden(m, x).to(m.down.weight.dtype)),
    "second result": lambda m, x: (m.down(compute_hidden(m, x)), None),
    "layer called twice": lambda m, x: m.down(compute_hidden(m, m.down(compute_hidden(m, x)))),
}


@pytest.mark.parametrize("name", GATED_FORWARDS)
def test_gated_forward_is_detected(name):
    forward, layer_names = GATED_FORWARDS[name]
    assert detect(build_block(forward))[:2] == (layer_names, "silu")


@pytest.mark.parametrize("name", OTHER_FORWARDS)
def test_other_forward_is_rejected(name):
    assert detect(build_block(OTHER_FORWARDS[name])) is None


@pytest.mark.parametrize(("approximate", "activation"), [("none", "gelu"), ("tanh", "gelu_tanh")])
def test_gelu_variants_are_distinguished(approximate, activation):
    block = build_block(lambda m, x: m.down(compute_hidden(m, x)), act=nn.GELU(approximate))
    assert detect(block).activation == activation


@pytest.mark.parametrize(
    ("split", "is_detected"),
    [
        (lambda z: z.chunk(2, -1), True),
        (lambda z: z.chunk(2, -1)[::-1], False),
        (lambda z: (z[..., ::2], z[..., 1::2]), False),
    ],
    ids=["gate first", "up first", "interleaved"],
)
def test_packed_layer_is_detected_only_with_gate_first(split, is_detected):
    def forward(block, x):
        gate, up = split(block.gate(x))
        return block.down(up * block.act(gate))

    detected = detect(build_block(forward, packed=True))
    assert (detected and detected.layer_names) == (PACKED if is_detected else None)


def test_dropout_module_is_not_taken_for_activation():
    block = build_block(lambda m, x: m.down(m.act(F.silu(m.gate(x)) * m.up(x))), act=nn.Dropout(0))
    assert detect(block) is None  # its probability could be raised later


def test_probe_leaves_rng_state_mode_and_hooks_alone():
    samples = []
    block = build_block(lambda m, x: samples.append(F.dropout(x)) or m.down(compute_hidden(m, x)))
    block.act.register_forward_hook(lambda *_: pytest.fail("a hook was called"))
    rng_state = torch.get_rng_state()
    with torch.inference_mode():
        detect(block)
    assert samples and torch.equal(torch.get_rng_state(), rng_state) and block.training


def test_a_cached_probe_does_not_apply_to_other_attributes():
    class ScaledMLP(nn.Module):
        def __init__(self, scale):
            super().__init__()
            self.gate, self.up, self.down, self._scale = nn.Linear(4, 8), nn.Linear(4, 8), nn.Linear(8, 4), scale

        def forward(self, x):
            return self.down(nn.functional.silu(self.gate(x)) * self.up(x)) * self._scale

    cache, blocks = {}, [ScaledMLP(scale) for scale in (1.0, 2.0, 1.0)]
    assert [detect_gated_mlp(block, ScaledMLP, cache) is not None for block in blocks] == [True, False, True]
