"""The state of an adapted model besides its layers: a snapshot of the base model, and the adapters' records."""

import uuid
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from fused_peft.compat.distributed import gather_to_cpu, get_full_tensor
from fused_peft.compat.module_names import find_enclosing, get_named_modules, join_names
from fused_peft.models.state import named_tensors
from fused_peft.models.state.base_model import find_rows_missing_from_checkpoint
from fused_peft.models.state.named_tensors import Tensors, get_base_tensors, group_names_by_tensor
from fused_peft.models.state.row_hashes import RowHashes, compute_row_hashes, get_row_count, is_readable
from fused_peft.models.state.state_dict_checks import check_state_dict
from fused_peft.models.state.write_tracker import WriteTracker

# Maps a base tensor's name to the first row of a range that ends with its last row. 0 means the whole tensor.
StartRows = dict[str, int]

_ATTRIBUTE = "_fused_peft"


class BaseRows(NamedTuple):
    """The base model's values of a tensor, from row ``start`` on."""

    start: int
    values: Tensor

    def apply_to_tensor(self, tensor: Tensor) -> Tensor:
        """Return ``tensor``'s values with these rows replaced. Rows added since then are kept."""
        if self.start == 0 and self.values.shape == tensor.shape:
            return self.values
        result = get_full_tensor(tensor).clone()
        rows = result[self.start : self.start + len(self.values)]
        rows.copy_(self.values[: len(rows)])
        return result


@dataclass
class BaseModelSnapshot:
    """The base model, as it was when it received its first adapter."""

    hashes: dict[str, RowHashes | None] = field(default_factory=dict)  # None: the tensor was not readable
    missing_from_checkpoint: StartRows = field(default_factory=dict)
    trainable_names: set[str] = field(default_factory=set)
    write_tracker: WriteTracker = field(default_factory=WriteTracker)
    model_id: str = field(default_factory=lambda: uuid.uuid4().hex)  # equal in a deep copy


@dataclass
class AdapterState:
    """The active adapter, apart from its layers."""

    name: str = "default"
    config: Any = None  # as in the manifest
    metadata: Any = field(default_factory=dict)
    adapter_owned_rows: StartRows = field(default_factory=dict)  # the parts of base tensors that are saved with it
    trained_names: set[str] = field(default_factory=set)  # the trainable parameters among those
    base_rows: dict[str, BaseRows] = field(default_factory=dict)  # their base values, where known
    untied: dict[str, str] = field(default_factory=dict)  # each with a name that the base model ties it to
    token_rows: dict[str, Any] = field(default_factory=dict)  # as installed, for detecting a replaced module


@dataclass
class ModelState:
    """What an adapted model stores besides its layers. Tensor names are those of `get_base_tensors`."""

    base: BaseModelSnapshot = field(default_factory=BaseModelSnapshot)
    adapter: AdapterState = field(default_factory=AdapterState)
    inactive_adapters: dict[str, Any] = field(default_factory=dict)
    check_hook: Any = None  # the handle of `check_state_dict`


def get_adapted_modules(root: nn.Module) -> dict[str, nn.Module]:
    """Return the outermost modules that were passed to `adapt` or `load_adapter`: ``root``, or submodules of it."""
    return {"": root} if _ATTRIBUTE in vars(root) else get_adapted_submodules(root)


def get_adapted_submodules(root: nn.Module) -> dict[str, nn.Module]:
    names: dict[nn.Module, str] = {}
    for name, module in get_named_modules(root).items():
        if name and _ATTRIBUTE in vars(module) and not find_enclosing(name, names.values()):
            names.setdefault(module, name)
    return {name: module for module, name in names.items()}


def get_model_state(root: nn.Module) -> ModelState:
    """Return the model's state. If it has none, build a detached one that includes the states of its submodules."""
    _reject_duplicate_models(root)
    if _ATTRIBUTE in vars(root):
        return vars(root)[_ATTRIBUTE]
    state, submodules = ModelState(), get_adapted_submodules(root)
    tensors = {name: tensor for name, tensor in get_base_tensors(root).items() if not find_enclosing(name, submodules)}
    missing = find_rows_missing_from_checkpoint(root)
    state.base.hashes = dict.fromkeys(tensors)
    state.base.missing_from_checkpoint = {name: missing[t] for name, t in tensors.items() if t in missing}
    state.base.trainable_names = {name for name, tensor in tensors.items() if tensor.requires_grad}
    for prefix, submodule in submodules.items():
        inner: ModelState = vars(submodule)[_ATTRIBUTE]
        state.adapter.config, state.adapter.metadata = inner.adapter.config, inner.adapter.metadata
        state.base.hashes |= _prefix_keys(prefix, inner.base.hashes)
        state.base.missing_from_checkpoint |= _prefix_keys(prefix, inner.base.missing_from_checkpoint)
        state.base.trainable_names |= {join_names(prefix, name) for name in inner.base.trainable_names}
        state.adapter.adapter_owned_rows |= _prefix_keys(prefix, inner.adapter.adapter_owned_rows)
        state.adapter.trained_names |= {join_names(prefix, name) for name in inner.adapter.trained_names}
        state.adapter.base_rows |= _prefix_keys(prefix, inner.adapter.base_rows)
        state.adapter.untied |= {join_names(prefix, a): join_names(prefix, b) for a, b in inner.adapter.untied.items()}
    return state


def _prefix_keys(prefix: str, mapping: dict[str, Any]) -> dict[str, Any]:
    return {join_names(prefix, name): value for name, value in mapping.items()}


def _reject_duplicate_models(root: nn.Module) -> None:
    modules, first_names = {n: m for n, m in get_named_modules(root).items() if _ATTRIBUTE in vars(m)}, dict[str, str]()
    for name, module in modules.items():
        if modules[first := first_names.setdefault(vars(module)[_ATTRIBUTE].base.model_id, name)] is not module:
            choice = f"its .{first}" if first else "a model that holds no copy of itself"
            raise ValueError(f"this {type(root).__name__} holds two copies of one model; pass {choice}, or its .{name}")


def snapshot_base_model(root: nn.Module, state: ModelState) -> None:
    """If ``root`` has no state yet, record its current values in ``state`` as the base model. Reads them once."""
    if _ATTRIBUTE not in vars(root):
        for tensor, names in group_names_by_tensor(get_base_tensors(root)).items():
            if is_readable(tensor) and all(state.base.hashes.get(name, True) is None for name in names):
                state.base.hashes |= dict.fromkeys(names, compute_row_hashes(tensor))
                state.base.write_tracker.record_versions(dict.fromkeys(names, tensor))


def attach_model_state(
    root: nn.Module, state: ModelState, owned_rows: StartRows, trained: Collection[str], changed: Collection[str] = ()
) -> None:
    """Store ``state`` on ``root``, with a copy of the base values that the adapter is about to overwrite.

    Args:
        root: The adapted model.
        state: The result of `get_model_state`.
        owned_rows: The parts of base tensors that belong to the adapter.
        trained: The names of the trainable parameters among those.
        changed: The names of the tensors that no longer hold the base model's values.
    """
    adapter, tensors = state.adapter, get_base_tensors(root)
    owned_rows = owned_rows | dict.fromkeys(named_tensors.get_running_statistic_names(root), 0)
    adapter.adapter_owned_rows, adapter.trained_names, adapter.base_rows = {}, set(trained), {}
    for tensor, names in group_names_by_tensor(tensors).items():
        if starts := get_start_rows(state, owned_rows, names):
            adapter.adapter_owned_rows |= dict.fromkeys(names, start := min(starts))
            value = get_full_tensor(tensor)  # a collective, so it must not depend on this rank's state
            if is_readable(tensor) and not any(name in changed for name in names):
                base_rows = BaseRows(start, gather_to_cpu(value[start:] if start else value))
                adapter.base_rows |= dict.fromkeys(names, base_rows)
    if _ATTRIBUTE not in vars(root):
        state.check_hook = root.register_load_state_dict_pre_hook(check_state_dict)
    state.base.write_tracker.register_hooks(root, tensors)
    vars(root)[_ATTRIBUTE] = state


def get_start_rows(state: ModelState, owned_rows: StartRows, names: list[str]) -> list[int]:
    """Return the rows from which the tensor with these names is in ``owned_rows`` or missing from the checkpoint."""
    return [rows[name] for rows in (owned_rows, state.base.missing_from_checkpoint) for name in names if name in rows]


def remove_model_state(root: nn.Module) -> None:
    for module in root.modules():
        if state := vars(module).pop(_ATTRIBUTE, None):
            state.check_hook.remove()
            state.base.write_tracker.remove_hooks()


def apply_base_ties(state: ModelState, tensors: Tensors) -> Tensors:
    """Return ``tensors`` tied as in the base model, whichever of them the active adapter has untied."""
    return tensors | {name: tensors[source] for name, source in state.adapter.untied.items()}


def get_base_rows(root: nn.Module, state: ModelState, tensors: Tensors) -> dict[str, BaseRows]:
    """Return the recorded base rows that still fit their tensors. Only a vocabulary may have changed its size."""
    vocab_sizes = {len(module.weight) for module in root.modules() if isinstance(module, nn.Embedding)}

    def fits_tensor(rows: BaseRows, tensor: Tensor) -> bool:
        if tensor.is_meta or rows.values.dim() != tensor.dim() or rows.values.shape[1:] != tensor.shape[1:]:
            return False
        return rows.values.shape == tensor.shape or rows.start > 0 or len(tensor) in vocab_sizes

    return {n: rows for n, rows in state.adapter.base_rows.items() if n in tensors and fits_tensor(rows, tensors[n])}


def find_unrestorable_rows(state: ModelState, tensors: Tensors, base_rows: dict[str, BaseRows]) -> StartRows:
    """Return the rows of ``tensors`` that differ from the base model and that ``base_rows`` does not cover."""
    unrestorable: StartRows = {}
    for tensor, names in group_names_by_tensor(tensors).items():
        if (covered_from := base_rows[names[0]].start if names[0] in base_rows else None) == 0:
            continue
        if names[0] not in state.base.hashes or (covered_from is None and names[0] in state.adapter.adapter_owned_rows):
            unrestorable |= dict.fromkeys(names, 0)
        elif is_readable(tensor):
            value = get_full_tensor(tensor)  # a collective, so it must not depend on this rank's state
            hashes = state.base.hashes[names[0]]
            if hashes is None or (row := hashes.find_first_changed_row(value)) is None:
                continue
            if row < min(get_row_count(hashes.shape), get_row_count(value.shape), covered_from or row + 1):
                unrestorable |= dict.fromkeys(names, row)
    return unrestorable


def create_unknown_base_error(name: str) -> ValueError:
    return ValueError(
        f"the base model's {name} is unknown, because it was unfrozen, changed or replaced after adapt, or is or was "
        "offloaded or on the meta device; set the module up before adapt, and list it in extra_modules_to_save"
    )
