"""`LoRAConfig`, trainable token rows, several configs in one call, and configs of new methods."""

import copy
import dataclasses
import io

import peft
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fused_peft as fp
from fused_peft.layers.adapter import AdapterLinear
from fused_peft.layers.options import Options
from fused_peft.models.config import AdapterConfig
from fused_peft.models.state.model_state import get_model_state
from fused_peft.models.state.named_tensors import get_adapter_layers
from tests.stack_helpers import compute_logits, get_trainable_parameters, perturb_trainable
from tests.tiny_models import TINY_ORFLEX, build_llava_batch, build_tiny_llama, build_tiny_llava, build_tiny_vit

VISION_ATTENTION = r".*vision_tower.*layers\.0\.self_attn\.[qv]_proj"
CONFIG_LISTS = {
    "srsa+orflex": [fp.SRSAConfig(target_modules=VISION_ATTENTION), fp.ORFLEXConfig(**TINY_ORFLEX)],
    "orflex+lora": [
        fp.ORFLEXConfig(**TINY_ORFLEX),
        fp.LoRAConfig(rank=2, modules_to_save=["multi_modal_projector"]),
    ],
    "one_mlp": [
        fp.LoRAConfig(rank=3, target_modules=["gate_proj"]),
        fp.ORFLEXConfig(**TINY_ORFLEX, target_modules=["up_proj"]),
        peft.LoraConfig(r=5, target_modules=["down_proj"]),
    ],
}


def test_lora_adds_the_scaled_low_rank_product():
    model = perturb_trainable(fp.adapt(build_tiny_vit(), fp.LoRAConfig(alpha=24, target_modules=["o"])))
    layer, x = model.blocks[0].attn.proj, torch.randn(5, 32)
    assert list(layer.get_adapter_parameters()) == ["down", "up"]
    assert_close(layer(x), x @ layer.base_weight.T + layer.bias + 3 * x @ layer.down[0].T @ layer.up[0])
    assert set(fp.summary(model).layers.values()) == {"lora 32→32"}
    assert get_model_state(model).adapter.config["method"] == "lora"


def test_lora_dropout_applies_to_the_input():
    config = fp.LoRAConfig(rank=1, dropout=0.5, target_modules=["0"], modules_to_save=[])
    model = fp.adapt(nn.Sequential(nn.Linear(4, 1, bias=False)), config)
    for parameter in model.parameters():
        nn.init.constant_(parameter, float(parameter.requires_grad))
    # Dropout on the bottleneck would give only 0 and 8.
    assert model(torch.ones(500, 4)).unique().tolist() == [0, 2, 4, 6, 8]


def test_lora_config_has_no_srsa_options():
    with pytest.raises(TypeError, match="basis"):
        fp.LoRAConfig(basis="kronecker")
    with pytest.raises(ValueError, match="rank must be an integer from 1"):
        fp.LoRAConfig(rank=0)
    assert "basis" not in repr(fp.LoRAConfig())


def test_lora_config_can_be_replaced_and_loaded_with_weights_only():
    config, file = dataclasses.replace(fp.LoRAConfig(dropout=0.1), rank=4), io.BytesIO()
    torch.save(config, file)
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == fp.LoRAConfig(rank=4, dropout=0.1)


@pytest.mark.parametrize("config_class", [fp.SRSAConfig, fp.LoRAConfig, fp.ORFLEXConfig])
def test_trainable_token_indices_train_only_those_rows_with_every_method(config_class, tmp_path):
    base, inputs = build_tiny_llava(), build_llava_batch()
    token = int(inputs["input_ids"][0, 0])
    options = TINY_ORFLEX if config_class is fp.ORFLEXConfig else {}
    model = fp.adapt(copy.deepcopy(base), config_class(**options, trainable_token_indices=torch.tensor([token])))
    summary = fp.summary(model)
    assert (summary.token_rows, summary.also_trained) == ({"model.language_model.embed_tokens": 1}, [])
    assert summary.adapter_parameters == summary.trainable_parameters
    model(**inputs).loss.backward()
    torch.optim.SGD(get_trainable_parameters(model).values(), lr=0.1).step()
    fp.save_adapter(model, tmp_path)
    ids = torch.arange(64)
    base_rows = base.get_input_embeddings()(ids)
    changed = (fp.load_adapter(base, tmp_path).get_input_embeddings()(ids) != base_rows).any(1)
    assert ids[changed].tolist() == [token]


@pytest.mark.parametrize("indices", [3, "abc", [1.5], {"embed_tokens": 3}])
def test_invalid_trainable_token_indices_raise(indices):
    with pytest.raises(ValueError, match="must be a list of token ids"):
        fp.LoRAConfig(trainable_token_indices=indices)


@pytest.mark.parametrize("name", CONFIG_LISTS)
def test_several_configs_train_save_load_switch_and_disable_as_one_adapter(name, tmp_path):
    base, inputs, configs = build_tiny_llava(), build_llava_batch(), CONFIG_LISTS[name]
    base_logits = compute_logits(base, inputs)
    model = perturb_trainable(fp.adapt(copy.deepcopy(base), configs))
    expected_layers, expected_parameters = {}, set()
    for config in configs:
        single = fp.adapt(copy.deepcopy(base), config)
        expected_layers |= {name: layer.options for name, layer in get_adapter_layers(single).items()}
        expected_parameters |= get_trainable_parameters(single).keys()
    assert {name: layer.options for name, layer in get_adapter_layers(model).items()} == expected_layers
    parameters = get_trainable_parameters(model)
    assert parameters.keys() == expected_parameters

    output = model(**inputs)
    gradients = torch.autograd.grad(output.loss, list(parameters.values()))
    with fp.backend("reference"):
        expected_gradients = torch.autograd.grad(model(**inputs).loss, list(parameters.values()))
    for gradient, expected in zip(gradients, expected_gradients, strict=True):
        assert (gradient - expected).norm() < 1e-3 * expected.norm()
    with fp.disabled(model):
        assert_close(compute_logits(model, inputs), base_logits)

    fp.save_adapter(model, tmp_path)
    other = perturb_trainable(fp.adapt(base, fp.SRSAConfig()))
    other_logits = compute_logits(other, inputs)
    fp.load_adapter(other, tmp_path, name="combined")
    assert_close(compute_logits(fp.set_adapter(other, "default"), inputs), other_logits)
    assert_close(compute_logits(fp.set_adapter(other, "combined"), inputs), output.logits)
    assert [item["method"] for item in get_model_state(other).adapter.config] == [
        getattr(config, "method", "lora") for config in configs
    ]
    assert_close(compute_logits(fp.unload(other), inputs), base_logits)


def test_layer_indices_count_within_each_config():
    configs = [fp.SRSAConfig(target_modules=[role], seed=10, share_across_layers=False) for role in ("q", "v")]
    layers = get_adapter_layers(fp.adapt(build_tiny_llama(), configs))
    assert [layer.options.seed for layer in layers.values()] == [10, 10, 11, 11]


@pytest.mark.parametrize(("second_modules", "expected"), [(None, ["norm", "head"]), ([], ["norm"])])
def test_each_config_adds_its_own_trained_modules(second_modules, expected):
    first = fp.SRSAConfig(modules_to_save=["norm"])
    second = fp.LoRAConfig(target_modules=["fc1"], modules_to_save=second_modules)
    assert fp.summary(fp.adapt(build_tiny_vit(), (first, second))).also_trained == expected


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (fp.LoRAConfig(), "both target blocks.0.attn.qkv"),
        (fp.LoRAConfig(target_modules=["v"]), "both target blocks.0.attn.qkv"),
        (peft.LoraConfig(target_modules=["blocks.1.attn.qkv"]), "both target blocks.1.attn.qkv"),
        (fp.LoRAConfig(target_modules=["fc1"], modules_to_save=["blocks.1"]), "targets blocks.1.attn.qkv"),
        (fp.LoRAConfig(target_modules=["head"]), "targets head"),
    ],
)
def test_overlapping_configs_raise_and_leave_the_model_unchanged(second, message):
    model = build_tiny_vit()
    with pytest.raises(ValueError, match=f"overlap.*{message}"):
        fp.adapt(model, [fp.SRSAConfig(target_modules=["q"]), second])
    assert not get_adapter_layers(model)
    assert all(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize("configs", [[], [fp.SRSAConfig(), None], [[fp.SRSAConfig()]]])
def test_a_list_must_contain_only_configs(configs):
    with pytest.raises(TypeError, match="or a list of them"):
        fp.adapt(build_tiny_vit(), configs)


def test_a_new_method_needs_only_a_layer_and_a_config(tmp_path, monkeypatch):
    # Subclasses register themselves, so keep these two out of the other tests.
    monkeypatch.setattr(AdapterLinear, "methods", dict(AdapterLinear.methods))
    monkeypatch.setattr(AdapterConfig, "for_method", dict(AdapterConfig.for_method))
    monkeypatch.setattr(torch.serialization, "add_safe_globals", lambda classes: None)

    class RowScaleLinear(AdapterLinear):
        method = "row_scale"
        options_class = Options

        def _configure(self):
            return {"gain": (self.out_features, 1)}

        def reset_adapter(self):
            nn.init.zeros_(self.gain)

        def get_frozen_bases(self):
            return []

        def get_merge_unsupported_reason(self):
            return ""

        def compute_merged_weight(self):
            return self.base_weight * (1 + self.gain)

        def forward(self, x):
            return nn.functional.linear(
                x, self.compute_merged_weight() if self.enabled else self.base_weight, self.bias
            )

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class RowScaleConfig(AdapterConfig, Options):
        layer_class = RowScaleLinear
        default_targets = ("q", "v", "fc1", "fc2")

    base, ids = build_tiny_llama(), torch.randint(1, 60, (2, 7))
    base_logits, model = base(ids).logits, fp.adapt(copy.deepcopy(base), RowScaleConfig(rank=0))
    model(ids, labels=ids).loss.backward()
    torch.optim.SGD(get_trainable_parameters(model).values(), lr=1).step()
    logits = model(ids).logits
    assert not torch.allclose(logits, base_logits, atol=1e-2)
    assert {description.split()[0] for description in fp.summary(model).layers.values()} == {"row_scale"}
    with fp.disabled(model):
        assert_close(model(ids).logits, base_logits)
    fp.save_adapter(model, tmp_path)
    assert_close(fp.load_adapter(base, tmp_path)(ids).logits, logits)
    assert_close(fp.merge(base)(ids).logits, logits)
