"""Every entry of the tile table is executed against fp64, and is reached by the compile test and the sweep."""

import functools
import json

import pytest
import torch

from benchmarks import tile_sweep
from benchmarks.offline_compile import ARCHITECTURES
from benchmarks.tile_workloads import (
    WORKLOADS,
    Attention,
    GatedMLP,
    Workload,
    build_lora,
    configure_block,
    emulate_gpu,
    list_tile_keys,
)
from fused_peft import verify
from fused_peft.triton_kernels import tile_configs
from fused_peft.triton_kernels.tile_configs import TILE_CONFIGS, GPUProperties, get_gpu_generation
from tests.helpers import assert_accurate

GENERATIONS = sorted({get_gpu_generation(*divmod(capability, 10)) for capability in ARCHITECTURES})


@functools.cache
def map_keys_to_toy_runs():
    """For each entry, the smallest toy workload that uses it and the GPU to emulate."""
    runs = {}  # a GPU with one multiprocessor selects the large tiles
    toy_workloads = [workload.get_toy_version() for workload in WORKLOADS]
    for workload in sorted(toy_workloads, key=lambda toy: toy.width * toy.token_count):
        for gpu in (GPUProperties(generation, count) for generation in GENERATIONS for count in (1, 132)):
            with emulate_gpu(gpu):
                runs = dict.fromkeys(workload.trace_step()[0], (workload, gpu)) | runs
    return runs


@functools.cache  # one run covers the entries of several kernels; a failure is not cached
def assert_run_is_accurate(workload, gpu, device):
    with emulate_gpu(gpu), workload.prepare_step(device) as step:
        if not workload.allow_tf32:
            return assert_accurate(*step)
        # On a CPU the reference ignores the TF32 setting. TF32 has the precision of fp16, so that is the bound.
        actual = verify.compute_outputs_and_gradients(*step)
        exact = verify.compute_outputs_and_gradients_in_fp64(*step)
    for name, tensor in exact.items():
        assert (actual[name] - tensor).norm() <= torch.finfo(torch.float16).eps * tensor.norm(), name
    return None


@pytest.mark.usefixtures("guard_bands")
@pytest.mark.xdist_group("tile_configs")
@pytest.mark.parametrize("key", TILE_CONFIGS, ids="-".join)
def test_every_entry_matches_fp64(kernel_device, key):
    assert key in map_keys_to_toy_runs(), "add a workload that uses this entry to benchmarks/tile_workloads.py"
    assert_run_is_accurate(*map_keys_to_toy_runs()[key], kernel_device)


@pytest.mark.parametrize("capability", ARCHITECTURES)
def test_the_full_size_workloads_use_every_entry_of_an_architecture(capability):
    gpu = GPUProperties(get_gpu_generation(*divmod(capability, 10)), ARCHITECTURES[capability].multiprocessor_count)
    with emulate_gpu(gpu):
        used_keys = {key for workload in WORKLOADS for key in workload.trace_step()[0]}
    assert used_keys == set(list_tile_keys(gpu.generation))


@pytest.mark.parametrize("block_type", [Attention, GatedMLP])
def test_2048_tokens_give_nearly_every_multiprocessor_a_program(block_type):
    _, launches = Workload("LoRA", configure_block(block_type, build_lora, dropout=0.1), 2048, 2048).trace_step()
    assert min(launch.grid[0] for launch in launches) >= 128


def test_the_sweep_times_the_kernel_of_each_entry_and_restores_the_table(kernel_device, tmp_path, capsys):
    original = dict(TILE_CONFIGS)
    tile_sweep.main(["--toy", "--device", str(kernel_device), "--only", "^unfold", "--output", str(tmp_path)])
    [row] = json.loads((tmp_path / "tiles.json").read_text())["microseconds"].values()
    assert sum(isinstance(outcome, float) and outcome > 0 for outcome in row.values()) >= 6
    assert '("unfold", "small", ' in capsys.readouterr().out and original == tile_configs.TILE_CONFIGS
    [sweep] = tile_sweep.plan_sweeps(WORKLOADS[:1], "^unfold")
    assert {launch.kernel.fn.__name__ for candidate in sweep.candidates for launch in candidate.launches} == {
        "unfold_kernel"
    }
