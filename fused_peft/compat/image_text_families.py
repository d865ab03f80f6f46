"""Identifies the image tokens of transformers' image-text models, and the families whose tokens cannot be routed.

Each entry follows the family's ``modeling_*.py``. ``benchmarks/image_text_coverage.py`` checks them all.
"""

import dataclasses
import inspect
import re
from typing import Any

import torch
from torch import Tensor, nn

_IMAGE_ID_PATHS = ("image_token_id", "image_token_index")
_VIDEO_ID_PATHS = ("video_token_id", "video_token_index")
_FAMILY_IMAGE_ID_PATHS = {
    "chameleon": ("vocabulary_map.<image>",),
    "emu3": ("vocabulary_map.<image>",),
    "molmo3": ("image_patch_id", "image_low_res_id"),
    "phi4_multimodal": ("vision_config.image_token_id",),
}
# These configs have a video id that is never used: video frames, if supported, fill image placeholders.
_UNUSED_VIDEO_ID = {"glm46v", "glm4v", "glm4v_moe", "glm5_next", "glm_ocr", "glmga", "paddleocr_vl"}
_MASK_ARGUMENTS = dict.fromkeys(["kosmos-2", "kosmos-2.5"], "image_embeds_position_mask")

_ROUTING_UNSUPPORTED_REASONS = {
    **dict.fromkeys(["blip", "idefics", "mllama"], "its images enter by cross-attention, not as tokens"),
    "evolla": "its proteins enter by cross-attention, not as tokens",
    "git": "it puts the image's tokens in front of input_ids, which has no placeholders for them",
    **dict.fromkeys(["pi0", "pi05"], "its action expert does not see the tokens of input_ids"),
    "diffusion_gemma": "its decoder denoises a canvas, and does not see the tokens of input_ids",
}

# Arguments of `forward` that hold pixels or image features, and those that hold only metadata about them.
_CONTENT_ARGUMENT = r"pixel_values|image|video|visual|vision|patches"
_METADATA_ARGUMENT = r"grid|size|mask|position|_ids$|num_|pooling|vision_feature_|aspect_ratio|^use_"


@dataclasses.dataclass(frozen=True)
class Placeholders:
    """How the arguments of a call determine its image tokens."""

    # Each placeholder id with the arguments whose content replaces it. With no arguments it is always an image token.
    token_sources: tuple[tuple[int, tuple[str, ...]], ...] = ()
    # Alternative to ids: the argument that is 1 at image tokens.
    mask_argument: str = ""

    def compute_mask(self, arguments: dict[str, Any]) -> Tensor | None:
        """Return the call's boolean image mask ``[batch, tokens]``, or None if it has no ``input_ids``.

        A placeholder without content is embedded like any other token, so it counts as text. Models do generate them.
        """
        if self.mask_argument and isinstance(indicator := arguments.get(self.mask_argument), Tensor):
            return indicator == 1
        if not isinstance(ids := arguments.get("input_ids"), Tensor):
            return None
        mask = None
        for token, sources in self.token_sources:
            if not sources or any(_has_argument(arguments, source) for source in sources):
                mask = ids == token if mask is None else mask | (ids == token)
        return torch.zeros_like(ids, dtype=torch.bool) if mask is None else mask


def _has_argument(arguments: dict[str, Any], source: str) -> bool:
    """``source`` is an argument's name, or ``argument.key`` for an entry of a mapping."""
    name, _, key = source.partition(".")
    value = arguments.get(name)
    return value is not None and (not key or value.get(key) is not None)


def get_placeholders(module: nn.Module) -> Placeholders | None:
    """Return how the module's calls mark image tokens, or None if its config defines no placeholder."""
    if (config := getattr(module, "config", None)) is None:
        return None
    family = _get_family(config)
    if family in _MASK_ARGUMENTS:
        return Placeholders(mask_argument=_MASK_ARGUMENTS[family])
    image_ids = _get_token_ids(config, _FAMILY_IMAGE_ID_PATHS.get(family, _IMAGE_ID_PATHS))
    video_ids = _get_token_ids(config, _VIDEO_ID_PATHS)
    if not image_ids and not video_ids:
        return None
    parameters = inspect.signature(module.forward).parameters
    content = [n for n in parameters if re.search(_CONTENT_ARGUMENT, n) and not re.search(_METADATA_ARGUMENT, n)]
    if not content:  # the signature does not show whether a call has an image
        return Placeholders(tuple((token, ()) for token in sorted(image_ids | video_ids)))
    # The standard names count even where forward takes them as **kwargs. inputs_embeds may already hold the image.
    image_sources = {"pixel_values", "mm_encoder_outputs.image", "inputs_embeds"}
    video_sources = {"pixel_values_videos", "mm_encoder_outputs.video", "inputs_embeds"}
    for name in content:
        (video_sources if "video" in name else image_sources).add(name)
    if not video_ids or family in _UNUSED_VIDEO_ID:
        video_ids, image_sources = set(), image_sources | video_sources
    elif not any("video" in name for name in content):
        video_sources |= image_sources
    sources = dict.fromkeys(image_ids, image_sources)
    sources |= {token: video_sources | sources.get(token, set()) for token in video_ids}
    return Placeholders(tuple((token, tuple(sorted(sources[token]))) for token in sorted(sources)))


def _get_family(config: Any) -> str:
    return getattr(type(config), "model_type", "")


def _get_token_ids(config: Any, paths: tuple[str, ...]) -> set[int]:
    token_ids = set()
    for path in paths:
        value = config
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else getattr(value, key, None)
        if isinstance(value, int):
            token_ids.add(value)
    return token_ids


def get_routing_unsupported_reason(module: nn.Module) -> str:
    """Return why the module's tokens cannot be routed by modality, or ``""`` if they can."""
    config = getattr(module, "config", None)
    if getattr(config, "is_encoder_decoder", False):
        return "it is an encoder-decoder model, with more than one sequence of tokens"
    # A submodule shares the config but has no prefix. It can be adapted alone and be given an explicit mask.
    if not hasattr(module, "base_model_prefix"):
        return ""
    if reason := _ROUTING_UNSUPPORTED_REASONS.get(_get_family(config)):
        return reason
    # Remote code often defines its placeholder outside the config; its users pass the mask.
    if type(config).__module__.startswith("transformers.") and hasattr(config, "vision_config"):
        return "" if get_placeholders(module) else "its config names no image placeholder, such as image_token_id"
    return ""
