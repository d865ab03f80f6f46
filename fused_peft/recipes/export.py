"""Stores a run's image preprocessing in an export, in the form that the model's own library reads."""

import copy
import dataclasses
import inspect
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fused_peft.compat.timm import is_timm_model
from fused_peft.recipes.settings import Settings


def store_preprocessing(model: Any, description: dict[str, Any], output_directory: Path) -> None:
    """Write a transformers model's processor, or set a timm model's ``pretrained_cfg``, as in the run's evaluation."""
    settings = Settings(**description["settings"])
    if is_timm_model(model):
        _set_timm_data_config(model, settings)
        return
    settings = dataclasses.replace(settings, model=model.name_or_path)
    if description["recipe"] == "classify":
        processor = _build_image_processor(settings)
    else:
        from fused_peft.recipes import vqa

        processor = vqa.load_processor(settings, model.config)
    for path in output_directory.glob("*processor_config.json"):  # the base model's could take precedence
        path.unlink()
    processor.save_pretrained(output_directory)


def _set_timm_data_config(model: Any, settings: Settings) -> None:
    import timm

    from fused_peft.recipes import pixels

    channels, *size = timm.data.resolve_model_data_config(model)["input_size"]
    size = [settings.image_size] * 2 if settings.image_size else size
    # timm resizes to floor(size / crop_pct). The added half pixel keeps that from rounding down.
    crop_pct = max(size) / (pixels.get_resized_edge(size) + 0.5) if settings.augment else 1.0
    model.pretrained_cfg |= {
        "input_size": (channels, *size),
        "test_input_size": (channels, *size),
        "crop_pct": crop_pct,
        "test_crop_pct": crop_pct,
        "crop_mode": "center" if settings.augment else "squash",
    }


def _build_image_processor(settings: Settings) -> Any:
    import transformers

    from fused_peft.recipes import classifiers, pixels

    base_processor = transformers.AutoImageProcessor.from_pretrained(settings.model)
    input_format = classifiers.probe_input_format(base_processor, settings.image_size)
    height, width = input_format.size
    if hasattr(base_processor, "max_num_patches"):  # SigLIP 2 takes rows of patches, which only its processor makes
        base_processor.max_num_patches = (height // base_processor.patch_size) * (width // base_processor.patch_size)
        return base_processor
    size = {"height": height, "width": width}
    options = {
        "size": {"shortest_edge": pixels.get_resized_edge(input_format.size)} if settings.augment else size,
        "do_center_crop": settings.augment,
        "crop_size": size,
        "resample": input_format.resampling,
    }
    if input_format.is_bgr:  # MobileViT's input, which is not normalized
        return transformers.MobileViTImageProcessor(**options)
    # Processor classes interpret their sizes differently. This one resizes and crops exactly as configured.
    return transformers.BitImageProcessor(**options, image_mean=input_format.mean, image_std=input_format.std)


@torch.no_grad()
def fix_position_embeddings(model: Any, description: dict[str, Any]) -> Any:
    """Return a merged model that takes the run's image size without ``interpolate_pos_encoding=True``.

    Raises:
        ValueError: If no such model reproduces the run's logits.
    """
    size = description["settings"].get("image_size")
    if not size or "interpolate_pos_encoding" not in inspect.signature(model.forward).parameters:
        return model
    image = torch.randn(1, 3, size, size, generator=torch.Generator().manual_seed(0))
    expected, tables = _run_with_interpolation(model, image)
    try:
        resized_model = _replace_position_embeddings(model, tables, size) if tables else model
        torch.testing.assert_close(resized_model(image).logits, expected, rtol=1e-3, atol=1e-3)
    except (AssertionError, KeyError, RuntimeError, ValueError) as error:
        raise ValueError(
            f"a {type(model).__name__} cannot store position embeddings for the run's image size, {size}; export "
            "without --merged, and call the model with interpolate_pos_encoding=True"
        ) from error
    return resized_model


def _replace_position_embeddings(model: Any, tables: dict[str, Tensor], image_size: int) -> Any:
    config, state = copy.deepcopy(model.config), model.state_dict()
    vision_config = getattr(config, "vision_config", config)
    vision_config.image_size = image_size if isinstance(vision_config.image_size, int) else [image_size] * 2
    state |= {name: table.reshape(*state[name].shape[:-2], *table.shape[-2:]) for name, table in tables.items()}
    return type(model).from_pretrained(None, config=config, state_dict=state)


def _run_with_interpolation(model: nn.Module, image: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the logits, and by parameter name the position embeddings that the call interpolated."""
    tables: dict[str, Tensor] = {}

    def record_table(module: Any, prefix: str) -> Any:
        name = "position_embedding.weight" if hasattr(module, "position_embedding") else "position_embeddings"
        interpolate = module.interpolate_pos_encoding
        return lambda *args, **options: tables.setdefault(f"{prefix}.{name}", interpolate(*args, **options))

    modules = {name: module for name, module in model.named_modules() if hasattr(module, "interpolate_pos_encoding")}
    try:
        for prefix, module in modules.items():
            vars(module)["interpolate_pos_encoding"] = record_table(module, prefix)
        return model(image, interpolate_pos_encoding=True).logits, tables
    finally:
        for module in modules.values():
            vars(module).pop("interpolate_pos_encoding", None)
