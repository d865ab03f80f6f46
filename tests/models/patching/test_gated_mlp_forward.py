"""Which of a model's MLPs run fused, what `summary` reports, and that a replaced forward is respected."""

import copy
import functools

import pytest
import torch
import transformers
from accelerate import dispatch_model
from accelerate.hooks import remove_hook_from_submodules
from torch import nn
from torch.nn import functional as F
from transformers.models.llama.modeling_llama import LlamaMLP

import fused_peft as fp
from fused_peft.models.patching import gated_mlp_forward
from fused_peft.verify import randomize_adapters
from tests import tiny_models

MLP_LAYERS = ["gate_proj", "up_proj", "down_proj"]
BLOCKS = ["model.layers.0.mlp", "model.layers.1.mlp"]
INPUT_IDS = torch.arange(3, 27).view(2, 12)
BATCH = {"input_ids": INPUT_IDS, "labels": INPUT_IDS}


@pytest.fixture
def fused_calls(monkeypatch):
    """The activation of each call that ran as one fused block."""
    calls, run_gated_mlp = [], gated_mlp_forward.run_gated_mlp

    def record(x, gate, up, down, activation):
        if (y := run_gated_mlp(x, gate, up, down, activation)) is not None:
            calls.append(activation)
        return y

    monkeypatch.setattr(gated_mlp_forward, "run_gated_mlp", record)
    return calls


def build_decoder(family="llama"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **tiny_models.TEXT_CONFIG | {"pad_token_id": 0})
    return transformers.AutoModelForCausalLM.from_config(config)


def add_lora(model, targets="all-linear"):
    randomize_adapters(fp.adapt(model, fp.SRSAConfig(basis=None, rank=4, alpha=8, target_modules=targets)))
    return model


def compute_loss_and_gradients(model, batch=BATCH):
    loss = model(**batch).loss
    return loss, torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])


def compute_reference(model, batch=BATCH):
    with fp.backend("reference"):
        return compute_loss_and_gradients(model, batch)


assert_close = functools.partial(torch.testing.assert_close, rtol=1e-3, atol=1e-5)

BATCH_BUILDERS = {
    "llava": tiny_models.build_llava_batch,
    "llava_next": tiny_models.build_llava_next_batch,
    "smolvlm": tiny_models.build_idefics3_batch,
    "qwen2_5_vl": tiny_models.build_qwen2_5_vl_batch,
    "qwen3_vl": tiny_models.build_qwen3_vl_batch,
    "gemma3": tiny_models.build_gemma3_batch,
}


@pytest.mark.parametrize("family", BATCH_BUILDERS)
def test_image_text_decoder_is_fused_and_keeps_its_names(fused_calls, family):
    model, batch = getattr(tiny_models, f"build_tiny_{family}")(), BATCH_BUILDERS[family]()
    class_names = {name: type(m).__name__ for name, m in model.named_modules() if type(m) is not nn.Linear}
    keys = set(model.state_dict())
    randomize_adapters(fp.adapt(model, fp.ORFLEXConfig(**tiny_models.TINY_ORFLEX)))
    assert keys <= set(model.state_dict())
    assert all(type(model.get_submodule(name)).__name__ == class_name for name, class_name in class_names.items())
    summary = fp.summary(model)
    assert summary.fused_blocks == sorted({name.rpartition(".")[0] for name in summary.layers})
    assert "   2 × " in next(line for line in str(summary).splitlines() if "fused as one gated block" in line)
    assert_close(compute_loss_and_gradients(model, batch), compute_reference(model, batch), atol=1e-4)
    assert len(fused_calls) == 2


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("llama", MLP_LAYERS),
        ("llama", ["up_proj"]),
        ("llama", ["down_proj"]),
        ("phi3", ["gate_up_proj", "down_proj"]),
        ("phi3", ["down_proj"]),
    ],
    ids=str,
)
def test_lora_block_is_fused_until_it_is_merged(fused_calls, family, targets):
    model = build_decoder(family)
    mlp_class = type(model.model.layers[0].mlp)
    assert fp.summary(add_lora(model, targets)).fused_blocks == BLOCKS
    expected = compute_reference(model)
    assert_close(compute_loss_and_gradients(model), expected)
    assert_close(fp.merge(model)(**BATCH).loss, expected[0])
    assert fused_calls == ["silu"] * 2 and type(model.model.layers[0].mlp) is mlp_class


def forward_with_relu(self, x):
    return self.down_proj(F.relu(self.gate_proj(x)) * self.up_proj(x))


# Each patch makes the block compute forward_with_relu. The second item is a part of the reason in the summary.
PATCHES = {
    "class": (lambda patch, mlp: patch(LlamaMLP, "forward", forward_with_relu), "its forward was replaced"),
    "instance": (lambda patch, mlp: patch(mlp, "forward", forward_with_relu.__get__(mlp)), "its forward was replaced"),
    "activation": (lambda patch, mlp: patch(mlp, "act_fn", nn.ReLU()), "activation was replaced"),
    "activation's instance": (lambda patch, mlp: patch(mlp.act_fn, "forward", F.relu), "activation was replaced"),
    "activation's class": (
        lambda patch, mlp: patch(type(mlp.act_fn), "forward", nn.functional.relu.__call__),
        "activation was replaced",
    ),
}


@pytest.mark.parametrize("name", PATCHES)
def test_replaced_forward_takes_effect_and_is_reported(monkeypatch, fused_calls, name):
    model, x, (apply_patch, reason) = add_lora(build_decoder()), torch.randn(2, 12, 32), PATCHES[name]
    mlp = model.model.layers[0].mlp
    apply_patch(monkeypatch.setattr, mlp)
    assert_close(mlp(x), forward_with_relu(mlp, x))
    summary = fp.summary(model)
    assert not fused_calls and BLOCKS[0] not in summary.fused_blocks and reason in summary.unfused_blocks[BLOCKS[0]]
    assert f"not fused: {summary.unfused_blocks[BLOCKS[0]]}" in str(summary)


def test_summary_explains_blocks_that_were_never_fused(monkeypatch):
    srsa = fp.summary(fp.adapt(build_decoder(), fp.SRSAConfig(target_modules="all-linear")))
    assert not srsa.fused_blocks and list(srsa.unfused_blocks) == BLOCKS
    assert not fp.summary(add_lora(build_decoder(), ["q", "v"])).unfused_blocks
    monkeypatch.setattr(LlamaMLP, "forward", forward_with_relu)
    assert "SiLU or GELU" in fp.summary(add_lora(build_decoder())).unfused_blocks[BLOCKS[0]]


def test_tiled_mlp_is_fused_with_lora_and_refused_with_orflex(fused_calls):
    def tile_mlps(layers):
        for mlp in (layer.mlp for layer in layers):
            mlp.forward = lambda x, forward=mlp.forward: torch.cat([forward(tile) for tile in x.chunk(3, 1)], 1)

    model = add_lora(build_decoder())
    expected = compute_reference(model)
    tile_mlps(model.model.layers)
    assert_close(compute_loss_and_gradients(model), expected)
    assert len(fused_calls) == 6

    model = fp.adapt(tiny_models.build_tiny_llava(), fp.ORFLEXConfig(**tiny_models.TINY_ORFLEX))
    tile_mlps(model.model.language_model.layers)
    with pytest.raises(RuntimeError, match="tiled"):
        model(**tiny_models.build_llava_batch())


@pytest.mark.parametrize("dispatch_first", [True, False])
def test_block_under_device_placement_hooks_is_fused(fused_calls, dispatch_first):
    def dispatch(model):
        return dispatch_model(model, {"model": "cpu", "lm_head": "cpu"}, force_hooks=True)

    expected = compute_reference(add_lora(build_decoder()))
    model = add_lora(dispatch(build_decoder())) if dispatch_first else dispatch(add_lora(build_decoder()))
    assert hasattr(model.model.layers[0].mlp, "_hf_hook") and fp.summary(model).fused_blocks == BLOCKS
    assert_close(compute_loss_and_gradients(model), expected)
    assert len(fused_calls) == 2
    unhooked = copy.deepcopy(model)
    remove_hook_from_submodules(unhooked)
    assert_close(compute_loss_and_gradients(unhooked), expected)
    assert len(fused_calls) == 4
    for mlp in (fp.unload(adapted).model.layers[0].mlp for adapted in (model, unhooked)):
        assert getattr(mlp, "_old_forward", mlp.forward).__func__ is LlamaMLP.forward


class Silu(nn.Module):
    """Has the name of the Hub's kernel, which needs a GPU and a download."""

    def forward(self, input):
        return F.silu(input)


class LocalRepository:
    def load(self):
        return Silu


@pytest.mark.parametrize("kernelize_first", [True, False])
def test_block_with_hub_activation_kernel_is_fused(fused_calls, kernelize_first):
    kernels = pytest.importorskip("kernels")

    def kernelize(model):
        with kernels.use_kernel_mapping({"SiLU": {"cpu": LocalRepository()}}, inherit_mapping=False):
            return kernels.kernelize(model, mode=kernels.Mode.TRAINING, device="cpu")

    model = add_lora(kernelize(build_decoder())) if kernelize_first else kernelize(add_lora(build_decoder()))
    assert model.model.layers[0].mlp.act_fn.forward.__func__ is Silu.forward
    assert fp.summary(model).fused_blocks == BLOCKS
    assert_close(compute_loss_and_gradients(model), compute_reference(model))
    assert len(fused_calls) == 2
