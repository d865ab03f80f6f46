"""Refuses the sizes that an adapter file declares for its base model if no file could supply that many weights."""

import itertools
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

# Position tables and masks grow with the image size or sequence length, and are computed rather than loaded.
_GROWTH_FACTOR, _EXTRA_VALUES, _EXTRA_PARAMETERS = 2, 2**24, 1000


def check_declared_sizes(
    build_model: Callable[[dict[str, Any]], nn.Module], options: dict[str, Any], adapter_bytes: int
) -> None:
    """Compare the model with ``options`` against the checkpoint's own, on the meta device.

    Args:
        build_model: Returns the uninitialized architecture of the checkpoint, with the given options applied.
        options: The options that the adapter file declares.
        adapter_bytes: The size of the adapter's files, which bounds the number of values that they can add.

    Raises:
        ValueError: If the declared model is far larger than the checkpoint and the adapter together.
    """
    if not (sizes := dict(_iter_integers(options))):
        return
    size_error = ValueError(f"the adapter declares {sizes!s:.300}, and its base model's checkpoint has no such size")
    with torch.device("meta"):
        checkpoint_model = build_model({})
    max_parameter_count = _GROWTH_FACTOR * len(checkpoint_model.state_dict()) + _EXTRA_PARAMETERS
    # Some models allocate a list with an entry for each layer before they create the first parameter.
    if any(value > max_parameter_count for key, value in sizes.items() if re.search(r"(depth|layer)s?(\.\d+)?$", key)):
        raise size_error
    counter, thread_id = itertools.count(), threading.get_ident()

    def count_parameter(*_: Any) -> None:
        # A million experts or blocks exhaust time and memory on the meta device too.
        if threading.get_ident() == thread_id and next(counter) > max_parameter_count:
            raise size_error

    try:
        with torch.device("meta"), nn.modules.module.register_module_parameter_registration_hook(count_parameter):
            declared_model = build_model(options)
    except (IndexError, MemoryError, OverflowError, RuntimeError) as error:
        raise size_error from error
    if _count_values(declared_model) > _GROWTH_FACTOR * _count_values(checkpoint_model) + adapter_bytes + _EXTRA_VALUES:
        raise size_error


def _iter_integers(value: Any, path: str = "") -> Iterator[tuple[str, int]]:
    """Yield the integers in nested configs and lists, each with its dotted path."""
    if type(value) is int:
        yield path, value
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _iter_integers(item, f"{path}.{key}".removeprefix("."))


def _count_values(model: nn.Module) -> int:
    return sum(tensor.numel() for tensor in (*model.parameters(), *model.buffers()))
