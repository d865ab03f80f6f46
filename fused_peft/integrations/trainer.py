"""`AdapterTrainer`: transformers' ``Trainer``, with checkpoints that hold no frozen base."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import Trainer
from transformers.trainer import TRAINING_ARGS_NAME

from fused_peft.compat import module_names
from fused_peft.integrations import peft_export, sources
from fused_peft.models.state import named_tensors
from fused_peft.serialization import adapter_file, save


class AdapterTrainer(Trainer):
    """A ``Trainer`` for an adapted model, with the same arguments.

    Its checkpoints and ``save_model`` write the adapter file, which `fused_peft.load_adapter` reads. An adapter that
    came from peft's config is also written in peft's format.

    Raises:
        ValueError: If the model has no adapter.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        named_tensors.require_adapter_layers(self.model)  # before training, not at the first checkpoint

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        output_directory = Path(output_dir or self.args.output_dir)
        root = module_names.unwrap_model(self.model)
        manifest, tensors = save.collect_adapter_tensors(root)  # on every rank, since FSDP2 gathers here
        is_from_peft = peft_export.get_peft_config(manifest.config)
        lora = peft_export.convert_to_lora(root, manifest, tensors) if is_from_peft else None
        if self.args.should_save:
            adapter_file.write_adapter(output_directory, manifest, tensors)
            if lora is not None:
                lora.write_files(output_directory)
            if self.processing_class is not None:
                self.processing_class.save_pretrained(output_directory)
            torch.save(self.args, output_directory / TRAINING_ARGS_NAME)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        upload_job = getattr(self, "push_in_progress", None)
        is_uploading = upload_job is not None and not upload_job.is_done()
        if not self.is_world_process_zero() or (is_uploading and not self.args.hub_always_push):
            return
        # Trainer uploads output_dir, into which it copies only the weight files of transformers and peft.
        content = Path(checkpoint_folder, adapter_file.FILE_NAME).read_bytes()
        adapter_file.write_file_atomically(Path(self.args.output_dir, adapter_file.FILE_NAME), content)
        super()._push_from_checkpoint(checkpoint_folder)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        sources.resume_adapter(self.model, *adapter_file.read_adapter(resume_from_checkpoint))

    def _load_best_model(self) -> None:
        sources.load_adapter(self.model, self.state.best_model_checkpoint)
