"""The adapter layers support the interface of nn.Linear, and reject invalid arguments."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import fused_peft as fp
from fused_peft.verify import compute_outputs_and_gradients
from tests.helpers import OPS, build_layer_for_op, build_srsa_layer, record_launches, sample_activations

LAYERS = {
    "srsa": (fp.FusedSRSALinear, {"reflections": 1}),
    "orflex": (fp.FusedORFLEXLinear, {"rank": 2}),
}
each_layer = pytest.mark.parametrize(("layer_class", "options"), LAYERS.values(), ids=LAYERS)


def call_layer(layer, x):
    return layer(x, x[..., 0] > 0) if isinstance(layer, fp.FusedORFLEXLinear) else layer(x)


@each_layer
@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_fresh_layer_equals_its_base_and_learns(backend, device, layer_class, options, tokens, dtype):
    linear = nn.Linear(32, 24, device=device, dtype=dtype)
    layer = layer_class.from_linear(linear, **options)
    assert layer.base_weight is linear.weight and layer.bias is linear.bias and not linear.weight.requires_grad
    assert {p.dtype for p in layer.parameters() if p.requires_grad} == {torch.float32}
    x, dy = sample_activations(layer, tokens)
    y = call_layer(layer, x)
    assert torch.equal(y, linear(x))
    y.backward(dy)
    assert layer.up.grad.any()


@pytest.mark.parametrize("op", OPS)
def test_any_layout_gives_the_same_result(backend, device, op):
    layer, run = build_layer_for_op(op, device)
    x, dy = sample_activations(layer, 3, 4)
    dy = dy[:1, :1].expand_as(dy)
    expected = compute_outputs_and_gradients(layer, x, dy.contiguous(), call=run)
    layouts = [
        x.permute(2, 0, 1).contiguous().permute(1, 2, 0),
        torch.stack([x, x], -1)[..., 0],
        torch.cat([x, x], -1)[..., :48],
        torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x),
    ]
    layer.weight.data = layer.weight.data.T.contiguous().T
    layer.up.data = layer.up.data.mT.contiguous().mT
    for other in layouts:
        torch.testing.assert_close(compute_outputs_and_gradients(layer, other, dy, call=run), expected)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (2, 1, 2, 3)], ids=str)
def test_any_shape(op, shape):
    layer, run = build_layer_for_op(op)
    x, dy = sample_activations(layer, *shape)
    actual = compute_outputs_and_gradients(layer, x, dy, call=run)
    with fp.backend("reference"):
        torch.testing.assert_close(actual, compute_outputs_and_gradients(layer, x, dy, call=run), atol=1e-4, rtol=1e-4)
    assert actual["y"].shape == (*shape, 96)


@pytest.mark.parametrize("op", OPS)
def test_backward_keeps_its_inputs_and_can_be_repeated(backend, device, op):
    layer, run = build_layer_for_op(op, device, reflections=2)
    x, dy = sample_activations(layer, 20)
    before = x.clone(), dy.clone()
    y = run(x.requires_grad_())
    first, second = (torch.autograd.grad(y, [x, layer.up, layer.reflectors], dy, retain_graph=True) for _ in "12")
    torch.testing.assert_close((x, dy, first), (*before, second), atol=0, rtol=0)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("shape", [(20,), (2, 10)], ids=str)
def test_the_output_may_be_changed_in_place(op, shape):
    layer, run = build_layer_for_op(op)
    x, dy = sample_activations(layer, *shape)
    torch.testing.assert_close(
        compute_outputs_and_gradients(layer, x, dy, call=lambda x: run(x).relu_()),
        compute_outputs_and_gradients(layer, x, dy, call=lambda x: run(x).relu()),
    )


@pytest.mark.parametrize("op", OPS)
def test_any_parameter_may_train_alone(op):
    layer, run = build_layer_for_op(op, reflections=0 if op == "streamed" else 1)
    x, dy = sample_activations(layer, 20)
    expected = compute_outputs_and_gradients(layer.requires_grad_(), x, dy, call=run)
    for name, parameter in layer.named_parameters():
        layer.requires_grad_(False)
        parameter.requires_grad_()
        (grad,) = torch.autograd.grad(run(x), parameter, dy)
        torch.testing.assert_close(grad, expected[f"d{name}"])


@pytest.mark.parametrize("op", OPS)
def test_training_after_a_first_call_in_inference_mode(op):
    layer, run = build_layer_for_op(op, seed=OPS.index(op) + 100)
    x, _ = sample_activations(layer, 20)
    with torch.inference_mode():
        expected = run(x)
    y = run(x)
    y.sum().backward()
    assert torch.equal(y, expected) and layer.up.grad.any()


def test_write_to_data_affects_the_next_call():
    layer = build_srsa_layer(16, 16, plan="folded")
    x, _ = sample_activations(layer, 4)
    layer(x)
    layer.lam.data.zero_(), layer.up.data.zero_(), layer.weight.data.zero_()
    assert torch.equal(layer(x), layer.bias.expand(4, 16))


@pytest.mark.parametrize("op", ["folded", "orflex"])
def test_per_sample_gradients_through_torch_func(op):
    layer, _ = build_layer_for_op(op, seed=7)
    x, _ = sample_activations(layer, 3)
    masks = (x[:, 0] > 0,) if op == "orflex" else ()

    def compute_loss(up, *args):
        return torch.func.functional_call(layer, {"up": up}, args).square().sum()

    per_sample = torch.vmap(torch.func.grad(compute_loss), (None, 0, *(0 for _ in masks)))(layer.up.detach(), x, *masks)
    torch.testing.assert_close(per_sample.sum(0), torch.autograd.grad(compute_loss(layer.up, x, *masks), layer.up)[0])


def test_nested_input():
    layer = build_srsa_layer(16, 8)
    parts = [torch.randn(3, 16), torch.randn(5, 16)]
    outputs = layer(torch.nested.nested_tensor(parts, layout=torch.jagged)).unbind()
    torch.testing.assert_close(list(outputs), [layer(part) for part in parts])


@each_layer
@pytest.mark.parametrize("route", ["plain", "to_empty", "assign"])
def test_loads_a_linears_state_dict(layer_class, options, route):
    linear = nn.Linear(32, 24)
    layer = layer_class(32, 24, device=None if route == "plain" else "meta", **options)
    if route == "to_empty":
        layer.to_empty(device="cpu")
    layer.load_state_dict(linear.state_dict(), assign=route == "assign")
    x = torch.randn(9, 32)
    assert torch.equal(call_layer(layer, x), linear(x))


@each_layer
def test_partial_adapter_in_a_state_dict_raises(layer_class, options):
    layer = layer_class(32, 24, bias=False, **options)
    state = layer.state_dict()
    assert list(state) == ["weight", *layer.adapter_parameter_names, "_extra_state"]
    del state["down"]
    with pytest.raises(RuntimeError, match=r"Missing key.*down"):
        layer.load_state_dict(state)


@pytest.mark.parametrize("op", ["folded", "orflex"])
def test_copies_share_the_bases_and_the_output(op):
    layer, run = build_layer_for_op(op)
    x, _ = sample_activations(layer, 9)
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer).double().float()):
        assert all(a is b for a, b in zip(other.get_frozen_bases(), layer.get_frozen_bases(), strict=True))
        assert torch.equal(call_layer(other, x), run(x))


@pytest.mark.parametrize(
    ("layer_class", "options", "message"),
    [
        (fp.FusedSRSALinear, {"rank": -1}, "rank"),
        (fp.FusedSRSALinear, {"rank": 1.5}, "rank"),
        (fp.FusedSRSALinear, {"rank": 10**9}, "rank"),
        (fp.FusedSRSALinear, {"rank": 0, "basis": None}, "nothing to train"),
        (fp.FusedSRSALinear, {"alpha": float("nan")}, "alpha"),
        (fp.FusedSRSALinear, {"basis": "qr"}, "basis"),
        (fp.FusedSRSALinear, {"basis": "kronecker"}, "47 is at best 1×47"),
        (fp.FusedSRSALinear, {"slices": 5}, "slices=5 does not divide"),
        (fp.FusedSRSALinear, {"slices": 3, "adapted_slices": [3]}, "adapted_slices"),
        (fp.FusedSRSALinear, {"slices": 4, "adapted_slices": [0, 1, 3]}, "evenly spaced"),
        (fp.FusedSRSALinear, {"dropout": 1}, "dropout"),
        (fp.FusedSRSALinear, {"reflections": -2}, "reflections"),
        (fp.FusedSRSALinear, {"seed": -1}, "seed"),
        (fp.FusedSRSALinear, {"r": 4}, "'r'"),
        (fp.FusedORFLEXLinear, {}, "rank=3"),
        (fp.FusedORFLEXLinear, {"rank": 8}, "rank=3 or basis_scale=2"),
        (fp.FusedORFLEXLinear, {"rank": 0}, "rank"),
        (fp.FusedORFLEXLinear, {"rank": 2, "gamma": 2}, "gamma"),
        (fp.FusedORFLEXLinear, {"rank": 2, "train_down": False}, "basis_scale=1"),
    ],
)
def test_invalid_option_is_named_and_leaves_the_linear_unchanged(layer_class, options, message):
    linear = nn.Linear(47, 24)
    with pytest.raises((ValueError, TypeError), match=message):
        layer_class.from_linear(linear, **options)
    assert linear.weight.requires_grad


def test_numpy_numbers_are_options_too():
    layer = fp.FusedSRSALinear(8, 8, rank=np.int64(2), alpha=np.float32(3))
    assert type(layer.options.rank) is int and layer.options.scale == 1.5


@pytest.mark.parametrize("op", ["folded", "orflex"])
def test_invalid_input_is_named_before_any_launch(backend, device, op, monkeypatch):
    layer, run = build_layer_for_op(op, device)
    x, _ = sample_activations(layer, 20)
    invalid_inputs = {"in_features=48": x[:, :47], "float16": x.half(), "int64": x.long(), "device meta": x.to("meta")}
    with record_launches(monkeypatch) as calls:
        for message, tensor in invalid_inputs.items():
            with pytest.raises(RuntimeError, match=message):
                run(tensor)
    assert not calls


def test_invalid_mask_is_named():
    layer, _ = build_layer_for_op("orflex")
    x, _ = sample_activations(layer, 2, 3)
    with pytest.raises(RuntimeError, match="which tokens are image tokens"):
        layer(x)
    with pytest.raises(TypeError, match=r"torch\.bool"):
        layer(x, torch.ones(2, 3))
    with pytest.raises(RuntimeError, match=r"shape \(3, 2\)"):
        layer(x, torch.ones(3, 2, dtype=torch.bool))


def test_unsupported_backend_raises_with_the_reason():
    with pytest.raises(ValueError, match="one of"), fp.backend("cuda"):
        pass
    with pytest.raises(RuntimeError, match="float64"), fp.backend("triton"):
        build_srsa_layer(8, 8, dtype=torch.float64)(torch.zeros(8, dtype=torch.float64))


def test_works_without_triton_and_imports_no_compiler():
    program = """
import sys
sys.modules["triton"] = None
import torch, fused_peft as fp
fp.FusedSRSALinear(8, 8)(torch.ones(99, 8)).sum().backward()
assert "not installed" in fp.backends.get_triton_unsupported_reason(torch.device("cpu"), torch.float32)
assert not {"torch._dynamo", "torch.utils.cpp_extension", "timm", "transformers"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
