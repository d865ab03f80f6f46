"""``householder_product`` and its raw passes, on every device and backend."""

import types

import pytest
import torch

import fused_peft as fp
from fused_peft import reference, verify
from fused_peft.ops.householder import cuda_backend
from fused_peft.ops.householder.op import householder_product, reflect_backward, reflect_forward, reflect_rows

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
# Rows, width, k: both sides of each switch in the PyTorch path and in the choice of the kernels.
SHAPES = [
    (1, 768, 1),
    (7, 33, 2),
    (64, 576, 3),
    (40, 130, 16),
    (9, 70, 64),
    (5, 200, 65),
    (300, 8, 5),
    (197, 1001, 1),
    (2000, 72, 8),
    (5, 32768, 2),
]


def sample_inputs(rows, width, k, dtype=torch.float32, device="cpu"):
    u = torch.randn(k, width) * torch.logspace(-1, 1, k)[:, None]
    x, dy = torch.randn(2, rows, width).to(device, dtype)
    return u.to(device), x.clone(), dy.clone()


def sample_batch(batch, *arguments):
    return [torch.stack(items) for items in zip(*(sample_inputs(*arguments) for _ in range(batch)), strict=True)]


def compute_output_and_gradients(function, u, x, dy):
    u, x = u.detach().requires_grad_(), x.detach().requires_grad_()
    y = function(u, x)
    return y.detach(), *torch.autograd.grad(y, (u, x), dy)


def measure_errors(results, u, x, dy, transpose=False):
    """Return the errors of ``(y, du, dx)`` against fp64 and their bounds, as ``[2, result, norm]``."""
    is_nonzero = u.any(dim=1)  # a zero vector is the identity, and its gradient is zero

    def apply_reference(u, x):
        return reference.householder_product(u[is_nonzero].flip(0) if transpose else u[is_nonzero], x)

    exact, paper = (
        compute_output_and_gradients(apply_reference, u.double(), x.double(), dy.double()),
        compute_output_and_gradients(apply_reference, u, x, dy),
    )
    comparisons = [
        verify.compare_tensors(name, actual.to(reference_result.dtype), reference_result, expected, x.dtype)
        for name, actual, reference_result, expected in zip(("y", "du", "dx"), results, paper, exact, strict=True)
    ]
    return torch.tensor(
        [[comparison.error for comparison in comparisons], [comparison.bound for comparison in comparisons]]
    )


def assert_accurate(*trials):
    error, bound = sum(trials)
    assert (error <= bound).all(), f"error over its bound, for y, du and dx: {error / bound}"


@pytest.fixture
def use_kernels(backend):
    return backend == "triton"


@pytest.fixture
def cuda_device(device, use_kernels):
    if device.type != "cuda" or not use_kernels:
        pytest.skip("needs the kernels on a GPU")
    assert cuda_backend.get_extension_load_error() == ""
    return device


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_op_and_raw_passes_match_fp64(device, use_kernels, shape, dtype):
    def run_trial(transpose):
        u, x, dy = sample_inputs(*shape, dtype, device)
        options = {"transpose": transpose, "use_kernels": use_kernels}
        results = compute_output_and_gradients(lambda u, x: reflect_rows(u, x, **options), u, x, dy)
        assert [t.dtype for t in results] == [dtype, torch.float32, dtype]
        raw = reflect_forward(u, x, **options), *reflect_backward(u, x, dy, **options)
        torch.testing.assert_close(raw, results, rtol=0, atol=0)
        return measure_errors(results, u, x, dy, transpose)

    # With few dot products, one trial's error has a high variance.
    rows, width, k = shape
    assert_accurate(
        *(run_trial(transpose) for transpose in (False, True) * (6 if rows * k < 16 or width * k < 64 else 1))
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("transpose", [False, True])
def test_each_item_of_a_batch_has_its_own_chain(device, use_kernels, transpose, dtype):
    u, x, dy = sample_batch(5, 64, 136, 3, dtype, device)
    u[1] = u[0]
    u[1, 1] = 0
    options = {"transpose": transpose, "use_kernels": use_kernels}
    y, du, dx = compute_output_and_gradients(lambda u, x: reflect_rows(u, x, **options), u, x, dy)
    raw = reflect_forward(u, x, **options), *reflect_backward(u, x, dy, **options)
    torch.testing.assert_close(raw, (y, du, dx), rtol=0, atol=0)
    assert_accurate(*(measure_errors((y[i], du[i], dx[i]), u[i], x[i], dy[i], transpose) for i in range(5)))


@pytest.mark.parametrize("leading", [(3,), (3, 4), (3, 2, 5), (3, 0), (0, 2)], ids=str)
def test_a_batch_accepts_any_middle_dimensions(device, backend, leading):
    u = torch.randn(leading[0], 2, 10, device=device)
    x, dy = torch.randn(2, *leading, 10, device=device)
    actual = compute_output_and_gradients(householder_product, u, x, dy)
    with fp.backend("reference"):
        torch.testing.assert_close(actual, compute_output_and_gradients(householder_product, u, x, dy))
    for item in range(leading[0]):
        torch.testing.assert_close(actual[0][item], reference.householder_product(u[item], x[item]))


def test_gradients_match_finite_differences():
    u, x, _ = (t.double().requires_grad_() for t in sample_inputs(4, 6, 3))
    assert torch.autograd.gradcheck(householder_product, (u, x))


def test_known_reflections_are_applied_in_row_order(device, backend):
    x = torch.tensor([1.0, 2.0, 3.0], device=device)
    negate_first, swap = torch.tensor([[5.0, 0, 0], [1, -1, 0]], device=device)
    assert householder_product(negate_first[None], x).tolist() == pytest.approx([-1, 2, 3])
    assert householder_product(torch.stack([negate_first, swap]), x).tolist() == pytest.approx([2, -1, 3])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rows", [12, 1200])
def test_zero_huge_tiny_and_repeated_vectors(device, use_kernels, dtype, rows):
    def run_trial():
        u, x, dy = sample_inputs(rows, 128, 6, dtype, device)
        u[0], u[2], u[3], u[5] = 0, u[1], u[3] * 1e7, u[5] * 1e-9
        y, du, dx = compute_output_and_gradients(
            lambda u, x: reflect_rows(u, x, transpose=False, use_kernels=use_kernels), u, x, dy
        )
        assert not du[0].any()
        assert torch.equal(reflect_rows(u[:1], x, transpose=False, use_kernels=use_kernels), x)
        return measure_errors((y, du, dx), u, x, dy)

    # The tiny vector's gradient dominates the norm, so one trial samples few values.
    assert_accurate(*(run_trial() for _ in range(6)))


def test_fp16_gradient_is_finite_wherever_the_reference_is(device, use_kernels):
    u, x, dy = sample_inputs(600, 256, 1, torch.float16, device)
    dy = 40 * (dy + x)  # a scaled loss, whose gradient follows the input
    results = compute_output_and_gradients(
        lambda u, x: reflect_rows(u, x, transpose=False, use_kernels=use_kernels), u, x, dy
    )
    assert results[1].isfinite().all()
    assert_accurate(measure_errors(results, u, x, dy))


@pytest.mark.parametrize("u_dtype", [*DTYPES, torch.float64], ids=str)
@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=str)
def test_any_mix_of_dtypes_under_autocast(device, u_dtype, dtype):
    u, x, dy = sample_inputs(5, 40, 2, dtype, device)
    with torch.autocast(device.type, torch.bfloat16):
        results = compute_output_and_gradients(householder_product, u.to(u_dtype), x, dy)
    assert [t.dtype for t in results] == [dtype, u_dtype, dtype]
    exact = compute_output_and_gradients(reference.householder_product, u.to(u_dtype).double(), x.double(), dy.double())
    for actual, expected in zip(results, exact, strict=True):
        eps = max(torch.finfo(actual.dtype).eps, torch.finfo(dtype).eps)
        assert (actual - expected).norm() <= 8 * eps * expected.norm()


LAYOUTS = {
    "transposed": lambda t: t.T.contiguous().T,
    "strided": lambda t: t.repeat_interleave(2, dim=1)[:, ::2],
    "misaligned": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view_as(t),
    "one row expanded": lambda t: t[:1].expand_as(t),
    "one column expanded": lambda t: t[:, :1].expand_as(t),
}


@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_raw_passes_accept_any_layout_and_return_new_tensors(device, use_kernels, layout, k):
    u, x, dy = sample_inputs(12, 16, k, device=device)
    inputs = u if "expanded" in layout else LAYOUTS[layout](u), LAYOUTS[layout](x), LAYOUTS[layout](dy)
    before = [t.clone(memory_format=torch.contiguous_format) for t in inputs]
    options = {"transpose": False, "use_kernels": use_kernels}
    results = reflect_forward(*inputs[:2], **options), *reflect_backward(*inputs, **options)
    assert all(t.is_contiguous() and not t._is_view() for t in results)
    torch.testing.assert_close(inputs, before, rtol=0, atol=0)
    expected = compute_output_and_gradients(reference.householder_product, *before)
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("leading", [(), (0,), (2, 0), (3, 2), (2, 1, 3)], ids=str)
def test_any_leading_shape(device, backend, leading):
    u = torch.randn(3, 10, device=device)
    x, dy = torch.randn(2, *leading, 10, device=device)
    if len(leading) > 1:
        x, dy = x.transpose(0, 1), dy.transpose(0, 1)
    expected = compute_output_and_gradients(reference.householder_product, u, x, dy)
    torch.testing.assert_close(compute_output_and_gradients(householder_product, u, x, dy), expected)


def test_no_vectors_is_the_identity(device, backend):
    u, x, dy = sample_inputs(3, 8, 0, device=device)
    torch.testing.assert_close(compute_output_and_gradients(householder_product, u, x, dy), (x, u, dy), rtol=0, atol=0)


def test_gradients_are_deterministic_and_independent_of_requires_grad(device, backend):
    u, x, dy = sample_inputs(300, 260, 4, device=device)
    _, du, dx = compute_output_and_gradients(householder_product, u, x, dy)
    y = householder_product(u.requires_grad_(), x)
    for _ in range(2):
        assert torch.equal(torch.autograd.grad(y, u, dy, retain_graph=True)[0], du)
    y = householder_product(u.detach(), x.requires_grad_())
    torch.testing.assert_close(torch.autograd.grad(y, x, dy)[0], dx)


def test_reference_backend_has_a_second_derivative():
    u, x, _ = (t.double().requires_grad_() for t in sample_inputs(2, 4, 2))
    with fp.backend("reference"):
        assert torch.autograd.gradgradcheck(householder_product, (u, x))


def test_compiles_as_one_graph_for_any_number_of_rows(device, backend):
    compiled = torch.compile(householder_product, fullgraph=True, backend="aot_eager")
    for rows in (3, 5, 2000):
        inputs = sample_inputs(rows, 72, 3, torch.float16, device)
        expected = compute_output_and_gradients(householder_product, *inputs)
        torch.testing.assert_close(compute_output_and_gradients(compiled, *inputs), expected, rtol=0, atol=0)


def test_op_calls_the_extension_in_eager_and_compiled_mode(monkeypatch):
    """The Python side of the kernels, with a fake binding that needs no GPU."""
    calls = []

    def forward(u, x, transpose, epsilon):
        calls.append("forward")
        return reflect_forward(u, x, transpose=transpose, use_kernels=False)

    def backward(u, x, dy, transpose, epsilon, needs_dx):
        calls.append("backward")
        du, dx = reflect_backward(u, x, dy, transpose=transpose, use_kernels=False)
        return du, dx if needs_dx else None

    def can_use_cuda_kernels(u, x):
        return cuda_backend.is_kernel_shape_supported(x, u.shape[0]) and cuda_backend._is_extension_usable()

    def function(u, x):
        return reflect_rows(u, x, transpose=True, use_kernels=True)

    binding = types.SimpleNamespace(forward=forward, backward=backward)
    monkeypatch.setattr(cuda_backend, "load_extension", lambda: binding)
    monkeypatch.setattr(cuda_backend, "_load_extension_or_warn", lambda: True)
    monkeypatch.setattr(cuda_backend, "can_use_cuda_kernels", can_use_cuda_kernels)
    u, x, dy = sample_inputs(6, 10, 3)
    expected = compute_output_and_gradients(lambda u, x: reference.householder_product(u.flip(0), x), u, x, dy)
    for run in (function, torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")):
        torch.testing.assert_close(compute_output_and_gradients(run, u, x, dy), expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(torch.autograd.grad(function(u, x.requires_grad_()), x, dy)[0], expected[2])
    assert calls == ["forward", "backward"] * 2 + ["forward", "forward"]  # dx alone is a forward pass


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((1, 14336, 3), True),
        ((384, 32768, 16), True),
        ((100_000, 4096, 3), True),
        ((64, 4096, 64), True),
        ((100_000, 4096, 16), False),
        ((4096, 4096, 64), False),
        ((1_000_000, 16, 1), False),
        ((30, 64, 1536, 3), True),
        ((65536, 1, 128, 1), False),
        ((0, 64, 1), False),
        ((1, 64, 0), False),
        ((1, 128, 65), False),
    ],
    ids=str,
)
def test_kernels_support_small_or_skinny_shapes_only(shape, expected):
    assert cuda_backend.is_kernel_shape_supported(torch.empty(shape[:-1], device="meta"), shape[-1]) == expected


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(3, 40, 1), (50, 9, 3)], ids=str)
def test_fake_outputs_match_the_real_outputs(device, shape, dtype):
    u, x, _ = sample_inputs(*shape, dtype, device)
    arguments = u.T.contiguous().T, x.T.contiguous().T, False, cuda_backend.can_use_cuda_kernels(u, x)
    torch.library.opcheck(torch.ops.fused_peft.householder_product, arguments, test_utils="test_faketensor")


@pytest.mark.parametrize(
    ("u", "x", "error", "message"),
    [
        (torch.ones(4), torch.ones(2, 4), ValueError, r"u must be \[k, m\]"),
        (torch.ones(2, 0), torch.ones(2, 0), ValueError, "m > 0"),
        (torch.ones(4, 2), torch.ones(3, 4), ValueError, r"x must be \[..., 2\]"),
        (torch.ones(2, 1, 4), torch.ones(3, 4), ValueError, r"x must be \[2, ..., 4\]"),
        (torch.ones(4, 1, 4), torch.ones(4), ValueError, r"x must be \[4, ..., 4\]"),
        (torch.ones(1, 1), torch.ones(()), ValueError, r"x must be \[..., 1\]"),
        (torch.ones(1, 4), torch.ones(4, dtype=torch.int64), TypeError, "x must be .* got torch.int64"),
        (torch.ones(1, 4, dtype=torch.cfloat), torch.ones(4), TypeError, "u must be .* got torch.complex64"),
        ([[1.0]], torch.ones(1), TypeError, "u must be a tensor, got list"),
        (torch.ones(1, 4, device="meta"), torch.ones(4), ValueError, "u is on meta and x on cpu"),
    ],
)
def test_invalid_input_raises(u, x, error, message):
    with pytest.raises(error, match=message):
        householder_product(u, x)


@pytest.mark.parametrize("shape", [(1, 1, 576, 1), (32, 64, 14336, 3), (1, 384, 32768, 16)], ids=str)
def test_weight_sized_step_takes_at_most_five_launches(cuda_device, shape):
    u, x, dy = sample_batch(*shape, torch.bfloat16, cuda_device)
    compute_output_and_gradients(householder_product, u, x, dy)
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        compute_output_and_gradients(householder_product, u, x, dy)
        torch.cuda.synchronize()
    launches = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    assert 0 < len(launches) <= 5, launches


@pytest.mark.parametrize("k", [3, 64])
def test_cuda_graph_replays_on_new_data(cuda_device, k):
    def step(u, x, dy):
        options = {"transpose": False, "use_kernels": True}
        return reflect_forward(u, x, **options), *reflect_backward(u, x, dy, **options)

    inputs = sample_inputs(64, 576, k, device=cuda_device)
    step(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # on a side stream, so a launch on any other would be missed or refused
        results = step(*inputs)
    for tensor in inputs:
        tensor.normal_()
    graph.replay()
    torch.testing.assert_close(results, step(*inputs), rtol=0, atol=0)


def test_runs_on_a_gpu_that_is_not_current(cuda_device):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    inputs = sample_inputs(64, 576, 20, device="cuda:1")
    with torch.cuda.device(0):
        assert_accurate(measure_errors(compute_output_and_gradients(householder_product, *inputs), *inputs))


@pytest.mark.xdist_group("huge")
def test_last_rows_are_correct_beyond_2_to_the_31_elements(cuda_device, release_gpu_memory):
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of free GPU memory")
    u, tail, dy_tail = sample_inputs(40, 4096, 2, torch.bfloat16, cuda_device)
    x, dy = tail.new_zeros(2, 2**19 + 40, 4096)
    x[-40:], dy[-40:] = tail, dy_tail
    y, du, dx = compute_output_and_gradients(householder_product, u, x, dy)
    assert_accurate(measure_errors((y[-40:], du, dx[-40:]), u, tail, dy_tail))
