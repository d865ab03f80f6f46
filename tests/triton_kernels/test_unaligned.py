"""Inputs, gradients, weights and parameters that do not start on 16 bytes, as in a flat parameter buffer."""

import pytest
import torch

import fused_peft as fp
from tests.helpers import (
    OPS,
    assert_accurate,
    build_layer_for_op,
    build_token_mask,
    misalign_parameters,
    misalign_tensor,
    record_launches,
    sample_activations,
)


@pytest.mark.usefixtures("guard_bands")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("op", OPS)
def test_unaligned_pointers_match_fp64_after_an_aligned_call(monkeypatch, kernel_device, op, dtype):
    """On a GPU, the aligned call compiles variants with 16-byte loads, which the unaligned call must not reuse."""
    layer = build_layer_for_op(op, kernel_device, dtype)[0].to(dtype)
    x, dy = sample_activations(layer, 40)
    mask = [build_token_mask("contiguous", 40, kernel_device)] if op == "orflex" else []
    with fp.backend("triton"):
        layer(x.requires_grad_(), *mask).backward(dy)
        with record_launches(monkeypatch) as launches:
            assert_accurate(misalign_parameters(layer), misalign_tensor(x), misalign_tensor(dy), *mask)
    assert any(torch.is_tensor(arg) and arg.data_ptr() % 16 for _, args, _ in launches for arg in args)
