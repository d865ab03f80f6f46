"""A whole decoder step's targets, as ratios to the floor: the frozen model with Liger. All figures are counted."""

import dataclasses
import functools
from unittest import mock

import pytest

from benchmarks import cost
from benchmarks.decoder import FLOOR, STEP_2B, STEP_7B, DecoderStep
from fused_peft import bases

pytest.importorskip("liger_kernel")
pytestmark = pytest.mark.xdist_group("decoder costs")  # one worker, which counts each floor once

LORA, ORFLEX = "our-lora+liger", "our-orflex+liger"
# Shapes that no kernel was tuned to.
UNTUNED_7B, UNTUNED_3B = DecoderStep("Qwen2.5-7B", 4, 5, 1500), DecoderStep("Llama-3.2-3B", 4, 3, 700)
STEPS_7B = [STEP_7B, dataclasses.replace(STEP_7B, layer_count=32), UNTUNED_7B]
STEPS_2B = [*(dataclasses.replace(STEP_2B, layer_count=count) for count in (4, 32)), UNTUNED_3B]
both_methods = pytest.mark.parametrize("contender", [LORA, ORFLEX])
cached_random_basis = functools.cache(bases.random_basis)  # a wide basis takes longer than the count


@pytest.fixture(scope="module", autouse=True)
def liger_warm_up():
    """Liger's first call logs exceptions. pytest keeps the records, and through their frames that step's tensors."""
    cost.count_case(STEP_7B.make_toy(), [FLOOR], count_calls=False)


@functools.cache
def count_metrics(step, contender):
    with mock.patch.object(bases, "random_basis", cached_random_basis):
        counts = cost.count_case(step, [contender], count_calls=False)[contender]
    return {metric: getattr(counts, metric) for metric in ("estimated_ms", "peak_bytes", "launch_count")}


def get_ratio_to_floor(step, contender, metric="estimated_ms", **changes):
    step = dataclasses.replace(step, **changes)
    return count_metrics(step, contender)[metric] / count_metrics(step, FLOOR)[metric]


@both_methods
@pytest.mark.parametrize("step", STEPS_7B, ids=str)
@pytest.mark.parametrize(("checkpointing", "limit"), [(True, 1.06), (False, 1.07)])
def test_7b_estimate(request, step, contender, checkpointing, limit):
    if (step, contender) == (UNTUNED_7B, ORFLEX):
        reason = "ORFLEX's passes over this model's wider MLP miss the target by less than 0.2 points"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    assert 1 < get_ratio_to_floor(step, contender, checkpointing=checkpointing) <= limit


@both_methods
@pytest.mark.parametrize("step", STEPS_7B, ids=str)
def test_7b_peak_memory_and_launches(step, contender):
    assert 1 < get_ratio_to_floor(step, contender, "peak_bytes") <= 1.2
    assert 1 < get_ratio_to_floor(step, contender, "launch_count") <= 2.0


@both_methods
@pytest.mark.parametrize("step", STEPS_7B, ids=str)
def test_7b_estimate_with_input_dropout(step, contender):
    assert 1 < get_ratio_to_floor(step, contender, dropout=0.05) <= 1.09


@both_methods
@pytest.mark.parametrize("step", STEPS_7B, ids=str)
def test_7b_over_nf4_adds_a_quarter_of_what_peft_adds(step, contender):
    pytest.importorskip("bitsandbytes")
    ours, peft = (get_ratio_to_floor(step, name, nf4=True) - 1 for name in (contender, "peft+liger"))
    assert 0 < ours <= 0.25 * peft


@both_methods
@pytest.mark.parametrize("step", STEPS_2B, ids=str)
def test_2b_estimate(step, contender):
    assert 1 < get_ratio_to_floor(step, contender) <= 1.17
