import gc
import weakref

import numpy as np
import pytest
import torch

import fused_peft as fp
from fused_peft import bases

CPU = torch.device("cpu")


@pytest.mark.parametrize("basis", ["orthonormal", "kronecker"])
@pytest.mark.parametrize("widths", [(96, 96), (48, 192), (192, 48)], ids=str)
def test_columns_are_orthonormal(basis, widths):
    for matrix in fp.FusedSRSALinear(*widths, basis=basis).dense_bases(CPU, torch.float64):
        torch.testing.assert_close(matrix.T @ matrix, torch.eye(min(widths), dtype=torch.float64))


def test_the_orthonormal_basis_is_gram_schmidt_of_the_kaiming_one():
    gaussian, q = (bases.random_basis(kind, 3, 0, 400, 50) for kind in ("kaiming", "orthonormal"))
    r = q.T @ gaussian
    assert (r.diagonal() > 0).all() and r.tril(-1).abs().max() < 1e-12
    assert (gaussian.norm(dim=0) - 1).abs().max() < 0.15


@pytest.mark.parametrize(("gamma", "cosine"), [(0, 1), (0.5, 0.5**0.5), (1, 0)])
def test_gamma_sets_the_angle_between_the_modality_bases(gamma, cosine):
    text, image = bases.modality_bases("orthonormal", 0, 40, 6, gamma)
    identity = torch.eye(6, dtype=torch.float64)
    torch.testing.assert_close((image @ image.T, text @ image.T), (identity, cosine * identity))


def test_creating_a_basis_does_not_advance_the_global_generators():
    layer = fp.FusedSRSALinear(20, 20, seed=41)
    before = torch.get_rng_state(), np.random.get_state()[2]
    layer.dense_bases(CPU, torch.float32)
    assert torch.equal(torch.get_rng_state(), before[0]) and np.random.get_state()[2] == before[1]


def test_one_copy_lives_as_long_as_its_layers():
    layers = [fp.FusedSRSALinear(20, 20, seed=42), fp.FusedSRSALinear(20, 60, slices=3, seed=42)]
    copies = [matrix for layer in layers for matrix in layer.dense_bases(CPU, torch.bfloat16)]
    assert len({id(matrix) for matrix in copies}) == 1
    reference = weakref.ref(copies[0])
    del layers, copies
    gc.collect()
    assert reference() is None


def test_every_common_width_has_kronecker_factors():
    for width in [*range(32, 4097, 32), *range(4096, 8193, 64), 11008, 14336, 80, 112, 144, 1408, 4544]:
        outer, inner = bases.get_kronecker_factors(width)
        assert outer * inner == width and 2 <= outer <= inner <= 128


def test_a_kronecker_layer_keeps_no_square_basis():
    layer = fp.FusedSRSALinear(1024, 1024, basis="kronecker")
    layer(torch.randn(600, 1024)).sum().backward()
    tensors = [value for basis in layer.get_frozen_bases() for value in vars(basis).values() if torch.is_tensor(value)]
    assert {matrix.shape for matrix in tensors} == {(32, 32)}
