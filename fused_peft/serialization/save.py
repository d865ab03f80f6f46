"""Collects and saves a model's adapter."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from fused_peft.compat import module_names
from fused_peft.compat.distributed import gather_to_cpu, get_full_tensor, reshard_parameters
from fused_peft.compat.library_models import is_library_model
from fused_peft.compat.module_names import find_enclosing, unwrap_model
from fused_peft.layers.adapter import AdapterLinear
from fused_peft.models import token_rows
from fused_peft.models.patching import replaced_layers, replicas
from fused_peft.models.state import fingerprints, model_state, named_tensors, row_hashes
from fused_peft.models.state import manifest as manifests
from fused_peft.models.state.base_model import describe_base_model, find_untied_parameters
from fused_peft.models.state.manifest import Manifest
from fused_peft.models.state.named_tensors import Tensors
from fused_peft.serialization.adapter_file import PathLike, write_adapter


def save_adapter(model: nn.Module, folder: PathLike, metadata: dict[str, Any] | None = None) -> None:
    """Write the adapter, and everything else that the base model's checkpoint lacks, to one file.

    Under FSDP2 every rank must call this.

    Args:
        model: An adapted model, or a wrapper of one.
        folder: The directory for ``adapter.safetensors``. It is created if necessary.
        metadata: Any JSON object, such as class names. By default, the metadata that was last saved or loaded.

    Raises:
        ValueError: The model has no adapter, is inside `disabled`, or holds a value that is not finite or offloaded.
        TypeError: ``metadata`` is not a JSON object.
    """
    manifest, tensors = collect_adapter_tensors(model, metadata)
    write_adapter(folder, manifest, tensors)
    for module in model_state.get_adapted_modules(unwrap_model(model)).values():
        model_state.get_model_state(module).adapter.metadata = manifest.metadata


def collect_adapter_tensors(
    model: nn.Module, metadata: dict[str, Any] | None = None, gathered: Mapping[str, Tensor] | None = None
) -> tuple[Manifest, Tensors]:
    """Return what `save_adapter` writes. Under FSDP2 every rank must call this, unless it passes ``gathered``."""
    replaced_layers.check_layers(root := unwrap_model(model))
    layers = named_tensors.require_adapter_layers(root)
    if not all(layer.enabled for layer in layers.values()):
        raise ValueError("cannot save inside disabled(), where the base model's head replaces the trained one")
    if not isinstance(metadata, dict | None):
        raise TypeError(f"metadata must be a dict, got {type(metadata).__name__}")
    token_rows.check_token_rows_installed(root)
    reshard_parameters(root)
    if gathered is None:
        replicas.synchronize_replicas(root)
    state, tensors = model_state.get_model_state(root), named_tensors.get_base_tensors(root)
    statistic_names = named_tensors.get_running_statistic_names(root)

    def read_tensor(names: list[str], tensor: Tensor) -> Tensor:
        value = next((gathered[name] for name in names if name in gathered), tensor) if gathered else tensor
        if value.is_meta:
            raise ValueError(f"cannot save {names[0]}: it is offloaded or on the meta device")
        return get_full_tensor(value)

    parameters = named_tensors.get_adapter_parameters(root)
    values = {name: gather_to_cpu(read_tensor([name], parameter)) for name, parameter in parameters.items()}
    start_rows, frozen_names = dict[str, int](), list[str]()
    base_fingerprints = fingerprints.compute_quantized_fingerprints(named_tensors.get_base_modules(root))
    for tensor, names in named_tensors.group_names_by_tensor(tensors).items():
        is_trained = tensor.requires_grad or not state.adapter.trained_names.isdisjoint(names)
        if not (is_whole := is_trained or not statistic_names.isdisjoint(names)) and not row_hashes.is_readable(tensor):
            if not state.adapter.adapter_owned_rows.keys().isdisjoint(names):
                read_tensor(names, tensor)  # raises if it was offloaded after adapt
            continue
        value = read_tensor(names, tensor)
        if (start := 0 if is_whole else _find_first_row_to_save(state, names, value)) is not None:
            start_rows |= dict.fromkeys(names, start)
            values[names[0]] = gather_to_cpu(value[start:] if start else value)
            frozen_names += names[:1] if start == 0 and isinstance(tensor, nn.Parameter) and not is_trained else []
        if start != 0 and fingerprints.can_compute_fingerprint(value):
            hashes = state.base.hashes.get(names[0]) or row_hashes.compute_row_hashes(value)
            base_fingerprints |= dict.fromkeys(names, fingerprints.compute_fingerprint(value, hashes, start))

    # A buffer may hold infinities by design, and an unused parameter may be uninitialized.
    buffer_names = {name for name, tensor in tensors.items() if not isinstance(tensor, nn.Parameter)}
    exempt_names = (buffer_names - statistic_names) | (state.base.missing_from_checkpoint.keys() & frozen_names)
    candidates = (name for name, value in values.items() if not value.sum().isfinite())  # fast, but may overflow
    if diverged := [name for name in candidates if name not in exempt_names and not values[name].isfinite().all()]:
        raise ValueError(f"cannot save {diverged[0]}: it holds NaN or infinity, so training has diverged")
    inner, base = find_wrapped_model_name(root), describe_base_model(root)
    if base is None and inner and all(find_enclosing(name, [inner]) for name in values):
        base = describe_base_model(module_names.get_named_modules(root)[inner])
    untied = find_untied_parameters(root)
    return Manifest(
        config=state.adapter.config,
        layers=manifests.get_layer_specs(layers),
        token_rows=manifests.get_token_row_specs(root),
        depths=manifests.count_blocks(root, layers),
        **manifests.build_tensor_fields(tensors, start_rows),
        untied=[name for name in start_rows if name in state.adapter.untied or tensors[name] in untied],
        frozen=frozen_names,
        fingerprints=manifests.compute_basis_fingerprints(layers),
        base=base,
        base_fingerprints=base_fingerprints,
        unchecked=[name for name in tensors if name not in base_fingerprints and name not in start_rows],
        inner=inner,
        metadata=state.adapter.metadata if metadata is None else metadata,
    ), values


def _find_first_row_to_save(state: model_state.ModelState, names: list[str], value: Tensor) -> int | None:
    """Return the first row of a frozen tensor that the adapter owns or that has changed; None if there is none."""
    starts = model_state.get_start_rows(state, state.adapter.adapter_owned_rows, names)
    if 0 in starts or any(name not in state.base.hashes for name in names):
        return 0
    distinct_hashes = {id(hashes): hashes for name in names if (hashes := state.base.hashes[name])}.values()
    starts += [row for hashes in distinct_hashes if (row := hashes.find_first_changed_row(value)) is not None]
    return min(*starts, row_hashes.get_row_count(value.shape)) if starts else None


def find_wrapped_model_name(root: nn.Module) -> str:
    """Return the model's name inside a wrapper, such as an EMA copy or a LightningModule; empty for no wrapper."""
    if len(adapted_names := list(model_state.get_adapted_submodules(root))) == 1:
        return adapted_names[0]
    name, module = "", root
    while not is_library_model(module) and not any(True for _ in module.parameters(recurse=False)):
        children = [(key, child) for key, child in module.named_children() if any(True for _ in child.parameters())]
        if len(children) != 1 or not children[0][1]._modules or isinstance(children[0][1], AdapterLinear):
            break
        name, module = module_names.join_names(name, children[0][0]), children[0][1]
    return module_names.get_canonical_name(name)
