"""Rows beyond 2³¹ elements, in the interpreter: only the grid's last programs run, on untouched virtual memory."""

import pytest
import torch

from fused_peft.triton_kernels.operands import Bases, SliceLayout, SRSAOperands

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="test_gpu.py runs the whole grid")

WIDTH, TAIL_LENGTH = 64, 16
TOKEN_COUNT = 2**31 // WIDTH + TAIL_LENGTH


@pytest.fixture(autouse=True)
def last_programs_only(monkeypatch):
    from triton.runtime.interpreter import interpreter_builder

    def dispatch(kernel, grid, device, args, constants):
        skipped = max(grid[0] - 2, 0)

        def set_index(x, y, z):
            interpreter_builder.grid_idx = (x + skipped, y, z)

        monkeypatch.setattr(interpreter_builder, "set_grid_idx", set_index)
        kernel[(grid[0] - skipped, *grid[1:])](*args, **constants)

    monkeypatch.setattr("fused_peft.triton_kernels.launch.dispatch_kernel", dispatch)


def pad_before(tail):
    padded = tail.new_empty(TOKEN_COUNT, *tail.shape[1:])
    padded[-512:] = 0
    padded[-TAIL_LENGTH:] = tail
    return padded


def sample_tensor(*shape):
    return torch.randn(*shape).half() / 4


def test_srsa_direct():
    from fused_peft.triton_kernels import srsa_direct

    basis = sample_tensor(WIDTH, WIDTH)
    operands = SRSAOperands(
        lam=sample_tensor(1, WIDTH), down=sample_tensor(1, 2, WIDTH), up=sample_tensor(1, 2, WIDTH), reflectors=None,
        bases=Bases(basis, basis), layout=SliceLayout(WIDTH, WIDTH, slice_count=1, adapter_count=1),
        column_count=WIDTH, rank=2, scale=1.0, dtype=torch.float16, use_kernels=True,
    )  # fmt: skip

    def compute_last_rows(x, y):
        bottleneck = srsa_direct.project_tokens(operands, x)
        srsa_direct.expand_bottleneck(operands, *bottleneck, y)
        return y[-TAIL_LENGTH:], srsa_direct.project_tokens_backward(operands._replace(x=x), *bottleneck)[-TAIL_LENGTH:]

    x, y = sample_tensor(TAIL_LENGTH, WIDTH), sample_tensor(TAIL_LENGTH, WIDTH)
    torch.testing.assert_close(compute_last_rows(pad_before(x), pad_before(y)), compute_last_rows(x, y))


def test_low_rank_kernels(monkeypatch):
    monkeypatch.setattr("fused_peft.triton_kernels.gated_activation.MAX_FUSED_COLUMNS", 0)
    from fused_peft.triton_kernels import gated_activation, orflex_bottleneck
    from fused_peft.triton_kernels.operands import Activation, LowRank

    path = LowRank(sample_tensor(8, WIDTH), sample_tensor(8, WIDTH), torch.ones(2), sample_tensor(12, 4))

    def compute_last_rows(x, mask):
        [(t, z)] = orflex_bottleneck.compute_bottlenecks(x, mask, [path])
        activation = Activation("silu", x, t, path.up, x, t, path.up)
        h, _ = gated_activation.compute_activation(activation, None)
        results = h, *gated_activation.compute_activation_gradients(activation, x, t, path, True, False)[:3]
        return [result[-TAIL_LENGTH:] for result in (t, z, *results)]

    x, mask = sample_tensor(TAIL_LENGTH, WIDTH), torch.rand(TAIL_LENGTH) < 0.5
    torch.testing.assert_close(compute_last_rows(pad_before(x), pad_before(mask)), compute_last_rows(x, mask))
