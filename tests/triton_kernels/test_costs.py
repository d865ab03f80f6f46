"""The counted costs of the plans: launches, saved bytes, FLOPs and compilations."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import fused_peft as fp
from fused_peft._private import tree_leaves
from tests.helpers import (
    build_layer_for_op,
    build_srsa_layer,
    collect_saved_tensors,
    record_launches,
    sample_activations,
)


class OperatorRecorder(TorchDispatchMode):
    """Lists the PyTorch operators that would launch a kernel."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view and not any(word in func.__name__ for word in ("empty", "_unsafe_view")):
            self.names.append(func.__name__)
        return func(*args, **(kwargs or {}))


@pytest.fixture
def recorded_launches(monkeypatch):
    """Takes the GPU path on meta tensors, at real sizes, and yields its launches without running them."""
    with fp.backend("triton"), record_launches(monkeypatch, run=False) as calls:
        yield calls


@pytest.mark.parametrize("basis", ["orthonormal", "kronecker"])
@pytest.mark.parametrize(("slices", "tokens"), [(1, 6304), (3, 6304), (3, 2000)])
def test_many_tokens_take_two_launches_forward_and_five_backward(recorded_launches, slices, tokens, basis):
    layer = fp.FusedSRSALinear(768, 768 * slices, device="meta", dtype=torch.bfloat16, slices=slices, basis=basis)
    layer.plan = "streamed" if basis == "kronecker" else None
    x, dy = sample_activations(layer, tokens)
    layer(x)  # materializes the bases
    recorded_launches.clear()
    with OperatorRecorder() as forward:
        y = layer(x.requires_grad_())
    assert (len(recorded_launches), forward.names) == (1, ["addmm.default"])
    with OperatorRecorder() as backward:
        torch.autograd.grad(y, [x, layer.lam, layer.down, layer.up], dy)
    assert 3 <= len(recorded_launches) - 1 + len(backward.names) <= 5


@pytest.mark.parametrize(("slices", "tokens"), [(1, 6304), (3, 6304), (3, 2000)])
def test_the_folded_plan_saves_no_activation_but_x(slices, tokens):
    layer = fp.FusedSRSALinear(768, 768 * slices, device="meta", dtype=torch.bfloat16, slices=slices)
    x = sample_activations(layer, tokens)[0].requires_grad_()
    saved = collect_saved_tensors(layer, lambda: layer(x))
    with fp.backend("reference"):
        reference_saved = collect_saved_tensors(layer, lambda: layer(x))
    assert [tensor.shape for tensor in saved if tokens in tensor.shape] == [x.shape]
    assert sum(tensor.nbytes for tensor in saved) <= sum(tensor.nbytes for tensor in reference_saved)


@pytest.mark.parametrize(("basis", "max_ratio"), [("orthonormal", 1.57), ("kronecker", 1.15)])
def test_flops_over_the_frozen_layer(basis, max_ratio):
    layer = fp.FusedSRSALinear(768, 768, device="meta", basis=basis)
    layer.plan = layer.plan_for(torch.device("cpu"), 16 * 768)
    x, dy = sample_activations(layer, 16 * 768)
    with FlopCounterMode(display=False) as counter:
        layer(x.requires_grad_()).backward(dy)
    assert 1 < counter.get_total_flops() / (4 * x.numel() * 768) <= max_ratio


@pytest.mark.parametrize("method", ["orthonormal", "kronecker", "orflex"])
def test_200_lengths_cause_few_compilations(recorded_launches, method):
    options = {"device": "meta", "dtype": torch.bfloat16}
    layer = (
        fp.FusedORFLEXLinear(768, 768, **options)
        if method == "orflex"
        else fp.FusedSRSALinear(*[768 if method == "orthonormal" else 2048] * 2, basis=method, **options)
    )
    for step in range(200):
        x, dy = sample_activations(layer, 1 + step * step // 2)
        mask = (torch.empty(len(x), dtype=torch.bool, device="meta"),) if method == "orflex" else ()
        layer(x.requires_grad_(), *mask).backward(dy)
    variants = set()
    for kernel, args, constants in recorded_launches:
        named = dict(zip(kernel.arg_names, args, strict=False))
        unspecialized = getattr(kernel, "do_not_specialize", None) or kernel.kwargs["do_not_specialize"] or ()
        key = [getattr(value, "dtype", value) for value in tree_leaves(named | dict.fromkeys(unspecialized))]
        variants.add(repr((kernel.fn, key, constants)))
    assert 2 <= len(variants) <= (24 if method == "orflex" else 10)


@pytest.mark.parametrize(("setting", "expected"), [("highest", "ieee"), ("high", "tf32")])
@pytest.mark.parametrize("op", ["direct", "folded", "streamed", "orflex"])
def test_fp32_precision_follows_torch(recorded_launches, op, setting, expected):
    layer, run = build_layer_for_op(op, "cpu")
    torch.set_float32_matmul_precision(setting)
    try:
        run(sample_activations(layer, 20)[0].requires_grad_()).sum().backward()
    finally:
        torch.set_float32_matmul_precision("highest")
    named = [
        dict(zip(kernel.arg_names, args, strict=False)) | constants for kernel, args, constants in recorded_launches
    ]
    assert {arguments["PRECISION"] for arguments in named if "PRECISION" in arguments} == {expected}


@pytest.mark.parametrize(
    ("device", "width", "basis", "plans"),
    [
        ("cuda", 768, "orthonormal", {1: "folded", 10**5: "folded"}),
        ("cuda", 768, "kronecker", {1: "folded", 6304: "folded", 10**6: "streamed"}),
        ("cuda", 4096, "orthonormal", {1: "direct", 1000: "direct", 8192: "folded"}),
        ("cuda", 2048, "orthonormal", {1: "direct", 2000: "refolded", 2048: "folded"}),
        ("cuda", 4096, "kronecker", {1: "direct", 8192: "streamed"}),
        ("cpu", 768, "orthonormal", {1: "direct", 1000: "folded"}),
        ("cpu", 768, "kronecker", {1: "direct", 6304: "streamed"}),
    ],
)
def test_the_plan_follows_the_device_and_the_token_count(device, width, basis, plans):
    layer = fp.FusedSRSALinear(width, width, device="meta", basis=basis)
    assert {tokens: layer.plan_for(torch.device(device), tokens) for tokens in plans} == plans


@pytest.mark.parametrize(("plan", "first_kernel"), [("direct", "project_kernel"), ("refolded", "fold_kernel")])
def test_a_forced_plan_runs(recorded_launches, plan, first_kernel):
    layer = build_srsa_layer(256, 256, plan=plan)
    layer(sample_activations(layer, 100)[0])
    assert recorded_launches[0][0].fn.__name__ == first_kernel
    for invalid_plan, message in (("fast", "must be one of"), ("streamed", "needs a Kronecker basis")):
        with pytest.raises(ValueError, match=message):
            layer.plan = invalid_plan


def test_tf32_operands_are_rounded_not_truncated(device):
    """The interpreter multiplies in fp32, so it shows the operands as the tensor cores would get them."""
    layer = fp.FusedSRSALinear(16, 16, device=device, basis=None)
    layer.up.data.fill_(1), layer.down.data.fill_(1 + 0.75 * 2**-10)
    layer.down.data[0, 0, :3] = torch.tensor([-1 - 0.75 * 2**-10, 1 + 0.25 * 2**-10, 0])
    layer.down.data.view(torch.int32)[0, 0, 2] = 2**31 - 1  # the NaN that a GPU makes
    torch.set_float32_matmul_precision("high")
    try:
        with fp.backend("triton"):
            row = layer.delta_weight()[0, :4].tolist()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert row == pytest.approx([-1 - 2**-10, 1, torch.nan, 1 + 2**-10], abs=0, rel=0, nan_ok=True)
