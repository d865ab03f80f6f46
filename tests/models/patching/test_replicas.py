"""Under FSDP2's hybrid sharding the replicas start equal. Each rank runs this file: two replicas of one shard."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fused_peft as fp


@pytest.mark.xdist_group("distributed")
def test_replicas_start_equal_with_a_different_seed_on_each_rank(tmp_path):
    command = [sys.executable, "-m", "tests.models.patching.test_replicas", str(tmp_path)]
    options = {"cwd": Path(__file__).parents[3], "stderr": subprocess.PIPE, "text": True}
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    ranks = [subprocess.Popen([*command, str(rank)], env=environment, **options) for rank in range(2)]
    try:
        errors = [rank.communicate(timeout=300)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0], errors


def build_model(seed):
    """Return a pretrained backbone with a new head and an adapter."""
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))
    torch.manual_seed(seed)
    return fp.adapt(nn.Sequential(backbone, nn.Linear(16, 4)), fp.SRSAConfig(target_modules=["0.0", "0.2"]))


def shard_model(model):
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def are_replicas_equal(module):
    local = torch.cat([tensor.full_tensor().detach().flatten() for tensor in module.parameters()])
    dist.all_gather(gathered := [torch.empty_like(local) for _ in range(2)], local)
    return torch.equal(*gathered)


def main(directory, rank):
    early = build_model(seed=rank)  # as under Lightning, which makes the process group later
    dist.init_process_group("gloo", init_method=f"file://{directory}/store", rank=rank, world_size=2)
    late, saved = shard_model(build_model(seed=rank)), shard_model(build_model(seed=rank))
    assert are_replicas_equal(late[0]) and not are_replicas_equal(late)
    dist.all_gather(draws := [torch.empty(1), torch.empty(1)], torch.randn(1))
    assert draws[0] != draws[1]  # each rank's generator is restored

    for model in (shard_model(early), late):
        model(torch.randn(3, 16)).square().sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        assert are_replicas_equal(model)
    fp.save_adapter(saved, directory)
    assert are_replicas_equal(saved)
    dist.barrier()
    os._exit(0)  # gloo's threads can abort an interpreter that exits while FSDP2 still holds the group


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
