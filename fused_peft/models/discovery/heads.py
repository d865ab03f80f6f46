"""Finds a model's heads: the modules that map the backbone's features to an output."""

import inspect
from typing import Any, NamedTuple

from torch import nn

from fused_peft.compat import diffusers, module_names, timm, transformers
from fused_peft.compat.library_models import find_library_models
from fused_peft.layers import base_layers
from fused_peft.models.discovery.projections import ATTENTION_ROLES, CONVOLUTIONS, find_projections


class Heads(NamedTuple):
    task: list[str]  # trained by default
    others: list[str]  # frozen by default, such as a language-model head


def find_task_heads(model: nn.Module) -> list[str]:
    """Return the names of the heads that are trained by default."""
    return find_heads(model).task


def find_output_heads(model: nn.Module) -> list[str]:
    """Return the names of all heads, including those of language models and of nested library models."""
    heads = find_heads(model)
    names = heads.task + heads.others
    for name, module in module_names.get_named_modules(model).items():
        if name and module._modules and (nested := _find_library_heads(module)):
            names += [module_names.join_names(name, head) for head in nested.task + nested.others]
    return list(dict.fromkeys(names))


def find_heads(model: nn.Module, outermost: bool = True) -> Heads:
    """Return the model's own heads or, if it has none, those of the models that it wraps."""
    if (heads := _find_library_heads(model)) is not None:
        return heads
    if any(heads := _find_heads_by_structure(model, outermost)):
        return heads
    children = _get_children_with_matrices(model)
    for name, child in children.items():
        if len(children) == 1 or find_library_models(child):
            for names, nested in zip(heads, find_heads(child, outermost=False), strict=True):
                names.extend(module_names.join_names(name, head) for head in nested)
    return heads


def _find_library_heads(model: nn.Module) -> Heads | None:
    if timm.is_timm_model(model):
        return _find_timm_heads(model)
    if diffusers.is_diffusers_model(model):
        return Heads([], [])  # its output layer is pretrained for the task that is being fine-tuned
    return _find_transformers_heads(model) if transformers.is_transformers_model(model) else None


def _find_timm_heads(model: Any) -> Heads:
    declared = model.get_classifier() if hasattr(model, "get_classifier") else ()
    declared = declared if isinstance(declared, tuple | list) else (declared,)
    class_count = getattr(model, "num_classes", None)
    names = [
        name
        for name, module in module_names.get_named_modules(model).items()
        # An auxiliary classifier, such as VOLO's, is not declared.
        if module in declared
        or ("." not in name and isinstance(module, nn.Linear) and module.out_features == class_count)
        if any(True for _ in module.parameters())
    ]
    return Heads(names if class_count else [], [])


def _find_transformers_heads(model: Any) -> Heads | None:
    """A task model has its heads as siblings of its backbone. None defers to `_find_heads_by_structure`."""
    children, modules = _get_children_with_matrices(model), module_names.get_named_modules(model)
    has_backbone = any(map(find_library_models, children.values()))
    siblings = [
        name for name, child in children.items() if has_backbone and not (_is_backbone(child) or _has_embedding(child))
    ]
    lm_head = model.get_output_embeddings() if _has_embedding(model) else None
    if lm_head is not None or model.can_generate():
        return Heads([], siblings + [name for name, module in modules.items() if module is lm_head])
    # In a model that takes no labels, the backbone's siblings are pretrained, like CLIP's projections.
    supervised = {"labels", "start_positions", "class_labels"} & set(inspect.signature(model.forward).parameters)
    if not supervised and type(model).__module__.startswith("transformers.models."):
        return Heads([], [])
    if siblings:
        return Heads(siblings, [])
    # Perceiver's classifier is inside its backbone.
    class_count = getattr(model.config, "num_labels", None)
    nested = [name for name, module in modules.items() if getattr(module, "out_features", 0) == class_count]
    return Heads(nested, []) if has_backbone else None


def _find_heads_by_structure(model: nn.Module, outermost: bool) -> Heads:
    children = _get_children_with_matrices(model)
    order, backbones = list(children), [name for name, child in children.items() if _is_backbone(child)]
    others = [name for name in order if name not in backbones and not _has_embedding(children[name])]
    attention_children = _find_attention_children(model) if others else set()
    if not (candidates := [name for name in others if name not in attention_children]):
        return Heads([], [])
    # A head with the shape of the largest embedding is a language-model head.
    shapes = [(part.num_embeddings, part.embedding_dim) for part in model.modules() if isinstance(part, nn.Embedding)]
    lm_heads = [name for name in candidates if shapes and _list_widths(children[name])[-1:] == [max(shapes)[::-1]]]
    has_lm_head = bool(lm_heads) or any(find_heads(children[name], outermost=False).others for name in backbones)

    def is_head(name: str) -> bool:
        after_backbone = bool(backbones) and order.index(name) > order.index(backbones[-1])
        if isinstance(model, nn.Sequential):
            is_last_linear = outermost and children[name] is model[-1] and isinstance(model[-1], nn.Linear)
            return after_backbone or is_last_linear or (name == order[-1] and _is_output_unused(name, children))
        if _is_output_unused(name, children):
            return True
        if has_lm_head:  # the other siblings of a language model compute its inputs
            return False
        # A library model has its own stem, so all its siblings are new. A stack of blocks may have its stem anywhere.
        backbone_widths = {width for backbone in backbones for _, width in _list_widths(children[backbone])}
        reads_backbone = after_backbone and all(w in backbone_widths for w, _ in _list_widths(children[name])[:1])
        return reads_backbone or any(find_library_models(children[backbone]) for backbone in backbones)

    return Heads([name for name in candidates if name not in lm_heads and is_head(name)], lm_heads)


def _get_children_with_matrices(model: nn.Module) -> dict[str, nn.Module]:
    children = {name: module_names.unwrap_model(child) for name, child in model.named_children()}
    return {name: child for name, child in children.items() if any(map(_is_matrix, child.parameters()))}


def _is_backbone(module: nn.Module) -> bool:
    """Return whether it contains a library model, or a stack of blocks: items with several layers and a norm."""
    stacks = (part for part in module.modules() if isinstance(part, nn.ModuleList | nn.Sequential))
    if find_library_models(module) or any(map(diffusers.is_diffusers_model, module.modules())):
        return True
    return any(_count_matrices(item) > 1 and any(map(_is_norm, item.modules())) for stack in stacks for item in stack)


def _count_matrices(module: nn.Module) -> int:
    return sum(map(_is_matrix, module.parameters()))


def _is_matrix(parameter: nn.Parameter) -> bool:
    return not nn.parameter.is_lazy(parameter) and parameter.dim() > 1


def _is_norm(module: nn.Module) -> bool:
    return not module._modules and not _count_matrices(module) and any(True for _ in module.parameters())


def _has_embedding(module: nn.Module) -> bool:
    return any(isinstance(part, nn.Embedding) for part in module.modules())


def _list_widths(module: nn.Module) -> list[tuple[int, int]]:
    """Return ``(in_features, out_features)`` of each linear layer and convolution in the module."""
    widths = (
        (part.in_channels, part.out_channels)
        if isinstance(part, CONVOLUTIONS)
        else base_layers.get_feature_counts(part)
        for part in module.modules()
    )
    return list(filter(None, widths))


def _find_attention_children(model: nn.Module) -> set[str]:
    """Return the children that are or contain a projection of an attention block."""
    names = [target.name for target in find_projections(model) if set(target.roles) & set(ATTENTION_ROLES)]
    names += [name or "out_proj" for name, module in model.named_modules() if isinstance(module, nn.MultiheadAttention)]
    return {name.partition(".")[0] for name in names}


def _is_output_unused(name: str, children: dict[str, nn.Module]) -> bool:
    """Return whether no layer takes the child's output width, and the child either reduces the width or is the last."""
    if len(children) < 2 or not (own_widths := _list_widths(children[name])):
        return False
    order, (in_features, out_features) = list(children), own_widths[-1]
    if any(out_features == width for child in children.values() for width, _ in _list_widths(child)):
        return False
    later_widths = [width for other in order[order.index(name) + 1 :] for width, _ in _list_widths(children[other])]
    has_convolution = any(isinstance(part, CONVOLUTIONS) for part in children[name].modules())
    is_flattened = has_convolution and any(width % out_features == 0 for width in later_widths)
    return not is_flattened and (out_features < in_features or name == order[-1])
