"""Converts between an op's nested named tuple and the flat argument list that autograd and custom ops require."""

from collections.abc import Sequence
from types import NoneType, UnionType
from typing import Any, get_args

import torch
from torch import Tensor

_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Sequence[Tensor]: "Tensor[]",
    torch.dtype: "ScalarType",
    **{scalar_type: scalar_type.__name__ for scalar_type in (int, float, bool, str)},
}


class OperandSchema:
    """The leaf fields of a named tuple type, ordered as tensors, then tensor sequences, then scalars.

    A field's type is a key of ``_SCHEMA_TYPES`` or another named tuple, optionally with ``| None``. An optional
    tuple needs one required leaf field, which is ``None`` exactly if the tuple is.

    Attributes:
        tensor_names: The dotted path of each tensor leaf, such as ``"bases.left"``.
        sequence_count: The number of ``Sequence[Tensor]`` leaves.
        signature: All leaves as the parameter list of a ``torch.library`` schema.
    """

    def __init__(self, operand_type: Any) -> None:
        self._leaves: list[tuple[str, str]] = []  # (dotted path, schema type), depth first
        # Each tuple in pre-order: its slice of the partly expanded list, its type, and its required leaf if optional.
        self._tuples: list[tuple[int, int, Any, int | None]] = []
        self._add_tuple(operand_type, prefix="", is_optional=False, has_optional_parent=False)
        groups = [{"Tensor": 0, "Tensor[]": 1}.get(schema_type.rstrip("?"), 2) for _, schema_type in self._leaves]
        self._order = sorted(range(len(groups)), key=groups.__getitem__)
        self._inverse_order = sorted(range(len(groups)), key=self._order.__getitem__)
        leaves = [self._leaves[index] for index in self._order]
        self.tensor_names = [path for path, _ in leaves[: groups.count(0)]]
        self.sequence_count = groups.count(1)
        self.signature = ", ".join(f"{schema_type} {path.replace('.', '__')}" for path, schema_type in leaves)

    def _add_tuple(self, tuple_type: Any, prefix: str, is_optional: bool, has_optional_parent: bool) -> None:
        fields, start = tuple_type.__annotations__, len(self._leaves)
        required = [index for index, annotation in enumerate(fields.values()) if annotation in _SCHEMA_TYPES]
        if is_optional and not required:
            raise TypeError(f"the optional operand {prefix[:-1]} needs a required field that is not a tuple")
        self._tuples.append((start, start + len(fields), tuple_type, required[0] if is_optional else None))
        has_optional_parent |= is_optional
        for name, annotation in fields.items():
            accepts_none = isinstance(annotation, UnionType) and get_args(annotation)[1:] == (NoneType,)
            field_type = get_args(annotation)[0] if accepts_none else annotation
            if field_type in _SCHEMA_TYPES:
                suffix = "?" if accepts_none or has_optional_parent else ""
                self._leaves.append((prefix + name, _SCHEMA_TYPES[field_type] + suffix))
            elif hasattr(field_type, "_fields"):
                self._add_tuple(field_type, f"{prefix}{name}.", accepts_none, has_optional_parent)
            else:
                raise TypeError(f"the operand {prefix}{name} has the unsupported type {annotation}")

    # These two run on every call of an op, so they splice one list instead of recursing.
    def flatten_operands(self, operands: Any) -> list[Any]:
        """Return the leaves of ``operands`` in the order of `signature`."""
        values = [operands]
        for start, stop, _, _ in self._tuples:
            values[start : start + 1] = [None] * (stop - start) if values[start] is None else list(values[start])
        return list(map(values.__getitem__, self._order))

    def unflatten_operands(self, leaves: Sequence[Any]) -> Any:
        """The inverse of `flatten_operands`."""
        values = list(map(leaves.__getitem__, self._inverse_order))
        for start, stop, tuple_type, required_index in reversed(self._tuples):
            is_absent = required_index is not None and values[start + required_index] is None
            values[start:stop] = [None if is_absent else tuple.__new__(tuple_type, values[start:stop])]
        return values[0]
