"""On a CPU with no native half-precision matmul the ops compute in fp32, and nothing else about them changes."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fused_peft as fp
from fused_peft.ops import dense
from tests.helpers import (
    OPS,
    assert_accurate,
    build_layer_for_op,
    build_orflex_layer,
    build_srsa_layer,
    build_token_mask,
    collect_saved_tensors,
    sample_activations,
)

HALF_DTYPES = [torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def emulated_half_precision(native_half_precision, monkeypatch):
    monkeypatch.setattr(dense, "EMULATED_DTYPES", set(HALF_DTYPES))


class MatmulDtypeRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "mm" in func.__name__:
            self.dtypes.add(args[1].dtype)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("options", [{}, {"reflections": 2}, {"dropout": 0.2}], ids=str)
@pytest.mark.parametrize("op", OPS)
def test_accuracy(op, options, dtype):
    layer, _ = build_layer_for_op(op, dtype=dtype, **options)
    mask = [build_token_mask("contiguous", 70)] if op == "orflex" else []
    assert_accurate(layer, *sample_activations(layer, 70), *mask)


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
def test_accuracy_with_few_tokens(dtype):
    srsa, orflex = build_srsa_layer(48, 96, dtype=dtype), build_orflex_layer(48, 96, dtype=dtype)
    assert_accurate(srsa, *sample_activations(srsa, 5))
    assert_accurate(orflex, *sample_activations(orflex, 5), build_token_mask("contiguous", 5))


@pytest.mark.parametrize("op", OPS)
def test_matmuls_are_fp32_and_activations_stay_half(op):
    layer, run = build_layer_for_op(op, dtype=torch.bfloat16)
    x, dy = sample_activations(layer, 70)
    with MatmulDtypeRecorder() as recorder:
        run(x.requires_grad_()).backward(dy)
    assert recorder.dtypes == {torch.float32}
    saved = [
        tensor for tensor in collect_saved_tensors(layer, lambda: run(x)) if tensor.dim() == 2 and len(tensor) == 70
    ]
    assert {tensor.dtype for tensor in saved} == {torch.bfloat16}


@pytest.mark.parametrize("op", ["folded", "orflex"])
def test_compiled_equals_eager(op):
    layer, run = build_layer_for_op(op, dtype=torch.bfloat16)
    x, dy = sample_activations(layer, 70)
    leaves = [x.requires_grad_(), *layer.get_adapter_parameters().values()]
    torch.compiler.reset()
    results = [call(x) for call in (run, torch.compile(run, fullgraph=True, backend="aot_eager"))]
    torch.testing.assert_close(*([y, *torch.autograd.grad(y, leaves, dy)] for y in results))


def test_a_householder_product_is_the_fp32_one_rounded_once():
    u, x = torch.randn(5, 512), torch.randn(600, 512).bfloat16()
    assert torch.equal(fp.householder_product(u, x), fp.householder_product(u, x.float()).bfloat16())
