"""A tiny Llama with LoRA on all seven projections, over each kind of base layer that takes another code path."""

import contextlib
from unittest import mock

import pytest
import torch

import fused_peft as fp
from benchmarks.decoder import PROJECTIONS, quantize_to_nf4
from fused_peft.layers import fused_gated_mlp, low_rank_forward
from fused_peft.verify import randomize_adapters
from tests.tiny_models import build_tiny_llama


def convert_to_nf4(model):
    pytest.importorskip("bitsandbytes")
    quantize_to_nf4(model, torch.float32)


def convert_to_float8(model):
    float8 = pytest.importorskip("torchao.float8")
    float8.convert_to_float8_training(model.model.layers, config=float8.Float8LinearConfig(emulate=True))


def convert_to_int8(model):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(model.model.layers, quantization.Int8WeightOnlyConfig())


CONVERTERS = {"plain": lambda model: None, "nf4": convert_to_nf4, "float8": convert_to_float8, "int8": convert_to_int8}


def seed_from_input_ids(module, args, kwargs):
    """Each batch gets the same dropout masks in every model and on every rank."""
    torch.manual_seed(int(kwargs["input_ids"].sum()))


def build_lora_decoder(base, dropout, device="cpu", layer_count=2):
    torch.manual_seed(0)
    model = build_tiny_llama(hidden_size=64, intermediate_size=128, num_hidden_layers=layer_count, use_cache=False)
    CONVERTERS[base](model.to(device))
    randomize_adapters(fp.adapt(model, fp.LoRAConfig(rank=4, alpha=8, dropout=dropout, target_modules=PROJECTIONS)))
    model.register_forward_pre_hook(seed_from_input_ids, with_kwargs=True)
    return model.train()


def build_decoder_batch(seed=0, device="cpu"):
    """16 tokens, since float8 products need multiples of 16."""
    return {"input_ids": torch.randint(1, 60, (2, 8), generator=torch.Generator().manual_seed(seed)).to(device)}


@contextlib.contextmanager
def use_wide_layer_paths():
    """Make narrow layers take the paths of wide ones, and assert that q, k and v shared an op and the MLP was fused."""
    with (
        mock.patch("fused_peft.layers.srsa.MAX_FOLDED_LORA_FEATURES", 0),
        mock.patch.object(fused_gated_mlp, "GATED_MLP", wraps=fused_gated_mlp.GATED_MLP) as gated_mlp,
        mock.patch.object(low_rank_forward, "apply_projections", wraps=low_rank_forward.apply_projections) as low_rank,
    ):
        yield
    assert gated_mlp.called and any(len(call.args[2]) == 3 for call in low_rank.call_args_list)
