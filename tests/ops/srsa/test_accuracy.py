"""SRSA's output and every gradient against fp64, for each plan, basis, backend and dtype."""

import itertools

import pytest
import torch

import fused_peft as fp
from tests.helpers import assert_accurate, build_srsa_layer, sample_activations

pytestmark = pytest.mark.usefixtures("guard_bands")

PLANS = ["direct", "folded", "refolded"]
HALF_DTYPES = [torch.float16, torch.bfloat16]
VARIANTS = {
    "square": (80, 80, {}),
    "qkv": (72, 216, {"slices": 3, "rank": 2}),
    "q and v of qkv": (40, 120, {"slices": 3, "adapted_slices": (0, 2)}),
    "v of kv": (40, 80, {"slices": 2, "adapted_slices": (1,), "rank": 3}),
    "widening": (37, 141, {"rank": 3}),
    "narrowing": (141, 37, {"rank": 0}),
    "two bases": (70, 70, {"share_within_layer": False, "basis": "kaiming"}),
    "plain LoRA": (70, 66, {"basis": None, "rank": 8, "slices": 2}),
    "reflections": (48, 144, {"reflections": 3, "slices": 3, "adapted_slices": (1, 2)}),
    "kronecker": (96, 96, {"basis": "kronecker"}),
    "kronecker q and v": (35, 105, {"basis": "kronecker", "slices": 3, "adapted_slices": (0, 2), "rank": 2}),
    "kronecker widening": (24, 68, {"basis": "kronecker", "rank": 5}),
    "kronecker narrowing": (68, 24, {"basis": "kronecker", "rank": 0}),
    "kronecker reflections": (48, 48, {"basis": "kronecker", "reflections": 2}),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, *HALF_DTYPES], ids=str)
@pytest.mark.parametrize("plan", ["direct", "folded"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_matches_fp64(backend, device, variant, plan, dtype):
    *widths, options = VARIANTS[variant]
    layer = build_srsa_layer(*widths, device, dtype, plan, **options)
    assert_accurate(layer, *sample_activations(layer, 2, 35))


@pytest.mark.parametrize("dtype", [torch.float32, *HALF_DTYPES], ids=str)
@pytest.mark.parametrize(
    ("variant", "plan"),
    [(variant, "refolded") for variant in ("qkv", "q and v of qkv", "reflections", "kronecker")]
    + [(variant, "streamed") for variant in VARIANTS if "kronecker" in variant and "reflections" not in variant]
    + [("plain LoRA", "streamed")],
)
def test_plans_that_refold_in_the_backward(backend, device, variant, plan, dtype):
    *widths, options = VARIANTS[variant]
    layer = build_srsa_layer(*widths, device, dtype, plan, **options)
    assert_accurate(layer, *sample_activations(layer, 2, 35))


@pytest.mark.parametrize("variant", ["qkv", "q and v of qkv", "plain LoRA", "reflections", "kronecker"])
def test_every_gradient_uses_the_forward_dropout_mask(backend, device, variant):
    *widths, options = VARIANTS[variant]
    layer = build_srsa_layer(*widths, device, dropout=0.3, **options)
    x, dy = sample_activations(layer, 70)
    assert_accurate(layer, x, dy)
    assert not torch.equal(layer(x), layer(x))


def test_dropout_keeps_the_mean_and_is_off_in_eval():
    layer = build_srsa_layer(16, 16, dropout=0.25, rank=2)
    x = torch.randn(1, 16)
    mean = layer(x.expand(40_000, 16)).mean(0, keepdim=True)
    torch.testing.assert_close(mean, layer.eval()(x), atol=0.03, rtol=0)
    assert torch.equal(layer(x), layer(x))


@pytest.mark.parametrize("plan", ["direct", "folded"])
@pytest.mark.parametrize(("rank", "tokens"), [(0, 197), (1, 0), (1, 1), (8, 197), (24, 1), (256, 33)])
def test_ranks_and_token_counts(backend, device, plan, rank, tokens):
    layer = build_srsa_layer(50, 50, device, plan=plan, rank=rank)
    assert_accurate(layer, *sample_activations(layer, tokens))


@pytest.mark.parametrize("plan", ["direct", "folded", "streamed"])
@pytest.mark.parametrize("tokens", [0, 1])
def test_kronecker_with_zero_or_one_token(backend, device, plan, tokens):
    layer = build_srsa_layer(20, 20, device, plan=plan, basis="kronecker", reflections=0)
    assert_accurate(layer, *sample_activations(layer, tokens))


@pytest.mark.parametrize("widths", [(1104, 1104), (18, 8192), (8192, 18)], ids=str)
def test_wide_layers(backend, device, widths):
    """Wide enough for mirrored tiles, and for several tiles of each Kronecker factor."""
    basis = "orthonormal" if widths[0] == widths[1] else "kronecker"
    if backend == "triton" and device.type == "cpu":
        widths = (200, 200) if basis == "orthonormal" else tuple(min(width, 2 * 73) for width in widths)
    plan = "folded" if basis == "orthonormal" else "streamed"
    layer = build_srsa_layer(*widths, device, torch.float16 if backend == "triton" else None, plan, basis=basis)
    assert_accurate(layer, *sample_activations(layer, 40))


@pytest.mark.parametrize("autocast", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("plan", ["direct", "folded"])
@pytest.mark.parametrize(
    ("base", "input"), [(torch.float32,) * 2, (torch.float16, torch.float32), (torch.float32, torch.bfloat16)], ids=str
)
def test_autocast(backend, device, plan, autocast, base, input):
    layer = build_srsa_layer(48, 96, device, base, plan, slices=2)
    assert_accurate(layer, *sample_activations(layer, 40, dtype=input), autocast=autocast)


@pytest.mark.parametrize("plan", PLANS)
def test_adapter_cast_to_half_and_base_unfrozen(backend, device, plan):
    layer = build_srsa_layer(48, 48, device, plan=plan, reflections=1).half().requires_grad_()
    assert_accurate(layer, *sample_activations(layer, 40))


@pytest.mark.parametrize(
    ("plan", "basis"), [*itertools.product(PLANS, ["orthonormal", "kronecker"]), ("streamed", "kronecker")]
)
def test_fp16_gradients_survive_loss_scaling(backend, device, plan, basis):
    layer = build_srsa_layer(32, 32, device, torch.float16, plan, basis=basis)
    x, dy = (tensor.abs() for tensor in sample_activations(layer, 300))
    assert not (dy.T * 1024 @ x).isfinite().any()
    scaled, unscaled = (torch.autograd.grad(layer(x), [layer.lam, layer.down, layer.up], dy * s) for s in (1024, 1))
    for scaled_gradient, gradient in zip(scaled, unscaled, strict=True):
        torch.testing.assert_close(scaled_gradient / 1024, gradient, rtol=0, atol=2e-3 * gradient.abs().max().item())


@pytest.mark.parametrize("basis", ["orthonormal", "kronecker"])
@pytest.mark.parametrize("plan", ["direct", "folded"])
def test_a_small_update_survives_bf16_rounding_as_in_the_reference(backend, device, plan, basis):
    layer = build_srsa_layer(144, 144, device, torch.bfloat16, plan, rank=0, basis=basis, alpha=None)
    layer.lam.data *= 1e-3
    # Normally distributed, like trained weights: the retained fraction depends on how many weights are small.
    torch.nn.init.normal_(layer.weight, std=0.02)
    x = sample_activations(layer, 256)[0]
    exact = x.double() @ layer.delta_weight().double().T

    def measure_retained_fraction():
        with fp.disabled(layer):
            base = layer(x)
        return (((layer(x).double() - base.double()) * exact).sum() / exact.square().sum()).item()

    fraction = measure_retained_fraction()
    with fp.backend("reference"):
        assert fraction > measure_retained_fraction() - 0.03 > 0.3


@pytest.mark.parametrize("variant", VARIANTS)
def test_delta_weight_and_merge_agree_with_the_forward(backend, device, variant):
    *widths, options = VARIANTS[variant]
    layer = build_srsa_layer(*widths, device, **options)
    x, dy = sample_activations(layer, 9)
    assert_accurate(
        layer, x, dy, call=lambda x: torch.nn.functional.linear(x, layer.base_weight + layer.delta_weight(), layer.bias)
    )
    torch.testing.assert_close(fp.merge(layer)(x), layer(x), atol=2e-5, rtol=1e-5)


def test_reference_is_equation_7():
    layer = build_srsa_layer(12, 12, dtype=torch.float64, rank=2, alpha=3, reflections=2)
    W_r = layer.dense_bases(torch.device("cpu"), torch.float64)[0]
    delta = 1.5 * layer.down[0].T @ layer.up[0] + W_r @ torch.diag(layer.lam[0]) @ W_r.T
    for u in reversed(layer.reflectors):
        delta = (torch.eye(12) - 2 * torch.outer(u, u) / u.dot(u)) @ delta
    x = sample_activations(layer, 5)[0]
    with fp.backend("reference"):
        torch.testing.assert_close(layer(x), x @ (layer.base_weight.T + delta) + layer.bias)
