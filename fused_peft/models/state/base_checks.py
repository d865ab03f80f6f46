"""Checks that a model's weights are those of the base model that an adapter was trained on."""

import re

from torch import Tensor, nn

from fused_peft.compat import distributed, library_models, module_names, transformers
from fused_peft.compat.module_names import join_names
from fused_peft.models.state import fingerprints, named_tensors, row_hashes
from fused_peft.models.state import manifest as manifests
from fused_peft.models.state.manifest import Manifest
from fused_peft.models.state.model_state import ModelState, StartRows, get_base_rows
from fused_peft.models.state.named_tensors import Tensors
from fused_peft.ops.dense import FLOAT_DTYPES

# Tensors that loading may interpolate to another image or patch size: relative position tables, and grids.
_POSITION_TABLE = re.compile(r"relative_position_bias_table|rel_pos|attention_biases")
_GRID = re.compile(r"(?<![a-z])pos(?!t)|patch_embed\.proj")
ANOTHER_BASE = "it was trained on another base model"


def check_base(root: nn.Module, manifest: Manifest, values: Tensors, state: ModelState, changed: StartRows) -> None:
    """Check that the model without its current adapter is this adapter's base. ``changed`` has outdated hashes."""
    tensors, modules = named_tensors.get_base_tensors(root), named_tensors.get_base_modules(root)
    base_rows = get_base_rows(root, state, tensors)
    quantized = fingerprints.compute_quantized_fingerprints(modules, set(manifest.base_fingerprints))
    pairs: dict[str, tuple[fingerprints.Fingerprint, fingerprints.Fingerprint]] = {}
    if extra_names := _find_extra_parameters(tensors, manifest):
        raise _create_base_error(f"did not have {extra_names[0]}, as this one has")
    for name, saved in manifest.base_fingerprints.items():
        tensor, current = tensors.get(name), quantized.get(name)
        if tensor is None and not _is_stored_differently(name, modules, manifest):
            raise _create_base_error(f"had {name}, which this one lacks")
        if tensor is not None and fingerprints.can_compute_fingerprint(tensor):
            value, hashes = distributed.get_full_tensor(tensor), state.base.hashes.get(name)
            value = base_rows[name].apply_to_tensor(value).to(value.dtype) if name in base_rows else value
            if hashes is None or name in changed or hashes.shape != value.shape:
                hashes = row_hashes.compute_row_hashes(value)
            current = fingerprints.compute_fingerprint(value, hashes, manifest.get_start_row(name))
        if current and current.shape != saved.shape:
            raise _create_base_error(f"had {name} of shape {(*saved.shape,)}, and here it is {(*current.shape,)}")
        pairs |= {name: (saved, current)} if current else {}
    halves_differ = any(fingerprints.have_different_half_dtypes(*pair) for pair in pairs.values())
    exact_names = {name for name, (saved, current) in pairs.items() if saved.digests and current.digests}
    exact_names = set() if halves_differ else exact_names
    adapted = {named_tensors.get_base_tensor_name(join_names(name, "weight"), modules) for name in manifest.layers}
    for name, pair in pairs.items():
        is_verbatim = name in changed or name in adapted or not _may_be_computed(name, tensors.get(name))
        signs_match = not is_verbatim or fingerprints.match_signs(*pair)
        if not (signs_match and fingerprints.match_fingerprints(*pair, exact=is_verbatim and name in exact_names)):
            cause = "it has changed since adapt" if name in changed else "the adapter may be merged in already"
            is_half = signs_match and any(side.infer_half_dtype() for side in pair)
            if name not in changed and is_half and fingerprints.match_fingerprints(*pair, exact=False):
                cause += ", or one of the two was rounded twice, as by a cast to fp16 and then to bf16"
            raise _create_base_error(f"had other values in {name}; here {cause}")
    # A merged update can be below the rounding error, or in an unreadable weight. Only equal digests exclude it.
    merged_ids = [id_ for m in library_models.find_library_models(root) for id_ in transformers.get_merged_adapters(m)]
    parameters = (value for name, value in values.items() if name not in manifest.whole and name not in manifest.rows)
    if merged_ids and adapted - exact_names and manifests.compute_adapter_id(parameters) in merged_ids:
        raise _create_base_error(f"did not have this adapter merged into {min(adapted)}, as this one has")


def _may_be_computed(name: str, tensor: Tensor | None) -> bool:
    """Return whether loading may compute the tensor, whose last bits then differ between machines."""
    if not isinstance(tensor, nn.Parameter):
        return True
    return bool(_POSITION_TABLE.search(name) or (tensor.dim() > 2 and _GRID.search(name)))


def _find_extra_parameters(tensors: Tensors, manifest: Manifest) -> list[str]:
    """Return the parameters that the adapter's base lacked, except a wrapper's own and a quantized weight's parts."""
    if manifest.unchecked is None:
        return []
    known_names = {*manifest.base_fingerprints, *manifest.get_stored_names(), *manifest.unchecked}
    unchecked_modules = {name.rpartition(".")[0] for name in manifest.unchecked}

    def is_part_of_quantized_weight(name: str) -> bool:
        owner, _, key = name.rpartition(".")
        if key == "weight":
            return owner in unchecked_modules
        weight = tensors.get(weight_name := join_names(owner, "weight"))
        return key != "bias" and weight_name in known_names and (weight is None or weight.dtype not in FLOAT_DTYPES)

    names = [name for name, tensor in tensors.items() if isinstance(tensor, nn.Parameter) and name not in known_names]
    names = [name for name in names if not manifest.inner or module_names.find_enclosing(name, [manifest.inner])]
    return [name for name in names if not is_part_of_quantized_weight(name)]


def _is_stored_differently(name: str, modules: dict[str, nn.Module], manifest: Manifest) -> bool:
    """Return whether the tensor is a plain attribute here, or a weight that was quantized into other tensors."""
    owner, _, key = name.rpartition(".")
    if owner not in modules:
        return False
    own_names = {join_names(owner, key) for key in module_names.get_named_tensors(modules[owner]) if "." not in key}
    unknown_names = own_names - manifest.base_fingerprints.keys() - manifest.get_stored_names().keys()
    return isinstance(getattr(modules[owner], key, None), Tensor) or (key == "weight" and bool(unknown_names))


def _create_base_error(difference: str) -> ValueError:
    return ValueError(f"{ANOTHER_BASE}, which {difference}. To load it anyway, pass check_base=False")
