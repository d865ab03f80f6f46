"""The private APIs of torch still do what the package needs, and are used from one module."""

import ast
import functools
import re
import types
from pathlib import Path

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from fused_peft import _private


def record_probe(wrap, probe):
    """Return the value of ``probe`` for each time that ``wrap`` runs a function, in the forward and the backward."""
    values = []
    wrap(lambda x: values.append(probe()) or x.sin().sin(), torch.ones(2, requires_grad=True)).sum().backward()
    return values


def call_directly(function, x):
    return function(x)


def test_no_other_module_uses_private_torch_functions():
    package = Path(_private.__file__).parent
    for path in {*package.rglob("*.py"), *package.glob("triton_kernels/*.py")} - {Path(_private.__file__)}:
        assert not re.findall(r"\btorch(?:\.\w+)*\._(?!_)\w+", path.read_text(encoding="utf-8")), path


# Private attributes of torch's modules and tensors that the package may use outside _private.py.
ALLOWED_ATTRIBUTES = {
    "_apply", "_buffers", "_call_impl", "_forward_pre_hooks", "_load_from_state_dict", "_modules",
    "_non_persistent_buffers_set", "_parameters", "_version",
}  # fmt: skip


def test_private_attributes_of_modules_and_tensors_are_on_the_allowlist():
    private_names = {name for name in (*dir(nn.Linear(1, 1)), *dir(torch.ones(1))) if re.match("_[a-z]", name)}
    paths = set(Path(_private.__file__).parent.rglob("*.py")) - {Path(_private.__file__)}
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))]
    assert {node.attr for node in nodes if isinstance(node, ast.Attribute)} & private_names == ALLOWED_ATTRIBUTES


def test_recomputation_is_detected_and_can_be_left():
    def probe():
        outside = _private.run_outside_checkpoint(
            lambda: (_private.get_saved_tensor_hooks(False), _private.count_dispatch_modes())
        )
        return outside, _private.is_in_non_reentrant_checkpoint(), _private.is_in_recomputation()

    selective = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    wrap = functools.partial(checkpoint, use_reentrant=False, context_fn=selective)
    assert record_probe(wrap, probe) == [((None, 0), True, False), ((None, 0), True, True)]
    reentrant = functools.partial(checkpoint, use_reentrant=True)
    assert record_probe(reentrant, lambda: len(_private.get_running_function_nodes())) == [1, 0]


def test_the_compiler_gives_each_graph_its_own_id_and_runs_marked_functions_once():
    calls, state = [], types.SimpleNamespace(value=None)
    constant = _private.run_at_trace_time(lambda: calls.append(None) or 3)

    def function(x):
        first = _private.get_trace_id()
        torch._dynamo.graph_break()
        _private.set_traced_attribute(state, "value", 5)
        return x * constant(), first, _private.get_trace_id()

    torch.compiler.reset()
    compiled = torch.compile(function, backend="eager")
    (y, first, second), _ = compiled(torch.ones(1)), compiled(torch.ones(1))
    assert (y.item(), state.value, len(calls)) == (3, 5, 1) and first != second


def test_ddp_fsdp_and_global_hooks_are_detected():
    class Probe(nn.Linear):
        def forward(self, x):
            return _private.get_active_ddp_module()

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(Probe(2, 2))
        assert wrapped(torch.ones(2)) is wrapped and wrapped.module(torch.ones(2)) is None
        sharded = fully_shard(nn.Sequential(nn.Linear(2, 2)), mesh=init_device_mesh("cpu", (1,)))
        assert _private.FSDP_ATTRIBUTE in vars(sharded[0])
    finally:
        torch.distributed.destroy_process_group()
    with nn.modules.module.register_module_forward_hook(print):
        assert _private.has_global_hooks()
    assert not _private.has_global_hooks()


def test_checkpoint_kinds_are_distinguished():
    def probe():
        hooked = _private.get_saved_tensor_hooks(False) is not None
        return (
            _private.is_in_function_forward(),
            hooked,
            _private.is_in_selective_checkpoint(),
            _private.is_in_backward(),
        )

    selective = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    for options, flags in [({}, (False, True, False)), ({"context_fn": selective}, (False, True, True))]:
        wrap = functools.partial(checkpoint, use_reentrant=False, **options)
        assert record_probe(wrap, probe) == [(*flags, False), (*flags, True)]
    reentrant = functools.partial(checkpoint, use_reentrant=True)
    assert record_probe(reentrant, probe) == [(True, False, False, False), (False, False, False, True)]
    with FlopCounterMode(display=False):
        assert record_probe(call_directly, probe) == [(False,) * 4] and _private.count_dispatch_modes() == 1


def test_transforms_and_traces_need_plain_operators():
    values = []

    class Probe(nn.Module):
        def forward(self, x):
            values.append(_private.needs_plain_operators())
            return 2 * x

    x = torch.ones(2)
    (
        Probe()(x),
        torch.vmap(Probe())(x),
        torch.export.export(Probe(), (x,)),
        torch.jit.trace(Probe(), x, check_trace=False),
    )
    with torch.autograd.forward_ad.dual_level():
        Probe()(x)
    assert values == [False, True, True, True, True]


def test_current_node_and_backward_callback():
    x, number, events = torch.ones(2, requires_grad=True), _private.get_next_sequence_number(), []
    y = x.sin()
    y.register_hook(lambda _: events.append((_private.get_current_node(), _private.is_in_full_backward())))
    y.register_hook(lambda _: _private.queue_backward_callback(lambda: events.append(x.grad is not None)))
    torch.autograd.grad(y.sum(), x, retain_graph=True)
    y.sum().backward()
    assert _private.get_sequence_number(y.grad_fn) == number
    assert events == [(y.grad_fn, False), False, (y.grad_fn, True), True]


def test_modes_can_be_disabled():
    x = torch.ones(2, 2)
    with torch.autocast("cpu"), _private.disable_autocast():
        assert (x @ x).dtype is torch.float32
    with torch.inference_mode(), FlopCounterMode(display=False) as counter, _private.disable_all_modes():
        assert not (x @ x).is_inference()
    assert counter.get_total_flops() == 0

    def multiply_by_constant(x):
        with _private.disable_all_modes():
            constant = torch.ones(2).cos()
        return x.sin() * constant

    graph = str(torch.jit.trace(multiply_by_constant, x).graph)
    assert "aten::sin" in graph and "aten::cos" not in graph


def test_hooks_are_found_and_removed():
    layer = nn.Identity()
    layer.register_forward_pre_hook(print, with_kwargs=True)
    assert _private.has_hooks(layer)
    _private.remove_hooks(layer, print)
    assert not _private.has_hooks(layer) and _private.get_version(torch.ones(1).add_(1)) == 1
