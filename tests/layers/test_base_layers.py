"""Base layers that are quantized, subclassed, hooked, parametrized or offloaded."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import fused_peft as fp
from fused_peft import verify
from fused_peft.compat import bitsandbytes
from fused_peft.compat.bitsandbytes import DequantizedWeight
from tests.stack_helpers import (
    METHODS,
    assert_identical,
    build_base_model,
    build_batch,
    build_config,
    compute_logits,
    get_trainable_parameters,
    perturb_trainable,
)
from tests.tiny_models import TINY_ORFLEX, build_tiny_llama

bnb = pytest.importorskip("bitsandbytes")
both_methods = pytest.mark.parametrize("method", METHODS)
pytestmark = pytest.mark.filterwarnings("ignore:The following device_map keys")
WIDTH, FEW_TOKENS, MANY_TOKENS = 64, 3, 96


def build_adapter_layer(method, linear):
    torch.manual_seed(1)
    layer_class, options = (fp.FusedSRSALinear, {}) if method == "srsa" else (fp.FusedORFLEXLinear, TINY_ORFLEX)
    layer = layer_class.from_linear(linear, **options)
    verify.randomize_adapters(layer)
    return layer


def run_forward_and_backward(layer, tokens):
    torch.manual_seed(2)
    x, dy = torch.randn(2, tokens, WIDTH, device=layer.up.device)
    with fp.image_mask(torch.arange(tokens) % 2 == 0):
        return verify.compute_outputs_and_gradients(layer, x, dy)


def build_quantized_pair(quant_type, device="cpu"):
    """Return a bitsandbytes layer, and an ``nn.Linear`` with its dequantized weight."""
    plain = nn.Linear(WIDTH, WIDTH)
    if quant_type == "int8":
        linear = bnb.nn.Linear8bitLt(WIDTH, WIDTH, has_fp16_weights=False)
    else:
        linear = bnb.nn.Linear4bit(WIDTH, WIDTH, quant_type=quant_type, compress_statistics=quant_type == "nf4")
    linear.load_state_dict(plain.state_dict())
    linear.to(device), plain.to(device)
    if quant_type == "int8":
        plain.weight.data = linear.weight.data * linear.weight.SCB[:, None] / 127
    else:
        plain.weight.data = bnb.functional.dequantize_4bit(linear.weight.data, linear.weight.quant_state)
    return linear, plain


@both_methods
@pytest.mark.parametrize("quant_type", ["nf4", "int8"])
def test_quantized_base(method, quant_type, backend, device):
    layer, plain = (build_adapter_layer(method, linear) for linear in build_quantized_pair(quant_type, device))
    # On a GPU the 8-bit product also rounds its input to 8 bits.
    tolerance = 5e-2 if quant_type == "int8" and device.type == "cuda" else 1e-4
    # An 8-bit layer's first call moves its scales, so fold both before and after one.
    for tokens in (MANY_TOKENS, FEW_TOKENS, MANY_TOKENS) if backend == "torch" else (MANY_TOKENS, FEW_TOKENS):
        torch.testing.assert_close(
            run_forward_and_backward(layer, tokens),
            run_forward_and_backward(plain, tokens),
            rtol=tolerance,
            atol=tolerance,
        )
    assert {parameter.dtype for parameter in get_trainable_parameters(layer).values()} == {torch.float32}


@both_methods
@pytest.mark.parametrize("quant_type", ["nf4", "int8"])
def test_only_many_tokens_fold_and_no_dequantized_weight_is_saved(method, quant_type, monkeypatch):
    layer, calls = build_adapter_layer(method, build_quantized_pair(quant_type)[0]), []
    monkeypatch.setattr(
        bitsandbytes, "DequantizedWeight", lambda *parts: calls.append(parts) or DequantizedWeight(*parts)
    )
    bases = {basis.get_tensor(torch.device("cpu"), torch.float32).data_ptr() for basis in layer.get_frozen_bases()}
    for tokens in (FEW_TOKENS, WIDTH - 1, MANY_TOKENS):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, saved=saved: saved.append(t) or t, lambda t: t):
            run_forward_and_backward(layer, tokens)
        weights = [t for t in saved if t.shape == (WIDTH, WIDTH) and t.is_floating_point()]
        folds = method == "srsa" and tokens == MANY_TOKENS
        assert len(calls) == folds
        # The folded weight is saved only if it is smaller than the activation that it replaces.
        assert len({t.data_ptr() for t in weights} - bases) == folds


@both_methods
@pytest.mark.parametrize("quant_type", ["nf4", "fp4"])
@pytest.mark.parametrize("evaluated_first", [False, True])
def test_a_4_bit_base_stays_differentiable_after_evaluation(method, quant_type, evaluated_first):
    linear, plain = build_quantized_pair(quant_type)
    if evaluated_first:
        linear.eval()(torch.randn(FEW_TOKENS, WIDTH))
    layer, plain = build_adapter_layer(method, linear), build_adapter_layer(method, plain)
    with fp.image_mask(torch.ones(FEW_TOKENS, dtype=torch.bool)):
        layer.eval()(torch.randn(FEW_TOKENS, WIDTH))
    tolerance = 2e-2 if evaluated_first else 1e-4  # bitsandbytes' repacking rounds the scales to bf16
    for tokens in (FEW_TOKENS, MANY_TOKENS):
        actual, expected = run_forward_and_backward(layer.train(), tokens), run_forward_and_backward(plain, tokens)
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


@both_methods
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("quant_type", ["nf4", "int8"])
def test_a_quantized_base_keeps_its_output_dtype_on_every_plan(method, quant_type, autocast, training):
    layer = build_adapter_layer(method, build_quantized_pair(quant_type)[0]).train(training)
    for tokens in (FEW_TOKENS, MANY_TOKENS):
        x = torch.randn(tokens, WIDTH)
        with torch.autocast("cpu", enabled=autocast), fp.image_mask(x[:, 0] > 0):
            assert layer(x).dtype == layer.base_layer(x).dtype


def test_a_4_bit_base_is_folded_in_its_compute_dtype():
    base = bnb.nn.Linear4bit(WIDTH, WIDTH, compute_dtype=torch.bfloat16).to("cpu")
    layer, x = build_adapter_layer("srsa", base), torch.randn(MANY_TOKENS, WIDTH)
    assert layer.plan_for(x.device, MANY_TOKENS) == "folded"
    y = layer(x)
    assert y.dtype is torch.float32 and torch.equal(y, y.bfloat16().float())


def test_a_hook_on_a_quantized_base_is_not_bypassed():
    linears = build_quantized_pair("nf4")
    for linear in linears:
        linear.register_forward_hook(lambda module, args, output: 2 * output)
    torch.testing.assert_close(
        *(run_forward_and_backward(build_adapter_layer("srsa", linear), MANY_TOKENS) for linear in linears),
        rtol=1e-4,
        atol=1e-4,
    )


@both_methods
@pytest.mark.parametrize("bits", [4, 8])
def test_quantized_transformers_model(method, bits, tmp_path):
    from transformers import BitsAndBytesConfig, LlamaForCausalLM

    def load_model():
        quantization = BitsAndBytesConfig(load_in_4bit=bits == 4, load_in_8bit=bits == 8, bnb_4bit_quant_type="nf4")
        return LlamaForCausalLM.from_pretrained(tmp_path, quantization_config=quantization, device_map="cpu")

    build_tiny_llama(hidden_size=WIDTH, intermediate_size=2 * WIDTH).save_pretrained(tmp_path)
    inputs = build_batch("orflex", images=False)
    model = perturb_trainable(fp.adapt(load_model(), build_config(method, modules_to_save=["norm"])))
    plain = load_model().dequantize().float()
    fp.save_adapter(model, tmp_path)
    fp.load_adapter(plain, tmp_path)
    with fp.image_mask(inputs["input_ids"] % 2 == 0):
        with torch.no_grad():
            assert_identical(
                compute_logits(fp.load_adapter(load_model(), tmp_path), inputs), compute_logits(model, inputs)
            )
        gradients = [
            torch.autograd.grad(m.train()(**inputs).loss, get_trainable_parameters(m).values()) for m in (model, plain)
        ]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)
    with pytest.raises(ValueError, match="cannot merge"):
        fp.merge(model)


class CustomForward(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class CustomCall(nn.Linear):
    def __call__(self, x):
        return 2 * super().__call__(x)


def patch_forward(linear):
    linear.forward = lambda x: 2 * nn.Linear.forward(linear, x)


MODIFICATIONS = {
    "custom forward": lambda linear: setattr(linear, "__class__", CustomForward),
    "custom call": lambda linear: setattr(linear, "__class__", CustomCall),
    "patched forward": patch_forward,
    "hook": lambda linear: linear.register_forward_hook(lambda module, args, output: 2 * output),
    "pre-hook": lambda linear: linear.register_forward_pre_hook(lambda module, args: 2 * args[0]),
    "backward hook": lambda linear: linear.register_full_backward_hook(lambda module, dx, dy: (2 * dx[0],)),
    "weight norm": parametrizations.weight_norm,
    "parametrized bias": lambda linear: parametrize.register_parametrization(linear, "bias", nn.Sigmoid()),
    "pruned": lambda linear: prune.l1_unstructured(linear, "weight", 0.5),
}


@both_methods
@pytest.mark.parametrize("modification", MODIFICATIONS)
def test_a_base_with_custom_behavior_is_called_and_not_merged(method, modification, tmp_path):
    linear, zero = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
    nn.init.zeros_(zero.weight)
    MODIFICATIONS[modification](linear)
    layer, update = build_adapter_layer(method, linear), build_adapter_layer(method, zero)
    for tokens in (FEW_TOKENS, MANY_TOKENS):
        expected = run_forward_and_backward(update, tokens)
        torch.manual_seed(2)
        base = verify.compute_outputs_and_gradients(linear, *torch.randn(2, tokens, WIDTH))
        expected |= {name: expected[name] + value for name, value in base.items()}
        torch.testing.assert_close(run_forward_and_backward(layer, tokens), expected, rtol=1e-4, atol=1e-4)
    with pytest.raises(ValueError, match="cannot merge"):
        fp.merge(layer)


def test_an_adapter_of_a_hooked_base_loads_into_a_plain_base(tmp_path):
    model, inputs = build_base_model("srsa"), build_batch("srsa")
    model.blocks[0].attn.proj.register_forward_hook(lambda *_: None)
    fp.adapt(model, fp.SRSAConfig()).blocks[0].attn.proj.bias.requires_grad_(True)
    fp.save_adapter(perturb_trainable(model), tmp_path)
    torch.testing.assert_close(
        compute_logits(fp.load_adapter(build_base_model("srsa"), tmp_path), inputs), compute_logits(model, inputs)
    )


def offload_block(model, block, directory):
    """Offload the named block to disk."""
    from accelerate import dispatch_model

    names = [name for name in (*model.state_dict(), *dict(model.named_buffers())) if not name.startswith(block)]
    return dispatch_model(model, dict.fromkeys(names, "cpu") | {block: "disk"}, offload_dir=directory)


BLOCKS = {"srsa": "blocks.1", "orflex": "model.language_model.layers.1"}


@both_methods
def test_dispatched_base_trains_and_loads(method, tmp_path):
    plain, inputs = perturb_trainable(fp.adapt(build_base_model(method), build_config(method))), build_batch(method)
    fp.save_adapter(plain, tmp_path)
    fresh = fp.adapt(offload_block(build_base_model(method), BLOCKS[method], tmp_path / "a"), build_config(method))
    for model in (fresh, offload_block(build_base_model(method), BLOCKS[method], tmp_path / "b")):
        fp.load_adapter(model, tmp_path)
        assert any(parameter.is_meta for parameter in model.parameters())
        gradients = [
            torch.autograd.grad(compute_logits(m, inputs).square().mean(), get_trainable_parameters(m).values())
            for m in (model, plain)
        ]
        torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)
    fp.save_adapter(model, tmp_path)
    assert_identical(
        get_trainable_parameters(fp.load_adapter(build_base_model(method), tmp_path)), get_trainable_parameters(plain)
    )


@both_methods
def test_an_offloaded_adapter_runs_but_cannot_be_saved_or_replaced(method, tmp_path):
    plain, inputs = perturb_trainable(fp.adapt(build_base_model(method), build_config(method))), build_batch(method)
    fp.save_adapter(plain, tmp_path)
    model = offload_block(copy.deepcopy(plain), BLOCKS[method], tmp_path / "disk")
    torch.testing.assert_close(compute_logits(model, inputs), compute_logits(plain, inputs))
    for action in (fp.save_adapter, fp.load_adapter):
        with pytest.raises(ValueError, match="offloaded"):
            action(model, tmp_path)


def test_training_an_offloaded_parameter_raises(tmp_path):
    with pytest.raises(ValueError, match="offloaded and cannot train"):
        fp.adapt(offload_block(build_base_model("srsa"), "head", tmp_path / "a"), build_config("srsa"))
    model = offload_block(fp.adapt(build_base_model("srsa"), build_config("srsa")), BLOCKS["srsa"], tmp_path / "b")
    with pytest.raises(RuntimeError, match="offloaded and cannot train"):
        compute_logits(model, build_batch("srsa")).sum().backward()
