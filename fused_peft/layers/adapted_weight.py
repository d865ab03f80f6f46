"""The value of ``layer.weight`` for code that computes with it instead of calling the layer, like BEiT's attention."""

import dis
import functools
from types import CodeType, FrameType
from typing import Any

from torch import Tensor

from fused_peft import _private

# Attributes that are the same with and without the update. Reading one is not a use of the weight.
_METADATA_NAMES = frozenset(
    {"dtype", "device", "is_meta", "is_cuda", "shape", "size", "ndim", "dim", "numel", "is_floating_point"}
)
# Attributes and operators that are redirected to the base weight, like every method whose name ends in "_".
_BASE_NAMES = frozenset({"data", "grad", "__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"})
_VALUE_PROPERTY_NAMES = frozenset({"T", "mT", "H", "mH", "real"})
# Modules that read ``weight`` to move, load or reparametrize it, and never to compute a layer's output.
_PARAMETER_UTILITY_PREFIXES = "accelerate.", "torch.nn.utils."


class AdaptedWeight(Tensor):
    """The weight with its update, read outside a call of the model.

    Each read creates a new tensor, so a write to it would be lost, and a library that moved it to another device and
    stored it would add the update twice. Writes, ``.data``, ``.grad`` and such moves therefore use the base weight.
    """

    base_weight: Tensor
    # False if the update is not one matrix. Then the metadata may be read, but computing with the tensor raises.
    has_values = False
    _is_param = True  # get_parameter() checks this

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if is_property := name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        target = args[0] if args else kwargs.get("tensor")  # nn.init passes it by keyword
        uses_base = name in _BASE_NAMES or (name.endswith("_") and not name.endswith("__"))
        if isinstance(target, cls) and (uses_base or name == "to"):
            base_args, base_kwargs = _private.tree_map_only(
                cls, lambda tensor: tensor.base_weight if tensor is target else tensor, (args, kwargs)
            )
            result = func(*base_args, **base_kwargs)
            if uses_base or result.device != target.base_weight.device:
                return result
        reads_values = name in _VALUE_PROPERTY_NAMES if is_property else name not in _METADATA_NAMES
        if reads_values and any(isinstance(t, cls) and not t.has_values for t in _private.tree_leaves((args, kwargs))):
            raise RuntimeError(
                "a module computes with an adapted layer's .weight instead of calling the layer, which would "
                "bypass ORFLEX's routing or the adapter's dropout; target other layers, or use SRSA with dropout=0. "
                "The frozen weight alone is .base_weight"
            )
        with _private.disable_tensor_subclasses():
            return func(*args, **kwargs)


def wrap_adapted_weight(adapted: Tensor | None, base: Tensor) -> Tensor:
    """Return an `AdaptedWeight`. ``adapted`` is None if the update cannot be added to the weight."""
    weight = (base if adapted is None else adapted).as_subclass(AdaptedWeight)
    weight.base_weight, weight.has_values = base, adapted is not None
    return weight


@functools.lru_cache(maxsize=4096)
def scan_weight_reads(code: CodeType) -> tuple[set[str], set[int]]:
    """Classify each ``.weight`` in the bytecode of one function.

    Returns:
        The names whose weight the function may compute with: ``a`` for ``.a.weight``, and every name in ``code`` for
        the weight of a variable or an item. Then the byte offsets of the reads that only inspect metadata.
    """
    names, metadata_offsets = set[str](), set[int]()
    if "weight" not in code.co_names:
        return names, metadata_offsets
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for index, step in enumerate(steps):
        if step.opname == "LOAD_ATTR" and step.argval == "weight":
            previous, following = steps[index - 1], steps[index + 1]
            start = next(i for i in range(index, -1, -1) if steps[i].opname != "LOAD_ATTR")
            is_type_test = steps[start - 1].opname == "LOAD_GLOBAL" and steps[start - 1].argval == "isinstance"
            reads_attribute = following.opname in ("LOAD_ATTR", "LOAD_METHOD") and following.argval in _METADATA_NAMES
            if is_type_test or reads_attribute:
                metadata_offsets.update(range(step.offset, following.offset))
            else:
                names.update([previous.argval] if previous.opname == "LOAD_ATTR" else code.co_names)
    return names, metadata_offsets


def needs_base_weight(frame: FrameType) -> bool:
    """Return whether ``frame`` manages the parameter, or is evaluating an expression such as ``layer.weight.dtype``."""
    is_utility = frame.f_globals.get("__name__", "").startswith(_PARAMETER_UTILITY_PREFIXES)
    return is_utility or frame.f_lasti in scan_weight_reads(frame.f_code)[1]
