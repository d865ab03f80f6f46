"""Patches that `integrations/` applies to an adapted model, such as a ``save_pretrained`` that writes the adapter.

This is the only registry that lets `models/` call code in a higher layer of the package.
"""

from collections.abc import Callable
from typing import Any, NamedTuple


class ModelPatch(NamedTuple):
    """Each function receives any module, and does nothing unless the patch applies to it."""

    attach: Callable[[Any], None]  # called with the root once it has an adapter
    detach: Callable[[Any], None]  # called with every module when the adapter is removed
    # Called after `merge` with each outermost timm or transformers model, the adapter's checksum, and the
    # tensors that the adapter changed.
    after_merge: Callable[[Any, str, set[Any]], None] = lambda model, checksum, changed_tensors: None


# Filled by `integrations/__init__.py`.
MODEL_PATCHES: list[ModelPatch] = []
