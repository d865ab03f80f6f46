"""Detects a gated MLP by running its ``forward`` on stub layers and checking what it computes."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fused_peft.compat import liger
from fused_peft.layers import base_layers
from fused_peft.layers.adapter import AdapterLinear
from fused_peft.ops.gated_mlp.torch_backend import ACTIVATIONS

_MIN_PROBE_ELEMENTS = 512  # in each tensor
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
_CLASS_NAME = re.compile("mlp|feed_?forward|ffn|glu|gated", re.IGNORECASE)

# Of the gate, up and down layer. Where up is None, the gate layer's output is the gate followed by up.
LayerNames = tuple[str, str | None, str]


class GatedMLP(NamedTuple):
    """The structure of a module that computes ``down(activation(gate(x)) * up(x))``."""

    layer_names: LayerNames
    activation: str  # a key of ACTIVATIONS
    activation_module_name: str | None  # None if the forward calls a function
    module_class: type[nn.Module]
    forward: Callable[..., Any]  # the function that computes it, which was module_class.forward at the time


def detect_gated_mlp(
    module: nn.Module, module_class: type[nn.Module], cache: dict[Any, bool] | None = None
) -> GatedMLP | None:
    """Return the structure of ``module`` if ``module_class.forward`` computes a gated MLP on it.

    Beside its linear layers the module may have one child for the activation, and no tensors of its own.
    ``cache`` stores the probes' results for modules with equal attributes, and is valid while those are unchanged.
    """
    if (entry := liger.get_gated_mlp(module_class.forward)) is not None:  # its kernels cannot be probed on a CPU
        return GatedMLP(*entry, None, module_class, module_class.forward)
    others = {name: child for name, child in module._modules.items() if child is not None and not _is_linear(child)}
    owners = [module, *(inner for child in others.values() for inner in child.modules())]
    if len(others) > 1 or any(owner._parameters or owner._buffers for owner in owners):
        return None
    cache, attributes = {} if cache is None else cache, tuple(map(_get_attribute_key, owners))
    for (layer_names, widths), activation in itertools.product(_iter_layer_roles(module), ACTIVATIONS):
        block = GatedMLP(layer_names, activation, next(iter(others), None), module_class, module_class.forward)
        if (key := (block, widths, attributes)) not in cache:
            cache[key] = all(_run_probe(module, block, widths, training) for training in (False, True))
        if cache[key]:
            return block
    return None


def _get_attribute_key(module: nn.Module) -> tuple[Any, ...]:
    """Scalars are compared by value, and all other attributes by identity."""
    items = ((name, value) for name, value in vars(module).items() if name not in _MODULE_ATTRIBUTES)
    return type(module), *((name, repr(v) if isinstance(v, int | float | str) else id(v)) for name, v in items)


def is_gated_mlp_candidate(module: nn.Module) -> bool:
    """Return whether the module has the name and the layers of a gated MLP, whatever its forward computes."""
    return bool(_CLASS_NAME.search(type(module).__name__)) and any(_iter_layer_roles(module))


def _iter_layer_roles(module: nn.Module) -> Iterator[tuple[LayerNames, tuple[int, int, int]]]:
    """Yield each assignment of roles that the shapes allow, with the input, intermediate and output width."""
    children = ((name, child) for name, child in module._modules.items() if child is not None and _is_linear(child))
    shapes: dict[str, Any] = {name: base_layers.get_feature_counts(child) for name, child in children}
    for gate, *others, down in itertools.permutations(shapes) if len(shapes) in (2, 3) else ():
        up, (in_features, gate_features), (width, out_features) = next(iter(others), None), shapes[gate], shapes[down]
        if (gate_features == 2 * width) if up is None else (gate_features == width and shapes[up] == shapes[gate]):
            yield (gate, up, down), (in_features, width, out_features)


def _is_linear(module: nn.Module) -> bool:
    if isinstance(module, AdapterLinear):
        return module.layout.channel_dim == -1
    return base_layers.get_feature_counts(module) is not None and base_layers.get_layout(module).channel_dim == -1


def _run_probe(module: nn.Module, block: GatedMLP, widths: tuple[int, int, int], training: bool) -> bool:
    """Whether the forward computes ``block``, on stub layers that record their inputs and return fixed outputs.

    No weight is read, so a quantized or meta model is checked like any other, and is not modified.
    """
    token_count, activation = 2 + _MIN_PROBE_ELEMENTS // min(widths), ACTIVATIONS[block.activation]
    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
        x, g, u, y = (_make_probe_tensor(token_count, widths[i], phase) for phase, i in enumerate((0, 1, 1, 2)))
        gate, up, down = block.layer_names
        outputs = {gate: torch.cat([g, u], -1), down: y} if up is None else {gate: g, up: u, down: y}
        inputs: dict[str, list[Tensor]] = {name: [] for name in outputs}

        def call_stub(name: str, output: Tensor, input: Tensor) -> Tensor:
            inputs[name].append(input)
            return output.clone()

        stubs = {name: functools.partial(call_stub, name, out) for name, out in outputs.items()}
        if block.activation_module_name is not None:
            child = module.get_submodule(block.activation_module_name)
            stubs[block.activation_module_name] = functools.partial(type(child).forward, child)  # without its hooks
        proxy = object.__new__(block.module_class)
        vars(proxy).update(vars(module), _modules=stubs, training=training)
        rng_state = torch.get_rng_state()
        try:
            output = block.forward(proxy, x.clone())
            *first_inputs, h = (input for (input,) in inputs.values())  # each layer is called exactly once
            scale = u.detach()  # the factor by which an absolute error in the activation grows
            pairs = [*((input, x) for input in first_inputs), (output, y), (h / scale, activation(g) * u / scale)]
            if block.activation_module_name is not None:
                pairs.append((stubs[block.activation_module_name](g.clone()), activation(g)))
            is_deterministic = torch.equal(torch.get_rng_state(), rng_state)
            return is_deterministic and all(_match_value_and_gradients(*pair, (x, g, u, y)) for pair in pairs)
        except Exception:  # a forward that needs more from its layers than their outputs is not a gated MLP
            return False


def _make_probe_tensor(token_count: int, width: int, phase: int) -> Tensor:
    """Values of both signs and of every magnitude up to 80,000, so that a clamp changes the result."""
    angles = torch.arange(phase, phase + token_count * width, dtype=torch.float64, device="cpu")
    return angles.sin().mul(12).sinh().view(1, token_count, width).add(1e-3).requires_grad_()


def _match_value_and_gradients(actual: Tensor, expected: Tensor, leaves: tuple[Tensor, ...]) -> bool:
    """The tolerance is tight enough to distinguish the exact GELU from its tanh approximation."""
    first, second = (
        (value, *torch.autograd.grad(value.sum(), leaves, retain_graph=True, allow_unused=True))
        for value in (actual, expected)
    )
    return all(
        a is b if a is None or b is None else a.shape == b.shape and torch.allclose(a, b, 1e-6, 1e-6)
        for a, b in zip(first, second, strict=True)
    )
