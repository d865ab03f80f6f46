"""Whether ORFLEX routes each of transformers' image-text families, for ``benchmarks.model_coverage``.

A family's language model is made small, and its image encoder is replaced by given features. The model itself then
shows where its image tokens are: features of NaN reach its first block at those positions and no others. The
prompt holds every special token that the config names, so a wrong or a missing id is noticed.
"""

import copy
import functools
import inspect
import re
import types
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto import modeling_auto

import fused_peft as fp
from fused_peft import verify
from fused_peft.compat import module_names
from fused_peft.compat.image_text_families import get_placeholders
from fused_peft.layers import mask_scope
from fused_peft.models.discovery import towers
from fused_peft.models.state import named_tensors

_MULTIMODAL = modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
CLASSES = {
    **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    **{name: _MULTIMODAL[name] for name in ("phi4_multimodal", "qwen2_5_omni", "qwen3_omni_moe")},
}
CLASSES.pop("mistral4", None)  # listed there, but a text model

VOCAB_SIZE, FIRST_SPECIAL_TOKEN_ID, LAYER_COUNT = 256, 100, 4
ADDED_IDS = 99, 98  # the placeholders of the families whose default config has none
_MAX_RANDOM_ELEMENTS = 2**17  # elements
_MAX_SIZES = {
    r"vocab_size(_per_layer_input)?": VOCAB_SIZE,
    r"\w*intermediate_size\w*|ffn_dim|block_ff_dim": 64,
    r"num_(attention|key_value)_heads": 2,
    r"num_(local_)?experts|n_routed_experts|moe_num_experts": 16,
}
_WIDTHS = "hidden_size", "out_hidden_size", "text_hidden_size", "word_embed_proj_dim", "adapter_out_dim"

_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [16, 24, 24]}
_MROPE = {"text_config": {"rope_parameters": _ROPE, "head_dim": 128}}
_THINKER = _MROPE | {"vision_start_token_id": 97}
_INDEXER = {
    f"indexer_{name}": size
    for name, size in [("n_heads", 1), ("kv_heads", 1), ("head_dim", 256), ("budget", 64), ("compress_ratio", 1)]
}
_VOCABULARY_MAP = {
    "vocabulary_map": {"<image>": 99, "<|extra_200|>": 98, "IMGIMGAZ": 97, "<|visual token 000000|>": 96}
}
_IMAGE_ID, _BOTH_IDS = {"image_token_id": 99}, {"image_token_id": 99, "video_token_id": 98}
# What the default configs omit or set wrongly.
CONFIG_OVERRIDES: dict[str, dict[str, Any]] = {
    "blip-2": {"image_token_index": 99},
    "instructblip": {"image_token_index": 99},
    "diffusion_gemma": {"text_config": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}},
    **dict.fromkeys(["chameleon", "emu3"], _VOCABULARY_MAP),
    **dict.fromkeys(["glm46v", "glm4v", "glmga", "hunyuan_vl"], _MROPE),
    **dict.fromkeys(["minicpm_ocr", "minicpmv4_6", "minicpmv4_7"], _BOTH_IDS),
    "apertus1p5": {"text_config": {"vocab_size": 266752}},
    "aya_vision": {"vision_config": {"num_attention_heads": 16}},
    "cohere_compass": {"text_config": {"rope_parameters": {"full_attention": _ROPE, "sliding_attention": _ROPE}}},
    "deepseek_ocr2": {"text_config": {"mlp_layer_types": ["dense"] + ["sparse"] * 31, "num_experts_per_tok": 2}},
    "glm4v_moe": {"text_config": {"head_dim": 128}},
    "granite4_vision": {"deepstack_layer_map": [], "downsample_rate": "1/2"},
    "instructblipvideo": {"video_token_index": 99},
    "nemotron_h_omni": _IMAGE_ID,
    "perception_lm": {
        "vision_config": {"architecture": "vit_pe_core_tiny_patch16_384", "model_args": {"embed_dim": 192}}
    },
    "qwen3_omni_moe": {"enable_audio_output": False, "thinker_config": _THINKER},
    "qwen3_omni_moe_thinker": _THINKER,
    "qwen2_5_omni": {"thinker_config": _THINKER},
    "qwen2_5_omni_thinker": _THINKER,
    "qwen4_exp": {"text_config": _INDEXER},
    "step3p7": {"text_config": {"sliding_window": 8}},
}


def _apply_overrides(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    nested = {
        key: _apply_overrides(config[key], overrides[key]) for key in overrides if isinstance(config.get(key), dict)
    }
    return config | copy.deepcopy(overrides) | nested


def _shrink_config(config: dict[str, Any], widths: dict[int, int], special: dict[str, int]) -> dict[str, Any]:
    """A config with a narrow language model and small token ids, which are recorded in ``special``."""
    small, is_text = dict(config), "vocab_size" in config
    for key, value in config.items():
        if isinstance(value, dict) and key.endswith("config"):
            small[key] = _shrink_config(value, widths, special)
        elif re.fullmatch("(eos|pad|bos)_token_id", key):
            small[key] = 0
        elif type(value) is not int:
            continue
        elif re.fullmatch(r"\w+_(id|token_index)", key) and value > 2:
            small[key] = special.setdefault(key.replace("_index", "_id"), FIRST_SPECIAL_TOKEN_ID + len(special))
        elif key in _WIDTHS and (is_text or key != "hidden_size"):
            small[key] = widths.get(value, value)
        elif is_text:
            small[key] = min([value, *(limit for name, limit in _MAX_SIZES.items() if re.fullmatch(name, key))])
    return small


def build_model(family: str) -> tuple[Any, dict[str, int]]:
    """The model, and its special tokens by name."""
    default, special = transformers.AutoConfig.for_model(family), dict[str, int]()
    options, text = default.to_dict(), default.get_text_config().to_dict()
    widths = {}
    if heads := text.get("num_attention_heads"):  # two heads of the usual width, which rotary embeddings depend on
        widths = {text["hidden_size"]: 2 * (text.get("head_dim") or text["hidden_size"] // heads)}
    options = _apply_overrides(_shrink_config(options, widths, special), CONFIG_OVERRIDES.get(family, {}))
    with torch.device("meta"):
        model = getattr(transformers, CLASSES[family])(type(default).from_dict(options))
    model.set_experts_implementation("eager")
    for module in model.modules():
        if isinstance(blocks := module._modules.get("layers"), nn.ModuleList):
            del blocks[LAYER_COUNT:]
    tower_names = towers.find_towers(model)
    for path, module in model.named_modules():
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            # Of a tower at most an embedding or a projection runs, so its largest tensors can be stubs.
            is_full_size = tensor.numel() <= 8 * _MAX_RANDOM_ELEMENTS or not module_names.find_enclosing(
                path, tower_names
            )
            value = _make_random_tensor(tensor if is_full_size else tensor.new_empty([1] * tensor.dim()))
            setattr(module, name, nn.Parameter(value, False) if name in module._parameters else value)
    return model.eval(), special


def _make_random_tensor(tensor: Tensor) -> Tensor:
    """Random values. A large tensor repeats one row."""
    if not tensor.is_floating_point():
        return torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
    if tensor.dim() < 2:
        return torch.rand(tensor.shape) + 0.1
    shape = tensor.shape if tensor.numel() <= _MAX_RANDOM_ELEMENTS else tensor.shape[-1:]
    return (torch.randn(shape) / tensor.shape[-1] ** 0.5).expand(tensor.shape)


class _EncoderOutput(types.SimpleNamespace):
    """An image encoder's output. The fields that only some families have are None."""

    def to_tuple(self) -> tuple[()]:
        return ()

    def __getattr__(self, name: str) -> None:
        return None


class _FirstBlockRecorder:
    """Records the input of the language model's first block, and the masks that its layers get."""

    def __init__(self, model: nn.Module) -> None:
        self.masks: list[Any] = []
        stack = re.split(r"\.\d+\.", next(iter(named_tensors.get_adapter_layers(model))))[0]
        model.get_submodule(f"{stack}.0").register_forward_pre_hook(self._record, with_kwargs=True)

    def _record(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.input = args[0] if args else kwargs["hidden_states"]
        self.masks.append(mask_scope.get_current_mask())

    def is_mask_at_nan_positions(self) -> bool:
        filled, mask = self.input.isnan().any(-1), self.masks[-1]
        # Some families carry several streams of each token, before the batch or after the position.
        filled = filled if filled.dim() == 2 else filled.any(-1 if filled.shape[:2] == mask.shape else 0)
        return bool(filled.any()) and torch.equal(filled, mask)


def _build_inputs(model: Any, special: dict[str, int]) -> dict[str, dict[str, Any]]:
    """The arguments of a call with an image, and of one with a video if the family takes videos."""
    tokens = [*ADDED_IDS, *(token for name, token in special.items() if not re.search("start|end", name))]
    words = [3, *(token for token in tokens for _ in range(2)), 4, 5]
    parameters, calls = inspect.signature(model.forward).parameters, {}
    for name in parameters:
        if re.fullmatch(r"(image_)?pixel_values(_images|_videos)?|(image|flattened)_patches", name):
            modality = "video" if "video" in name or model.config.model_type == "instructblipvideo" else "image"
            start, end = (special.get(f"{modality}_{edge}_token_id", 6) for edge in ("start", "end"))
            ids, pixels = torch.tensor([[start, *words, end]]), torch.ones(1, 3, 4, 4)
            extra_inputs = {"high_res_pixel_values": pixels, "qformer_input_ids": ids}
            extra_inputs["image_embeds_position_mask"] = (ids == ADDED_IDS[0]).long()
            if model.config.model_type == "molmo3":
                extra_inputs["mm_token_type_ids"] = torch.zeros_like(ids)
            calls[modality] = {"input_ids": ids, name: pixels} | {
                k: v for k, v in extra_inputs.items() if k in parameters
            }
    return calls


def _compute_logits(model: Any, inputs: dict[str, Any], modality: str, value: float) -> Tensor:
    """Replace the encoder by one that returns a feature filled with ``value`` for each image token, and run."""
    placeholders = get_placeholders(model)
    assert placeholders is not None
    count = int(placeholders.compute_mask(inputs).sum())  # type: ignore[union-attr]
    features = torch.full((count, model.get_input_embeddings().embedding_dim), value)
    if model.config.model_type == "phi4_multimodal":
        _replace_phi4_encoder(model, inputs, features)
    errors = []
    # Families differ in whether they take the features one image at a time.
    for pooled in ((features,), features[None], features):
        deepstack = [(0, pooled)] if model.config.model_type == "granite4_vision" else []  # its only way in
        output = _EncoderOutput(pooler_output=pooled, last_hidden_state=pooled, deepstack_features=deepstack)
        for module in model.modules():
            if encode := getattr(module, f"get_{modality}_features", None):
                # generate reads the signature to see which arguments are the encoder's.
                setattr(module, encode.__name__, functools.wraps(encode)(lambda *a, output=output, **k: output))
        try:
            return model(**inputs, use_cache=False).logits
        except (TypeError, AttributeError, IndexError, RuntimeError) as error:
            errors.append(error)
    raise ExceptionGroup("the model takes the features in no usual form", errors)


def _replace_phi4_encoder(model: Any, inputs: dict[str, Any], features: Tensor) -> None:
    """Phi-4's encoder also inserts the features into the sequence, so only its last projection is replaced."""
    encoder = model.model.embed_tokens_extend.image_embed
    side, size = 2, encoder.config.vision_config.crop_size
    encoder.get_img_features = lambda pixels, **kwargs: torch.ones(len(pixels), side**2, encoder.image_dim_out)
    encoder.img_projection_down.forward = lambda x: features[None]
    inputs["image_pixel_values"] = inputs["image_attention_mask"] = torch.ones(1, 2, 4, 4)
    inputs["image_sizes"] = torch.full((1, 2), size)


def _check_generate_masks(model: Any, inputs: dict[str, Any], recorder: _FirstBlockRecorder) -> bool:
    prompt, recorder.masks = recorder.masks[-1], []
    attention_mask = torch.ones_like(inputs["input_ids"])
    model.generate(**inputs, attention_mask=attention_mask, max_new_tokens=2, min_new_tokens=2, do_sample=False)
    return torch.equal(recorder.masks[0], prompt) and not recorder.masks[1][:, -1].any()


def check_family(family: str) -> dict[str, Any]:
    """``status`` is "works", "works without its experts", "refused" or "wrong"."""
    model, special = build_model(family)
    config, status = functools.partial(fp.ORFLEXConfig, rank=2, basis_scale=2), "works"
    try:
        fp.adapt(model, config())
    except ValueError as error:
        if "experts" not in str(error):
            return {"status": "refused", "reason": str(error)}
        status, others = "works without its experts", parse_advised_exclusions(error)
        fp.adapt(model, config(exclude_modules=others) if others else config(target_modules=["o"]))
    verify.randomize_adapters(model)
    model = getattr(model, "thinker", model)
    layers, recorder, calls = (
        named_tensors.get_adapter_layers(model),
        _FirstBlockRecorder(model),
        _build_inputs(model, special),
    )
    failures = {}
    for modality, inputs in calls.items():
        with torch.no_grad():
            _compute_logits(model, inputs, modality, torch.nan)
        failures[f"the mask is not where the {modality}'s features are"] = not recorder.is_mask_at_nan_positions()
    modality, inputs = next(iter(calls.items()))
    logits = _compute_logits(model, inputs, modality, 0.5)
    logits.backward(torch.randn_like(logits))
    gradients: list[Any] = [layer.up.grad for layer in layers.values()]
    failures["a branch gets no gradient"] = any(grad is None or not grad.flatten(1).any(1).all() for grad in gradients)

    checked = list(calls)
    if family not in ("blip-2", "molmo3"):  # their generate needs more of the encoder than its features
        checked.append("generate")
        failures["generate takes other tokens for the image's"] = not _check_generate_masks(model, inputs, recorder)
    reason = "; ".join(message for message, failed in failures.items() if failed)
    return {
        "status": "wrong" if reason else status,
        "reason": reason,
        "checked": " ".join(checked),
        "adapted": list(layers),
    }


def parse_advised_exclusions(error: ValueError) -> list[str]:
    """The ``exclude_modules`` that a refusal advises; empty if it advises none."""
    return re.findall(r"'(.*?)'", str(error).partition("exclude_modules=")[2])
