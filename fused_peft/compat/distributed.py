"""Reads and writes the tensors of a model under DDP, FSDP2 or DeepSpeed."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fused_peft.compat import deepspeed

# DDP sets no attribute on its model, and a caller may pass `ddp.module`, so each wrapper is recorded on construction.
_DDP_WRAPPERS: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _record_ddp_wrapper(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if isinstance(parent, DistributedDataParallel):
        _DDP_WRAPPERS.add(parent)


nn.modules.module.register_module_module_registration_hook(_record_ddp_wrapper)


def check_supported_engine(root: nn.Module) -> None:
    """Raise ``ValueError`` under FSDP1 or ZeRO-3, whose modules do not hold their own parameters."""
    for module in root.modules():
        if "_fsdp_wrapped_module" in module._modules or "_flat_param" in module._parameters:
            raise ValueError("FullyShardedDataParallel is not supported; use FSDP2's fully_shard")
        for parameter in module._parameters.values():
            deepspeed.check_not_partitioned(parameter)


def reshard_parameters(root: nn.Module) -> None:
    """Replace the temporary gathered copies that FSDP2 may hold after a forward by the sharded parameters.

    Raises:
        ValueError: See `check_supported_engine`.
    """
    check_supported_engine(root)
    for module in filter(is_fsdp2_module, root.modules()):
        module.reshard()  # type: ignore[operator]


def is_fsdp2_module(module: nn.Module) -> bool:
    return hasattr(type(module), "reshard")


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def has_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def get_distributed_engine(model: nn.Module) -> str:
    """Return the name of the engine that synchronizes a fixed set of this model's parameters, or ``""``."""
    if not has_process_group():
        return ""
    modules, parameters = set(model.modules()), list(model.parameters())
    if any(map(is_fsdp2_module, modules)) or any(map(is_sharded, parameters)):
        return "FSDP2"
    wrappers = [*_DDP_WRAPPERS, *(module for module in modules if isinstance(module, DistributedDataParallel))]
    if any(model in wrapper.modules() or wrapper in modules for wrapper in wrappers):
        return "DistributedDataParallel"
    if any(map(deepspeed.is_engine, modules)) or any(map(deepspeed.has_master_copy, parameters)):
        return "DeepSpeedEngine"
    return ""


def get_full_tensor(tensor: Any) -> Tensor:
    """Return the unsharded tensor, detached and on its device. For a sharded tensor, every rank must call this."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()


def gather_to_cpu(tensor: Tensor) -> Tensor:
    """Return a contiguous CPU copy of `get_full_tensor`."""
    return get_full_tensor(tensor).to("cpu", copy=True, memory_format=torch.contiguous_format)


def assign_tensor(tensor: Any, value: Tensor) -> None:
    """Write the unsharded ``value`` into ``tensor`` or this rank's shard of it, without changing its version."""
    if deepspeed.has_master_copy(tensor):
        tensor.set_full_hp_param(value.to(tensor.device))
    if is_sharded(tensor):
        from torch.distributed.tensor import distribute_tensor

        shards = distribute_tensor(value.to(tensor.device), tensor.device_mesh, tensor.placements, src_data_rank=None)
        tensor, value = tensor.detach().to_local(), shards.to_local()
    tensor.data.copy_(value.detach())
    torch.clear_autocast_cache()  # it would keep its cast of the old value
