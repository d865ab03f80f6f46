"""The ``kernels`` library, which binds a Hub kernel's ``forward`` to each activation module under ``use_kernels``."""

from typing import Any

from fused_peft import _private

# By the qualified name of a forward in kernels-community/activation.
_ACTIVATIONS = {
    "Silu.forward": "silu",
    "Gelu.forward": "gelu",
    "GeluTanh.forward": "gelu_tanh",
    "NewGELU.forward": "gelu_tanh",
    "FastGELU.forward": "gelu_tanh",
}


@_private.run_at_trace_time
def get_activation(forward: Any) -> str | None:
    """Return the activation that a Hub kernel's ``forward`` computes, or None for any other function."""
    return _ACTIVATIONS.get(getattr(forward, "__qualname__", ""))
