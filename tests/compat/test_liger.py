"""Liger's patches compose with the fused MLP, in either order and through Trainer and TRL."""

import sys
import types

import pytest
import torch
import transformers
from torch.nn import functional as F

import fused_peft as fp
from fused_peft.compat import liger
from fused_peft.models.discovery.gated_mlp_probe import detect_gated_mlp
from fused_peft.verify import randomize_adapters
from tests import tiny_models
from tests.models.patching.test_gated_mlp_forward import (
    BATCH,
    BLOCKS,
    INPUT_IDS,
    add_lora,
    assert_close,
    build_decoder,
    compute_loss_and_gradients,
    compute_reference,
    fused_calls,  # noqa: F401 (a fixture)
)

monkey_patch = pytest.importorskip("liger_kernel.transformers.monkey_patch")

from liger_kernel.transformers import geglu, rms_norm, swiglu  # noqa: E402


@pytest.fixture(autouse=True)
def liger_calls(monkeypatch):
    """Record the calls of the kernels that fail in Triton's interpreter, and compute them by formulas."""
    calls = []

    def replace_function(module, name, formula):
        def apply(*args):
            calls.append(name)
            return formula(*args)

        monkeypatch.setattr(module, name, types.SimpleNamespace(apply=apply))

    def normalize(x, weight, eps, offset, *_):
        return F.rms_norm(x, x.shape[-1:], weight + offset, eps)

    replace_function(rms_norm, "LigerRMSNormFunction", normalize)
    replace_function(swiglu, "LigerSiLUMulFunction", lambda g, u, *_: F.silu(g) * u)
    replace_function(geglu, "LigerGELUMulFunction", lambda g, u: F.gelu(g, approximate="tanh") * u)
    # Liger rebinds classes, functions and methods in transformers' modules, for the whole process.
    for class_name in ("LlamaForCausalLM", "Phi3ForCausalLM", "GemmaForCausalLM", "LlavaForConditionalGeneration"):
        model_class = getattr(transformers, class_name)
        monkeypatch.setattr(model_class, "forward", model_class.forward)
        module = sys.modules[model_class.__module__]
        for name, value in vars(module).items():
            if name.endswith(("MLP", "RMSNorm", "apply_rotary_pos_emb")):
                monkeypatch.setattr(module, name, value)
    return calls


def apply_liger(model, **options):
    monkey_patch._apply_liger_kernel_to_instance(model, **options)
    return model


def assert_only_norms_ran(liger_calls):
    assert set(liger_calls) == {"LigerRMSNormFunction"}


@pytest.mark.parametrize("forward_name", liger._GATED_MLPS)
def test_table_entry_matches_what_liger_computes(monkeypatch, forward_name):
    class_name = forward_name.removesuffix(".forward")
    mlp_class = getattr(geglu if "GEGLU" in class_name else swiglu, class_name)
    mlp = mlp_class(types.SimpleNamespace(hidden_size=8, intermediate_size=12, hidden_act="silu"))
    entry = liger.get_gated_mlp(mlp_class.forward)
    monkeypatch.setattr(liger, "_GATED_MLPS", {})  # so that the probe runs the forward
    assert detect_gated_mlp(mlp, mlp_class)[:2] == entry


@pytest.mark.parametrize(
    ("family", "order"),
    [
        *(("llama", order) for order in ("classes", "instance before adapt", "instance after adapt")),
        ("phi3", "instance after adapt"),
        ("gemma", "instance after adapt"),
    ],
)
def test_mlp_stays_fused_with_norms_rope_and_loss(device, fused_calls, liger_calls, family, order):  # noqa: F811
    batch = {name: tensor.to(device) for name, tensor in BATCH.items()}
    plain = add_lora(build_decoder(family)).to(device)
    expected = compute_reference(plain, batch)
    if order == "classes":
        monkey_patch._apply_liger_kernel(family)
    model = build_decoder(family)
    model = add_lora(apply_liger(model) if order == "instance before adapt" else model)
    model.load_state_dict(plain.state_dict())
    model = (apply_liger(model) if order == "instance after adapt" else model).to(device).train()
    assert fp.summary(model).fused_blocks == BLOCKS
    assert_close(compute_loss_and_gradients(model, batch), expected)
    assert len(fused_calls) == 2
    assert_only_norms_ran(liger_calls)
    assert model(**batch).logits is None  # the fused loss ran

    assert_close(fp.merge(model)(**batch).loss, expected[0])
    assert len(set(liger_calls)) == 2  # Liger's MLP is back


def test_fused_loss_uses_adapted_head(device):
    batch = {name: tensor.to(device) for name, tensor in BATCH.items()}
    model = add_lora(build_decoder(), ["lm_head", "down_proj"]).to(device).train()
    expected = compute_reference(model, batch)
    assert_close(compute_loss_and_gradients(apply_liger(model), batch), expected)


@pytest.mark.parametrize("mode", ["reentrant", "non-reentrant", "compiled"])
def test_orflex_stays_fused(liger_calls, mode):
    model, batch = tiny_models.build_tiny_llava().train(), tiny_models.build_llava_batch()
    randomize_adapters(fp.adapt(model, fp.ORFLEXConfig(**tiny_models.TINY_ORFLEX)))
    expected = compute_reference(model, batch)[1]
    apply_liger(model, rope=False, fused_linear_cross_entropy=False)
    mlp = model.model.language_model.layers[0].mlp
    assert liger.get_gated_mlp(vars(mlp)["forward"].__func__)
    if mode == "compiled":
        mlp.compile(backend="aot_eager", fullgraph=True)
    else:
        model.gradient_checkpointing_enable({"use_reentrant": mode == "reentrant"})
    model(**batch).loss.backward()
    assert_close([p.grad for p in model.parameters() if p.requires_grad], list(expected), atol=1e-4)
    assert_only_norms_ran(liger_calls)


def test_hook_on_liger_mlp_is_called(fused_calls):  # noqa: F811
    model, outputs = apply_liger(add_lora(build_decoder()), rope=False), []
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: outputs.append(output))
    model(INPUT_IDS)
    assert len(outputs) == 1 and len(fused_calls) == 2


@pytest.mark.parametrize("library", ["transformers", "trl"])
def test_trainer_with_liger_reaches_same_parameters(tmp_path, fused_calls, liger_calls, library):  # noqa: F811
    def train(use_liger_kernel):
        model = add_lora(build_decoder(), ["q_proj", "gate_proj", "up_proj", "down_proj", "lm_head"])
        options = {"max_steps": 2, "optim": "sgd", "learning_rate": 0.1, "save_strategy": "no", "report_to": []}
        options |= {"use_cpu": not torch.cuda.is_available(), "bf16": False, "use_liger_kernel": use_liger_kernel}
        rows = [{"input_ids": ids, "labels": ids} for ids in INPUT_IDS.tolist()]
        if library == "trl":
            trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
            from tests.stack_helpers import build_tiny_tokenizer

            data = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": build_tiny_tokenizer()}
            trl.SFTTrainer(model, trl.SFTConfig(str(tmp_path), **options), **data).train()
        else:
            transformers.Trainer(model, transformers.TrainingArguments(tmp_path, **options), train_dataset=rows).train()
        return [parameter for parameter in model.parameters() if parameter.requires_grad]

    expected, call_count = train(use_liger_kernel=False), len(fused_calls)
    assert_close(train(use_liger_kernel=True), expected)
    assert len(fused_calls) == 2 * call_count > 0
    assert_only_norms_ran(liger_calls)
