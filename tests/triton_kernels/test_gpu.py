"""Tests that need a real GPU: very large tensors, streams, a second device and host synchronization."""

import pytest
import torch

from fused_peft.verify import compute_outputs_and_gradients
from tests.helpers import (
    OPS,
    assert_accurate,
    build_layer_for_op,
    build_orflex_layer,
    build_srsa_layer,
    build_token_mask,
    needs_gpu,
    sample_activations,
)

pytestmark = [needs_gpu, pytest.mark.usefixtures("release_gpu_memory")]


@pytest.mark.xdist_group("huge")
@pytest.mark.parametrize("op", OPS)
def test_the_last_rows_are_correct_beyond_2_to_the_31_elements(op):
    if torch.cuda.mem_get_info()[1] < 70e9:
        pytest.skip("needs 70 GB of GPU memory")
    layer, run = build_layer_for_op(op, "cuda", torch.bfloat16)
    tail_x, tail_dy = sample_activations(layer, 256)
    x, dy = (tail.new_zeros(2**31 // 48 + 1024, tail.shape[1]) for tail in (tail_x, tail_dy))
    x[-256:], dy[-256:] = tail_x, tail_dy
    results = compute_outputs_and_gradients(layer, x, dy, call=run)
    for name, expected in compute_outputs_and_gradients(layer, tail_x, tail_dy, call=run).items():
        value = results[name][-256:] if name in ("y", "dx") else results[name]
        assert (value - expected).float().norm() < 0.02 * expected.float().norm(), name


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("width", "tokens", "options"),
    [
        (768, 6304, {"slices": 3}),
        (2048, 8192, {"slices": 3, "rank": 24}),
        (768, 6304, {"slices": 3, "dropout": 0.1}),
        (768, 6304, {"basis": "kronecker"}),
        (4096, 6304, {"basis": "kronecker"}),
    ],
    ids=str,
)
def test_srsa_on_its_large_tiles(width, tokens, options, dtype):
    layer = build_srsa_layer(width, width * options.get("slices", 1), "cuda", dtype, **options)
    assert_accurate(layer, *sample_activations(layer, tokens))


@pytest.mark.parametrize("mask", ["contiguous", "scattered"])
def test_orflex_on_its_large_tiles(mask):
    layer = build_orflex_layer(4096, 4096, "cuda", torch.bfloat16, rank=32, basis_scale=6, dropout=0.1)
    assert_accurate(layer, *sample_activations(layer, 16384), build_token_mask(mask, 16384, "cuda"))


@pytest.mark.parametrize("op", OPS)
def test_runs_on_the_current_stream_without_synchronizing(op):
    layer, run = build_layer_for_op(op, "cuda")
    source, _ = sample_activations(layer, 300)
    expected = run(source)
    expected.sum().backward()
    x, stream = torch.zeros_like(source), torch.cuda.Stream()
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)  # a kernel on any other stream would read zeros
            y = run(x.copy_(source))
            torch.autograd.grad(y.sum(), layer.up)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    stream.synchronize()
    assert torch.equal(y, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("op", OPS)
def test_a_second_device_while_the_first_is_current(op):
    layer, run = build_layer_for_op(op, "cuda:0", reflections=0 if op == "streamed" else 2)
    x, dy = sample_activations(layer, 300)
    expected = compute_outputs_and_gradients(layer, x, dy, call=run)
    moved = compute_outputs_and_gradients(layer.to("cuda:1"), x.to("cuda:1"), dy.to("cuda:1"), call=run)
    torch.testing.assert_close(moved, expected, check_device=False)
