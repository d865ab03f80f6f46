"""Preparing all SRSA layers at once changes no result, however the model is called."""

import copy
import functools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.parallel import replicate
from torch.utils.checkpoint import checkpoint

import fused_peft as fp
from fused_peft import verify
from fused_peft.layers import weight_cache
from fused_peft.models.state.named_tensors import get_adapter_layers
from tests.helpers import (
    assert_accurate,
    capture_cuda_graph,
    needs_gpu,
    record_group_sizes,
    record_launches,
)
from tests.layers.block_stack import CHECKPOINTS, assert_relatively_close
from tests.tiny_models import build_tiny_llama, build_tiny_vit


def adapt_and_randomize(model, plan="folded", **options):
    verify.randomize_adapters(fp.adapt(model, fp.SRSAConfig(modules_to_save=[], **options)), gain=0.3)
    for layer in get_adapter_layers(model).values():
        layer.plan = plan
    return model


def build_vit(device="cpu", depth=2, **options):
    model = build_tiny_vit(depth=depth)
    nn.init.normal_(model.head.weight)
    return adapt_and_randomize(model.to(device), **options), torch.randn(2, 3, 16, 16, device=device)


def compute_results(model, run):
    """Return the output of ``run`` and each parameter's gradient of its mean square, with zeros in place of None."""
    model.zero_grad()
    y = run()
    y.square().mean().backward()
    trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    return {"y": y.detach()} | {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in trained}


def assert_matches_reference(model, run, run_reference=None):
    actual = compute_results(model, run)
    with fp.backend("reference"):
        expected = compute_results(model, run_reference or run)
    assert sum(bool(value.any()) for value in expected.values()) > 3
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


class Stack(nn.Module):
    """Layers with two output widths, so that a group's weights differ in their number of slices."""

    def __init__(self, width=24):
        super().__init__()
        self.qkv = nn.ModuleList(nn.Linear(width, 3 * width) for _ in range(2))
        self.proj = nn.ModuleList(nn.Linear(width, width) for _ in range(2))

    def forward(self, x):
        for qkv, proj in zip(self.qkv, self.proj, strict=True):
            x = proj(sum(qkv(x).tanh().chunk(3, -1)))
        return x


def build_stack(device, dtype, qkv=None, **options):
    from fused_peft.models.patching import call_scope

    model = Stack().to(device, dtype)
    for i in range(2):
        model.qkv[i] = fp.FusedSRSALinear.from_linear(model.qkv[i], slices=3, adapted_slices=qkv, **options)
        model.proj[i] = fp.FusedSRSALinear.from_linear(model.proj[i], **options)
        model.qkv[i].plan = model.proj[i].plan = "folded"
    verify.randomize_adapters(model, gain=0.3)
    call_scope.patch_calls(model)
    return model


@pytest.mark.usefixtures("guard_bands")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("options", "expected_sizes"),
    [
        ({"rank": 2, "alpha": 3}, [4]),
        ({"basis": "kaiming", "share_within_layer": False, "rank": 0}, [4]),
        ({"basis": None, "rank": 3}, [4]),
        ({"basis": "kronecker"}, [4]),
        ({"reflections": 2}, [4]),
        ({"qkv": (0, 2)}, [2, 2]),
        ({"qkv": (1,), "basis": "kronecker", "reflections": 2}, [2, 2]),
    ],
    ids=str,
)
def test_a_group_matches_fp64(backend, device, dtype, options, expected_sizes, monkeypatch):
    model, group_sizes = build_stack(device, dtype, **options), record_group_sizes(monkeypatch)
    assert_accurate(model, *torch.randn(2, 40, 24, device=device, dtype=dtype))
    assert group_sizes == expected_sizes


@pytest.mark.parametrize("autocast", [None, torch.float16], ids=str)
def test_unfrozen_base_weights_get_their_gradients(backend, device, autocast):
    model = build_stack(device, torch.float32)
    model.qkv[1].requires_grad_()
    assert_accurate(model, *torch.randn(2, 40, 24, device=device), autocast=autocast)


def test_vit_takes_one_forward_and_one_backward_launch(device, monkeypatch):
    model, x = build_vit(device)
    with fp.backend("triton"), record_launches(monkeypatch) as launches:
        assert_matches_reference(model, lambda: model(x))
    assert [kernel.fn.__name__ for kernel, _, _ in launches] == ["fold_kernel", "unfold_kernel"]


def run_first_block_twice(model, x):
    model.blocks[1] = model.blocks[0]
    return model(x)


def run_under_no_grad_first(model, x):
    with torch.no_grad():
        scale = model(x).mean()
    return model(x) * scale


CALL_PATTERNS = {
    "two forwards": (lambda model, x: model(x) + model(x.flip(0)).tanh(), [4, 4]),
    "forward_features": (lambda model, x: model.forward_features(x).tanh(), [4]),
    "a block": (lambda model, x: model.blocks[1](x.view(2, -1, 32)), [2]),
    "a layer": (lambda model, x: model.blocks[1].attn.qkv(x.view(2, -1, 32)), []),
    "no_grad": (run_under_no_grad_first, [4, 4]),
}


@pytest.mark.parametrize("pattern", CALL_PATTERNS)
def test_call_patterns(pattern, monkeypatch):
    (model, x), (run, expected_sizes), group_sizes = (
        build_vit(),
        CALL_PATTERNS[pattern],
        record_group_sizes(monkeypatch),
    )
    assert_matches_reference(model, lambda: run(model, x))
    assert group_sizes == expected_sizes


def test_reused_and_unused_layers(monkeypatch):
    (model, x), group_sizes = build_vit(), record_group_sizes(monkeypatch)
    model.unused = model.blocks[1]
    assert_matches_reference(model, lambda: run_first_block_twice(model, x))
    assert group_sizes == [4]


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, functools.partial(torch.autocast, "cpu", torch.float16)]
)
def test_submodule_in_another_grad_or_autocast_mode(context):
    model, x = build_vit()
    layer = model.blocks[1].attn.proj
    layer.register_forward_hook(lambda module, args, y: y.float().clone())
    attention, forward = model.blocks[1].attn, model.blocks[1].attn.forward

    def run_in_context(*args, **kwargs):
        with context():
            y = forward(*args, **kwargs)
            assert layer.forward(y).dtype == (torch.float16 if torch.is_autocast_enabled("cpu") else torch.float32)
        assert y.requires_grad == (context not in (torch.no_grad, torch.inference_mode))
        return y.clone()

    attention.forward = run_in_context
    actual = compute_results(model, lambda: model(x))
    with fp.backend("reference"):
        torch.testing.assert_close(actual, compute_results(model, lambda: model(x)), rtol=2e-2, atol=2e-2)


def test_disabled_and_writes_to_data_are_seen_by_the_next_call():
    model, x = build_vit()
    torch.manual_seed(0)
    base = build_tiny_vit()
    base.head = model.head
    model(x)
    with fp.disabled(model):
        torch.testing.assert_close(model(x), base(x))
    for layer in get_adapter_layers(model).values():
        layer.lam.data.mul_(-2), layer.weight.data.mul_(1.5)
    assert_matches_reference(model, lambda: model(x))


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_interrupted_call_leaves_no_cache(error):
    def interrupt(*args):
        raise error

    model, x = build_vit()
    with model.blocks[0].mlp.register_forward_hook(interrupt), pytest.raises(error):
        model(x)
    assert weight_cache.state.cache is None
    model.blocks[1].attn.qkv.lam.data.mul_(-2)
    assert_matches_reference(model, lambda: model.blocks[1](x.view(2, -1, 32)))


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = (nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16)) for _ in range(2))

    def forward(self, x, callback=None):
        if callback:
            callback(self.left(x))
        return self.left(x), self.right(x)


def build_towers():
    return adapt_and_randomize(Towers(), target_modules=["0", "2"]), torch.randn(5, 16)


def test_a_backward_for_each_tower():
    model, x = build_towers()

    def run():
        left, right = model(x)
        left.sum().backward()
        return right

    assert_matches_reference(model, run)


def test_an_optimizer_step_inside_the_call():
    def run(model):
        def step(y):
            y.square().mean().backward()
            for parameter in model.left.parameters():
                parameter.data -= 0 if parameter.grad is None else parameter.grad

        return compute_results(model, lambda: sum(model(x, step)))

    model, x = build_towers()
    with fp.backend("reference"):
        expected = run(copy.deepcopy(model))
    torch.testing.assert_close(run(model), expected, rtol=1e-3, atol=1e-4)


def test_a_frozen_tower_builds_no_graph():
    model, x = build_towers()
    model.right.requires_grad_(False)
    model._forward_pre_hooks.clear()  # the one that makes the input require a gradient
    assert [y.requires_grad for y in model(x)] == [True, False]


def test_a_graph_module_can_be_copied_recompiled_and_merged():
    model, x = (
        adapt_and_randomize(torch.fx.symbolic_trace(Towers().left), target_modules=["0", "2"]),
        torch.randn(5, 16),
    )
    assert_matches_reference(model, lambda: model(x))
    expected = copy.deepcopy(model)(x)
    model.recompile()
    torch.testing.assert_close(fp.merge(model)(x), expected, rtol=1e-3, atol=1e-4)


def test_blocks_of_one_class_keep_one_class():
    model = adapt_and_randomize(build_tiny_llama(), target_modules=r".*\.0\..*_proj")
    assert len({type(block) for block in model.model.layers}) == 1


def test_concurrent_calls_in_two_threads():
    model, x = build_vit()
    parameters, barrier = [p for p in model.parameters() if p.requires_grad], threading.Barrier(2, timeout=60)

    def compute_gradients(x):
        return torch.autograd.grad(model(x).square().mean(), parameters)

    with fp.backend("reference"):
        expected = [compute_gradients(x), compute_gradients(-x)]
    model.blocks[0].register_forward_hook(lambda *_: barrier.wait() * 0 or None)
    with ThreadPoolExecutor(2) as pool:
        torch.testing.assert_close(list(pool.map(compute_gradients, [x, -x])), expected, rtol=1e-3, atol=1e-4)


def test_a_deep_copy_groups_its_own_layers(monkeypatch):
    original, x = build_vit()
    model, group_sizes = copy.deepcopy(original), record_group_sizes(monkeypatch)
    verify.randomize_adapters(original)
    assert_matches_reference(model, lambda: model(x))
    assert group_sizes == [4] and all(p.grad is None for p in original.parameters())


def test_functional_call_during_a_call():
    model, x = build_vit()
    block, name = model.blocks[1], "attn.proj.lam"

    def call_with_other_parameter(module, args, y):
        return y + torch.func.functional_call(block, {name: -block.get_parameter(name)}, (y,))

    model.norm.register_forward_hook(call_with_other_parameter)
    assert_matches_reference(model, lambda: model(x))


@pytest.mark.parametrize("plan", ["folded", "refolded", "direct"])
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_checkpoints_around_a_block_and_a_bare_layer(backend, device, kind, plan):
    model, x = build_vit(device, plan=plan)

    def run_reference():
        return model(x)

    with fp.backend("reference"):
        expected = compute_results(model, run_reference)
    # The first block prepares the second one's layers too, which its checkpoints must leave unused.
    for module in (model.blocks[1].attn, model.blocks[0].attn.proj):
        module.forward = functools.partial(lambda f, x, **_: checkpoint(f, x, **CHECKPOINTS[kind]), module.forward)
    torch.testing.assert_close(compute_results(model, run_reference), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_under_transformers_checkpointing_each_attention_is_a_group(kind, monkeypatch):
    model, ids = adapt_and_randomize(build_tiny_llama(num_key_value_heads=4)).train(), torch.randint(1, 60, (2, 7))
    with fp.backend("reference"):
        expected = compute_results(model, lambda: model(ids).logits)
    model.gradient_checkpointing_enable(CHECKPOINTS[kind])
    group_sizes = record_group_sizes(monkeypatch)
    assert_relatively_close(compute_results(model, lambda: model(ids).logits), expected)
    assert group_sizes == [4] * 4


def test_group_respects_max_bytes(monkeypatch):
    (model, x), group_sizes = build_vit(), record_group_sizes(monkeypatch)
    monkeypatch.setattr(weight_cache, "MAX_BYTES", 4 * 32 * 32 * 4)  # one block's folded weights
    assert_matches_reference(model, lambda: model(x))
    assert group_sizes == [2, 2]


@pytest.mark.parametrize(("max_bytes", "expected"), [(2**20, [4, 4]), (2 * 32 * 32 * 4, [2])])
def test_generate_prepares_once_within_max_bytes(max_bytes, expected, monkeypatch):
    model, ids = adapt_and_randomize(build_tiny_llama(), plan=None).eval(), torch.randint(1, 60, (2, 7))
    generate = functools.partial(
        model.generate, ids, max_new_tokens=5, output_logits=True, return_dict_in_generate=True
    )
    with fp.backend("reference"):
        logits = generate().logits
    monkeypatch.setattr(weight_cache, "MAX_BYTES", max_bytes)
    group_sizes = record_group_sizes(monkeypatch)
    torch.testing.assert_close(generate().logits, logits, rtol=1e-3, atol=1e-3)
    assert group_sizes == expected


@pytest.mark.parametrize(("compiler", "checkpointed"), [("inductor", False), ("aot_eager", True)])
def test_compile_fullgraph(device, compiler, checkpointed):
    from torch._dynamo.testing import CompileCounterWithBackend

    model, x = build_vit(device, plan=None)
    model.set_grad_checkpointing(checkpointed)
    torch.compiler.reset()
    counter = CompileCounterWithBackend(compiler)
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for _ in range(2):
        assert_matches_reference(model, lambda: compiled(x), lambda: model(x))
        verify.randomize_adapters(model, gain=0.3)
    assert counter.frame_count == 1 and counter.graphs[0].code.count("fused_peft.srsa_fold") == 1


@pytest.mark.parametrize("module_name", ["attn.proj_drop", "mlp.drop1"])
def test_a_graph_break_in_every_block(module_name):
    class GraphBreak(nn.Module):
        def forward(self, x):
            torch._dynamo.graph_break()
            return x

    model, x = build_vit(depth=4, plan=None)
    for block in model.blocks:
        block.set_submodule(module_name, GraphBreak())
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager")
    for _ in range(2):
        assert_matches_reference(model, lambda: compiled(x), lambda: model(x))
    assert weight_cache.state.cache is None


def test_individually_compiled_blocks_share_a_graph():
    from torch._dynamo.testing import CompileCounter

    (model, x), counter = build_vit(depth=4, plan=None), CompileCounter()
    with fp.backend("reference"):
        expected = compute_results(model, lambda: model(x))
    torch.compiler.reset()
    for block in model.blocks:
        block.compile(backend=counter, fullgraph=True)
    torch.testing.assert_close(
        compute_results(model, lambda: model(x.requires_grad_())), expected, rtol=1e-3, atol=1e-4
    )
    assert counter.frame_count == 2  # the first block has a hook that detects reentrant checkpoints


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("method", ["srsa", "orflex"])
def test_data_parallel_replicas(method, grad, monkeypatch):
    """The mock broadcast returns what the first GPU would get: under no_grad, the original parameters."""
    config = fp.SRSAConfig() if method == "srsa" else fp.ORFLEXConfig(rank=2, basis_scale=2)
    model, ids = fp.adapt(build_tiny_llama(), config), torch.randint(1, 60, (2, 7))
    verify.randomize_adapters(model, gain=0.3)
    module = sys.modules[replicate.__module__]
    monkeypatch.setattr(module, "_get_device_index", lambda device, optional: device)
    broadcast = lambda tensors, devices, detach=False: [[t if detach else t.clone() for t in tensors] for _ in devices]  # noqa: E731
    monkeypatch.setattr(module, "_broadcast_coalesced_reshape", broadcast)

    def run(model):
        with fp.image_mask(ids % 2 == 0):
            return model(ids).logits

    if grad:
        assert_matches_reference(model, lambda: run(replicate(model, [0, 1])[1]), lambda: run(model))
        return
    with torch.no_grad():
        replica = replicate(model, [0, 1], detach=True)[0]
        replica.lm_head.weight = nn.Parameter(2 * replica.lm_head.weight)  # distinguishes the replica from the original
        torch.testing.assert_close(run(replica), 2 * run(model))


@needs_gpu
def test_cuda_graph_of_a_whole_step():
    model, x = build_vit("cuda")
    parameters = [p for p in model.parameters() if p.requires_grad]

    def step():
        return torch.autograd.grad(model(x).square().mean(), parameters)

    graph, captured = capture_cuda_graph(step)
    x.normal_(), verify.randomize_adapters(model, gain=0.3)
    graph.replay()
    with fp.backend("reference"):
        torch.testing.assert_close(captured, step(), rtol=1e-3, atol=1e-4)
