"""In a whole decoder, the shared q/k/v pass and the fused MLP match the reference over every kind of base layer."""

import pytest
import torch

import fused_peft as fp
from fused_peft.models.state.named_tensors import get_adapter_layers
from tests.layers.block_stack import CHECKPOINTS, assert_relatively_close
from tests.layers.decoder_variants import CONVERTERS, build_decoder_batch, build_lora_decoder, use_wide_layer_paths

VARIANTS = [("plain", 0), ("plain", 0.3), ("nf4", 0), ("nf4", 0.3), ("float8", 0.3), ("int8", 0.3)]


def compute_results(model):
    model.zero_grad()
    logits = model(**build_decoder_batch(device=model.device)).logits
    logits.square().mean().backward()
    return {"logits": logits.detach()} | {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def compute_reference(model):
    with fp.backend("reference"):
        return compute_results(model)


@pytest.mark.parametrize(("base", "dropout"), VARIANTS)
def test_each_kind_of_checkpointing(device, base, dropout):
    model = build_lora_decoder(base, dropout, device)
    expected = compute_reference(model)
    for kind in (None, *CHECKPOINTS):
        if kind is not None:
            model.gradient_checkpointing_enable(CHECKPOINTS[kind])
        with use_wide_layer_paths():
            assert_relatively_close(compute_results(model), expected)


@pytest.mark.parametrize("base", ["nf4", "int8"])
def test_quantized_base_matches_its_dequantized_weights(base):
    """The reference backend calls the same base layers, so it cannot show a gradient that they compute wrongly."""
    model, plain = build_lora_decoder(base, 0), build_lora_decoder("plain", 0)
    with torch.no_grad():
        for layer, plain_layer in zip(*(get_adapter_layers(m).values() for m in (model, plain)), strict=True):
            plain_layer.base_weight.copy_(layer.base_layer(torch.eye(layer.in_features)).T)
            plain_layer.down.copy_(layer.down), plain_layer.up.copy_(layer.up)
    with use_wide_layer_paths():
        assert_relatively_close(compute_results(model), compute_reference(plain))


@pytest.mark.parametrize("base", CONVERTERS)
def test_compiled_attention_and_mlp_under_checkpointing(monkeypatch, base):
    monkeypatch.setattr("fused_peft.layers.srsa.MAX_FOLDED_LORA_FEATURES", 0)
    torch._dynamo.reset()
    model, targets = build_lora_decoder(base, 0.3, layer_count=1), []
    expected = compute_reference(model)

    def record_targets(graph, inputs):
        targets.extend(str(node.target) for module in graph.modules() for node in module.graph.nodes)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    model.gradient_checkpointing_enable(CHECKPOINTS["non-reentrant"])
    for module in (model.model.layers[0].self_attn, model.model.layers[0].mlp):
        module.compile(backend=record_targets, fullgraph=True)
    assert_relatively_close(compute_results(model), expected)
    assert "fused_peft.gated_mlp.default" in targets
