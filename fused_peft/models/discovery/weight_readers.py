"""Scans a module's bytecode for the children whose ``.weight`` it computes with."""

import functools
import inspect
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from fused_peft.layers.adapted_weight import scan_weight_reads

_INITIALIZER_NAMES = frozenset({"__init__", "reset_parameters", "_init_weights", "init_weights"})
_METHOD_TYPES: Any = FunctionType, staticmethod, classmethod


def find_children_with_weight_reads(module: nn.Module, original_class: type[nn.Module]) -> set[str]:
    """Return the names of the children whose ``weight`` a method of ``original_class`` may compute with.

    Such a method may be called directly, when no model call is open to show that the read belongs to the model.
    """
    if isinstance(module, nn.MultiheadAttention):
        return set(module._modules)
    return {name for cls in original_class.__mro__ if cls is not nn.Module for name in _scan_class(cls)}


@functools.cache
def _scan_class(cls: Any) -> frozenset[str]:
    members = [member for name, member in vars(cls).items() if name not in _INITIALIZER_NAMES]
    functions: list[Any] = [member.fget if isinstance(member, property) else member for member in members]
    methods = [inspect.unwrap(f) for f in functions if isinstance(f, _METHOD_TYPES)]
    return frozenset(name for method in methods if inspect.isfunction(method) for name in _scan_code(method.__code__))


def _scan_code(code: CodeType) -> set[str]:
    inner_names = (_scan_code(inner) for inner in code.co_consts if isinstance(inner, CodeType))
    return scan_weight_reads(code)[0].union(*inner_names)
