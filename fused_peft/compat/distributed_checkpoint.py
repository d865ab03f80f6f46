"""``torch.distributed.checkpoint``, whose loader requires every key of the model's current state dict."""

import functools
import sys
from collections.abc import Callable
from typing import Any


def allow_missing_key(key: str, shape: tuple[int, ...]) -> None:
    """Let a sharded checkpoint lack the tensors of this shape whose names end with ``key``. They keep their values.

    torch has no option for single keys, and accelerate and Lightning create the planner themselves.
    """
    planner: Any = sys.modules.get("torch.distributed.checkpoint.default_planner")
    if planner and not isinstance(create_plan := planner.create_default_local_load_plan, functools.partial):
        planner.create_default_local_load_plan = functools.partial(_create_load_plan, create_plan, key, shape)


def _create_load_plan(
    create_plan: Callable[..., Any], key: str, shape: Any, /, state_dict: Any, metadata: Any, *args: Any, **options: Any
) -> Any:
    required = {
        name: value
        for name, value in state_dict.items()
        if name in metadata.state_dict_metadata or not name.endswith(key) or getattr(value, "shape", None) != shape
    }
    return create_plan(required, metadata, *args, **options)
