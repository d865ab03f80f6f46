"""The training loop of both recipes: AdamW with linear warm-up and cosine decay, over all trainable parameters.

Every random draw is seeded by the step and the rank, so a checkpoint needs no generator state.
A step only enqueues work on the device. The host synchronizes every few seconds to read the losses.
"""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from fused_peft.recipes.examples import Example
from fused_peft.recipes.runtime import Batch, Runtime, broadcast_from_rank_zero, get_rank_and_world_size
from fused_peft.recipes.settings import CHECKPOINT_SECONDS, Settings

_ORDER, _AUGMENTATION, _DROPOUT = range(3)  # independent random streams
SYNC_INTERVAL_SECONDS = 2


class Task(Protocol):
    """The recipe-specific part of training."""

    def is_cached(self, examples: Sequence[Example]) -> bool:
        """Return whether `collate` decodes no image, in which case loader workers only add overhead."""

    def collate(self, examples: Sequence[Example], rng: np.random.RandomState) -> Batch: ...

    def compute_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the mean loss over the batch's examples."""


class TrainerState(NamedTuple):
    tensors: dict[str, Tensor]  # "<parameter name>/value", and "<parameter name>/<key of AdamW's state>"
    counters: dict[str, Any]  # JSON-serializable


def _derive_seed(*entropy: int) -> int:
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])


class _BatchDataset(Dataset):
    """Item `step` is this rank's shard of that step's batch, and the weight of the shard's mean loss."""

    def __init__(self, task: Task, examples: list[Example], settings: Settings) -> None:
        self.task, self.examples, self.settings = task, examples, settings
        self.steps_per_epoch = math.ceil(len(examples) / settings.batch_size)
        self.rank, self.world_size = get_rank_and_world_size()
        self._epoch, self._order = -1, np.empty(0, int)

    def __len__(self) -> int:
        return self.steps_per_epoch * self.settings.epochs

    def __getitem__(self, step: int) -> tuple[Batch, float]:
        seed, batch_size = self.settings.seed, self.settings.batch_size
        epoch, batch_index = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = np.random.RandomState(_derive_seed(_ORDER, seed, epoch)).permutation(len(self.examples))
        indices = self._order[batch_index * batch_size : (batch_index + 1) * batch_size]
        shard = indices[self.rank :: self.world_size]
        rng = np.random.RandomState(_derive_seed(_AUGMENTATION, seed, step, self.rank))
        # A rank with an empty shard must still join the collectives, so it runs one example with weight zero.
        batch = self.task.collate([self.examples[index] for index in (shard if len(shard) else indices[:1])], rng)
        return batch, len(shard) * self.world_size / len(indices)


class Trainer:
    """Trains an adapted model in place, on `runtime.device` and under DDP or FSDP2 in a process group."""

    def __init__(
        self, model: nn.Module, task: Task, examples: list[Example], settings: Settings, runtime: Runtime
    ) -> None:
        self.task, self.settings, self.runtime = task, settings, runtime
        self.model = runtime.distribute_model(runtime.cast_frozen_weights(model)).train()
        for module in model.modules():
            if getattr(module, "track_running_stats", False):
                module.eval()  # running statistics are part of the frozen base
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        # Only fused AdamW can skip a step after an fp16 overflow without synchronizing with the host.
        self.optimizer = torch.optim.AdamW(
            self.parameters.values(), settings.lr, weight_decay=settings.weight_decay, fused=True
        )
        self.scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.precision == "fp16")
        self.batches = _BatchDataset(task, examples, settings)
        self.completed_steps = 0
        self.losses: list[float] = []  # per step up to the last synchronization, averaged over ranks
        self._compute_loss = task.compute_loss
        if runtime.compile:  # forward and backward replay as CUDA graphs; an epoch has at most two batch shapes
            self._compute_loss = torch.compile(task.compute_loss, mode="reduce-overhead", dynamic=False)

    def compute_learning_rate(self, step: int) -> float:
        warmup = round(self.settings.warmup * len(self.batches))
        if step < warmup:
            return self.settings.lr * (step + 1) / warmup
        return self.settings.lr * (1 + math.cos(math.pi * (step - warmup) / (len(self.batches) - warmup))) / 2

    def run_step(self, batch: Batch, loss_weight: float = 1.0) -> Tensor:
        """Enqueue one update. Returns this rank's loss, on the device."""
        if self.runtime.compile:
            torch.compiler.cudagraph_mark_step_begin()
        with self.runtime.autocast():
            loss = loss_weight * self._compute_loss(self.model, self.runtime.move_batch(batch))
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return loss.detach()

    def build_loader(self) -> DataLoader:
        """Return a loader over the remaining batches."""
        workers = 0 if self.task.is_cached(self.batches.examples) else self.runtime.workers
        return self.runtime.build_loader(self.batches, workers, sampler=range(self.completed_steps, len(self.batches)))

    def train(
        self, save_checkpoint: Callable[[], None] | None = None, interval: int | None = None, progress: bool = True
    ) -> list[float]:
        """Run the remaining steps.

        Args:
            save_checkpoint: Called on all ranks after the same step.
            interval: Steps between checkpoints. None checkpoints every `CHECKPOINT_SECONDS`.
            progress: Show a progress bar on rank 0.

        Returns:
            The loss of every step.

        Raises:
            FloatingPointError: A loss is not finite. No checkpoint is saved after that step.
        """
        total, rank = len(self.batches), self.batches.rank
        pending_losses, steps_per_sync = [], 1
        sync_time = checkpoint_time = time.monotonic()
        with tqdm(total=total, initial=self.completed_steps, unit="step", disable=rank > 0 or not progress) as bar:
            for batch, loss_weight in self.build_loader():
                torch.manual_seed(_derive_seed(_DROPOUT, self.settings.seed, self.completed_steps, rank))
                self.optimizer.param_groups[0]["lr"] = self.compute_learning_rate(self.completed_steps)
                pending_losses.append(self.run_step(batch, loss_weight))
                self.completed_steps += 1
                ends_interval = bool(interval and self.completed_steps % interval == 0)
                if len(pending_losses) < steps_per_sync and not ends_interval and self.completed_steps < total:
                    continue
                self._record_losses(pending_losses, bar)
                now = time.monotonic()
                steps_per_sync = int(len(pending_losses) * SYNC_INTERVAL_SECONDS / max(now - sync_time, 1e-3))
                is_due = ends_interval if interval else now - checkpoint_time >= CHECKPOINT_SECONDS
                # The ranks' clocks differ, and all ranks must enter the collectives at the same step.
                steps_per_sync, is_due = broadcast_from_rank_zero((steps_per_sync, is_due))
                if is_due and save_checkpoint:
                    save_checkpoint()
                    checkpoint_time = now
                pending_losses, sync_time = [], time.monotonic()
        return self.losses

    def _record_losses(self, pending_losses: list[Tensor], bar: tqdm) -> None:
        losses = torch.stack(pending_losses)
        if dist.is_initialized():
            dist.all_reduce(losses)
        for loss in losses.tolist():
            if not math.isfinite(loss):
                raise FloatingPointError(f"the loss became {loss} at step {len(self.losses) + 1}; try a lower --lr")
            self.losses.append(loss / self.batches.world_size)
        epoch = math.ceil(self.completed_steps / self.batches.steps_per_epoch)
        bar.set_description(f"Epoch {epoch}/{self.settings.epochs}", refresh=False)
        bar.set_postfix_str(f"loss {np.mean(self.losses[-len(losses) :]):.3f}", refresh=False)
        bar.update(len(losses))

    def collect_state(self) -> TrainerState:
        """Copy the trainable parameters and the optimizer state to the CPU. Under FSDP2 this is a collective."""
        tensors = {}
        for name, parameter in self.parameters.items():
            for key, tensor in {"value": parameter.detach(), **self.optimizer.state[parameter]}.items():
                full_tensor = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
                tensors[f"{name}/{key}"] = full_tensor.cpu().contiguous()
        counters = {"steps_done": self.completed_steps, "scaler": self.scaler.state_dict(), "losses": self.losses}
        return TrainerState(tensors, counters)

    def validate_state(self, state: TrainerState) -> None:
        """Raise ValueError unless `state` has a value of the right shape for exactly the trainable parameters."""
        shapes = {name: tensor.shape for name, tensor in state.tensors.items() if name.endswith("/value")}
        if differences := shapes.items() ^ {(f"{name}/value", p.shape) for name, p in self.parameters.items()}:
            raise ValueError(f"its tensors are those of another model: {min(differences)[0]} differs")

    @torch.no_grad()
    def load_state(self, state: TrainerState) -> None:
        for tensor_name, tensor in state.tensors.items():
            name, key = tensor_name.rsplit("/", 1)
            parameter = self.parameters[name]
            tensor = tensor.to(self.runtime.device)
            if isinstance(parameter, DTensor) and key != "step":
                tensor = distribute_tensor(tensor, parameter.device_mesh, parameter.placements)
            if key == "value":
                parameter.copy_(tensor)
            else:
                self.optimizer.state[parameter][key] = tensor.clone()
        self.scaler.load_state_dict(state.counters["scaler"])
        self.completed_steps = state.counters["steps_done"]
        self.losses = state.counters.get("losses", [math.nan] * self.completed_steps)
