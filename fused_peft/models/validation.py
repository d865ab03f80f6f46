"""Checks that an adapter fits a model, before anything is modified or allocated."""

import dataclasses
import math

from torch import nn

from fused_peft.compat import module_names
from fused_peft.compat.module_names import get_named_modules
from fused_peft.layers import base_layers
from fused_peft.layers.adapter import AdapterLinear
from fused_peft.models import installation, token_rows
from fused_peft.models.state import manifest as manifests
from fused_peft.models.state import named_tensors, row_hashes
from fused_peft.models.state.base_checks import ANOTHER_BASE
from fused_peft.models.state.manifest import LayerSpec, Manifest
from fused_peft.models.state.named_tensors import Layers, Tensors

# Far above the differences between LAPACK builds, and far below those between two seeds.
BASIS_TOLERANCE = 1e-6


def resolve_layer_specs(root: nn.Module, manifest: Manifest) -> dict[str, LayerSpec]:
    """Return the manifest's layers with their default options filled in, if the model has a module for each."""
    if not manifest.layers:
        raise ValueError("it has no layers")
    depths, modules, specs = manifests.count_blocks(root, manifest.layers), get_named_modules(root), {}
    for path, depth in manifest.depths.items():
        if depths.get(path) not in (depth, 0):  # for 0, the error about the first layer is more specific
            raise ValueError(f"{ANOTHER_BASE}, which had {depth} of {path} where this has {depths.get(path)}")
    for name, spec in manifest.layers.items():
        if spec.method not in AdapterLinear.methods:
            raise ValueError(f"{name} uses the unknown method {spec.method!r}")
        if name not in modules or (widths := base_layers.get_feature_counts(modules[name])) is None:
            hint = _get_wrapper_hint(name, modules)
            raise ValueError(f"it adapts {name!r}, which is not an nn.Linear of this {type(root).__name__}{hint}")
        if widths != (spec.in_features, spec.out_features):
            difference = f"{name} was {spec.in_features}→{spec.out_features}, and here is {widths[0]}→{widths[1]}"
            raise ValueError(f"{ANOTHER_BASE}: {difference}{_get_resize_hint(manifest)}")
        options = AdapterLinear.methods[spec.method].options_class(**spec.options)
        specs[name] = dataclasses.replace(spec, options={**vars(options)})
    return specs


def _get_wrapper_hint(name: str, modules: dict[str, nn.Module]) -> str:
    for prefix in reversed(list(module_names.iter_ancestors(name))):
        if prefix and name.removeprefix(f"{prefix}.") in modules:
            return f"; it was saved from a model with this one as its .{prefix}, so load it there, or save .{prefix}"
    match = next((other for other in modules if module_names.matches_suffix(other, name)), None)
    return f"; pass its .{match.removesuffix(f'.{name}')}" if match else ""


def _get_resize_hint(manifest: Manifest, vocab_size: int = 0) -> str:
    size = vocab_size or (manifest.base or {}).get("vocab_size")
    return f"; the vocabulary was resized, so call resize_token_embeddings({size}) before loading" if size else ""


def create_meta_layers(root: nn.Module, specs: dict[str, LayerSpec]) -> Layers:
    """Return new layers whose adapter parameters are on the meta device. They are not installed in the model."""
    modules = get_named_modules(root)
    if "" in specs:
        raise ValueError("it holds a single layer; load it into a layer with the same options")
    if len({modules[name] for name in specs}) < len(specs):
        raise ValueError(f"{ANOTHER_BASE}: layers that it adapts separately are one module here")
    for module in (modules[name] for name in specs):
        base = installation.get_base_linear(module) if isinstance(module, AdapterLinear) else module
        if base_layers.get_execution_device(base).type == "meta":
            raise ValueError("the model is on the meta device; load its own weights first")
    return installation.create_layers(root, specs, on_meta=True)


def check_tensors(root: nn.Module, manifest: Manifest, layers: Layers, tensors: Tensors, values: Tensors) -> None:
    """Check that ``values`` has exactly the parameters of ``layers`` and the ``tensors`` that the manifest lists."""
    stored_names = manifest.get_stored_names()
    if unknown := [name for name in stored_names if name not in tensors]:
        raise ValueError(f"it holds {unknown[0]}, which this {type(root).__name__} does not have")
    require_materialized(owned := {name: tensors[name] for name in stored_names})
    sources = {t: stored_names[name] for name, t in owned.items() if stored_names[name] not in manifest.untied}
    for name, tensor in tensors.items():
        if tensor in sources and stored_names.get(name) not in (sources[tensor], *manifest.untied):
            raise ValueError(f"{name} is tied to {sources[tensor]} here, and was not in the model that was saved")

    expected = named_tensors.get_adapter_tensors(layers) | owned
    expected |= token_rows.create_meta_parameters(root, manifest.token_rows, list(layers))
    keys = {stored_names.get(name, name) for name in expected}
    for problem, names in (("missing", keys - values.keys()), ("unexpected", values.keys() - keys)):
        if names:
            raise ValueError(f"{len(names)} {problem} tensor(s): {', '.join(sorted(names)[:5])}")
    for name, tensor in expected.items():
        value, start = values[stored_names.get(name, name)], manifest.get_start_row(name)
        shape = (start + row_hashes.get_row_count(value.shape), *value.shape[1:]) if start else tuple(value.shape)
        if shape != tensor.shape:
            hint = _get_resize_hint(manifest, shape[0] if start else 0)
            raise ValueError(f"{name} has shape {shape} in the file and {tuple(tensor.shape)} here{hint}")
        if value.is_floating_point() != tensor.is_floating_point():
            raise ValueError(f"{name} has dtype {value.dtype} in the file and {tensor.dtype} here")


def require_materialized(tensors: Tensors) -> None:
    if names := [name for name, tensor in tensors.items() if tensor.is_meta]:
        raise ValueError(f"{names[0]} is offloaded or on the meta device, so no value can be loaded into it")


def check_frozen_bases(manifest: Manifest, layers: Layers) -> None:
    for name, current in manifests.compute_basis_fingerprints(layers).items():
        pairs = zip(saved := manifest.fingerprints.get(name, []), current, strict=False)
        if len(saved) != len(current) or not all(math.isclose(a, b, abs_tol=BASIS_TOLERANCE) for a, b in pairs):
            raise ValueError(f"the frozen basis {name} computed here differs from its saved fingerprint")
