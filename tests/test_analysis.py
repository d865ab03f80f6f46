import math

import pytest
import torch
from torch.testing import assert_close

import fused_peft as fp
from fused_peft import analysis, verify
from tests.helpers import build_orflex_layer, build_srsa_layer
from tests.tiny_models import TINY_ORFLEX, build_llava_batch, build_tiny_llava, build_tiny_vit


def test_best_diagonal_keeps_the_trace_and_has_less_error_than_the_printed_formula():
    W, Q = torch.randn(12, 12, dtype=torch.float64), torch.linalg.qr(torch.randn(12, 12, dtype=torch.float64)).Q
    lam = analysis.best_diagonal(W, Q)
    assert_close(lam, (Q.T @ W @ Q).diagonal())
    assert_close(lam.sum(), W.trace())
    assert (W - Q * lam @ Q.T).norm() < (W - Q * (Q @ W @ Q.T).diagonal() @ Q.T).norm()


@pytest.mark.parametrize("basis", ["orthonormal", "kaiming", "kronecker"])
@pytest.mark.parametrize(
    ("out_features", "options"),
    [
        (12, {}),
        (20, {}),
        (6, {}),
        (12, {"share_within_layer": False}),
        (36, {"slices": 3, "adapted_slices": [0, 2]}),
        (12, {"reflections": 3}),
    ],
    ids=str,
)
def test_error_gradient_is_zero_at_best_lambda(basis, out_features, options):
    layer = build_srsa_layer(12, out_features, dtype=torch.float64, rank=0, basis=basis, **options)
    assert_close(analysis.best_lambda(layer, layer.delta_weight()), layer.lam.detach())
    target_update = torch.randn(out_features, 12, dtype=torch.float64)
    layer.lam.data.copy_(analysis.best_lambda(layer, target_update))
    (layer.delta_weight() - target_update).square().sum().backward()
    assert layer.lam.grad.abs().max() < 1e-10


def test_principal_angles_of_known_planes():
    first = torch.tensor([[1.0, 1], [0, 1], [0, 0]])
    second = torch.tensor([[2.0, 0, 2], [0, math.cos(math.pi / 6), 0], [0, math.sin(math.pi / 6), 0]])
    angles = analysis.principal_angles(first, second)  # the third column adds no dimension
    assert angles.degrees.tolist() == pytest.approx([0, 30], abs=1e-4)
    assert angles.alpha == pytest.approx(math.sqrt(1 + 0.75))


@pytest.mark.parametrize(("gamma", "degrees"), [(0, 0), (0.5, 45), (1, 90)])
def test_gamma_sets_the_angle_between_the_branches(gamma, degrees):
    (angles,) = analysis.branch_angles(build_orflex_layer(32, 24, basis_scale=1, gamma=gamma)).values()
    assert angles.column_space.degrees.tolist() == pytest.approx([degrees] * 4, abs=0.01)


def test_branch_angles_match_those_of_the_dense_updates():
    layer = build_orflex_layer(32, 24, dtype=torch.float64, basis="kaiming", mlp=False)
    identity = torch.eye(32, dtype=torch.float64)
    text, image = (
        layer(identity, torch.full((32,), is_image)) - layer.base_weight.T - layer.bias for is_image in (False, True)
    )
    angles = analysis.branch_angles(layer)[""]
    assert_close(angles.column_space.cosines, analysis.principal_angles(text, image).cosines)
    assert_close(angles.row_space.cosines, analysis.principal_angles(text.T, image.T).cosines)


@pytest.mark.parametrize(("basis", "is_orthogonal"), [("orthonormal", True), (None, False)])
def test_column_spaces_are_still_orthogonal_after_training(basis, is_orthogonal):
    model, inputs = fp.adapt(build_tiny_llava(), fp.ORFLEXConfig(**TINY_ORFLEX, basis=basis)), build_llava_batch()
    assert all(len(angles.row_space.cosines) == 0 for angles in analysis.branch_angles(model).values())
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 3e-2)
    for _ in range(5):
        model(**inputs).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    angles = analysis.branch_angles(model).values()
    assert len(angles) == 6
    assert all((layer.column_space.alpha < 1e-5) == is_orthogonal and layer.row_space.alpha > 0.1 for layer in angles)


def test_column_angles_are_computed_per_slice():
    layer = build_srsa_layer(2, 4, rank=3, slices=2)
    layer.down.data.copy_(torch.tensor([[[1, 0], [1, 1], [-2, 0]], [[1, 0], [0, 3], [0, 0]]]))
    assert analysis.column_angles(layer)[""].down.tolist() == pytest.approx([45, 180, 135, 90])


def test_plots_contain_the_computed_angles():
    axes = pytest.importorskip("matplotlib.figure").Figure().subplots(2)
    model = fp.adapt(build_tiny_vit(), fp.SRSAConfig(rank=3, basis=None))
    verify.randomize_adapters(model)
    bars = analysis.plot_column_angles(analysis.column_angles(model), axes[0]).patches
    assert sum(bar.get_height() for bar in bars) == 2 * 8 * 3  # sides, adapters, pairs

    angles = analysis.branch_angles(build_orflex_layer(32, 24))
    heights = [y for line in analysis.plot_branch_angles(angles, axes[1]).lines for y in line.get_ydata()]
    assert max(heights) == pytest.approx(angles[""].row_space.alpha)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: analysis.best_lambda(build_srsa_layer(4, 6), torch.zeros(4, 6)), "shaped like the layer's weight"),
        (lambda: analysis.best_lambda(build_srsa_layer(4, 4, basis=None), torch.zeros(4, 4)), "basis=None"),
        (lambda: analysis.best_diagonal(torch.zeros(4, 6), torch.eye(4)), "W must be"),
        (lambda: analysis.principal_angles(torch.eye(3), torch.eye(4)), "equal row counts"),
        (lambda: analysis.pairwise_angles(torch.full((2, 2), math.nan)), "NaN"),
        (lambda: analysis.column_angles(build_srsa_layer(4, 4)), "rank 2 or more"),
        (lambda: analysis.branch_angles(build_srsa_layer(4, 4)), "has no FusedORFLEXLinear"),
    ],
)
def test_invalid_input_raises_with_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
