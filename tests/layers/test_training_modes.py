"""Both layers under the compiler, CUDA graphs, checkpointing, loss scaling and long runs."""

import gc

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import fused_peft as fp
from fused_peft.verify import compute_outputs_and_gradients
from tests.helpers import (
    OPS,
    build_layer_for_op,
    build_orflex_layer,
    build_srsa_layer,
    capture_cuda_graph,
    needs_gpu,
    sample_activations,
)


@pytest.fixture(autouse=True)
def reset_compiler():
    torch._dynamo.reset()


@pytest.mark.parametrize("op", OPS)
def test_compile_fullgraph(backend, device, op):
    # A new seed, so that the bases are first made while the compiler traces.
    options = {"direct": {"dropout": 0.2, "reflections": 2}, "orflex": {"dropout": 0.2}}.get(op, {})
    layer, run = build_layer_for_op(op, device, seed=200 + len(backend), **options)
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    x, dy = sample_activations(layer, 2, 10)
    with torch.autocast(device.type, torch.float16):
        actual, eager = (compute_outputs_and_gradients(layer, x, dy, call=call) for call in (compiled, run))
    torch.testing.assert_close(actual, eager)


@pytest.mark.parametrize("name", ["reference", None])
def test_compile_with_inductor(device, name):
    layers = torch.nn.ModuleList([build_layer_for_op(op, device)[0] for op in OPS])

    def run(x):
        return sum(layer(x) for layer in layers[:3]) + layers[3](x, x[:, 0] > 0)

    x, dy = sample_activations(layers[0], 20)
    # Inductor only decomposes the reference like any other PyTorch code, slowly.
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager" if name else "inductor")
    with fp.backend(name or fp.backends.select_backend(device, x.dtype)):
        actual, eager = (compute_outputs_and_gradients(layers, x, dy, call=call) for call in (compiled, run))
    torch.testing.assert_close(actual, eager, atol=1e-4, rtol=1e-4)


def test_compiled_dropout_is_resampled_at_its_rate(device):
    layer = build_srsa_layer(6, 6, device, rank=6, basis=None, dropout=0.25, bias=False)
    layer.weight.data.zero_(), layer.up.data.copy_(torch.eye(6))
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    dropped = [compiled(sample_activations(layer, token_count)[0]) == 0 for token_count in (4000, 4000, 5001)]
    assert not torch.equal(*dropped[:2])
    assert all((flags.float().mean(0) - 0.25).abs().max() < 0.03 for flags in dropped)


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("method", ["srsa", "orflex"])
def test_compile_does_not_recompile_for_each_length(device, method, dynamic):
    layer = build_srsa_layer(48, 96, device, slices=2) if method == "srsa" else build_orflex_layer(48, 96, device)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic, backend=counter)
    for token_count in range(2, 602, 3):
        x, _ = sample_activations(layer, token_count)
        args = (x,) if method == "srsa" else (x, x[:, 0] > 0)
        torch.testing.assert_close(compiled(*args), layer(*args))
    # The first length, then one graph for each plan.
    assert counter.frame_count <= 4


@needs_gpu
@pytest.mark.parametrize("name", ["torch", "triton"])
@pytest.mark.parametrize("op", OPS)
def test_cuda_graph(name, op):
    layer, run = build_layer_for_op(op, "cuda", reflections=0 if op == "streamed" else 2)
    x, dy = sample_activations(layer, 40)

    def step():
        y = run(x)
        return y.detach(), *torch.autograd.grad(y, list(layer.get_adapter_parameters().values()), dy)

    with fp.backend(name):
        graph, captured = capture_cuda_graph(step)
        x.normal_(), layer.up.data.normal_()
        graph.replay()
        torch.testing.assert_close(captured, step())


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("op", OPS)
def test_checkpointing(backend, device, op, reentrant):
    layer, run = build_layer_for_op(op, device, dropout=0.3 if op in ("direct", "orflex") else 0)
    x, dy = sample_activations(layer, 20)

    def compute_gradients(call):
        torch.manual_seed(1)
        leaf = x.clone().requires_grad_()
        layer.zero_grad()
        call(leaf).backward(dy)
        return [leaf.grad, *(parameter.grad for parameter in layer.get_adapter_parameters().values())]

    expected = compute_gradients(run)
    torch.testing.assert_close(compute_gradients(lambda x: checkpoint(run, x, use_reentrant=reentrant)), expected)


@pytest.mark.parametrize("op", OPS)
def test_grad_scaler(backend, device, op):
    layer, run = build_layer_for_op(op, device)
    x, target = sample_activations(layer, 20)
    (expected,) = torch.autograd.grad((run(x) - target).square().mean(), layer.up)
    optimizer = torch.optim.SGD(layer.get_adapter_parameters().values(), lr=1)
    for scale, overflows in ((2.0**30, True), (2.0**12, False)):
        scaler, before = torch.amp.GradScaler(device.type, init_scale=scale), layer.up.detach().clone()
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16):
            loss = (run(x) - target).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        torch.testing.assert_close(before - layer.up, expected * (not overflows), atol=2e-4, rtol=1e-2)


@pytest.mark.parametrize("op", OPS)
def test_deterministic_mode(backend, device, op):
    layer, run = build_layer_for_op(op, device, reflections=0 if op == "streamed" else 2)
    x, dy = sample_activations(layer, 150)
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (compute_outputs_and_gradients(layer, x, dy, call=run) for _ in "12")
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(first, second, atol=0, rtol=0)


@pytest.mark.parametrize("op", OPS)
def test_second_derivative_raises(op):
    layer, run = build_layer_for_op(op, dtype=torch.float64)
    x = sample_activations(layer, 2)[0].requires_grad_()
    with pytest.raises(RuntimeError, match="no second derivative"), fp.backend("torch"):
        torch.autograd.grad(run(x).sum(), [x, layer.up], create_graph=True)
    with fp.backend("reference"):
        assert torch.autograd.gradgradcheck(run, x, fast_mode=True)


def test_memory_does_not_grow(device):
    layers = [
        build_srsa_layer(48, 48, device),
        build_srsa_layer(48, 48, device, basis="kronecker"),
        build_orflex_layer(48, 48, device),
    ]
    optimizer = torch.optim.AdamW([p for layer in layers for p in layer.get_adapter_parameters().values()])

    def measure_live_bytes_after(token_counts):
        for token_count in token_counts:
            x = torch.randn(token_count, 48, device=device)
            with fp.image_mask(x[:, 0] > 0):
                layers[2](layers[1](layers[0](x))).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        del x
        gc.collect()
        tensors = [value for value in gc.get_objects() if type(value) in (torch.Tensor, torch.nn.Parameter)]
        return sum(t.nbytes for t in tensors if t.layout is torch.strided), torch.cuda.memory_allocated()

    token_counts = torch.randint(1, 500, (300,)).tolist()
    assert measure_live_bytes_after([1, 400]) == measure_live_bytes_after(token_counts)
