"""When another library replaces or copies an adapter layer, an error names the layer."""

import copy
import pickle

import pytest
import torch
from torch import nn

import fused_peft as fp
from fused_peft import verify
from tests.layers.block_stack import build_block_stack
from tests.tiny_models import build_tiny_llama


def convert_to_float8(model):
    from torchao import float8

    float8.convert_to_float8_training(model, config=float8.Float8LinearConfig(emulate=True))


def quantize_to_int8(model):
    from torchao import quantization

    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())


def assign_linear(model):
    model.blocks[0][0] = nn.Linear(16, 16)


@pytest.mark.parametrize("convert", [assign_linear, convert_to_float8, quantize_to_int8])
def test_call_save_and_merge_raise_after_a_conversion(convert, tmp_path):
    model, x = build_block_stack("srsa")
    convert(model)
    for operation in (lambda: model(x), lambda: fp.save_adapter(model, tmp_path), lambda: fp.merge(model)):
        with pytest.raises(RuntimeError, match=r"blocks\.0\.0"):
            operation()
    assert not list(tmp_path.iterdir())


def test_save_pretrained_raises_after_every_layer_was_replaced(tmp_path):
    model = fp.adapt(build_tiny_llama(), fp.SRSAConfig(target_modules=["lm_head"]))
    model.lm_head = nn.Linear(model.lm_head.in_features, model.lm_head.out_features)
    with pytest.raises(RuntimeError, match="lm_head was replaced by a Linear"):
        model.save_pretrained(tmp_path)


class LayerList(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


@pytest.mark.parametrize("change", ["delete", "identity", "wrap", "replace"])
def test_layer_in_a_list_may_be_deleted_or_wrapped(change, tmp_path):
    model = fp.adapt(LayerList(), fp.SRSAConfig(target_modules=["layers.0", "layers.2"], modules_to_save=[]))
    if change == "delete":
        del model.layers[0]  # which moves the unadapted layer to index 0
    else:
        wrapped = nn.Sequential(model.layers[0])
        model.layers[0] = {"identity": nn.Identity(), "wrap": wrapped, "replace": nn.Linear(8, 8)}[change]
    x = torch.randn(4, 8)
    if change == "replace":
        with pytest.raises(RuntimeError, match=r"layers\.0 was replaced"):
            model(x)
    else:
        torch.testing.assert_close(model(x), nn.Sequential(*model.layers)(x))


def test_one_part_of_a_model_may_be_merged():
    model, x = build_block_stack("srsa")
    expected = model(x)
    fp.merge(model.blocks[0])
    torch.testing.assert_close(model(x), expected)


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_resizing_an_adapted_head_raises_and_changes_nothing(is_tied, duplicate):
    config = fp.SRSAConfig(target_modules=["q", "lm_head"])
    model, input_ids = duplicate(fp.adapt(build_tiny_llama(tie_word_embeddings=is_tied), config)), torch.arange(8)[None]
    verify.randomize_adapters(model)
    expected, size = model(input_ids).logits, model.config.vocab_size
    for options in ({"new_num_tokens": size + 8}, {"pad_to_multiple_of": size - 1}):
        with pytest.raises(ValueError, match="resize_token_embeddings would copy the weight of lm_head"):
            model.resize_token_embeddings(**options)
    model.resize_token_embeddings(size)
    assert torch.equal(model(input_ids).logits, expected)
    assert fp.merge(model).resize_token_embeddings(size + 8, mean_resizing=False).num_embeddings == size + 8


def test_fusing_diffusers_projections_raises_until_the_adapter_is_merged():
    from diffusers.models.attention_processor import Attention

    attention = fp.adapt(Attention(16, heads=2, dim_head=8), fp.SRSAConfig(target_modules=["to_v"], modules_to_save=[]))
    verify.randomize_adapters(attention)
    expected = attention.to_v.compute_merged_weight()
    with pytest.raises(ValueError, match="fuse_projections would copy the weight of to_v"):
        attention.fuse_projections()
    fp.merge(attention).fuse_projections()
    torch.testing.assert_close(attention.to_qkv.weight[-16:], expected)
