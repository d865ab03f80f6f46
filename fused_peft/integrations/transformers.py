"""Patches an adapted transformers model, so that ``save_pretrained`` and ``Trainer`` handle its adapter."""

import functools
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fused_peft.compat import module_names
from fused_peft.compat.transformers import is_transformers_model
from fused_peft.integrations import merged_model
from fused_peft.models import token_rows
from fused_peft.models.patching import class_swap, module_patch, replaced_layers
from fused_peft.models.patching.model_patches import ModelPatch
from fused_peft.models.state import model_state, named_tensors
from fused_peft.models.state.named_tensors import Tensors
from fused_peft.serialization import adapter_file, save

# Stored as config.transformers_weights, which transformers reads as a file name and quotes in its error.
_LOAD_ERROR_MESSAGE = (
    "a fused-peft checkpoint, whose adapter transformers would skip: load it with fused_peft.from_pretrained(path)"
)
# The trainers of fused_peft.integrations.trl add this to TRL's tags.
TRAINER_TAG = "fused-peft"


class _TransformersMixin(nn.Module):
    def save_pretrained(
        self: Any,
        save_directory: adapter_file.PathLike,
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        **options: Any,
    ) -> None:
        """Write a directory that `from_pretrained`, `load_adapter` and a resuming ``Trainer`` can each read."""
        save_base = functools.partial(super().save_pretrained, save_directory, is_main_process)  # type: ignore[misc]
        replaced_layers.check_layers(self)
        if not named_tensors.get_adapter_layers(self):  # a new instance of an adapted model's class
            return save_base(state_dict, **options)
        if options.get("push_to_hub"):
            raise ValueError("push_to_hub=True would upload the base without its adapter; use fused_peft.push_adapter")

        def rename_keys(module: nn.Module, tensors: Tensors, *_: Any) -> None:
            renamed = _convert_state_dict(module, tensors)
            tensors.clear()
            tensors.update(renamed)

        state_dict = state_dict and _convert_state_dict(self, state_dict)
        adapter = save.collect_adapter_tensors(self, gathered=state_dict)
        if should_write := merged_model.is_writing_rank(self, is_main_process):
            adapter_file.write_adapter(save_directory, *adapter)
        # Trainer resumes with load_state_dict(strict=False), which would skip every key renamed to the Hub's format.
        options.setdefault("save_original_format", False)
        # A hook, since a quantized model's save ignores the state dict that it is given.
        with self.register_state_dict_post_hook(rename_keys):
            save_base(state_dict, **options)
        if should_write:
            path = Path(save_directory, merged_model.CONFIG_FILE)
            config = json.loads(path.read_bytes()) | {"transformers_weights": _LOAD_ERROR_MESSAGE}
            adapter_file.write_file_atomically(path, json.dumps(config, indent=2).encode())
            merged_model.apply_umask_to_weights(save_directory)
        return None

    def resize_token_embeddings(self, *args: Any, **options: Any) -> Any:
        with token_rows.detach_token_rows(self):  # the head is replaced by a new module
            return super().resize_token_embeddings(*args, **options)  # type: ignore[misc]

    def tie_weights(self, *args: Any, **options: Any) -> None:
        """Keep the weights that the adapter untied, which the base model's config would tie again."""
        modules, untied = named_tensors.get_base_modules(self), model_state.get_model_state(self).adapter.untied
        locations = [name.rpartition(".")[::2] for name in (*untied, *untied.values())]
        parameters = [modules[owner]._parameters[key] for owner, key in locations]
        super().tie_weights(*args, **options)  # type: ignore[misc]
        for (owner, key), parameter in zip(locations, parameters, strict=True):
            modules[owner]._parameters[key] = parameter

    def add_model_tags(self, tags: list[str] | str) -> None:
        """Correct or refuse TRL's own trainers. This is the only call in which they identify themselves."""
        tag_names = {tags} if isinstance(tags, str) else set(tags)
        if "trl" in tag_names and TRAINER_TAG not in tag_names and named_tensors.get_adapter_layers(self):
            _check_plain_trl_trainer(self, tag_names)
            _restore_adapter_precision(self)
        super().add_model_tags(tags)  # type: ignore[misc]


def _convert_state_dict(model: nn.Module, state_dict: Tensors) -> Tensors:
    """Use the base model's names, and one name for each adapter parameter: transformers refuses undeclared ties."""
    parameters = named_tensors.get_adapter_parameters(model)
    names_by_tensor = named_tensors.group_names_by_tensor(module_names.get_named_tensors(model))
    aliases = {name for tensor in parameters.values() for name in names_by_tensor.get(tensor, ())} - parameters.keys()
    renamed = named_tensors.rename_state_dict_keys(model, state_dict, "")
    return {name: value for name, value in renamed.items() if name not in aliases}


def _check_plain_trl_trainer(model: Any, tag_names: set[str]) -> None:
    advice = "use Adapter{}Trainer from fused_peft.integrations.trl, which has the same arguments"
    if methods := tag_names & {"dpo", "grpo", "rloo", "kto"}:
        raise ValueError(
            "TRL's own trainer would take the base model without its adapter as the reference; "
            + advice.format(min(methods).upper())
        )
    if "sft" in tag_names and not (weight := model.get_input_embeddings().weight).requires_grad:
        names = named_tensors.group_names_by_tensor(named_tensors.get_base_tensors(model)).get(weight, [""])
        hashes = model_state.get_model_state(model).base.hashes.get(names[0])
        if hashes is not None and hashes.shape[0] != len(weight):
            raise ValueError(
                "the embeddings were resized after adapt, as by chat_template_path, and the added tokens would stay "
                f"frozen; resize them before adapt, or {advice.format('SFT')}"
            )


def _restore_adapter_precision(model: Any) -> None:
    """Over a quantized base TRL casts the trainable parameters to bf16, in which small updates round to zero."""
    if not module_patch.get_patch(model).was_quantized:
        return
    base_tensors, adapter = named_tensors.get_base_tensors(model), model_state.get_model_state(model).adapter
    upcast = [module for module in model.modules() if module_patch.get_patch(module).outer_dtype]
    # A trained tensor that adapt did not upcast, such as an embedding, had its base dtype.
    dtypes = {base_tensors[n]: rows.values.dtype for n, rows in adapter.base_rows.items() if n in adapter.trained_names}
    dtypes |= dict.fromkeys(set(model.parameters()).difference(base_tensors.values()), torch.float32)
    dtypes |= dict.fromkeys(nn.ModuleList(upcast).parameters(), torch.float32)
    for parameter, dtype in dtypes.items():
        if parameter.dtype is torch.bfloat16:
            parameter.data = parameter.data.to(dtype)


def _patch_model(model: Any) -> None:
    if not is_transformers_model(model):
        return
    merged_model.restore_save_pretrained(model)
    class_swap.add_mixin(model, _TransformersMixin)
    # Trainer refuses a model with is_quantized=True, unless it is a PeftModel.
    if vars(model).get("is_quantized") and getattr(vars(model).get("hf_quantizer"), "is_trainable", False):
        model.is_quantized, module_patch.patch_module(model).was_quantized = False, True


def _unpatch_model(model: Any) -> None:
    class_swap.remove_mixin(model, _TransformersMixin)
    if module_patch.get_patch(model).was_quantized:
        model.is_quantized = True


MODEL_PATCH = ModelPatch(_patch_model, _unpatch_model, merged_model.record_merge)
