"""However an ORFLEX model is called, its grouped and fused path gives the reference's output and gradients."""

import copy
import functools
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import replicate
from torch.utils.checkpoint import checkpoint

import fused_peft as fp
from fused_peft import _private, verify
from fused_peft.compat.distributed import gather_to_cpu
from fused_peft.layers import fused_gated_mlp, mask_scope, weight_cache
from fused_peft.models.patching.gated_mlp_forward import get_unfused_reason
from tests import tiny_models
from tests.helpers import capture_cuda_graph, needs_gpu, record_group_sizes
from tests.layers.block_stack import CHECKPOINTS, build_block_stack
from tests.ops.gated_mlp.blocks import MLP, adapt_block, get_lora_factory, get_orflex_factory

WIDTH = 16
MODEL_GROUP_SIZES = [2, 2, 4]  # the standalone layers, the down layers, and the gate and up layers
assert_close = functools.partial(torch.testing.assert_close, rtol=2e-4, atol=2e-4)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.standalone, self.mlp = nn.Linear(WIDTH, WIDTH), MLP(WIDTH, 24)

    def forward(self, x):
        return x + self.mlp(self.standalone(x))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(2))

    def forward(self, x, order=(0, 1), call=nn.Module.__call__):
        for index in order:
            x = call(self.blocks[index], x)
        return x


def build_model(device="cpu", **options):
    targets = ["standalone", "gate", "up", "down"]
    config = fp.ORFLEXConfig(rank=4, basis_scale=2, target_modules=targets, modules_to_save=[], **options)
    torch.manual_seed(0)
    model = fp.adapt(Model().to(device), config)
    verify.randomize_adapters(model)
    return model


def compute_results(model, run=None, token_count=10):
    """Return the output and the gradients of x and the adapter, with zeros in place of None."""
    device = next(model.parameters()).device
    torch.manual_seed(1)
    x = torch.randn(token_count, WIDTH, device=device, requires_grad=True)
    model.zero_grad()
    with fp.image_mask(torch.arange(token_count, device=device) % 3 == 0):
        y = (model if run is None else run)(x)
        y.square().sum().backward()
    leaves = x, *(parameter for parameter in model.parameters() if parameter.requires_grad)
    return [y.detach(), *(gather_to_cpu(torch.zeros_like(leaf) if leaf.grad is None else leaf.grad) for leaf in leaves)]


def compute_reference_results(model, run=None, **options):
    with fp.backend("reference"):
        return compute_results(model, run, **options)


@pytest.fixture
def group_sizes(monkeypatch):
    return record_group_sizes(monkeypatch, fp.FusedORFLEXLinear)


# How the model is called, and the sizes of the groups that this prepares.
CALL_PATTERNS = {
    "once": (lambda model, x: model(x), MODEL_GROUP_SIZES),
    "two forwards before one backward": (lambda model, x: model(x) * model(x.cos()), MODEL_GROUP_SIZES * 2),
    "its forward alone": (lambda model, x: model.forward(x), [1, 1, 2] * 2),
    "one MLP": (lambda model, x: model.blocks[1].mlp(x), [1, 2]),
    "a layer of a fused MLP": (lambda model, x: model.blocks[1].mlp.gate(x), [1]),
    "a block twice and one never": (lambda model, x: model(x, (1, 1)), MODEL_GROUP_SIZES),
    "no_grad, then with gradients": (lambda model, x: torch.no_grad()(model)(x) + model(x), MODEL_GROUP_SIZES * 2),
    "one block under no_grad": (
        lambda model, x: model(x, call=lambda b, h: h + torch.no_grad()(b)(h) if b is model.blocks[0] else b(h)),
        [1, 1, 2] * 2,
    ),
}


@pytest.mark.parametrize("pattern", CALL_PATTERNS)
def test_call_patterns(group_sizes, pattern):
    model, (run, expected_sizes) = build_model(), CALL_PATTERNS[pattern]
    assert_close(
        compute_results(model, functools.partial(run, model)),
        compute_reference_results(model, functools.partial(run, model)),
    )
    assert sorted(group_sizes) == sorted(expected_sizes)


@pytest.mark.parametrize("options", [{}, {"basis": None, "mlp": False, "reflections": 0}], ids=str)
def test_a_group_matches_the_reference_on_each_backend(backend, device, guard_bands, group_sizes, options):
    model = build_model(device, **options)
    assert_close(compute_results(model), compute_reference_results(model))
    assert sorted(group_sizes) == MODEL_GROUP_SIZES


def test_a_frozen_block_in_a_training_group_builds_no_graph():
    model, outputs = build_model(), []
    model.blocks[0].requires_grad_(False)
    with fp.image_mask(torch.ones(3, dtype=torch.bool)):
        model(torch.randn(3, WIDTH), call=lambda block, x: outputs.append(block(x.detach())) or outputs[-1])
    assert [output.requires_grad for output in outputs] == [False, True]
    assert_close(compute_results(model), compute_reference_results(model))


def test_disabled_and_writes_to_data_are_seen_by_the_next_call():
    model, x = build_model(), torch.randn(4, WIDTH)
    torch.manual_seed(0)
    base, before = Model(), compute_results(model)
    with fp.disabled(model):
        assert torch.equal(model(x), base(x))
    for name, parameter in model.blocks[1].mlp.down.get_adapter_parameters().items():
        parameter.data += 0.1
        before, earlier = compute_results(model), before
        assert not torch.allclose(before[0], earlier[0]), name
        assert_close(before, compute_reference_results(model))


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_interrupted_call_leaves_no_cache(error):
    def interrupt(block, x):
        block(x)
        raise error

    model = build_model()
    with pytest.raises(error):
        compute_results(model, functools.partial(model, call=interrupt))
    model.blocks[1].mlp.gate.up.data *= 2
    assert_close(compute_results(model, model.blocks[1]), compute_reference_results(model, model.blocks[1]))


def test_concurrent_calls_in_two_threads():
    model, barrier = build_model(), threading.Barrier(2, timeout=30)
    leaves = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def step(x, wait=barrier.wait):
        with fp.image_mask(x[:, 0] > 0):
            y = model(x, call=lambda block, h: (block(h), wait())[0])
        return y, torch.autograd.grad(y.square().sum(), leaves)

    inputs = torch.randn(2, 10, WIDTH)
    with ThreadPoolExecutor(2) as pool:
        actual = list(pool.map(step, inputs))
    with fp.backend("reference"):
        assert_close(actual, [step(x, lambda: None) for x in inputs])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_fused_and_uses_its_own_layers(group_sizes, duplicate):
    model = duplicate(build_model())
    verify.randomize_adapters(model)
    assert_close(compute_results(model), compute_reference_results(model))
    assert sorted(group_sizes) == MODEL_GROUP_SIZES and len(fp.summary(model).fused_blocks) == 2


@pytest.mark.parametrize("dropout", [0, 0.3])
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_checkpoints(backend, device, kind, dropout):
    model, call = build_model(device, dropout=dropout), functools.partial(checkpoint, **CHECKPOINTS[kind])
    assert_close(
        compute_results(model, lambda x: model(x, (1,), call)),
        compute_reference_results(model, lambda x: model(x, (1,))),
    )


@pytest.mark.parametrize(("compiler", "checkpointed"), [("inductor", False), ("aot_eager", True)])
def test_compile_fullgraph_for_any_length(device, compiler, checkpointed):
    torch._dynamo.reset()
    model, graphs = build_model(device), []
    call = functools.partial(checkpoint, use_reentrant=False) if checkpointed else nn.Module.__call__

    def record(graph, inputs):
        graphs.append([str(node.target) for module in graph.modules() for node in module.graph.nodes])
        return torch._dynamo.lookup_backend(compiler)(graph, inputs)

    compiled = torch.compile(model, fullgraph=True, backend=record)
    for token_count in (10, 13, 21) if checkpointed else (10,):
        assert_close(
            compute_results(model, lambda x: compiled(x, call=call), token_count),
            compute_reference_results(model, token_count=token_count),
        )
    assert len(graphs) <= 2 and graphs[-1].count("fused_peft.orflex_weights.default") == len(MODEL_GROUP_SIZES)
    assert "fused_peft.gated_mlp.default" in graphs[-1]


@pytest.mark.parametrize(
    "layer_factories",
    [
        [get_orflex_factory(dropout=0.2)],
        [get_lora_factory(dropout=0.2), get_orflex_factory(basis=None, mlp=False, reflections=0), None],
        [None, None, get_lora_factory()],
    ],
    ids=["dropout", "mixed", "down alone"],
)
def test_a_compiled_block_equals_an_eager_one_under_autocast(device, layer_factories):
    torch._dynamo.reset()
    block = adapt_block(MLP(WIDTH, 24, device=device), *layer_factories)
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    with torch.autocast(device.type, torch.float16):
        assert_close(compute_results(block, compiled), compute_results(block), rtol=5e-3, atol=5e-3)


def test_a_data_parallel_replica_is_fused(monkeypatch):
    """Without a GPU, the broadcast is a copy."""
    module = sys.modules[replicate.__module__]
    monkeypatch.setattr(module, "_get_device_index", lambda device, optional: device)
    monkeypatch.setattr(module, "_broadcast_coalesced_reshape", lambda ts, *_, **__: [[t.clone() for t in ts]])
    model = build_model()
    replica = replicate(model, [0])[0]
    assert all(get_unfused_reason(block.mlp) == "" for block in replica.blocks)
    assert_close(compute_results(model, replica), compute_reference_results(model))


@needs_gpu
@pytest.mark.parametrize("dropout", [0, 0.5])
def test_a_cuda_graph_sees_new_data_and_draws_new_dropout(dropout):
    model, x = build_model("cuda", dropout=dropout), torch.randn(10, WIDTH, device="cuda")
    leaves = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def step():
        with fp.image_mask(x[:, 0] > 0):
            y = model(x)
        return y.detach(), *torch.autograd.grad(y.square().sum(), leaves)

    graph, captured = capture_cuda_graph(step)
    x.normal_(), leaves[0].data.normal_()
    graph.replay()
    first = captured[0].clone()
    graph.replay()
    assert torch.equal(captured[0], first) == (dropout == 0)
    if not dropout:
        with fp.backend("reference"):
            assert_close(captured, step())


@pytest.fixture
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("kind", [None, "reentrant", "non-reentrant"])
def test_ddp_with_a_block_that_never_runs(process_group, kind):
    model, reference_model = build_model(), build_model()
    parallel = nn.parallel.DistributedDataParallel(model)
    call = functools.partial(checkpoint, **CHECKPOINTS[kind]) if kind else nn.Module.__call__
    for _ in range(2):  # DDP reports an unfinished reduction in the next forward
        assert_close(
            compute_results(model, lambda x: parallel(x, (1,), call)),
            compute_reference_results(reference_model, lambda x: reference_model(x, (1,))),
        )


@pytest.mark.parametrize("shard_class", [Block, MLP, nn.Linear])
def test_fsdp2_at_any_depth(process_group, monkeypatch, shard_class):
    model, mesh, fused, op = build_model(), init_device_mesh("cpu", (1,)), [], fused_gated_mlp.GATED_MLP
    monkeypatch.setattr(fused_gated_mlp, "GATED_MLP", lambda operands: fused.append(1) or op(operands))
    for module in [*(module for module in model.modules() if isinstance(module, shard_class)), model]:
        fully_shard(module, mesh=mesh)
    assert_close(compute_results(model), compute_reference_results(build_model()))
    assert len(fused) == (0 if shard_class is nn.Linear else 2)


def test_generate_prepares_once_regardless_of_max_bytes(group_sizes, monkeypatch):
    monkeypatch.setattr(weight_cache, "MAX_BYTES", 1)
    model, batch = tiny_models.build_tiny_llava().eval(), tiny_models.build_llava_batch()
    verify.randomize_adapters(fp.adapt(model, fp.ORFLEXConfig(**tiny_models.TINY_ORFLEX)))
    del batch["labels"]
    generated = model.generate(**batch, max_new_tokens=5)
    assert sorted(group_sizes) == [2, 4]
    with fp.backend("reference"):
        assert torch.equal(generated, model.generate(**batch, max_new_tokens=5))


def test_individually_compiled_blocks_share_a_graph():
    from torch._dynamo.testing import CompileCounter

    from tests.tiny_models import TINY_ORFLEX, build_llava_batch, build_tiny_llava

    model = fp.adapt(
        build_tiny_llava(num_hidden_layers=5), fp.ORFLEXConfig(**TINY_ORFLEX, seed=77)
    )  # no signs made yet
    counter = CompileCounter()
    torch.compiler.reset()
    for block in model.model.language_model.layers:
        block.compile(backend=counter, fullgraph=True)
    model(**build_llava_batch(), use_cache=False)
    assert counter.frame_count <= 2


def test_mask_block_survives_a_backward_that_ends_in_another_thread(monkeypatch):
    """A backward from a CPU output into a GPU's layers runs its final callbacks on the GPU's autograd thread."""
    (model, x), callbacks, mask = build_block_stack("orflex"), [], torch.ones(20, dtype=torch.bool)
    monkeypatch.setattr(_private, "queue_backward_callback", callbacks.append)
    with fp.image_mask(mask), ThreadPoolExecutor(1) as pool:
        model(x)[-1].sum().backward()
        for callback in callbacks:
            pool.submit(callback).result()
        assert callbacks and torch.equal(mask_scope.get_current_mask(), mask)
        assert pool.submit(mask_scope.get_current_mask).result() is None
