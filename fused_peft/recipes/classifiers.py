"""Loads a pretrained timm or transformers image model with a new classification head."""

import inspect
import itertools
import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn

from fused_peft.models.discovery import heads
from fused_peft.recipes.pixels import InputFormat
from fused_peft.recipes.settings import Settings


class ModelInterface(NamedTuple):
    input_format: InputFormat
    compute_logits: Callable[[nn.Module, Tensor], Tensor]  # [batch, 3, height, width] to [batch, classes]


def build_classifier(settings: Settings, classes: list[str], reset_head: bool) -> tuple[nn.Module, ModelInterface]:
    """Load `settings.model` in fp32, with a head for `classes`.

    Args:
        settings: Supplies `model`, `image_size` and `dropout`.
        classes: The class names, in logit order.
        reset_head: Make the logits zero. If False, a checkpoint's head with as many classes is kept.

    Returns:
        The model, and its input format and calling convention.

    Raises:
        ValueError: There are fewer than two classes, or the model does not load as an image classifier.
    """
    if len(classes) < 2:
        raise ValueError(f"a classifier needs at least two classes, got {classes}")
    try:
        timm_name = _resolve_timm_name(settings.model)
        model, interface = (
            _load_timm_model(timm_name, settings, classes) if timm_name else _load_transformers_model(settings, classes)
        )
        _validate_output_shape(model, interface, len(classes))
    except (RuntimeError, TypeError, AssertionError, ValueError, OSError) as error:
        size = f" for images of {settings.image_size} pixels" if settings.image_size else ""
        raise ValueError(f"cannot load {settings.model} as an image classifier{size}: {error!s:.300}") from error
    # Only the output layers: two consecutive zero layers would both get zero gradients.
    for parameter in nn.ModuleList(_find_output_layers(model, len(classes)) if reset_head else []).parameters():
        nn.init.zeros_(parameter)
    return model, interface


def _resolve_timm_name(name: str) -> str | None:
    """Return the name for `timm.create_model`, or None for a transformers model (its config has `model_type`)."""
    if Path(name).is_dir():
        source, config = "local-dir", Path(name, "config.json")
    elif "/" not in name or name.startswith(("hf-hub:", "hf_hub:", "local-dir:")):
        return name
    else:
        from huggingface_hub import hf_hub_download

        source, config = "hf-hub", Path(hf_hub_download(name, "config.json"))
    return None if "model_type" in json.loads(config.read_bytes()) else f"{source}:{name}"


def _load_timm_model(name: str, settings: Settings, classes: list[str]) -> tuple[nn.Module, ModelInterface]:
    import timm

    options = {"pretrained": True, "num_classes": len(classes)}
    try:
        model = timm.create_model(name, img_size=settings.image_size, **options)
    except TypeError:  # a model that accepts any input size has no img_size argument
        model = timm.create_model(name, **options)
    model.pretrained_cfg["label_names"] = classes
    if settings.dropout:
        _set_residual_dropout(model, settings.dropout)
    config = timm.data.resolve_model_data_config(model)
    size = (settings.image_size,) * 2 if settings.image_size else tuple(config["input_size"][1:])
    resampling = Image.Resampling[config["interpolation"].upper()]
    input_format = InputFormat(size, resampling, config["mean"], config["std"])
    return model, ModelInterface(input_format, lambda module, images: module(images))


def _set_residual_dropout(model: nn.Module, rate: float) -> None:
    """Set the dropout after each attention and MLP branch. Dropout inside the adapter would prevent folding."""
    candidates = [module for name, module in model.named_modules() if name.endswith(("proj_drop", "mlp.drop2"))]
    if not (dropouts := [module for module in candidates if isinstance(module, nn.Dropout)]):
        raise ValueError("it has no dropout on its residual branches; omit --dropout")
    for dropout in dropouts:
        dropout.p = rate


def _load_transformers_model(settings: Settings, classes: list[str]) -> tuple[nn.Module, ModelInterface]:
    from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageClassification

    config = AutoConfig.from_pretrained(settings.model)
    config.num_labels = len(classes)  # some configs store it separately from id2label
    config.id2label, config.label2id = dict(enumerate(classes)), {name: i for i, name in enumerate(classes)}
    if settings.dropout:
        if not hasattr(config, "hidden_dropout_prob"):
            raise ValueError("it has no dropout on its residual branches; omit --dropout")
        config.hidden_dropout_prob = settings.dropout
    model = AutoModelForImageClassification.from_pretrained(
        settings.model, config=config, dtype=torch.float32, ignore_mismatched_sizes=True
    )
    input_format = probe_input_format(
        processor := AutoImageProcessor.from_pretrained(settings.model), settings.image_size
    )
    arguments = inspect.signature(model.forward).parameters
    if "spatial_shapes" in arguments:
        return model, ModelInterface(input_format, partial(_call_on_patches, processor.patch_size))
    interpolates = settings.image_size and "interpolate_pos_encoding" in arguments
    options = {"interpolate_pos_encoding": True} if interpolates else {}
    return model, ModelInterface(input_format, lambda module, images: module(images, **options).logits)


def _call_on_patches(patch_size: int, model: nn.Module, images: Tensor) -> Tensor:
    """SigLIP 2's variable-resolution models take flattened patches and the shape of their grid."""
    grid = images.unfold(2, patch_size, patch_size).unfold(3, patch_size, patch_size).permute(0, 2, 3, 4, 5, 1)
    patches = grid.flatten(3).flatten(1, 2)
    shapes = torch.tensor([grid.shape[1:3]] * len(images)).to(images.device, non_blocking=True)
    return model(patches, patches.new_ones(patches.shape[:2], dtype=torch.int32), shapes).logits


def probe_input_format(processor: Any, size: int | None) -> InputFormat:
    """Processor configs have no common schema, so derive the format from the output for black, white and red."""
    solid_images = [Image.new("RGB", (64, 64), color) for color in ("black", "white", "red")]
    output = processor(solid_images, return_tensors="pt")
    pixels = output.get("pixel_values", torch.empty(0))
    if "spatial_shapes" in output:
        height, width = (output["spatial_shapes"][0] * processor.patch_size).tolist()
        black, white, red = pixels[:, 0, :3].double()
    elif pixels.ndim == 4 and pixels.shape[1] == 3:
        height, width = pixels.shape[2:]
        black, white, red = pixels[:, :, height // 2, width // 2].double()
    else:
        raise ValueError("its input is not a three-channel image")
    std = 1 / (white - black)
    return InputFormat(
        (size, size) if size else (height, width),
        Image.Resampling(processor.resample) if isinstance(processor.resample, int) else Image.Resampling.BICUBIC,
        tuple((-black * std).tolist()),
        tuple(std.tolist()),
        is_bgr=int((red - black).argmax()) == 2,
    )


@torch.no_grad()
def _validate_output_shape(model: nn.Module, interface: ModelInterface, class_count: int) -> None:
    logits = interface.compute_logits(model.eval(), torch.zeros(1, 3, *interface.input_format.size))
    if getattr(logits, "shape", None) != (1, class_count):
        raise ValueError("it has no head that outputs one logit per class")


def _find_output_layers(model: nn.Module, class_count: int) -> Sequence[nn.Module]:
    """Return the head's final layers with `class_count` outputs. A distilled model has two."""
    head = nn.ModuleList(map(model.get_submodule, heads.find_task_heads(model)))
    layers = [module for module in head.modules() if isinstance(module, nn.Linear | nn.Conv2d)]
    output_layers = list(itertools.takewhile(lambda layer: len(layer.weight) == class_count, reversed(layers)))
    # If class_count equals the feature count, the previous layer may be a hidden layer and not a second output.
    return output_layers[:1] if output_layers and output_layers[0].weight.shape[1] == class_count else output_layers
