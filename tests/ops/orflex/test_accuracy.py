"""ORFLEX's output and every gradient against fp64, for each mask, variant, backend and dtype."""

import pytest
import torch

import fused_peft as fp
from fused_peft.ops.low_rank.torch_backend import apply_input_dropout, draw_dropout_seeds
from tests.helpers import (
    assert_accurate,
    build_orflex_layer,
    build_token_mask,
    record_launches,
    sample_activations,
)

pytestmark = pytest.mark.usefixtures("guard_bands")

MASKS = ["text", "image", "contiguous", "scattered"]
# The rows of the paper's Table 4, then its appendix's angle and the linear R of its equations.
VARIANTS = {
    "decoupled": {"basis": None, "mlp": False, "reflections": 0},
    "frozen orthogonal": {"train_down": False, "basis_scale": 1, "mlp": False, "reflections": 0},
    "QR Kaiming": {"basis": "kaiming", "reflections": 0},
    "QR orthogonal": {"reflections": 0},
    "ORFLEX": {},
    "half angle": {"gamma": 0.5},
    "linear R": {"mlp": False},
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("mask", MASKS)
def test_matches_fp64(backend, device, mask, dtype):
    layer = build_orflex_layer(83, 70, device, dtype, rank=6)
    assert_accurate(layer, *sample_activations(layer, 100), build_token_mask(mask, 100, device))


@pytest.mark.parametrize("dropout", [0, 0.3])
@pytest.mark.parametrize("variant", VARIANTS)
def test_variants(backend, device, variant, dropout):
    layer = build_orflex_layer(40, 24, device, dropout=dropout, **VARIANTS[variant])
    assert_accurate(layer, *sample_activations(layer, 1, 40), build_token_mask("scattered", 40, device)[None])


@pytest.mark.parametrize(("rank", "tokens"), [(1, 197), (8, 0), (8, 1), (24, 197), (72, 150), (256, 520), (4, 1100)])
def test_ranks_and_token_counts(backend, device, rank, tokens):
    layer = build_orflex_layer(2 * rank + 3, 20, device, torch.float16, rank=rank, basis_scale=1, dropout=0.1)
    assert_accurate(layer, *sample_activations(layer, tokens), build_token_mask("contiguous", tokens, device))


@pytest.mark.parametrize("autocast", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_with_the_base_unfrozen(backend, device, autocast):
    layer = build_orflex_layer(40, 24, device).requires_grad_()
    assert_accurate(layer, *sample_activations(layer, 40), build_token_mask("scattered", 40, device), autocast=autocast)


def test_absent_modality_gets_zero_gradients(backend, device):
    layer = build_orflex_layer(40, 24, device)
    layer(sample_activations(layer, 40)[0], build_token_mask("text", 40, device)).sum().backward()
    for name in ("down", "down_bias", "mix", "mix_bias", "up"):
        text, image = getattr(layer, name).grad
        assert text.any() and not image.any()


@pytest.mark.parametrize("dropout", [0.05, 0.5, 0.9])
def test_dropout_mask_is_statistically_independent(device, dropout):
    size = 1024
    ones = torch.ones(size, size, device=device)
    first, second = (
        apply_input_dropout(ones, draw_dropout_seeds(size, size, device), dropout).sign() for _ in range(2)
    )
    # Standardized, so that the mean of n values, or of n products of distinct ones, has a deviation of 1 / sqrt(n).
    z, other = ((mask - (1 - dropout)) / (dropout * (1 - dropout)) ** 0.5 for mask in (first, second))
    corners = z[::2, ::2] * z[1::2, ::2] * z[::2, 1::2] * z[1::2, 1::2]  # whose seeds cancel before they are hashed
    assert all(abs(values.mean()) < 5 / values.numel() ** 0.5 for values in (z, z * other, corners))
    for matrix in (z, z.T):
        pairs = (matrix @ matrix.T)[torch.ones(size, size, device=device).triu(1) > 0]
        assert abs(matrix.sum(1).std() / size**0.5 - 1) < 0.1 and abs(pairs.std() / size**0.5 - 1) < 0.02


def test_reference_is_equations_11_and_12():
    layer = build_orflex_layer(20, 9, dtype=torch.float64, mlp=False, reflections=2)
    bases, signs = (basis.get_tensor(torch.device("cpu"), torch.float64) for basis in layer.get_frozen_bases())
    first, second = (torch.eye(20) - 2 * torch.outer(u, u) / u.dot(u) for u in layer.reflectors)
    x, mask = sample_activations(layer, 2)[0], torch.tensor([False, True])
    with fp.backend("reference"):
        y = layer(x, mask)
    for c in (0, 1):
        A = first @ second @ (bases[c] * signs).T @ layer.down[c].T
        torch.testing.assert_close(y[c], x[c] @ (layer.base_weight.T + 7 / 4 * A @ layer.up[c]) + layer.bias)


def test_branches_stay_orthogonal_through_training(backend, device):
    layer = fp.FusedORFLEXLinear(48, 16, device=device, rank=4, basis_scale=3)
    start = layer.reflectors.detach().clone()
    (x, target), mask = sample_activations(layer, 32), build_token_mask("scattered", 32, device)
    optimizer = torch.optim.Adam(layer.get_adapter_parameters().values(), 0.03)
    losses = []
    for _ in range(8):
        losses.append((layer(x, mask) - target).square().mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.9 * losses[0] and (layer.reflectors - start).abs().max() > 0.05
    text, image = layer.down_projections()
    assert (text @ image.T).abs().max() < 1e-6 < (text @ text.T).abs().max()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("width", "out", "rank", "reflections"), [(1100, 30, 5, 3), (130, 1030, 20, 16), (40, 8, 2, 1)]
)
def test_weight_side_kernels(device, width, out, rank, reflections, dtype, monkeypatch):
    """Several chunks of either width, several blocks of rows, the longest chain, and a zero reflector."""
    layer = build_orflex_layer(width, out, device, dtype, rank=rank, reflections=reflections)
    layer.reflectors.data[1:2] = 0
    with fp.backend("triton"), record_launches(monkeypatch) as launches:
        assert_accurate(layer, *sample_activations(layer, 20), build_token_mask("scattered", 20, device))
    assert [kernel.fn.__name__ for kernel, _, _ in launches].count("orflex_reflect_kernel") == 2
