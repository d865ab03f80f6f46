"""Plain LoRA through the low-rank op, against fp64 and against peft's formula."""

import pytest
import torch
from torch import nn

import fused_peft as fp
from tests.helpers import assert_accurate, build_srsa_layer, collect_saved_tensors, sample_activations

INPUT_DROPOUT = {"dropout": 0.25, "dropout_target": "input"}
CASES = {
    "no dropout": (72, 40, 50, {"rank": 8}),
    "bottleneck dropout": (72, 40, 50, {"rank": 8, "dropout": 0.25}),
    "input dropout": (72, 40, 70, {"rank": 8, **INPUT_DROPOUT}),
    "odd widths": (35, 21, 19, {"rank": 3, "bias": False, **INPUT_DROPOUT}),
    "two of three slices": (40, 48, 19, {"rank": 5, "slices": 3, "adapted_slices": (0, 2), **INPUT_DROPOUT}),
    "the highest rank of the kernels": (24, 16, 19, {"rank": 128, **INPUT_DROPOUT}),
    "a higher rank": (24, 16, 19, {"rank": 130, **INPUT_DROPOUT}),
    "no tokens": (24, 16, 0, {"rank": 4, **INPUT_DROPOUT}),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_matches_fp64(backend, device, guard_bands, case, dtype):
    in_features, out_features, token_count, options = CASES[case]
    layer = build_srsa_layer(in_features, out_features, device, dtype, "direct", basis=None, **options)
    assert_accurate(layer, *sample_activations(layer, token_count))


def test_input_dropout_zeroes_elements_of_x_and_rescales_the_others(backend, device):
    layer = fp.FusedSRSALinear(64, 64, False, device, rank=64, basis=None, **INPUT_DROPOUT)
    nn.init.zeros_(layer.base_weight)
    layer.down.data[0] = layer.up.data[0] = torch.eye(64)
    x = (torch.rand(64, 64, device=device) + 1).requires_grad_()
    y = layer(x)
    y.sum().backward()
    is_kept = y != 0
    assert is_kept.float().mean().item() == pytest.approx(0.75, abs=0.03)
    torch.testing.assert_close((y, x.grad), (x * is_kept / 0.75, is_kept / 0.75))
    assert not torch.equal(layer(x), y)
    torch.testing.assert_close(layer.eval()(x), x)


def test_input_dropout_saves_no_mask(backend, device):
    layer = build_srsa_layer(64, 48, device, rank=4, basis=None, **INPUT_DROPOUT)
    x = sample_activations(layer, 100)[0].requires_grad_()
    assert sum(tensor.nbytes for tensor in collect_saved_tensors(layer, lambda: layer(x))) < 1.2 * x.nbytes


@pytest.mark.parametrize("options", [{"basis": "orthonormal"}, {"basis": None, "reflections": 1}], ids=str)
def test_input_dropout_needs_plain_lora(options):
    with pytest.raises(ValueError, match='dropout_target="input" needs basis=None and reflections=0'):
        fp.FusedSRSALinear(8, 8, **INPUT_DROPOUT, **options)
