"""SRSA's targets on a GPU, checked by counts at real sizes. See ``python -m benchmarks cost``."""

import functools

import pytest

from benchmarks import cost
from benchmarks.cases import KRONECKER, Layer, VisionStep

pytestmark = pytest.mark.xdist_group("costs")  # one worker, which counts each case once
STEPS = [VisionStep(model, 32) for model in ("ViT-B", "ViT-L", "Swin-B")]


@functools.cache
def count_contenders(case):
    return cost.count_case(case, ["frozen", "LoRA", "ours"])


def get_overhead_ratio_to_lora(case, metric):
    frozen, lora, ours = (getattr(counts, metric) for counts in count_contenders(case).values())
    assert lora > frozen
    return (ours - frozen) / (lora - frozen)


@pytest.mark.parametrize("case", STEPS, ids=str)
def test_step_adds_at_most_a_quarter_of_the_launches_that_lora_adds(case):
    assert 0 < get_overhead_ratio_to_lora(case, "launch_count") <= 0.25


@pytest.mark.parametrize("case", STEPS, ids=str)
def test_step_adds_at_most_three_eighths_of_the_python_calls_that_lora_adds(case):
    assert get_overhead_ratio_to_lora(case, "python_calls") <= 0.375


@pytest.mark.parametrize(
    "case",
    [
        Layer("SRSA", 768, 768, 1),
        Layer("SRSA", 768, 768, 12608),
        Layer("SRSA", 768, 768, 12608, KRONECKER),
        Layer("SRSA", 768, 2304, 6304, {"slices": 3}),
    ],
    ids=str,
)
def test_folded_layer_forward_makes_at_most_25_python_calls(case):
    assert cost.count_case(case, ["ours"])["ours"].forward_calls <= 25


def test_vit_b_step_has_at_most_four_triton_launches():
    assert 2 <= count_contenders(STEPS[0])["ours"].kernels.total() <= 4


def test_peak_memory_under_autocast_is_at_most_that_of_lora():
    lora, ours = cost.count_case(VisionStep("ViT-B", 32, autocast=True), ["LoRA", "ours"], count_calls=False).values()
    assert ours.kernels and ours.peak_bytes <= lora.peak_bytes
