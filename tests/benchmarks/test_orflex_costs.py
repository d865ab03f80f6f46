"""ORFLEX's targets on a GPU, checked by counts at real sizes, without the CUDA extension."""

import pytest
import torch
from torch import nn

import fused_peft as fp
from benchmarks import baselines, cost
from benchmarks.cases import GatedMLP, Generate, LanguageStep, Layer, Workload, make_image_mask
from benchmarks.counting import count_step
from fused_peft._private import tree_leaves
from fused_peft.models.state.named_tensors import get_adapter_layers
from tests.helpers import record_launches
from tests.ops.gated_mlp.blocks import MLP, adapt_block, get_lora_factory, get_orflex_factory

META = {"device": "meta", "dtype": torch.bfloat16}


def count_contenders(case, count_calls=False):
    return cost.count_case(case, ["frozen", "LoRA", "ours"], count_calls).values()


def test_7b_mlp_moves_about_the_frozen_bytes_and_saves_fewer():
    frozen, lora, ours = count_contenders(GatedMLP("7B", 8192))
    assert frozen.moved_bytes < ours.moved_bytes <= 1.25 * frozen.moved_bytes
    assert ours.saved_bytes <= 0.6 * lora.saved_bytes and ours.saved_bytes < frozen.saved_bytes


def test_7b_mlp_with_lora_moves_and_saves_fewer_bytes_than_frozen():
    x = torch.empty(8192, 4096, **META)
    blocks = (
        MLP(4096, 14336, **META).requires_grad_(False),
        adapt_block(MLP(4096, 14336, **META), get_lora_factory(rank=32)),
    )
    frozen, ours = (count_step(Workload(block, nn.Module.__call__, x.requires_grad_(), x.detach())) for block in blocks)
    assert 0.9 * frozen.moved_bytes < ours.moved_bytes <= frozen.moved_bytes and ours.saved_bytes < frozen.saved_bytes


def test_smolvlm_step_takes_fewer_launches_than_lora_and_saves_less():
    frozen, lora, ours = count_contenders(LanguageStep("SmolVLM", 8192), count_calls=True)
    assert 0 < ours.python_calls - frozen.python_calls <= 1.25 * (lora.python_calls - frozen.python_calls)
    assert frozen.launch_count < ours.launch_count <= lora.launch_count
    assert ours.saved_bytes <= 0.8 * lora.saved_bytes


def test_generated_token_takes_no_more_launches_than_lora():
    frozen, lora, ours = count_contenders(Generate("toy", "ORFLEX", 1))  # one block, plus the per-token overhead
    assert frozen.launch_count < ours.launch_count <= lora.launch_count


@pytest.mark.parametrize("dropout", [0, 0.1])
def test_single_layer_makes_the_minimum_number_of_passes(dropout):
    """Forward: read x, update y. Backward: read dy twice and x once, write dx, and read it again to add to it."""
    short, long = (
        count_contenders(Layer("ORFLEX", 4096, 4096, tokens, {"dropout": dropout})) for tokens in (2048, 3072)
    )
    bytes_per_pass = 1024 * 4096 * 2
    (frozen, _), (lora, _), (ours, saved) = (
        (
            (longer.moved_bytes - shorter.moved_bytes) / bytes_per_pass,
            (longer.saved_bytes - shorter.saved_bytes) / bytes_per_pass,
        )
        for shorter, longer in zip(short, long, strict=True)
    )
    assert 8 <= ours - frozen < 8.5 < lora - frozen
    assert saved < 1.05  # x, and no dropout mask


def test_bare_layer_with_weight_preparation_takes_few_launches():
    frozen, _, ours = count_contenders(Layer("ORFLEX", 4096, 4096, 2048))
    assert frozen.launch_count < ours.launch_count <= 32  # LoRA takes 12


@pytest.mark.parametrize("dropout", [0, 0.1])
def test_additional_layer_adds_no_more_launches_than_lora(dropout):
    def count_launches(depth):
        base = nn.Sequential(*(nn.Linear(576, 576, **META) for _ in range(depth)))
        config = fp.ORFLEXConfig(target_modules=list(map(str, range(depth))), modules_to_save=[], dropout=dropout)
        ours, x = fp.adapt(baselines.copy_sharing_weights(base), config), torch.empty(2048, 576, **META)
        with fp.image_mask(make_image_mask(2048).to("meta")):
            models = ours, baselines.copy_with_peft_lora(base, get_adapter_layers(ours))
            return [
                count_step(Workload(model, nn.Module.__call__, x.requires_grad_(), x.detach())).launch_count
                for model in models
            ]

    (ours, lora), (ours_deeper, lora_deeper) = count_launches(2), count_launches(3)
    assert 2 < ours_deeper - ours <= lora_deeper - lora


def test_many_lengths_cause_few_compilations_of_the_block(monkeypatch):
    block = adapt_block(MLP(768, 768, **META), get_orflex_factory(rank=32, basis=None, reflections=0, dropout=0.1))
    with fp.backend("triton"), record_launches(monkeypatch, run=False) as calls:
        for tokens in range(1, 20000, 500):
            x = torch.empty(tokens, 768, **META)
            with fp.image_mask(x[:, 0] > 0):
                block(x.requires_grad_()).backward(x.detach())
    variants = set()
    for kernel, args, constants in calls:
        assert "tokens" in (getattr(kernel, "do_not_specialize", None) or kernel.kwargs["do_not_specialize"])
        named = zip(kernel.arg_names, args, strict=False)
        variants.add(
            repr((kernel.fn, [getattr(v, "dtype", v) for v in tree_leaves({**dict(named), "tokens": None})], constants))
        )
    assert len(variants) == 10  # one for each activation kernel, four for the bottleneck, two for each other kernel
