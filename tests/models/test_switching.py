"""Several adapters on one base, `unload`, `disabled`, `use_adapter_values`, and heads that train in fp32."""

import copy
import pickle
import threading

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import fused_peft as fp
from fused_peft.models import disabling
from fused_peft.models.state.row_hashes import RowHashes
from fused_peft.serialization import load, save
from tests.serialization.helpers import (
    FIRST_LAYER_CONFIG,
    INPUT_IDS,
    assert_same_logits,
    both_methods,
    build_llama,
    build_mlp,
    build_text_model,
    snapshot_model,
)
from tests.stack_helpers import (
    assert_identical,
    build_base_model,
    build_batch,
    build_trained_model,
    compute_logits,
    get_trainable_parameters,
    perturb_trainable,
)
from tests.tiny_models import TINY_ORFLEX


def test_adapters_are_switched_by_name(tmp_path):
    configs = {
        "a": fp.ORFLEXConfig(**TINY_ORFLEX, modules_to_save=["multi_modal_projector"]),
        "b": fp.SRSAConfig(modules_to_save=["lm_head"]),
        "c": fp.SRSAConfig(modules_to_save=["lm_head"]),
    }
    model, inputs = build_trained_model("orflex", modules_to_save=[]), build_batch("orflex")
    expected = {"default": compute_logits(model, inputs)}
    for seed, (name, config) in enumerate(configs.items()):
        other = fp.adapt(build_base_model("orflex"), config)
        torch.manual_seed(seed)
        expected[name] = compute_logits(perturb_trainable(other), inputs)
        fp.save_adapter(other, tmp_path / name, {"name": name})
        assert_identical(compute_logits(fp.load_adapter(model, tmp_path / name, name=name), inputs), expected[name])
    for variant in (model, copy.deepcopy(model)):
        for name in ("b", "default", "a", "a", "c", "b"):
            assert_identical(compute_logits(fp.set_adapter(variant, name), inputs), expected[name])
    fp.save_adapter(model, tmp_path)
    assert fp.read_metadata(tmp_path) == {"name": "b"}
    with pytest.raises(ValueError, match=r"no adapter 'd'; it has \['a', 'b', 'c', 'default'\]"):
        fp.set_adapter(model, "d")

    # Without a name the active adapter is replaced; with an existing name, the adapter of that name.
    fp.load_adapter(fp.load_adapter(model, tmp_path / "a"), tmp_path / "b", name="c")
    assert_identical(compute_logits(fp.set_adapter(model, "b"), inputs), expected["a"])
    assert_identical(compute_logits(fp.set_adapter(model, "c"), inputs), expected["b"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_two_adapters_trained_alternately_equal_separate_models(dtype, tmp_path):
    x, model, separate_models, optimizers = torch.randn(6, 16, dtype=dtype), build_mlp().to(dtype), {}, []
    for name in "ab":
        separate_models[name] = fp.adapt(build_mlp().to(dtype), FIRST_LAYER_CONFIG)
        torch.manual_seed(ord(name))
        fp.save_adapter(perturb_trainable(separate_models[name]), tmp_path)
        fp.load_adapter(model, tmp_path, name=name)
        optimizers += [
            torch.optim.Adam(get_trainable_parameters(m).values(), lr=0.1) for m in (model, separate_models[name])
        ]
    for _ in range(2):
        sum(
            m(x).square().sum() for name in "ab" for m in (fp.set_adapter(model, name), separate_models[name])
        ).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for name in "ab":
        assert_identical(fp.set_adapter(model, name).state_dict(), separate_models[name].state_dict())
    assert_close(
        fp.set_adapter(pickle.loads(pickle.dumps(model)).double(), "a")(x.double()),
        separate_models["a"].double()(x.double()),
    )


@both_methods
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_unload_restores_the_base_model(method, dtype, tmp_path):
    fp.save_adapter(build_trained_model(method, rank=2), tmp_path)
    base = build_base_model(method).to(dtype)
    next(base.parameters()).requires_grad_(False)
    model = fp.load_adapter(perturb_trainable(fp.adapt(copy.deepcopy(base), fp.SRSAConfig())), tmp_path, name="other")
    assert fp.unload(model) is model
    assert_identical(model.state_dict(), base.state_dict())
    assert snapshot_model(model)[:2] == snapshot_model(base)[:2]
    assert not [key for module in model.modules() for key in vars(module) if "fused_peft" in key]
    with pytest.raises(ValueError, match="has no adapter"):
        fp.unload(model)


def test_restoring_the_base_is_refused_after_a_base_tensor_was_modified(tmp_path):
    model = fp.adapt(build_llama(), fp.SRSAConfig())
    fp.save_adapter(model, tmp_path)
    fp.load_adapter(model, tmp_path, name="other").model.norm.requires_grad_()
    expected = perturb_trainable(model).requires_grad_(False)(INPUT_IDS).logits
    for action in (fp.unload, lambda m: fp.set_adapter(m, "default"), lambda m: fp.disabled(m).__enter__()):
        with pytest.raises(ValueError, match=r"model\.norm\.weight is unknown"):
            action(model)
        assert_identical(model(INPUT_IDS).logits, expected)


@pytest.mark.parametrize("history", ["none", "deep copy", "pickle", "switch", "load_state_dict", "assign"])
def test_disabled_detects_a_fused_step_on_a_base_parameter_that_is_frozen_again(history, tmp_path):
    model = fp.adapt(build_llama(), fp.SRSAConfig())
    if history == "switch":
        fp.save_adapter(model, tmp_path)
        fp.load_adapter(model, tmp_path, name="other")
    elif history in ("load_state_dict", "assign"):
        model.load_state_dict(build_llama(seed=1).state_dict(), assign=history == "assign")
    elif history != "none":
        model = copy.deepcopy(model) if history == "deep copy" else pickle.loads(pickle.dumps(model))
    with fp.disabled(model):
        pass
    embedding = model.get_input_embeddings().requires_grad_()
    model(INPUT_IDS, labels=INPUT_IDS).loss.backward()
    torch.optim.Adam(embedding.parameters(), fused=True).step()
    embedding.requires_grad_(False).zero_grad()
    for variant in (model, copy.deepcopy(model)):
        with pytest.raises(ValueError, match=r"embed_tokens\.weight is unknown"), fp.disabled(variant):
            pass


def test_disabled_reads_the_base_only_once_after_a_copy(monkeypatch):
    model, read_tensors = fp.adapt(build_llama(), fp.SRSAConfig()), []
    monkeypatch.setattr(RowHashes, "find_first_changed_row", lambda _, tensor: read_tensors.append(tensor))
    model_copy, read_counts = copy.deepcopy(model), []
    for variant in (model, model_copy, model_copy):
        variant(INPUT_IDS, labels=INPUT_IDS).loss.backward()
        with fp.disabled(variant):
            read_counts.append(len(read_tensors))
        read_tensors.clear()
    assert read_counts == [0, len(list(build_llama().parameters())), 0]


def test_state_dict_defines_a_new_base_only_if_it_is_complete():
    new_base = build_llama(seed=1, tie_word_embeddings=True)
    state_dict = {f"model.{name}": value for name, value in new_base.named_parameters()}  # a tied weight occurs once
    wrapper = nn.ModuleDict({"model": fp.adapt(build_llama(tie_word_embeddings=True), fp.SRSAConfig())})
    wrapper.load_state_dict({k: v for k, v in state_dict.items() if k != "model.model.norm.weight"}, strict=False)
    with pytest.raises(ValueError, match="is unknown"), fp.disabled(wrapper):
        pass
    wrapper.load_state_dict(state_dict, strict=False)
    for model in (perturb_trainable(wrapper.model), copy.deepcopy(wrapper.model)):
        with fp.disabled(model):
            assert_same_logits(model, new_base)


def test_adapter_can_untie_the_head(tmp_path):
    source = perturb_trainable(fp.adapt(build_llama(tie_word_embeddings=True), fp.SRSAConfig()))
    manifest, tensors = save.collect_adapter_tensors(source)
    manifest.whole = manifest.untied = ["lm_head.weight"]
    tensors["lm_head.weight"] = torch.randn(64, 32)
    source.lm_head.weight = nn.Parameter(tensors["lm_head.weight"])
    model = load.load_adapter_tensors(build_llama(tie_word_embeddings=True), manifest, tensors)
    assert_same_logits(model, source)
    fp.save_adapter(model, tmp_path)
    assert_same_logits(fp.load_adapter(build_llama(tie_word_embeddings=True), tmp_path), source)
    assert_same_logits(fp.set_adapter(fp.load_adapter(model, tmp_path, name="other"), "default"), source)
    assert_same_logits(fp.unload(model), build_llama(tie_word_embeddings=True))
    assert model.lm_head.weight is model.model.embed_tokens.weight


@both_methods
def test_use_adapter_values_between_a_forward_and_its_backward(method):
    model, inputs = build_trained_model(method), build_batch(method)
    reference, earlier = save.collect_adapter_tensors(model), compute_logits(model, inputs)
    parameters = get_trainable_parameters(perturb_trainable(model))
    expected = torch.autograd.grad(compute_logits(model, inputs).sum(), list(parameters.values()))
    output = compute_logits(model, inputs)
    with disabling.use_adapter_values(model, *reference):
        assert_close(compute_logits(model, inputs), earlier)
    assert all(parameter is parameters[name] for name, parameter in get_trainable_parameters(model).items())
    assert_identical(torch.autograd.grad(output.sum(), list(parameters.values())), expected)


def test_disabled_applies_until_the_last_thread_exits():
    model, x = perturb_trainable(fp.adapt(build_mlp().eval(), FIRST_LAYER_CONFIG)), torch.randn(6, 16)
    expected, parameters, entered, may_exit = (
        model(x),
        get_trainable_parameters(model),
        threading.Event(),
        threading.Event(),
    )

    def handle_request():
        with fp.disabled(model):
            entered.set()
            may_exit.wait(30)

    with fp.disabled(model):
        (thread := threading.Thread(target=handle_request)).start()
        assert entered.wait(30)
    output_in_other_block = model(x)
    may_exit.set()
    thread.join()
    assert_identical((output_in_other_block, model(x)), (build_mlp().eval()(x), expected))
    assert all(parameter is parameters[name] for name, parameter in get_trainable_parameters(model).items())


def test_load_adapter_takes_effect_inside_autocast(tmp_path):
    model, x = fp.adapt(build_mlp().eval(), FIRST_LAYER_CONFIG), torch.randn(6, 16)
    fp.save_adapter(other := perturb_trainable(copy.deepcopy(model)), tmp_path)
    with torch.autocast("cpu"):
        model(x)
        assert_identical(fp.load_adapter(model, tmp_path)(x), other(x))


def test_quantized_pooler_stays_frozen(tmp_path):
    build_text_model("deberta-v2", "ForSequenceClassification", pooler_hidden_size=32).save_pretrained(tmp_path)
    bits = transformers.BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=["classifier"])
    model_class = transformers.AutoModelForSequenceClassification
    model = fp.adapt(model_class.from_pretrained(tmp_path, quantization_config=bits, device_map="cpu"), fp.SRSAConfig())
    assert fp.summary(model).also_trained == ["classifier"]


def test_extra_modules_to_save_train_in_addition_to_the_head():
    model = fp.adapt(build_base_model("srsa"), fp.SRSAConfig(extra_modules_to_save=["blocks.1"]))
    summary = fp.summary(model)
    assert {name.partition(".1.")[0] for name in summary.also_trained} == {"blocks", "head"}
    assert list(summary.layers) == ["blocks.0.attn.qkv", "blocks.0.attn.proj"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_trainable_modules_of_a_half_precision_model_are_fp32(dtype, tmp_path):
    base = build_text_model("roberta", "ForSequenceClassification").to(dtype)
    config = fp.SRSAConfig(extra_modules_to_save=["layer.0.output", "embeddings.LayerNorm"])
    model = perturb_trainable(fp.adapt(copy.deepcopy(base), config))
    assert {parameter.dtype for parameter in get_trainable_parameters(model).values()} == {torch.float32}
    output = model(INPUT_IDS).logits
    assert (output.dtype, model.dtype) == (dtype, dtype)
    scaler, optimizer = (
        torch.amp.GradScaler("cpu", 4),
        torch.optim.SGD(get_trainable_parameters(model).values(), lr=1e-6),
    )
    before = model.classifier.out_proj.bias.clone()
    scaler.scale(output.sum()).backward()
    scaler.step(optimizer)
    assert not model.classifier.out_proj.bias.equal(before)

    fp.save_adapter(model, tmp_path)
    assert_identical(fp.load_adapter(copy.deepcopy(base), tmp_path)(INPUT_IDS).logits, model(INPUT_IDS).logits)
    with fp.disabled(model):
        assert_identical(model(INPUT_IDS).logits, base(INPUT_IDS).logits)
    with torch.autocast("cpu", dtype):
        assert model(INPUT_IDS).logits.dtype is dtype
    assert copy.deepcopy(model).float()(INPUT_IDS).logits.dtype is torch.float32
    assert {parameter.dtype for parameter in fp.merge(model).parameters()} == {dtype}
    assert type(model.classifier.dense) is nn.Linear


def test_upcast_head_compiles_and_lm_head_stays_in_half_precision():
    model, x = fp.adapt(build_mlp().eval().bfloat16(), FIRST_LAYER_CONFIG), torch.randn(6, 16, dtype=torch.bfloat16)
    assert_identical(torch.compile(model, backend="eager", fullgraph=True)(x), model(x))
    model = fp.adapt(build_llama().bfloat16(), fp.SRSAConfig(modules_to_save=["lm_head", "embed_tokens"]))
    assert {model.dtype, model.lm_head.weight.dtype} == {torch.bfloat16}
