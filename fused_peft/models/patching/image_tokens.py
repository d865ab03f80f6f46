"""Determines the image mask of each call of an adapted model, from the call's arguments or from `image_mask`."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fused_peft.compat import module_names
from fused_peft.compat.image_text_families import Placeholders, get_placeholders
from fused_peft.layers import mask_scope
from fused_peft.layers.mask_scope import MaskScope
from fused_peft.models.patching import class_swap
from fused_peft.models.patching.call_scope import CallScopeMixin, GenerateScopeMixin
from fused_peft.models.patching.module_patch import get_patch, patch_module

# Runs a module's call or its ``generate``, given ``args`` and ``kwargs``.
Runner = Callable[[tuple[Any, ...], dict[str, Any]], Any]


@dataclasses.dataclass(eq=False)
class MaskReader:
    """Computes the image mask from the arguments of one module's calls."""

    placeholders: Placeholders | None
    # The names of the positional parameters. None if the module has no ``generate`` from transformers.
    forward_parameters: tuple[str, ...]
    generate_parameters: tuple[str, ...] | None
    # The readers of the module's ancestors.
    ancestors: tuple["MaskReader", ...]

    def _get_outer_scope(self) -> MaskScope | None:
        """Return the open scope, unless it belongs to an unrelated call, such as one whose hook calls this module."""
        outer = mask_scope.get_current_scope()
        if outer is None or outer.is_explicit or (outer.is_prompt and outer.reader is self):
            return outer
        for reader in self.ancestors:
            if outer.reader is reader:
                return outer
        return None

    def run_call(self, run: Runner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outer = self._get_outer_scope()
        if outer is not None and outer.is_call and outer.mask is not None:  # an ancestor has computed the mask
            return outer.run_descendant(self, run, args, kwargs)
        mask = self._compute_mask(dict(zip(self.forward_parameters, args, strict=False)) | kwargs, outer)
        scope = MaskScope(mask, is_explicit=outer is not None and outer.is_explicit, reader=self, is_call=True)
        output = scope.run(run, args, kwargs)
        scope.prepare_backward(output)
        return output

    def run_generate(self, run: Runner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.generate_parameters is None:
            return run(args, kwargs)
        arguments = dict(zip(self.generate_parameters, args, strict=False)) | kwargs
        if arguments.get("input_ids") is None:
            arguments["input_ids"] = arguments.get("inputs")
        outer, prompt = self._get_outer_scope(), _get_sequence(arguments)
        if prompt is None or (outer and outer.is_prompt) or (mask := self._compute_mask(arguments, outer)) is None:
            return run(args, kwargs)
        is_explicit = outer is not None and outer.is_explicit
        if mask.shape != prompt.shape[:2]:
            source = "image_mask" if is_explicit else "input_ids, which gives the image mask,"
            raise ValueError(f"{source} has shape {tuple(mask.shape)}, but the prompt's is {tuple(prompt.shape[:2])}")
        if _get_kv_cache(arguments) is not None and (attention_mask := arguments.get("attention_mask")) is not None:
            # The prompt continues the tokens in the KV cache.
            mask = nn.functional.pad(mask, (attention_mask.shape[-1] - mask.shape[1], 0))
        return MaskScope(mask, is_explicit, reader=self, is_prompt=True).run(run, args, kwargs)

    def _compute_mask(self, arguments: dict[str, Any], outer: MaskScope | None) -> Tensor | None:
        outer_mask = None if outer is None else outer.mask
        placeholders = None if outer is not None and outer.is_explicit else self.placeholders
        sequence = _get_sequence(arguments)
        if outer is None or outer_mask is None or not outer.is_prompt or sequence is None:
            own_mask = None if placeholders is None else placeholders.compute_mask(arguments)
            return outer_mask if own_mask is None else own_mask
        # This call is a step of generate.
        kv_cache = _get_kv_cache(arguments)
        start = 0 if kv_cache is None else kv_cache.get_seq_length()
        if isinstance(start, int) and start >= outer_mask.shape[1]:
            return torch.zeros(sequence.shape[:2], dtype=torch.bool, device=sequence.device)
        step_mask = _slice_prompt_mask(outer_mask, sequence, start)
        # Classifier-free guidance also runs the model on a negative prompt, which has no image.
        own_mask = None if placeholders is None else placeholders.compute_mask(arguments)
        return step_mask if own_mask is None else step_mask & own_mask


def add_mask_readers(model: nn.Module, layer_names: list[str]) -> None:
    """Give a `MaskReader` to ``model``, and to each ancestor of these layers whose ``forward`` takes ``input_ids``."""
    modules = module_names.get_named_modules(model)
    for name in sorted({ancestor for layer in layer_names for ancestor in module_names.iter_ancestors(layer)}):
        module, cls = modules[name], class_swap.get_original_class(modules[name])
        if name and "input_ids" not in inspect.signature(cls.forward).parameters:
            continue
        candidates = (get_placeholders(modules[owner]) for owner in (name, *module_names.iter_ancestors(name)))
        generate = getattr(cls, "generate", None) if hasattr(cls, "prepare_inputs_for_generation") else None
        readers = (get_patch(modules[ancestor]).mask_reader for ancestor in module_names.iter_ancestors(name))
        patch_module(module, CallScopeMixin).mask_reader = MaskReader(
            placeholders=next(filter(None, candidates), None),
            forward_parameters=_get_positional_parameters(cls.forward),
            generate_parameters=_get_positional_parameters(generate) if generate else None,
            ancestors=tuple(filter(None, readers)),
        )
        if generate:
            patch_module(module, GenerateScopeMixin)


def _get_positional_parameters(method: Callable[..., Any]) -> tuple[str, ...]:
    parameters = list(inspect.signature(method).parameters.values())[1:]
    return tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))


def _get_sequence(arguments: dict[str, Any]) -> Tensor | None:
    embeddings = arguments.get("inputs_embeds")
    return arguments.get("input_ids") if embeddings is None else embeddings


def _get_kv_cache(arguments: dict[str, Any]) -> Any:
    kv_cache = arguments.get("cache")
    return arguments.get("past_key_values") if kv_cache is None else kv_cache


def _slice_prompt_mask(prompt_mask: Tensor, sequence: Tensor, start: int | Tensor) -> Tensor:
    """Return the mask of the tokens of ``sequence``, which begin at index ``start``, repeated for each beam."""
    padded = nn.functional.pad(prompt_mask.to(sequence.device), (0, 1))
    positions = torch.arange(sequence.shape[1], device=sequence.device) + start
    step_mask = padded[:, positions.clamp(max=prompt_mask.shape[1])]
    return step_mask.repeat_interleave(len(sequence) // len(step_mask), 0)
