"""A run's output directory: a checkpoint during training, then the adapter and its reports."""

import contextlib
import hashlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

import fused_peft as fp
from fused_peft.models.state import model_state, named_tensors
from fused_peft.recipes import reports
from fused_peft.recipes.runtime import broadcast_from_rank_zero, get_rank_and_world_size
from fused_peft.recipes.training import Trainer, TrainerState
from fused_peft.serialization.adapter_file import FILE_NAME, write_file_atomically

log = logging.getLogger(__name__)

RunDescription = dict[str, Any]  # everything that determines the trained weights; stored as the adapter's metadata
# A separate file, so that a published adapter does not reveal its training images.
TRAINED_KEYS_FILE = "trained-on.txt"
BASE_FINGERPRINT = "base model fingerprint"  # a key of a checkpoint's description since version 0.3.0
OUTPUT_FILES = FILE_NAME, TRAINED_KEYS_FILE, reports.LOSS_PLOT, reports.ACCURACY_TABLE


class RunDirectory:
    """Every rank calls every method, and only rank 0 accesses the directory."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path, self.overwrite = path, overwrite
        self.checkpoint_path = path / "checkpoint.safetensors"
        self.is_writer = get_rank_and_world_size()[0] == 0

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Lock the directory. Raises ValueError if it is locked, or if training would overwrite a file in it."""
        with contextlib.ExitStack() as stack:
            if self.is_writer:
                self.path.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(FileLock(self.path / ".lock", timeout=0))
                except Timeout:
                    raise ValueError(f"another run is training in {self.path}") from None
                if not self.overwrite and (existing := [name for name in OUTPUT_FILES if (self.path / name).exists()]):
                    content = "a finished run" if FILE_NAME in existing else f"another {existing[0]}"
                    raise ValueError(f"{self.path} holds {content}: choose another --output, or pass --overwrite")
            yield

    def train_with_checkpoints(self, trainer: Trainer, description: RunDescription, interval: int | None) -> None:
        """Resume from the checkpoint, which must have the same `description`, and train to the last step."""
        if state := broadcast_from_rank_zero(self._read_checkpoint(trainer, description) if self.is_writer else None):
            trainer.load_state(state)
            log.info("Resuming after step %d", trainer.completed_steps)
        trainer.train(lambda: self._write_checkpoint(description, trainer.collect_state()), interval)

    def save_results(self, model: nn.Module, trainer: Trainer, description: RunDescription, keys: set[str]) -> None:
        """Replace the checkpoint by the adapter, the training images' `keys` and the loss plot."""
        if self.is_writer or trainer.runtime.fsdp:
            fp.save_adapter(model, self.path, metadata=description)
        if self.is_writer:
            self.checkpoint_path.unlink(missing_ok=True)
            (self.path / reports.ACCURACY_TABLE).unlink(missing_ok=True)  # it describes the replaced adapter
            lines = [_format_keys_header(description), *sorted(keys), ""]
            write_file_atomically(self.path / TRAINED_KEYS_FILE, "\n".join(lines).encode())
            reports.plot_losses(trainer.losses, trainer.batches.steps_per_epoch, self.path / reports.LOSS_PLOT)

    def _write_checkpoint(self, description: RunDescription, state: TrainerState) -> None:
        if self.is_writer:
            metadata = {"description": json.dumps(description), "counters": json.dumps(state.counters)}
            metadata["checksum"] = _compute_checksum(state.tensors, metadata)
            write_file_atomically(self.checkpoint_path, save(state.tensors, metadata))

    def _read_checkpoint(self, trainer: Trainer, description: RunDescription) -> TrainerState | None:
        if not self.checkpoint_path.exists():
            return None
        try:
            with safe_open(self.checkpoint_path, "pt") as file:
                metadata = file.metadata()
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            saved, counters = json.loads(metadata["description"]), json.loads(metadata["counters"])
            if BASE_FINGERPRINT in saved and metadata["checksum"] != _compute_checksum(tensors, metadata):
                raise ValueError("its checksum does not match its tensors and metadata")
            saved.setdefault(BASE_FINGERPRINT, description[BASE_FINGERPRINT])  # version 0.2.0 wrote neither
            if not (mismatch := _describe_differences(saved, description)):
                trainer.validate_state(state := TrainerState(tensors, counters))
                return state
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            mismatch = f"it is damaged ({error})"
        if self.overwrite:
            return None
        raise ValueError(f"cannot resume {self.checkpoint_path}: {mismatch}. Pass --overwrite to start again")


def compute_base_fingerprint(model: nn.Module) -> str:
    """Combine the row hashes that `adapt` took of the frozen weights and biases. The model is not read again.

    Position embeddings are excluded: loading may interpolate them, and the last bits then depend on the machine.
    """
    digest, hashes = hashlib.sha256(), model_state.get_model_state(model).base.hashes
    for name, tensor in sorted(named_tensors.get_base_tensors(model).items()):
        if name.endswith(("weight", "bias")) and not tensor.requires_grad and (row_hashes := hashes.get(name)):
            digest.update(row_hashes.rows[tensor.dtype].tobytes())
    return digest.hexdigest()[:16]


def _compute_checksum(tensors: dict[str, Tensor], metadata: dict[str, str]) -> str:
    return hashlib.sha256(save(tensors) + (metadata["description"] + metadata["counters"]).encode()).hexdigest()


def read_trained_keys(directory: Path, description: RunDescription) -> set[str] | None:
    """Return the `DataHashes.keys` of the run's training images, or None if `directory` does not record them."""
    path = directory / TRAINED_KEYS_FILE
    lines = path.read_text(encoding="utf-8").splitlines() if path.is_file() else []
    return set(lines[1:]) if lines[:1] == [_format_keys_header(description)] else None


def _format_keys_header(description: RunDescription) -> str:
    return f"# Hashes of the training images in the data {description['data fingerprint']}"


def _describe_differences(saved: dict[str, Any], current: dict[str, Any]) -> str:
    differences = []
    for key in sorted(saved.keys() | current.keys()):
        old, new = saved.get(key), current.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            differences.append(_describe_differences(old, new))
        elif old != new:
            differences.append(f"{key} was {old!s:.100} and is now {new!s:.100}")
    return "; ".join(filter(None, differences))
