"""Gives a model whose adapter came from peft's config or directory the methods that peft's scripts call."""

import contextlib
import io
import math
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fused_peft.integrations import merged_model, peft_export, sources
from fused_peft.models import disabling, merge
from fused_peft.models.patching import class_swap
from fused_peft.models.patching.model_patches import ModelPatch
from fused_peft.models.state import model_state, named_tensors
from fused_peft.models.state.manifest import Manifest
from fused_peft.models.state.named_tensors import Tensors
from fused_peft.serialization import adapter_file, save
from fused_peft.serialization.adapter_file import PathLike

# transformers' Trainer reads peft's files only for a PeftModel. For any other model it passes the tensors of this file
# to load_state_dict. The only tensor is the adapter file's bytes, so that resuming also checks the base model.
# It is not model.safetensors, which would take precedence over the shards of a model saved to the directory later.
_TRAINER_FILE, _TRAINER_KEY = "pytorch_model.bin", "fused_peft_adapter_file"


class _PeftMethodsMixin(nn.Module):
    def get_nb_trainable_parameters(self) -> tuple[int, int]:
        """Return the number of trainable values, and the number of all values."""
        counts = {parameter: _count_values(parameter) for parameter in self.parameters()}
        return sum(count for parameter, count in counts.items() if parameter.requires_grad), sum(counts.values())

    def print_trainable_parameters(self) -> None:
        trainable, total = self.get_nb_trainable_parameters()
        print(f"trainable params: {trainable:,} || all params: {total:,} || trainable%: {100 * trainable / total:.4f}")

    def merge_and_unload(self, progressbar: bool = False, safe_merge: bool = False) -> nn.Module:
        """Call `fused_peft.merge`. ``safe_merge=True`` first checks that the adapter is finite."""
        tensors = named_tensors.get_adapter_parameters(self) if safe_merge else {}
        if diverged := [name for name, tensor in tensors.items() if not tensor.isfinite().all()]:
            raise ValueError(f"cannot merge: {diverged[0]} contains NaN or infinity")
        return merge.merge(self)

    def disable_adapter(self) -> contextlib.AbstractContextManager[nn.Module]:
        """Call `fused_peft.disabled`."""
        return disabling.disabled(self)

    def save_pretrained(
        self,
        save_directory: PathLike,
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        **options: Any,
    ) -> None:
        """Write a directory that ``PeftModel.from_pretrained`` loads, and from which a ``Trainer`` resumes."""
        if not named_tensors.get_adapter_layers(self):  # a new instance of an adapted model's class
            super().save_pretrained(save_directory, is_main_process, state_dict, **options)  # type: ignore[misc]
            return
        if options.get("push_to_hub"):
            raise ValueError("push_to_hub=True is not supported for an adapted model; use fused_peft.push_adapter")
        state_dict = state_dict and named_tensors.rename_state_dict_keys(self, state_dict, "")
        manifest, tensors = save.collect_adapter_tensors(self, gathered=state_dict)
        lora = peft_export.convert_to_lora(self, manifest, tensors, gathered=state_dict)
        if not merged_model.is_writing_rank(self, is_main_process):
            return
        lora.write_files(save_directory)
        if adapter_file.get_adapter_path(save_directory).exists():  # it takes precedence, so it must not be stale
            adapter_file.write_adapter(save_directory, manifest, tensors)
        if not Path(save_directory, merged_model.CONFIG_FILE).exists():  # otherwise that file is a whole model's
            _write_trainer_file(Path(save_directory), manifest, tensors)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **options: Any) -> Any:
        if _TRAINER_KEY not in state_dict:
            return super().load_state_dict(state_dict, *args, **options)
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, adapter_file.FILE_NAME).write_bytes(state_dict[_TRAINER_KEY].cpu().numpy().data)
            sources.resume_adapter(self, *adapter_file.read_adapter(directory))
        return nn.modules.module._IncompatibleKeys([], [])


def _write_trainer_file(directory: Path, manifest: Manifest, tensors: Tensors) -> None:
    content = bytearray(adapter_file.serialize_adapter(manifest, tensors))
    torch.save({_TRAINER_KEY: torch.frombuffer(content, dtype=torch.uint8)}, buffer := io.BytesIO())
    adapter_file.write_file_atomically(directory / _TRAINER_FILE, buffer.getvalue())


def _count_values(parameter: Tensor) -> int:
    """A 4-bit weight packs several values into each element."""
    quant_state = getattr(parameter, "quant_state", None)
    return parameter.numel() if quant_state is None else math.prod(quant_state.shape)


def _patch_model(model: nn.Module) -> None:
    if peft_export.get_peft_config(model_state.get_model_state(model).adapter.config):
        class_swap.add_mixin(model, _PeftMethodsMixin)
    else:
        class_swap.remove_mixin(model, _PeftMethodsMixin)


MODEL_PATCH = ModelPatch(_patch_model, lambda module: class_swap.remove_mixin(module, _PeftMethodsMixin))
