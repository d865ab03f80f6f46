"""Selects the projections that a config names, and raises if one of them cannot be adapted."""

import collections
import dataclasses
from collections.abc import Sequence

from torch import nn

from fused_peft.compat import module_names
from fused_peft.compat.module_names import NamePatterns, find_enclosing, iter_ancestors, matches_patterns
from fused_peft.models.discovery import heads, qkv_layout_probe, towers
from fused_peft.models.discovery.projections import CONVOLUTIONS, Target, find_projections


def select_targets(
    model: nn.Module,
    target_modules: NamePatterns,
    exclude_modules: NamePatterns,
    default_roles: Sequence[str],
    excluded_towers: Sequence[str],
) -> list[Target]:
    """Return the layers to adapt, in the model's order.

    Args:
        model: The unwrapped model.
        target_modules: Roles, name suffixes, one regular expression, or ``"all-linear"``.
        exclude_modules: Name suffixes, or one regular expression. Their descendants are excluded too.
        default_roles: Used if ``target_modules`` is None.
        excluded_towers: Modules whose layers only match an entry that names the module.

    Raises:
        ValueError: An entry matches nothing, no layer remains, or a selected layer cannot be adapted.
    """
    candidates, head_names = find_projections(model), heads.find_output_heads(model)
    is_regex = isinstance(target_modules, str)
    entries = [target_modules] if isinstance(target_modules, str) else list(target_modules or default_roles)
    model_roles = {role for target in candidates for role in target.roles}

    def match_roles(entry: str, target: Target) -> set[str]:
        """Return the roles of ``target`` that ``entry`` selects; ``{""}`` for a selected layer without roles."""
        tower = find_enclosing(target.name, excluded_towers)
        if tower and not towers.is_tower_named(entry, tower):
            return set()
        in_head = find_enclosing(target.name, head_names)
        if entry == "all-linear":
            selected = not in_head and not isinstance(target.linear, CONVOLUTIONS)
        elif entry in model_roles:
            return set() if in_head else {entry} & set(target.roles)
        else:
            patterns = entry if is_regex else [entry]
            selected = target_modules is not None and any(matches_patterns(n, patterns) for n in _get_aliases(target))
        return set(target.roles or [""]) if selected else set()

    # A shared layer is one target: it is listed under its first name, and any of its names selects or excludes it.
    selected_roles = collections.defaultdict[object, set[str]](set)
    for entry in entries:
        matches = [(target, roles) for target in candidates if (roles := match_roles(entry, target))]
        if target_modules is not None and not matches:
            hint = _format_target_hint(candidates, excluded_towers)
            raise ValueError(f"target_modules entry {entry!r} matches no nn.Linear or other adaptable layer. {hint}")
        for target, roles in matches:
            selected_roles[_get_identity(target)] |= roles
    if not selected_roles:
        hint = _format_target_hint(candidates, excluded_towers)
        raise ValueError(f"found no {'/'.join(entries)} projection in this {type(model).__name__}. {hint}")
    for target in _find_excluded(model, candidates, exclude_modules):
        selected_roles.pop(_get_identity(target), None)
    if not selected_roles:
        raise ValueError("exclude_modules holds every target, which leaves nothing to adapt")
    selected = [(t, selected_roles.pop(_get_identity(t))) for t in candidates if _get_identity(t) in selected_roles]
    check_targets_supported([target for target, _ in selected])
    return [_select_slices(model, target, roles) for target, roles in selected]


def _get_identity(target: Target) -> object:
    return target.name if target.unsupported_reason else target.linear


def _get_aliases(target: Target) -> set[str]:
    """``gate_proj`` and ``up_proj`` also match the experts' parameter that stacks both."""
    labels = ("gate_up_proj", "gate_proj", "up_proj") if target.unsupported_reason else ("gate_up_proj",)
    return {target.name.replace("gate_up_proj", label) for label in labels}


def _find_excluded(model: nn.Module, candidates: list[Target], exclude_modules: NamePatterns) -> list[Target]:
    if not exclude_modules:
        return []
    names, excluded = {*module_names.get_named_modules(model), *(target.name for target in candidates)} - {""}, set()
    is_regex = isinstance(exclude_modules, str)
    for entry in [exclude_modules] if isinstance(exclude_modules, str) else exclude_modules:
        if not (matches := {name for name in names if matches_patterns(name, entry if is_regex else [entry])}):
            raise ValueError(f"exclude_modules entry {entry!r} matches no module")
        excluded |= matches
    return [target for target in candidates if not excluded.isdisjoint([target.name, *iter_ancestors(target.name)])]


def check_targets_supported(targets: list[Target]) -> None:
    """Raise ``ValueError`` if a target cannot be adapted, with the ``exclude_modules`` that would keep the others."""
    if not (unsupported := [target for target in targets if target.unsupported_reason]):
        return
    if len(unsupported) == len(targets):
        hint = "No other layer is targeted; choose others with target_modules"
    else:
        hint = f"To adapt only the other targets, pass exclude_modules={_find_unique_suffixes(unsupported, targets)}"
    more = f" and {len(unsupported) - 1} more" if len(unsupported) > 1 else ""
    raise ValueError(f"cannot adapt {unsupported[0].name}{more}: {unsupported[0].unsupported_reason}. {hint}")


def _find_unique_suffixes(unsupported: list[Target], targets: list[Target]) -> list[str]:
    """Return the shortest name suffixes that match the unsupported targets and no other."""
    supported = [name for t in targets if not t.unsupported_reason for name in (t.name, *iter_ancestors(t.name))]
    ambiguous = {suffix for name in supported for suffix in _list_suffixes(name)}
    return sorted({next((s for s in _list_suffixes(t.name) if s not in ambiguous), t.name) for t in unsupported})


def _list_suffixes(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[start:]) for start in reversed(range(len(parts)))]


def _select_slices(model: nn.Module, target: Target, roles: set[str]) -> Target:
    if roles >= set(target.roles):
        return target
    if target.slices == 1:
        layout = "in unequal parts"
    elif contiguous := qkv_layout_probe.is_contiguous(model, target):
        return dataclasses.replace(target, selected_slices=tuple(i for i, r in enumerate(target.roles) if r in roles))
    else:
        layout = f"in an order that {'may be' if contiguous is None else 'is'} interleaved head by head"
    raise ValueError(
        f"{target.name} fuses {', '.join(target.roles)} {layout}, so {', '.join(sorted(roles))} cannot be "
        "selected; target the whole layer, or name it with slices and adapted_slices if you know its layout"
    )


def _format_target_hint(candidates: list[Target], excluded_towers: Sequence[str]) -> str:
    names = [t.name for t in candidates if not t.unsupported_reason and not find_enclosing(t.name, excluded_towers)]
    labels = sorted({name.rpartition(".")[2] for name in names})
    hint = f"target_modules can name: {', '.join(labels[:40]) or '(nothing)'}"
    return (
        f"{hint}; only an entry that names it reaches into {' or '.join(excluded_towers)}" if excluded_towers else hint
    )
