"""A run's device, precision, data loading and process group."""

import contextlib
import gc
import importlib.util
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from fused_peft import _private, backends
from fused_peft.layers.adapter import AdapterLinear
from fused_peft.recipes.settings import CACHE_GB

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

Batch = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Runtime:
    """The execution options of the command line."""

    device: torch.device
    precision: str
    workers: int = 0
    fsdp: bool = False
    compile: bool = False
    cache_gb: float = CACHE_GB
    liger: bool = True

    @classmethod
    def detect(cls, device: str | None = None, precision: str | None = None, **options: Any) -> "Runtime":
        """Select the fastest device, precision and worker count that are not given. `options` are the other fields."""
        resolved = backends.resolve_device(device)
        # On a CPU, loader workers would compete with the model for cores.
        options.setdefault("workers", 0 if resolved.type == "cpu" else min(8, (os.cpu_count() or 1) // 2))
        options["fsdp"] = options.get("fsdp") or os.environ.get("ACCELERATE_USE_FSDP") == "true"
        return cls(resolved, precision or _select_precision(resolved), **options)

    def __post_init__(self) -> None:
        for name, value in {"workers": self.workers, "cache-gb": self.cache_gb}.items():
            if not 0 <= value < math.inf:
                raise ValueError(f"--{name} must be at least 0, got {value}")

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def uses_liger(self) -> bool:
        return self.liger and self.device.type == "cuda" and importlib.util.find_spec("liger_kernel") is not None

    def autocast(self) -> torch.autocast:
        enabled = self.precision != "fp32"
        return torch.autocast(self.device.type, self.dtype if enabled else None, enabled)

    def build_loader(self, batches: Any, workers: int, **options: Any) -> DataLoader:
        """Return a loader over a sequence of batches, pinned on a GPU so that `move_batch` does not block."""
        pin_memory = self.device.type == "cuda"
        return DataLoader(batches, batch_size=None, num_workers=workers, pin_memory=pin_memory, **options)

    def build_inference_loader(self, items: list[Any], size: int, collate: Callable[[Any], Any]) -> DataLoader:
        batches = [items[start : start + size] for start in range(0, len(items), size)]
        return self.build_loader(batches, self.workers if len(batches) > 1 else 0, collate_fn=collate)

    def move_batch(self, batch: Batch) -> Batch:
        return {name: tensor.to(self.device, non_blocking=True) for name, tensor in batch.items()}

    def cast_frozen_weights(self, model: nn.Module) -> nn.Module:
        """Cast in place, once, the frozen weights that autocast would cast in every forward. Returns `model`."""
        for module in model.modules():
            # Other subclasses may compute with the weight in fp32, as weight standardization does.
            if type(module) in (nn.Linear, nn.Conv2d) or isinstance(module, AdapterLinear):
                for parameter in module.parameters(recurse=False):
                    if not parameter.requires_grad:
                        parameter.data = parameter.data.to(self.dtype)
        return model

    def distribute_model(self, model: nn.Module) -> nn.Module:
        """Move `model` to the device. In a process group, also apply DDP or FSDP2."""
        if not dist.is_initialized():
            return model.to(self.device)
        if not self.fsdp:
            # Frozen buffers need no broadcast.
            return nn.parallel.DistributedDataParallel(model.to(self.device), broadcast_buffers=False)
        from torch.distributed.fsdp import fully_shard

        mesh = dist.init_device_mesh(self.device.type, (dist.get_world_size(),))
        for module in [*_find_blocks(model), model]:
            fully_shard(module, mesh=mesh)
        return model

    @contextlib.contextmanager
    def join_process_group(self) -> Iterator[None]:
        """Initialize the default process group if `torchrun` or `accelerate launch` started this process."""
        if "RANK" not in os.environ or "MASTER_ADDR" not in os.environ:
            if self.fsdp:
                raise ValueError("--fsdp needs several processes: start them with torchrun or accelerate launch")
            yield
            return
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        dist.init_process_group("nccl" if self.device.type == "cuda" else "gloo")
        yield  # no `finally`: after an error the launcher terminates the other ranks, and a barrier would hang
        # A wrapped model that outlives its group can abort the interpreter at exit.
        gc.collect()
        dist.barrier()
        dist.destroy_process_group()


def get_rank_and_world_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def broadcast_from_rank_zero(value: Any) -> Any:
    """Return rank 0's `value` on every rank."""
    objects = [value]
    if dist.is_initialized():
        dist.broadcast_object_list(objects)
    return objects[0]


def _select_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp16"
    # Without these instructions bfloat16 is emulated, far slower than float32.
    return "bf16" if _private.has_native_cpu_bf16() else "fp32"


def _find_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the children of the outermost layer containers, which FSDP2 gathers one at a time."""
    is_stack = isinstance(module, nn.ModuleList | nn.Sequential)
    for child in module.children():
        if is_stack and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield child
        else:
            yield from _find_blocks(child)
