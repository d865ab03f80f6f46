import contextlib

import pytest
import torch

import fused_peft as fp
from fused_peft import verify
from fused_peft.layers.orflex import ORFLEXFactors
from fused_peft.layers.srsa import FoldedWeights
from fused_peft.triton_kernels import launch

OPS = ["direct", "folded", "streamed", "orflex"]
needs_gpu = pytest.mark.gpu


def force_plan(layer, plan):
    layer.plan = plan
    return layer


def build_srsa_layer(in_features, out_features, device="cpu", dtype=None, plan=None, **options):
    options.setdefault("alpha", 0.75 * options.get("rank", 1))
    layer = fp.FusedSRSALinear(in_features, out_features, device=device, dtype=dtype, **options)
    verify.randomize_adapters(layer)
    return force_plan(layer, plan) if plan else layer


def build_orflex_layer(in_features, out_features, device="cpu", dtype=None, **options):
    options = {"rank": 4, "basis_scale": 2, "alpha": 7.0, **options}
    layer = fp.FusedORFLEXLinear(in_features, out_features, device=device, dtype=dtype, **options)
    verify.randomize_adapters(layer)
    return layer


def sample_activations(layer, *shape, dtype=None):
    options = {"device": layer.weight.device, "dtype": dtype or layer.weight.dtype}
    return torch.randn(*shape, layer.in_features, **options), torch.randn(*shape, layer.out_features, **options)


def build_token_mask(kind, token_count, device="cpu"):
    position = torch.arange(token_count, device=device)
    return {
        "text": position < 0,
        "image": position >= 0,
        "contiguous": (position >= token_count // 8) & (position < 2 * token_count // 3),
        "scattered": torch.rand(token_count, device=device) < 0.5,
    }[kind]


def assert_accurate(module, x, dy, *args, **options):
    failures = [c for c in verify.compare_with_reference(module, x, dy, *args, **options) if not c.passed]
    assert not failures, "\n".join(map(str, failures))


def build_layer_for_op(method, device="cpu", dtype=None, **options):
    """Return a 48→96 layer for `method` (one of OPS), and a function that calls it on an input of any length."""
    if method == "orflex":
        layer = build_orflex_layer(48, 96, device, dtype, **options)
        return layer, lambda x: layer(x, x[..., 0] > 0)
    plan = "refolded" if method == "streamed" and options.get("reflections") else method
    basis = "kronecker" if method == "streamed" else "orthonormal"
    layer = build_srsa_layer(48, 96, device, dtype, plan, basis=basis, slices=2, **options)
    return layer, layer


@contextlib.contextmanager
def record_launches(monkeypatch, run=True):
    """Yield the list of (kernel, args, constants) of every Triton launch in the block."""
    calls, dispatch = [], launch.dispatch_kernel

    def record(kernel, grid, device, args, constants):
        calls.append((kernel, args, constants))
        if run:
            dispatch(kernel, grid, device, args, constants)

    with monkeypatch.context() as patch:
        patch.setattr(launch, "dispatch_kernel", record)
        yield calls


def record_group_sizes(monkeypatch, layer_class=fp.FusedSRSALinear):
    """Return a list to which each later preparation of a group appends its number of layers."""
    preparer = {fp.FusedSRSALinear: FoldedWeights, fp.FusedORFLEXLinear: ORFLEXFactors}[layer_class]
    sizes, prepare = [], preparer.prepare
    recorder = staticmethod(lambda layers, *args: sizes.append(len(layers)) or prepare(layers, *args))
    monkeypatch.setattr(preparer, "prepare", recorder)
    return sizes


def collect_saved_tensors(module, forward):
    """Return the tensors that `forward` saves for backward, excluding the parameters and buffers of `module`."""
    saved = {}

    def record(tensor):
        return saved.setdefault(id(tensor.untyped_storage()), tensor.detach())

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        forward()
    module_storages = {id(tensor.untyped_storage()) for tensor in (*module.parameters(), *module.buffers())}
    return [tensor for key, tensor in saved.items() if key not in module_storages]


def capture_cuda_graph(step):
    """Warm up `step` on a side stream, then capture it. Return the CUDA graph and its static outputs."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph):
        return graph, step()


def misalign_tensor(tensor):
    """Return a contiguous copy that starts one element after a 16-byte boundary, as in a flat parameter buffer."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor.detach())


def misalign_parameters(module):
    for parameter in module.parameters():
        parameter.data = misalign_tensor(parameter)
    return module
