"""The counts and the estimate agree with values computed by hand and with real runs on the CPU."""

import ast
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fused_peft as fp
from benchmarks import cost, counting, decoder, explain, speed
from benchmarks.cases import Generate, LanguageStep, Layer, VisionStep
from benchmarks.kernel_costs import KERNEL_COSTS

CPU = torch.device("cpu")


def test_frozen_layer_counts_match_formulas():
    frozen, lora = cost.count_case(Layer("SRSA", 16, 32, 100), ["frozen", "LoRA"]).values()
    x, y, weight, bias = 2 * 100 * 16, 2 * 100 * 32, 2 * 16 * 32, 2 * 32
    assert (frozen.operators, frozen.kernels) == ({"addmm": 1, "mm": 1}, {})
    assert frozen.flops == 2 * (2 * 100 * 16 * 32)
    assert frozen.moved_bytes == 2 * (x + y + weight) + bias
    assert (frozen.saved_bytes, frozen.peak_bytes) == (0, x + y)
    assert [allocation.byte_count for allocation in frozen.peak_allocations] == [x, y]
    assert lora.saved_bytes == x + 2 * 100 * 8


@pytest.mark.parametrize(
    ("shape", "expected_ms"),
    [
        ((16, 16, 16), 2 * 0.002),
        ((8192, 8192, 8192), 2 * 2 * 8192**3 / 680e9),
        ((8192, 8192, 16), 2 * 2 * 8192 * (8192 + 2 * 16) / 2.7e9),
    ],
    ids=["launch", "arithmetic", "memory"],
)
def test_estimate_charges_each_launch_its_slowest_resource(shape, expected_ms):
    counts = cost.count_case(Layer("SRSA", *shape), ["frozen"])["frozen"]
    assert counts.estimated_ms == pytest.approx(expected_ms, rel=1e-3)


def test_liger_launches_are_counted_with_their_in_place_operands():
    pytest.importorskip("liger_kernel")
    floor = cost.count_case(decoder.DecoderStep("7B", 1, 1, 2048), [decoder.FLOOR], count_calls=False)[decoder.FLOOR]
    launches = {launch.name: launch for launch in floor.launches}
    assert (floor.kernels["_triton_rope"], floor.kernels["_swiglu_forward_kernel"]) == (3, 2)  # with the recomputation
    assert floor.launch_count == floor.operators.total() + 2 * floor.kernels.total()
    assert launches["_swiglu_backward_kernel"].moved_bytes == 5 * 2 * 2048 * 14336
    assert launches["_scaled_dot_product_flash_attention"].flops == 2 * 2 * 4096 * 2048 * 2048 / 2  # causal


@pytest.mark.parametrize("plan", ["folded", "direct"])
def test_declared_kernel_flops_match_torch_backend(plan):
    workload = Layer("SRSA", 96, 192, 50, {"slices": 3, "rank": 4}).build(["ours"], counting.META, torch.bfloat16)[
        "ours"
    ]
    workload.module.plan = plan
    with fp.backend("torch"):
        expected = counting.record_step(workload, None, count_calls=False).flops
    assert counting.count_step(workload).flops == pytest.approx(expected, rel=0.03)


def test_cost_table_names_existing_kernels():
    paths = (Path(fp.__file__).parent / "triton_kernels").glob("*.py")
    names = {getattr(node, "name", "") for path in paths for node in ast.parse(path.read_text()).body}
    assert {name for name in KERNEL_COSTS if not name.startswith("_")} <= names  # Liger's start with an underscore


@pytest.mark.parametrize("case", [VisionStep("toy ViT", 1), LanguageStep("toy", 64)], ids=str)
def test_python_calls_match_real_run(case):
    workload, events = case.build(["LoRA"], CPU, torch.float32)["LoRA"], []
    workload.forward(workload.module, workload.x)
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        workload.forward(workload.module, workload.x)
    finally:
        sys.setprofile(None)
    assert cost.count_case(case, ["LoRA"])["LoRA"].forward_calls == events.count("call")


class CastCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func is torch.ops.aten._to_copy.default
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ["paper", "LoRA"])
def test_emulated_autocast_matches_real_one_and_attention_is_one_launch(name):
    case = VisionStep("toy ViT", 1, autocast=True)
    step = speed.build_steps(case, [name], CPU, torch.bfloat16)[name]
    with CastCounter() as real_casts:
        step()
    operators = cost.count_case(case, [name], count_calls=False)[name].operators
    assert operators["_to_copy"] == real_casts.count - 1 > 100  # only a CPU casts for torch.cat
    assert operators["_scaled_dot_product_flash_attention"] == 6 and "_softmax" not in operators


def test_one_generated_token_is_one_forward():
    counts = cost.count_case(Generate("toy", "SRSA", 1), ["frozen"], count_calls=False)["frozen"]
    assert (counts.operators["mm"], counts.operators["argmax"]) == (7 + 1, 1)


def test_explain_lists_launches_and_live_tensors(capsys):
    pytest.importorskip("liger_kernel")
    explain.main(["peft", "--model", "toy", "--layers", "1", "--tokens", "1", "64", "--launches", "--peak"])
    output = capsys.readouterr().out
    assert "mm [64, 384] [384, 16]" in output and "embedding [1, 64, 384]" in output and "ms estimated" in output
