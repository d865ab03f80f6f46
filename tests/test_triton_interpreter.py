"""The bf16 patch of Triton's interpreter agrees with torch bit for bit. With a GPU, the same kernels run on it."""

import os
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZE = 2**16
OPERATIONS = {
    "add": torch.add,
    "multiply": torch.mul,
    "less": lambda a, b: (a < b).bfloat16(),
    "constant": lambda a, b: a * torch.tensor(0.3, dtype=torch.bfloat16),
}
pytestmark = pytest.mark.usefixtures("kernel_device")
needs_interpreter = pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter is not in use")


@triton.jit
def cast_kernel(x_ptr, y_ptr, SIZE: tl.constexpr):
    offs = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    tl.store(y_ptr + offs, tl.load(x_ptr + offs).to(y_ptr.dtype.element_ty))


@triton.jit
def operation_kernel(a_ptr, b_ptr, y_ptr, OPERATION: tl.constexpr):
    offs = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    a, b = tl.load(a_ptr + offs), tl.load(b_ptr + offs)
    if OPERATION == "add":
        y = a + b
    elif OPERATION == "multiply":
        y = a * b
    elif OPERATION == "less":
        y = tl.where(a < b, 1.0, 0.0)
    elif OPERATION == "constant":
        y = a * tl.full((64, 64), 0.3, tl.bfloat16)
    elif OPERATION == "dot":
        y = tl.dot(a, b)
    elif OPERATION == "negate":
        y = -a
    else:
        y = a + tl.sum(a, 0)[None, :]
    tl.store(y_ptr + offs, y)


def run_cast(x, dtype):
    y = torch.empty_like(x, dtype=dtype)
    cast_kernel[(len(x) // 4096,)](x, y, 4096)
    return y


def run_operation(name, dtype=torch.bfloat16):
    a, b = torch.randn(2, 64, 64, device=DEVICE).bfloat16()
    y = torch.empty_like(a, dtype=dtype)
    operation_kernel[(1,)](a, b, y, name)
    return a, b, y


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_every_bf16_value_upcasts_exactly():
    values = torch.arange(SIZE, device=DEVICE).short().view(torch.bfloat16)
    assert_equal(run_cast(values, torch.float32), values.float())


@pytest.mark.parametrize("low_bits", [0x0000, 0x7FFF, 0x8000, 0x8001, 0xFFFF], ids=hex)
def test_fp32_rounds_to_nearest_even_including_ties_overflow_and_nan(low_bits):
    values = (torch.arange(SIZE, device=DEVICE) << 16 | low_bits).int().view(torch.float32)
    assert_equal(run_cast(values, torch.bfloat16), values.bfloat16())


@pytest.mark.parametrize("name", OPERATIONS)
def test_elementwise_operations_match_torch(name):
    a, b, y = run_operation(name)
    assert_equal(y, OPERATIONS[name](a, b))


def test_dot_accumulates_in_fp32():
    a, b, y = run_operation("dot", torch.float32)
    torch.testing.assert_close(y.double(), a.double() @ b.double(), rtol=0, atol=1e-4)


@needs_interpreter
@pytest.mark.parametrize("name", ["negate", "sum"])
def test_unpatched_operations_raise(name):
    with pytest.raises(triton.runtime.errors.InterpreterError, match="no bf16"):
        run_operation(name)


@needs_interpreter
def test_the_triton_backend_rejects_bf16_in_an_unpatched_interpreter():
    script = """
import torch, fused_peft as fp
with fp.backend("triton"):
    fp.FusedSRSALinear(16, 16, dtype=torch.bfloat16)(torch.ones(1, 16, dtype=torch.bfloat16))
"""
    result = subprocess.run([sys.executable, "-c", script], env=os.environ, capture_output=True, text=True)
    assert "interpreter computes torch.bfloat16 incorrectly" in result.stderr
