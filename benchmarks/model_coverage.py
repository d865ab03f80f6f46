"""Which model families ``adapt`` supports: ``python -m benchmarks.model_coverage``.

Every model is a small, randomly initialised member of its family. It works with ``SRSAConfig()`` if its output is
unchanged by a newly initialised adapter, every adapter parameter gets a gradient, and the output is the same after
``merge``. ``image_text_coverage.py`` says when an image-text family works with ``ORFLEXConfig()``.
"""

import argparse
import collections
import functools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import timm
import torch
import torchvision
import transformers
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers.models.auto import modeling_auto

import fused_peft as fp
from benchmarks import image_text_coverage
from fused_peft import verify
from fused_peft.compat import module_names
from fused_peft.models.discovery import projections
from fused_peft.models.state import named_tensors

RESULTS_PATH = Path(__file__).parent / "results" / "model_coverage.json"
TOLERANCE = 1e-4  # relative to the largest output, in fp32

Case = tuple[nn.Module, dict[str, Any]]

# A member of each timm family with self-attention, and more where members differ in layout. ":n" sets the depth.
TIMM_MODELS = """
beit_base_patch16_224:1 botnet26t_256 resnet50_clip cait_xxs24_224:2 coat_lite_tiny convit_tiny cpubone_b0_bfrobust
crossvit_tiny_240 csatv2 davit_tiny deepseek_vit_412m:1 deit_tiny_distilled_patch16_224:2 edgenext_xx_small
efficientformer_l1 efficientformerv2_s0 efficientvit_b0 efficientvit_m0 emo2_1m eva02_tiny_patch14_224:2
eva02_base_patch14_224:1 vit_pe_core_tiny_patch16_384:1 fastvit_sa12 gcvit_xxtiny gemma4_vit_167m:1 hiera_tiny_224
hieradet_small iformer_s levit_128s lowformer_b0 maxvit_pico_rw_256 coatnet_pico_rw_224 caformer_s18
mobilenetv4_hybrid_medium mobilevit_xxs mobilevitv2_050 mvitv2_tiny naflexvit_base_patch16_gap:1 nest_tiny
nextvit_small pit_ti_224 pvt_v2_b0 qwen3_vit_306m:1 shvit_s1 swiftformer_xs swin_tiny_patch4_window7_224
swinv2_tiny_window8_256 swinv2_cr_tiny_224 tiny_vit_5m_224 tinynext_t tnt_s_patch16_224:2 twins_svt_small
visformer_tiny vit_tiny_patch16_224:2 vit_base_patch16_siglip_224:1 vit_base_patch16_xp_224:1
vit_tiny_r_s16_p8_224:2 vit_relpos_small_patch16_224:2 samvit_base_patch16_224:1 volo_d1_224 xcit_nano_12_p16_224:2
"""
TORCHVISION_MODELS = "vit_b_32 swin_t swin_v2_t maxvit_t"
TEXT_MODELS = """
llama mistral qwen2 qwen3 gemma2 phi phi3 gpt_neox falcon bloom opt mpt gptj codegen gpt2 deepseek_v3
bert roberta distilbert albert deberta deberta-v2 modernbert mpnet t5 bart
"""
CLASSIFIERS = modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
# transformers lists these among its image models, but they are language models with a vision tower.
TEXT_INPUT_MODELS = {"llama4", "mllama", "shieldgemma2"}
SMALL_CONFIG = {
    **dict.fromkeys(["hidden_size", "d_model"], 64),
    **dict.fromkeys(["intermediate_size", "d_ff", "encoder_ffn_dim", "decoder_ffn_dim", "ffn_dim"], 96),
    **dict.fromkeys(["num_hidden_layers", "num_decoder_layers", "encoder_layers", "decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "decoder_attention_heads"], 4),
    "head_dim": 16,
    "rotary_dim": 8,
    "word_embed_proj_dim": 64,
    "pooler_hidden_size": 64,
}


def build_timm_case(member: str, **options: Any) -> Case:
    name, _, depth = member.partition(":")
    model = timm.create_model(name, **options, **{"depth": int(depth)} if depth else {})
    shape = (3, options["img_size"], options["img_size"]) if "img_size" in options else None
    return model, {"": torch.randn(1, *shape or model.pretrained_cfg["input_size"])}


def build_torchvision_case(name: str) -> Case:
    return torchvision.models.get_model(name), {"": torch.randn(1, 3, 224, 224)}


def _get_small_config_options(config: Any) -> dict[str, Any]:
    """Arguments that make a config small. Hierarchical models keep their widths, which depend on each other."""
    if isinstance(getattr(config, "depths", None), list | tuple):
        return {"depths": [min(depth, 2) for depth in config.depths]}
    settable = {name: config.attribute_map.get(name, name) for name in SMALL_CONFIG}
    small: dict[str, Any] = {
        key: SMALL_CONFIG[name] for name, key in settable.items() if isinstance(vars(config).get(key), int)
    }
    if config.model_type == "mobilevitv2":  # with the usual range its output underflows
        small["initializer_range"] = 0.1
    if config.model_type == "deepseek_v3":
        small.pop("head_dim", None)
    return small | {
        name: _get_small_config_options(getattr(config, name))
        for name in ("vision_config", "text_config")
        if name in vars(config)
    }


def build_vision_case(model_type: str) -> Case:
    config = transformers.AutoConfig.for_model(model_type)
    config = transformers.AutoConfig.for_model(model_type, **_get_small_config_options(config))
    names = CLASSIFIERS.get(model_type) or modeling_auto.MODEL_FOR_IMAGE_MAPPING_NAMES[model_type]
    model = getattr(transformers, names if isinstance(names, str) else names[0])(config)
    vision = getattr(config, "vision_config", config)
    size = getattr(vision, "image_size", None) or 224
    frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
    shape = [*frames, getattr(vision, "num_channels", 3), *(size if isinstance(size, list | tuple) else [size] * 2)]
    if model_type == "imagegpt":  # takes color ids
        return model, {"input_ids": torch.randint(100, (1, 16))}
    if model_type == "perceiver":  # its config describes a video
        return model, {"inputs": torch.randn(1, *shape[1:])}
    if model_type == "siglip2":  # takes patches
        grid = {"pixel_attention_mask": torch.ones(1, 4), "spatial_shapes": torch.tensor([[2, 2]])}
        return model, {"pixel_values": torch.randn(1, 4, 3 * vision.patch_size**2), **grid}
    return model, {model.main_input_name: torch.randn(1, *shape)}


def build_text_case(model_type: str, **options: Any) -> Case:
    small = _get_small_config_options(transformers.AutoConfig.for_model(model_type)) | {
        "vocab_size": 100,
        "pad_token_id": 0,
    }
    config = transformers.AutoConfig.for_model(model_type, **small | options)
    ids = torch.randint(3, 100, (2, 7))
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if config.is_encoder_decoder else {})
    return transformers.AutoModel.from_config(config), inputs


def iter_checks() -> Iterator[tuple[str, str, str, Callable[[], dict[str, Any]]]]:
    """Library, family, member and its check."""
    for library, family, member, build in _iter_cases():
        yield library, family, member, lambda build=build: check_model(*build())  # type: ignore[misc]
    for name in sorted(image_text_coverage.CLASSES):
        yield "transformers image-text", name, name, functools.partial(image_text_coverage.check_family, name)


def _iter_cases() -> Iterator[tuple[str, str, str, Callable[[], Case]]]:
    for member in TIMM_MODELS.split():
        family = timm.models.model_entrypoint(member.partition(":")[0]).__module__.rpartition(".")[2]
        yield "timm", family, member, functools.partial(build_timm_case, member)
    for name in TORCHVISION_MODELS.split():
        yield "torchvision", name, name, functools.partial(build_torchvision_case, name)
    vision = {*CLASSIFIERS, *modeling_auto.MODEL_FOR_IMAGE_MAPPING_NAMES} - TEXT_INPUT_MODELS
    for name in sorted(filter(_has_attention, vision)):
        yield "transformers vision", name, name, functools.partial(build_vision_case, name)
    for name in TEXT_MODELS.split():
        yield "transformers text", name, name, functools.partial(build_text_case, name)


def _has_attention(model_type: str) -> bool:
    directory = transformers.models.auto.configuration_auto.model_type_to_module_name(model_type)
    files = (Path(transformers.__file__).parent / "models" / directory).glob("modeling_*.py")
    return any(re.search(r"^class \w*Attention\b", file.read_text(), re.MULTILINE) for file in files)


def _compute_output(model: nn.Module, inputs: dict[str, Any]) -> Tensor:
    torch.manual_seed(0)  # masked autoencoders draw their mask
    output = model(inputs[""]) if "" in inputs else model(**inputs)
    return torch.cat([t.flatten() for t in tree_leaves(output) if isinstance(t, Tensor) and t.is_floating_point()])


def _has_nonzero_gradient(tensor: Tensor) -> bool:
    return tensor.grad is not None and bool(tensor.grad.any())


def _compute_relative_error(output: Tensor, expected: Tensor) -> float:
    return ((output - expected).abs().max() / expected.abs().max()).item()


@torch.no_grad()
def _reinitialize_small_parameters(model: nn.Module) -> None:
    """Layer scales and last layers often start at or near zero, which would hide the attention blocks."""
    for name, tensor in model.named_parameters():
        if tensor.numel() and tensor.abs().max() < 1e-3 and not name.endswith("bias"):
            tensor.normal_(0, 0.5 if tensor.numel() == max(tensor.shape, default=1) else 0.02)


def check_model(model: nn.Module, inputs: dict[str, Any]) -> dict[str, Any]:
    """Adapt, train and merge the model. ``status`` is "works", "cannot merge", "refused" or "wrong".

    It is "works with exclusions" where ``adapt`` refuses some projections, which are then excluded as it advises.
    """
    _reinitialize_small_parameters(model.eval())
    base = _compute_output(model, inputs)
    base.backward(torch.randn_like(base))
    model.train().eval()  # drops LeViT's cached attention biases, whose graph has been freed
    excluded = []
    try:
        fp.adapt(model, fp.SRSAConfig())
    except ValueError as error:
        if not (excluded := image_text_coverage.parse_advised_exclusions(error)):
            return {"status": "refused", "reason": str(error)}
        fp.adapt(model, fp.SRSAConfig(exclude_modules=excluded))
    layers, summary = named_tensors.get_adapter_layers(model), fp.summary(model)
    with torch.no_grad():
        initial = _compute_output(model, inputs)
    verify.randomize_adapters(model, gain=0.3)
    trained = _compute_output(model, inputs)
    trained.backward(torch.randn_like(trained))
    # Some layers have no gradient in the base model either, such as a pooler that the classifier ignores.
    unused = [name for name, layer in layers.items() if not _has_nonzero_gradient(layer.base_weight)]
    without_gradient = [
        name
        for name in layers
        if name not in unused and not all(map(_has_nonzero_gradient, layers[name].get_adapter_parameters().values()))
    ]
    merge_reason = max(layer.get_merge_unsupported_reason() for layer in layers.values())
    with torch.no_grad():
        merged = trained if merge_reason else _compute_output(fp.merge(model), inputs)
    failures = {
        "a newly initialised adapter changes the output": not _compute_relative_error(initial, base) <= TOLERANCE,
        "a trained adapter does not change the output": not _compute_relative_error(trained, base) > TOLERANCE,
        f"no gradient reaches {_format_name_suffixes(without_gradient)}": without_gradient,
        "merging changes the output": not _compute_relative_error(merged, trained) <= TOLERANCE,
    }
    reason = "; ".join(message for message, failed in failures.items() if failed)
    success = "works with exclusions" if excluded else "works"
    result = {
        "status": "wrong" if reason else "cannot merge" if merge_reason else success,
        "reason": reason or merge_reason,
        "adapted": _format_name_suffixes(list(layers)),
        "adapter_parameters": summary.adapter_parameters,
        "no_gradient_in_the_base_model": _format_name_suffixes(unused),
        "head": summary.also_trained,
        "other_layers_in_attention": _format_name_suffixes(_find_unadapted_attention_layers(model, set(layers))),
        "excluded": excluded,
    }
    return {key: value for key, value in result.items() if value}


def _find_unadapted_attention_layers(model: nn.Module, adapted: set[str]) -> list[str]:
    """Linear layers with no role inside a module whose class is named for attention."""
    blocks = [name for name, module in model.named_modules() if re.search(r"(Attention|Attn)$", type(module).__name__)]
    unknown = (target.name for target in projections.find_projections(model) if not target.roles)
    return [name for name in unknown if name not in adapted and module_names.find_enclosing(name, blocks)]


def _format_name_suffixes(names: list[str]) -> str:
    return " ".join(dict.fromkeys(re.split(r"\d+\.(?=\D)", name)[-1] for name in names))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for 'library/member'")
    parser.add_argument("--output", type=Path, default=RESULTS_PATH, help="rows that are not run again are kept")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    rows = json.loads(arguments.output.read_text())["models"] if arguments.output.exists() else {}
    for library, family, member, run in iter_checks():
        if not re.search(arguments.only, key := f"{library}/{member}"):
            continue
        torch.manual_seed(0)
        try:
            result = run()
        except Exception as error:
            result = {"status": "not run", "reason": f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"}
        if isinstance(result.get("adapted"), list):
            result["adapted"] = _format_name_suffixes(result["adapted"])
        rows[key] = {"family": family} | {name: value for name, value in result.items() if value}
        print(key, *(f"{name}={value}" for name, value in result.items()), flush=True)
        counts = collections.defaultdict[str, collections.Counter[str]](collections.Counter)
        for name, row in rows.items():
            counts[name.partition("/")[0]][row["status"]] += 1
        versions = {module.__name__: module.__version__ for module in (torch, timm, torchvision, transformers)}
        report = {"versions": versions, "counts": counts, "models": dict(sorted(rows.items()))}
        arguments.output.write_text(json.dumps(report, indent=1, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    main()
