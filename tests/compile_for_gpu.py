"""Compiles the Triton kernels for one GPU architecture, without that GPU, and checks the generated code.

The layers run on meta tensors, and Triton specializes each recorded launch, so the compiled variants are those that
would run. Prints one JSON line for each variant, and exits with status 1 if any has a defect.

Usage: python -m tests.compile_for_gpu 90 [all] [--only REGEX]
"""

import argparse
import functools
import json
import re
import sys

import torch
import triton

import fused_peft as fp
from benchmarks.offline_compile import ARCHITECTURES, OfflineDriver, compile_launch, record_launches
from benchmarks.tile_workloads import (
    BF16,
    DIRECT,
    FOLDED,
    FP32,
    LORA_MLP,
    ORFLEX_MLP,
    STREAMED,
    WORKLOADS,
    Attention,
    GatedMLP,
    Workload,
    build_lora,
    build_orflex,
    configure_block,
    emulate_gpu,
)
from fused_peft import verify
from fused_peft._private import tree_map_only
from fused_peft.layers.srsa import FoldedWeights
from fused_peft.triton_kernels.tile_configs import GPUProperties, get_gpu_generation
from tests.helpers import misalign_parameters, misalign_tensor

FP16 = torch.float16
GELU_MLP = functools.partial(GatedMLP, activation=torch.nn.GELU())
GELU_TANH_MLP = functools.partial(GatedMLP, activation=torch.nn.GELU("tanh"))
# These compute in exact fp32 for every input dtype, so they use no tensor cores.
EXACT_KERNELS = {"orflex_dots_kernel", "orflex_reflect_kernel"}

# Variants that differ in their operands, not in their tiles. They are compiled for sm_90, or with "all".
OPERAND_WORKLOADS = [
    Workload("SRSA folded", functools.partial(FOLDED, rank=24), 2048, 1024, FP16),
    Workload("SRSA folded, reflections", functools.partial(FOLDED, reflections=2), 768, 1024),
    Workload("SRSA direct", DIRECT, 768, 6304, FP16),
    Workload("SRSA Kronecker", STREAMED, 768, 6304, FP16),
    Workload("SRSA Kronecker", STREAMED, 768, 6304, FP32, allow_tf32=True),
    Workload("ORFLEX q, k, v, dropout", configure_block(Attention, build_orflex, dropout=0.1), 4096, 8192),
    Workload("ORFLEX MLP, dropout", configure_block(GELU_TANH_MLP, build_orflex, dropout=0.1), 4096, 8192, FP16),
    Workload("LoRA MLP, dropout", configure_block(GELU_MLP, build_lora, dropout=0.1), 1024, 300, FP32, allow_tf32=True),
]
# Extreme ranks, and every padding of a Kronecker basis. They are compiled with "all".
RARE_WORKLOADS = [
    Workload(str(options), functools.partial(build_module, **options), width, 9000, dtype)
    for dtype in (BF16, FP32)
    for build_module, width, options in [
        (ORFLEX_MLP, 577, {"rank": 5, "mlp": False}),
        (ORFLEX_MLP, 577, {"rank": 24, "reflections": 16}),
        (ORFLEX_MLP, 1024, {"rank": 25}),
        (ORFLEX_MLP, 2048, {"rank": 128}),
        (LORA_MLP, 1024, {"rank": 8}),
        (LORA_MLP, 1024, {"rank": 128}),
        *((configure_block(Attention, build_lora), 1024, {"rank": rank, "dropout": 0.1}) for rank in (4, 64)),
        (FOLDED, 1001, {"rank": 256}),
        (DIRECT, 1001, {"rank": 256, "dropout": 0.1}),
        (FOLDED, 96, {"adapted_slices": (0, 2), "rank": 0}),
        (FOLDED, 1024, {"basis": None, "rank": 8, "reflections": 2}),
        (DIRECT, 1024, {"basis": None, "rank": 8}),
        (STREAMED, 1024, {"rank": 8}),
        *((STREAMED, width, {}) for width in (96, 384, 1152, 4096, 7680)),
    ]
]


def run_step(workload, misalign=False):
    with workload.prepare_step(torch.device("meta")) as (module, x, dy):
        if misalign:
            module, x, dy = misalign_parameters(module), misalign_tensor(x), misalign_tensor(dy)
        verify.compute_outputs_and_gradients(module, x, dy)


def run_vit_group(weight_dtype):
    """ViT-B's 24 attention projections, folded in one launch for bf16 matmuls."""
    layers = [
        fp.FusedSRSALinear(768, 768 * slices, True, "meta", weight_dtype, slices=slices, basis="kaiming")
        for slices in (3, 1) * 12
    ]
    sum(
        weight.sum()
        for weight, _ in FoldedWeights.prepare(layers, [layer._get_tensors() for layer in layers], BF16, "triton")
    ).backward()


def list_cases(include_operand_variants, include_rare):
    """Yield ``(label, function that makes the launches)``."""
    workloads = WORKLOADS + OPERAND_WORKLOADS * include_operand_variants + RARE_WORKLOADS * include_rare
    for workload in workloads:
        yield workload.label, functools.partial(run_step, workload)
    if include_operand_variants:
        for dtype in (FP32, BF16):
            yield f"ViT-B group, weights in {dtype}", functools.partial(run_vit_group, dtype)
        for workload in WORKLOADS:
            if workload.dtype is BF16 and workload.width % 16 == 0:
                yield f"{workload.label}, unaligned pointers", functools.partial(run_step, workload, misalign=True)


def find_defects(launch, report, capability, label):
    defects = report.find_defects(ARCHITECTURES[capability].shared_memory_bytes)
    arguments = dict(zip(launch.kernel.arg_names, launch.args, strict=False)) | launch.constants
    if arguments.get("PRECISION") == "ieee" or launch.kernel.__name__ in EXACT_KERNELS:
        expected_instructions = {None}
    elif capability == 90 and arguments.get("BLOCK_M", 0) >= 64:  # the smallest tile of wgmma
        expected_instructions = {"wgmma"}
    else:
        expected_instructions = {"mma.sync", "wgmma", "tcgen05.mma"}
    if "PRECISION" in arguments and report.mma_instruction not in expected_instructions:
        defects.append(f"uses {report.mma_instruction} instead of one of {expected_instructions}")
    if not report.has_vector_loads and not re.search(r"32$|unaligned|x(577|1001)", label):
        defects.append("has no vectorized loads")
    return defects


def get_variant_key(launch):
    args = tree_map_only(torch.Tensor, lambda tensor: (tensor.dtype, tensor.data_ptr() % 16), launch.args)
    return repr((launch.kernel.fn, args, launch.constants))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capability", type=int, choices=ARCHITECTURES)
    parser.add_argument("scope", nargs="?", choices=["all"], help="also compile rare shapes")
    parser.add_argument("--only", default="", help="a regular expression for '<kernel>: <case>'")
    options = parser.parse_args()
    capability, include_rare = options.capability, options.scope == "all"
    triton.runtime.driver.set_active(OfflineDriver(capability))
    generation = get_gpu_generation(*divmod(capability, 10))
    compiled_variants, has_failed = set(), False
    with emulate_gpu(GPUProperties(generation, ARCHITECTURES[capability].multiprocessor_count)), fp.backend("triton"):
        for label, run_case in list_cases(capability == 90 or include_rare, include_rare):
            with record_launches() as launches:
                run_case()
            for launch in launches:
                name, key = launch.kernel.__name__, get_variant_key(launch)
                if key not in compiled_variants and re.search(options.only, f"{name}: {label}"):
                    compiled_variants.add(key)
                    report = compile_launch(launch)
                    defects = find_defects(launch, report, capability, label)
                    has_failed |= bool(defects)
                    row = {"kernel": name, "case": label, "defects": defects, "triton": triton.__version__}
                    print(json.dumps(row | report._asdict()), flush=True)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
