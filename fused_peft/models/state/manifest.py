"""The manifest, which describes an adapter's layers, its tensors and its base model. See docs/adapter-format.md."""

import collections
import hashlib
import re
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from fused_peft.compat.distributed import gather_to_cpu
from fused_peft.compat.module_names import find_enclosing, get_named_modules, iter_ancestors, join_names, mask_indices
from fused_peft.models.state.fingerprints import Fingerprint
from fused_peft.models.state.named_tensors import Layers, Tensors, get_token_rows, group_names_by_tensor


@dataclass
class LayerSpec:
    method: str
    in_features: int
    out_features: int
    options: dict[str, Any]


@dataclass
class TokenRowsSpec:
    indices: list[int]
    tied: list[str]  # the other modules that use these rows


@dataclass(kw_only=True)
class Manifest:
    """The field names are the JSON keys of the adapter file."""

    config: Any = None  # the config passed to adapt as a dict, or a list of several; `layers` defines the adapter
    layers: dict[str, LayerSpec]
    token_rows: dict[str, TokenRowsSpec] = field(default_factory=dict)  # by the name of the parameter's module
    depths: dict[str, int] = field(default_factory=dict)
    whole: list[str] = field(default_factory=list)  # base tensors that are stored whole, such as the head's
    rows: dict[str, int] = field(default_factory=dict)  # base tensors that are stored from some row on
    tied: dict[str, str] = field(default_factory=dict)  # aliases of the names in `whole` and `rows`
    untied: list[str] = field(default_factory=list)  # names in `whole` that the base ties and the adapter does not
    frozen: list[str] = field(default_factory=list)  # parameters in `whole` that do not train
    fingerprints: dict[str, list[float]] = field(default_factory=dict)  # of the frozen bases
    base: dict[str, Any] | None = None
    base_fingerprints: dict[str, Fingerprint] = field(default_factory=dict)
    unchecked: list[str] | None = None  # the base's remaining tensors; None if they are unknown
    inner: str = ""  # the adapted model's name, if a wrapper was saved
    metadata: dict[str, Any] = field(default_factory=dict)

    def get_stored_names(self) -> dict[str, str]:
        """Map each name of a stored base tensor to its key in the file."""
        return {name: name for name in (*self.whole, *self.rows)} | self.tied

    def get_start_row(self, name: str) -> int | None:
        """Return the first stored row of a base tensor; None if it is stored whole or not at all."""
        return self.rows.get(self.tied.get(name, name))


def get_layer_specs(layers: Layers) -> dict[str, LayerSpec]:
    return {n: LayerSpec(m.method, m.in_features, m.out_features, {**vars(m.options)}) for n, m in layers.items()}


def get_token_row_specs(root: nn.Module) -> dict[str, TokenRowsSpec]:
    groups = get_token_rows(root)
    names = {module: name for name, module in reversed(get_named_modules(root).items())} if groups else {}
    return {
        name: TokenRowsSpec(list(rows.indices), [names[module] for module in rows.modules[1:] if module in names])
        for name, rows in groups.items()
    }


def compute_basis_fingerprints(layers: Layers) -> dict[str, list[float]]:
    bases = {basis.name: basis for layer in layers.values() for basis in layer.get_frozen_bases()}
    return {name: basis.compute_fingerprint() for name, basis in bases.items()}


def count_blocks(root: nn.Module, layer_names: Iterable[str]) -> dict[str, int]:
    """Count the numbered modules with parameters on the paths to these layers, as in ``{"blocks.*": 12}``."""
    numbered = {name: module for name, module in get_named_modules(root).items() if name[-1:].isdigit()}
    counts = collections.Counter(mask_indices(n) for n, m in numbered.items() if any(True for _ in m.parameters()))
    paths = {path for name in set(map(mask_indices, layer_names)) for path in (name, *iter_ancestors(name))}
    return {path: counts[path] for path in sorted(paths) if path.endswith("*")}


def build_tensor_fields(tensors: Tensors, start_rows: dict[str, int]) -> dict[str, Any]:
    """Return the fields ``whole``, ``rows`` and ``tied`` for storing ``tensors`` from ``start_rows`` on."""
    groups = group_names_by_tensor({name: tensors[name] for name in start_rows}).values()
    return {
        "whole": [name for name, *_ in groups if not start_rows[name]],
        "rows": {name: start_rows[name] for name, *_ in groups if start_rows[name]},
        "tied": {alias: name for name, *aliases in groups for alias in aliases},
    }


def replace_name_prefix(manifest: Manifest, tensors: Tensors, old: str, new: str) -> tuple[Manifest, Tensors]:
    """Return the part of the adapter inside the module ``old``, for a model in which that module is named ``new``."""
    if old == new:
        return manifest, tensors

    def map_names(names: Iterable[str]) -> dict[str, str]:
        inside = (name for name in names if not old or find_enclosing(name, [old]))
        return {name: join_names(new, name.removeprefix(old).removeprefix(".")) for name in inside}

    def map_keys(mapping: Mapping[str, Any]) -> dict[str, Any]:
        return {new_name: mapping[name] for name, new_name in map_names(mapping).items()}

    fields: dict[str, Any] = {key: map_keys(getattr(manifest, key)) for key in ("layers", "rows", "base_fingerprints")}
    fields |= {key: list(map_names(getattr(manifest, key)).values()) for key in ("whole", "frozen", "untied")}
    token_rows = map_keys(manifest.token_rows).items()
    fields["token_rows"] = {name: replace(spec, tied=[*map_names(spec.tied).values()]) for name, spec in token_rows}
    fields["unchecked"] = manifest.unchecked and list(map_names(manifest.unchecked).values())
    stored = map_names(manifest.tied.values())
    fields["tied"] = {alias: stored[name] for alias, name in map_keys(manifest.tied).items() if name in stored}
    fields["depths"] = {} if re.search(r"\d", old + new) else map_keys(manifest.depths)  # its keys mask the indices
    return replace(manifest, **fields, inner=new), map_keys(tensors)


def compute_tensor_checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data) if tensor.numel() else 0


def compute_adapter_id(tensors: Iterable[Tensor]) -> str:
    """Return a digest of an adapter's parameters that does not depend on their names or order."""
    checksums = sorted(compute_tensor_checksum(gather_to_cpu(tensor).float()) for tensor in tensors)
    return hashlib.sha256(str(checksums).encode()).hexdigest()[:16]
