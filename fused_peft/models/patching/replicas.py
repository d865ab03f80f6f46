"""Gives every replica the same initial values. DDP broadcasts rank 0's values, but FSDP2's hybrid sharding does not."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from fused_peft.compat import distributed
from fused_peft.models.patching.module_patch import get_patch


@contextlib.contextmanager
def use_same_seed_on_all_ranks(seed: int, devices: Iterable[torch.device]) -> Iterator[None]:
    """In a multi-rank job, seed the generators of the CPU and of ``devices`` in the block, then restore their states.

    There is no communication, because one rank may adapt a model that the others do not have.
    """
    with contextlib.ExitStack() as stack:
        if distributed.has_process_group() and torch.distributed.get_world_size() > 1:
            gpu_indices = {device.index for device in devices if device.type == "cuda"}
            for generator in (torch.default_generator, *(torch.cuda.default_generators[i] for i in gpu_indices)):
                stack.callback(generator.set_state, generator.get_state())
                generator.manual_seed(seed)
        yield


def synchronize_replicas(root: nn.Module) -> None:
    """Broadcast the first replica's shards, once: a new head was initialized before `adapt`, with each rank's seed."""
    if not (patch := get_patch(root)).needs_replica_sync or not distributed.has_process_group():
        return
    shards: list[Any] = [parameter.detach() for parameter in root.parameters() if distributed.is_sharded(parameter)]
    patch.needs_replica_sync = not shards
    for shard in shards:
        mesh, local = shard.device_mesh, shard.to_local()
        for mesh_dim, placement in enumerate(shard.placements):
            if placement.is_replicate() and local.numel():
                value = local.to(mesh.device_type)  # the shard may be offloaded
                torch.distributed.broadcast(value, group=mesh.get_group(mesh_dim), group_src=0)
                local.data.copy_(value)
