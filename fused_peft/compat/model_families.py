"""Attention classes of timm and transformers whose roles or layout cannot be derived from names and shapes."""

import dataclasses

from torch import nn


@dataclasses.dataclass(frozen=True)
class AttentionSpec:
    # Maps a regular expression for a path inside the block to that layer's roles.
    roles: dict[str, str] = dataclasses.field(default_factory=dict)
    # The fused projection outputs all of q, then all of k, then all of v.
    contiguous: bool = False


_DEFAULT_SPEC = AttentionSpec()
_POINTWISE_QKV = AttentionSpec({"pwise": "qkv", r"o_proj|upsampling(\.0)?": "o"})
_GATED_OUTPUT = AttentionSpec({r"o_proj\.linear": "o"})

# Keyed by qualified class name, so that no library has to be imported.
ATTENTION_SPECS = {
    "timm.models.cpubone.ConvAttention": _POINTWISE_QKV,
    "timm.models.lowformer.ConvAttention": _POINTWISE_QKV,
    "timm.models.efficientvit_msra.CascadedGroupAttention": AttentionSpec(
        {r"qkvs\.\d+\.conv": "qkv", r"proj\.1\.conv": "o"}
    ),
    "timm.models.tinynext.Attention": AttentionSpec({"linear1": "q", "linear2": "v"}),
    "transformers.models.inkling2.modeling_inkling2.Inkling2FullAttention": _GATED_OUTPUT,
    "transformers.models.inkling2.modeling_inkling2.Inkling2SlidingAttention": _GATED_OUTPUT,
    "transformers.models.inkling2_loop.modeling_inkling2_loop.Inkling2LoopFullAttention": _GATED_OUTPUT,
    "transformers.models.inkling2_loop.modeling_inkling2_loop.Inkling2LoopSlidingAttention": _GATED_OUTPUT,
    "transformers.models.evolla.modeling_evolla.EvollaSequenceCompressorAttention": AttentionSpec(contiguous=True),
}


def get_attention_spec(block: nn.Module) -> AttentionSpec:
    """Return the entry of the class that defines the block's ``forward``; a subclass that overrides it has none."""
    cls = next(cls for cls in type(block).__mro__ if "forward" in vars(cls))
    return ATTENTION_SPECS.get(f"{cls.__module__}.{cls.__name__}", _DEFAULT_SPEC)
