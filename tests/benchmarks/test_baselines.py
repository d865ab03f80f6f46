"""The baselines compute the same function as the fused layers."""

import pytest
import torch

import fused_peft as fp
from benchmarks import baselines
from benchmarks.cases import GatedMLP, LanguageStep, VisionStep
from tests.helpers import build_orflex_layer, build_srsa_layer, build_token_mask, sample_activations


@pytest.mark.parametrize(
    "options", [{}, {"slices": 3, "rank": 2}, {"rank": 0, "reflections": 2}, {"basis": "kronecker"}], ids=str
)
def test_srsa_baseline_matches_fused_layer(options):
    layer = build_srsa_layer(24, 72, dtype=torch.float64, **options)
    x, _ = sample_activations(layer, 2, 5)
    torch.testing.assert_close(baselines.PaperSRSA(layer)(x), layer(x))


@pytest.mark.parametrize("mlp", [True, False])
def test_orflex_baseline_matches_fused_layer(mlp):
    layer = build_orflex_layer(24, 30, dtype=torch.float64, mlp=mlp)
    x, mask = sample_activations(layer, 20)[0], build_token_mask("scattered", 20)
    torch.testing.assert_close(baselines.PaperORFLEX(layer, baselines.ImageMaskHolder(mask))(x), layer(x, mask))


@pytest.mark.parametrize("reflect", [baselines.reflect_sequentially, baselines.reflect_compact_wy])
def test_householder_baseline_matches_fused_op(reflect):
    u, x = torch.randn(5, 20), torch.randn(7, 20)
    torch.testing.assert_close(reflect(u, x), fp.householder_product(u, x))


@pytest.mark.parametrize(
    "case", [VisionStep("ViT-B", 1), LanguageStep("SmolVLM", 64), GatedMLP("7B", 64)], ids=lambda case: case.model
)
def test_model_with_paper_layers_matches_adapted_model(case):
    workloads = case.make_toy().build(["frozen", "paper", "ours"], torch.device("cpu"), torch.float64)
    frozen, paper, ours = (workload.forward(workload.module, workload.x) for workload in workloads.values())
    torch.testing.assert_close(paper, ours)
    assert not torch.equal(frozen, ours)
