"""Liger's gated MLPs, which it binds to each instance or substitutes for the model's class."""

from typing import Any

from fused_peft import _private

_SEPARATE, _PACKED = ("gate_proj", "up_proj", "down_proj"), ("gate_up_proj", None, "down_proj")
# By the qualified name of a forward: the names of its gate, up and down layer, and its activation.
# The tiled MLPs are absent: they exist to bound memory, which the fused block would undo.
_GATED_MLPS = {
    "LigerSwiGLUMLP.forward": (_SEPARATE, "silu"),
    "LigerQwen3MoeSwiGLUMLP.forward": (_SEPARATE, "silu"),
    "LigerHunyuanV1SwiGLUMLP.forward": (_SEPARATE, "silu"),
    "LigerPhi3SwiGLUMLP.forward": (_PACKED, "silu"),
    "LigerBlockSparseTop2MLP.forward": (("w1", "w3", "w2"), "silu"),
    "LigerGEGLUMLP.forward": (_SEPARATE, "gelu_tanh"),
}
_MODULES = "liger_kernel.transformers.swiglu", "liger_kernel.transformers.geglu"


@_private.run_at_trace_time
def get_gated_mlp(forward: Any) -> tuple[tuple[str, str | None, str], str] | None:
    """Return the layer names and the activation of a Liger MLP's ``forward``, or None for any other function."""
    return _GATED_MLPS.get(forward.__qualname__) if getattr(forward, "__module__", None) in _MODULES else None
