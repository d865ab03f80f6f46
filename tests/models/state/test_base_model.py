"""Which base tensors an adapter file stores, and how it distinguishes its base model from another."""

import copy
import json

import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import fused_peft as fp
from fused_peft.models.state import model_state, row_hashes
from fused_peft.serialization import adapter_file, save
from tests.serialization.helpers import (
    FILE_NAME,
    FIRST_LAYER_CONFIG,
    INPUT_IDS,
    assert_load_refused,
    assert_same_logits,
    build_llama,
    build_mlp,
    build_text_model,
    save_and_get_stored_shapes,
)
from tests.stack_helpers import assert_identical, get_trainable_parameters, perturb_trainable
from tests.tiny_models import TEXT_CONFIG, build_tiny_vit


@pytest.mark.parametrize("copied", [False, True])
def test_randomly_initialized_pooler_is_saved_and_stays_frozen(copied, tmp_path):
    build_text_model("bert", "ForMaskedLM").save_pretrained(tmp_path)
    first, second = (transformers.BertForSequenceClassification.from_pretrained(tmp_path) for _ in range(2))
    first = perturb_trainable(fp.adapt(copy.deepcopy(first) if copied else first, fp.SRSAConfig()))
    names = {name.rpartition(".")[0] for name in save_and_get_stored_shapes(first, tmp_path)}
    assert names == {"bert.pooler.dense", "classifier"}
    assert_same_logits(fp.load_adapter(second, tmp_path), first)
    assert get_trainable_parameters(second).keys() == get_trainable_parameters(first).keys()


def test_modules_outside_a_backbone_are_saved_whatever_their_size(tmp_path):
    def build_model(seed):
        backbone = build_llama()
        torch.manual_seed(seed)
        parts = {"lm": backbone, "projector": nn.Linear(32, 32), "prompt": nn.Embedding(4000, 32)}
        return nn.ModuleDict(parts)

    model = perturb_trainable(fp.adapt(build_model(1), fp.SRSAConfig()))
    assert save_and_get_stored_shapes(model, tmp_path).keys() == {"projector.weight", "projector.bias", "prompt.weight"}
    assert_identical(fp.load_adapter(build_model(2), tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize("size", [60, 67])
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])  # GPT-2 ties its head, and has no vocab_size attribute
def test_only_added_rows_of_a_resized_vocabulary_are_saved(model_type, when, size, tmp_path):
    build_text_model(model_type, "ForCausalLM").save_pretrained(tmp_path)
    first, second = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path) for _ in range(2))
    steps = [lambda: first.resize_token_embeddings(size, mean_resizing=False), lambda: fp.adapt(first, fp.SRSAConfig())]
    for step in steps if when == "before" else reversed(steps):
        step()
    assert set(save_and_get_stored_shapes(perturb_trainable(first), tmp_path).values()) == {(max(size - 64, 0), 32)}
    assert adapter_file.read_manifest(tmp_path).base["vocab_size"] == size
    assert_load_refused(second, tmp_path, rf"resize_token_embeddings\({size}\)")
    second.resize_token_embeddings(size, mean_resizing=False)
    assert_same_logits(fp.load_adapter(second, tmp_path), first, torch.tensor([[1, size - 2, size - 1]]))


def test_embedding_is_saved_whole_if_its_original_size_is_unknown(tmp_path):
    model = build_text_model("gpt2", "ForCausalLM")
    model.resize_token_embeddings(66, mean_resizing=False)
    assert save_and_get_stored_shapes(fp.adapt(model, fp.SRSAConfig()), tmp_path) == {
        "transformer.wte.weight": (66, 32)
    }


def apply_fused_step(weight):
    weight.grad = torch.ones_like(weight)
    torch.optim.Adam([weight], fused=True).step()


CHANGES = {
    "one last bit": lambda w: w.data[0, 1:2].copy_(torch.nextafter(w.data[0, 1:2], torch.ones(1, dtype=w.dtype))),
    "two signs": lambda w: w.data[0, 3:8:4].neg_(),
    "two columns swapped": lambda w: w.data.copy_(w.data[:, [4, 1, 2, 3, 0, *range(5, 32)]]),
    "two rows swapped": lambda w: w.data.copy_(w.data[[1, 0, *range(2, len(w))]]),
    "a fused optimizer": apply_fused_step,
    "new storage": lambda w: setattr(w, "data", w.data * 2),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("change", CHANGES)
def test_frozen_tensor_that_changed_is_saved(change, dtype, tmp_path):
    model = fp.adapt(build_llama().to(dtype), fp.SRSAConfig())
    CHANGES[change](model.model.layers[1].mlp.up_proj.weight)
    assert save_and_get_stored_shapes(model, tmp_path) == {"model.layers.1.mlp.up_proj.weight": (48, 32)}
    assert_identical(fp.load_adapter(build_llama().to(dtype), tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize(
    "dtypes",
    ["float32 bfloat16", "float32 float16 float32", "bfloat16 float32", "bfloat16 float16", "float16 bfloat16 float64"],
)
def test_cast_after_adapt_is_not_a_change_and_does_not_mask_one(dtypes, tmp_path):
    first, *others = (getattr(torch, name) for name in dtypes.split())
    model = fp.adapt(build_llama().to(first), fp.SRSAConfig())
    model.lm_head.weight.data[60, 5] += 0.25
    for dtype in others:
        model.to(dtype)
    assert save_and_get_stored_shapes(model, tmp_path) == {"lm_head.weight": (4, 32)}
    fp.load_adapter(build_llama().to(first), tmp_path)


def test_update_below_the_original_precision_is_a_change(tmp_path):
    model = fp.adapt(build_llama().bfloat16(), fp.SRSAConfig()).float()
    model.model.norm.weight.data += 1e-6
    assert save_and_get_stored_shapes(model, tmp_path) == {"model.norm.weight": (32,)}


def test_row_hashes_depend_only_on_the_values(monkeypatch):
    values = torch.randn(9, 7)
    expected = row_hashes.compute_row_hashes(values)
    monkeypatch.setattr(row_hashes, "_CPU_CHUNK_BYTES", 64)
    for same in (values, values.T.contiguous().T, torch.cat([torch.ones(1), values.flatten()])[1:].view(9, 7)):
        assert expected.find_first_changed_row(same) is None
    experts = torch.zeros(3, 600, 512, dtype=torch.bfloat16)
    monkeypatch.undo()
    hashes = row_hashes.compute_row_hashes(experts)
    experts[2, 599, 7] = 1
    assert (hashes.find_first_changed_row(experts), hashes.find_first_changed_row(experts.float())) == (2, 2)
    for odd in (torch.tensor(3), torch.tensor([True, False]), torch.ones(0, 3), torch.ones(3, 0), values.cfloat()):
        assert row_hashes.compute_row_hashes(odd).find_first_changed_row(odd) is None
        assert row_hashes.compute_row_hashes(odd).find_first_changed_row(torch.zeros_like(odd)) == (
            0 if odd.numel() else None
        )


@pytest.mark.parametrize("loaded_dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("saved_dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_same_base_loads_in_any_precision_and_no_other_does(saved_dtype, loaded_dtype, tmp_path):
    fp.save_adapter(perturb_trainable(fp.adapt(build_llama().to(saved_dtype), fp.SRSAConfig())), tmp_path)
    fp.load_adapter(build_llama().to(loaded_dtype), tmp_path)
    fp.load_adapter(build_llama().to(loaded_dtype).float(), tmp_path)
    edited = build_llama()
    edited.model.embed_tokens.weight.data[5:7] *= -1  # rows that the fingerprint's sample does not include
    assert_load_refused(edited.to(loaded_dtype), tmp_path, r"other values in model\.embed_tokens\.weight")
    other = build_llama(seed=1).to(loaded_dtype)
    assert_load_refused(other, tmp_path, r"other values in model\.embed_tokens\.weight.*check_base=False")
    fp.load_adapter(other, tmp_path, check_base=False)
    assert_load_refused(other, tmp_path, "other values")


def test_base_that_differs_in_one_entry_or_lacks_a_tensor_is_refused(tmp_path):
    fp.save_adapter(fp.adapt(build_llama(attention_bias=True), fp.SRSAConfig()), tmp_path)
    edited = build_llama(attention_bias=True)
    edited.lm_head.weight.data[33, 3] = 0
    assert_load_refused(edited, tmp_path, r"other values in lm_head\.weight")
    edited.model.layers[0].self_attn.q_proj.bias = None
    assert_load_refused(edited, tmp_path, r"had model\.layers\.0\.self_attn\.q_proj\.bias, which this one lacks")


def test_loading_into_a_base_that_changed_after_adapt_is_refused(tmp_path):
    model = fp.adapt(build_llama(), fp.SRSAConfig())
    fp.save_adapter(model, tmp_path)
    model.model.norm.weight.data[7] += 0.1
    assert_load_refused(model, tmp_path, r"other values in model\.norm\.weight")


@pytest.mark.parametrize("precision", ["fp32", "bf16", "4 bits"])
def test_base_with_a_small_update_merged_in_is_refused(precision, tmp_path):
    def load_base(directory):
        bits = transformers.BitsAndBytesConfig(load_in_4bit=True) if precision == "4 bits" else None
        dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        model_class = transformers.LlamaForCausalLM
        return model_class.from_pretrained(
            tmp_path / directory, dtype=dtype, quantization_config=bits, device_map="cpu"
        )

    model = build_llama(hidden_size=64, intermediate_size=64)
    model.save_pretrained(tmp_path / "base")
    fp.adapt(model, fp.SRSAConfig()).model.layers[0].self_attn.q_proj.lam.data += 1e-3 * torch.randn(64)
    fp.save_adapter(model, tmp_path)
    fp.merge(model).save_pretrained(tmp_path / "merged")
    fp.load_adapter(load_base("base"), tmp_path)
    with pytest.raises(ValueError, match=r"model\.layers\.0\.self_attn\.[qk]_proj\.weight"):
        fp.load_adapter(load_base("merged"), tmp_path)


@pytest.mark.parametrize("name", ["0.lam", "2.weight", "1.running_var"])
def test_value_that_is_not_finite_is_not_saved(name, tmp_path):
    model = fp.adapt(build_mlp(), FIRST_LAYER_CONFIG)
    fp.save_adapter(model, tmp_path)
    previous_content = (tmp_path / FILE_NAME).read_bytes()
    model.state_dict()[name].view(-1)[1] = torch.inf
    with pytest.raises(ValueError, match=f"cannot save {name}: it holds NaN or infinity"):
        fp.save_adapter(model, tmp_path)
    assert (tmp_path / FILE_NAME).read_bytes() == previous_content


def test_flipped_bit_in_a_tensor_is_detected(tmp_path):
    fp.save_adapter(fp.adapt(build_mlp(), FIRST_LAYER_CONFIG), tmp_path)
    content = bytearray((tmp_path / FILE_NAME).read_bytes())
    content[-1] ^= 1
    (tmp_path / FILE_NAME).write_bytes(content)
    assert_load_refused(build_mlp(), tmp_path, "damaged: .* wrong checksum")


class Task(nn.Module):
    """A wrapper like a LightningModule."""

    def __init__(self, model, weighted=False):
        super().__init__()
        self.model, self.loss_weight = model, nn.Parameter(torch.ones(())) if weighted else None


WRAPPERS = {
    "an average": lambda model: torch.optim.swa_utils.AveragedModel(fp.adapt(model, fp.SRSAConfig())),
    "a task": lambda model: Task(fp.adapt(model, fp.SRSAConfig())),
    "a task with a parameter": lambda model: Task(fp.adapt(model, fp.SRSAConfig()), weighted=True),
    "a task that was adapted": lambda model: fp.adapt(Task(model), fp.SRSAConfig()),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_file_loads_into_both_a_wrapper_and_its_inner_model(wrapper, tmp_path):
    base, x = build_tiny_vit(), torch.randn(2, 3, 16, 16)
    wrapped, second_wrapper = (perturb_trainable(WRAPPERS[wrapper](copy.deepcopy(base))) for _ in range(2))
    (inner,), (second_inner,) = wrapped.children(), second_wrapper.children()
    inner.norm.bias.data += 1
    fp.save_adapter(wrapped, tmp_path)
    bare = fp.load_adapter(copy.deepcopy(base), tmp_path)
    assert_identical(bare(x), inner(x))
    assert_identical(fp.load_adapter(second_wrapper, tmp_path).state_dict(), wrapped.state_dict())
    fp.save_adapter(perturb_trainable(bare), tmp_path)
    fp.load_adapter(second_wrapper, tmp_path)
    assert_identical(second_inner(x), bare(x))
    with fp.disabled(second_wrapper):
        assert_close(second_inner(x), base(x))


def test_error_for_an_ambiguous_wrapper_names_the_attribute(tmp_path):
    task = Task(fp.adapt(build_tiny_vit(), fp.SRSAConfig()))
    task.ema = torch.optim.swa_utils.AveragedModel(task.model)
    with pytest.raises(ValueError, match=r"two copies of one model; pass its \.model, or its \.ema\.module"):
        fp.save_adapter(task, tmp_path)
    fp.save_adapter(fp.adapt(Task(build_tiny_vit(), weighted=True), fp.SRSAConfig()), tmp_path)
    assert_load_refused(build_tiny_vit(), tmp_path, r"load it there, or save \.model")


def test_save_pretrained_keeps_the_metadata_and_renames_a_merged_adapter(tmp_path):
    model = perturb_trainable(fp.adapt(build_llama(), fp.SRSAConfig()))
    fp.save_adapter(model, tmp_path / "first", {"task": "a"})
    for source in (model, fp.load_adapter(build_llama(), tmp_path / "first")):
        source.save_pretrained(tmp_path / "second")
        assert fp.read_metadata(tmp_path / "second") == {"task": "a"}
    with pytest.raises(ValueError, match="whose adapter transformers would skip"):
        transformers.LlamaForCausalLM.from_pretrained(tmp_path / "second")
    fp.merge(model).save_pretrained(tmp_path / "second")
    assert type(model) is transformers.LlamaForCausalLM
    assert_same_logits(type(model).from_pretrained(tmp_path / "second"), model)
    assert not (tmp_path / "second" / FILE_NAME).exists()
    assert_same_logits(fp.load_adapter(build_llama(), tmp_path / "second/adapter-before-merge-1.bak"), source)


@pytest.mark.parametrize("model_type", ["llama", "bart", "t5"])
def test_head_that_was_tied_stays_merged(model_type, tmp_path):
    sizes = {
        "llama": TEXT_CONFIG,
        "t5": {"num_layers": 1, "d_ff": 8},
        "bart": {"encoder_layers": 1, "decoder_layers": 1},
    }[model_type]
    config = transformers.AutoConfig.for_model(model_type, **sizes | {"vocab_size": 64, "hidden_size": 32})
    config.tie_word_embeddings = True
    auto = transformers.AutoModelForCausalLM if model_type == "llama" else transformers.AutoModelForSeq2SeqLM
    inputs = {"input_ids": INPUT_IDS} | ({} if model_type == "llama" else {"decoder_input_ids": INPUT_IDS})
    model = perturb_trainable(fp.adapt(auto.from_config(config).eval(), fp.SRSAConfig(target_modules=["lm_head"])))
    expected = model(**inputs).logits
    fp.merge(model).tie_weights()
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["tie_word_embeddings"] is False
    for merged in (model, auto.from_pretrained(tmp_path)):
        assert_close(merged(**inputs).logits, expected, rtol=1e-4, atol=1e-4)


def test_transformers_base_is_described(tmp_path, monkeypatch):
    snapshot = tmp_path / "models--some--llama" / "snapshots" / ("c" * 40)
    build_llama().save_pretrained(snapshot)
    model_class, options = (
        transformers.LlamaForSequenceClassification,
        {"id2label": {1: "no", 0: "yes"}, "pad_token_id": 3},
    )
    model = fp.adapt(model_class.from_pretrained(snapshot, **options), fp.SRSAConfig())
    expected = {"library": "transformers", "class": model_class.__name__, "labels": ["yes", "no"], "vocab_size": None}
    expected |= {"options": {"pad_token_id": 3}, "subfolder": None}
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    for model.name_or_path, revision in ((str(snapshot), None), ("some/llama", "c" * 40)):
        fp.save_adapter(model, tmp_path)
        assert adapter_file.read_manifest(tmp_path).base == expected | {
            "name": model.name_or_path,
            "revision": revision,
        }


def test_timm_base_is_described_and_its_new_classifier_saved_though_frozen(tmp_path):
    model = timm.create_model("vit_tiny_patch16_224.augreg_in21k", depth=1, img_size=32, num_classes=2)
    model.pretrained_cfg["label_names"] = ["cat", "dog"]
    assert save_and_get_stored_shapes(fp.adapt(model, fp.SRSAConfig(modules_to_save=[])), tmp_path).keys() == {
        "head.weight",
        "head.bias",
    }
    base = adapter_file.read_manifest(tmp_path).base
    assert (base["name"], base["labels"]) == ("vit_tiny_patch16_224.augreg_in21k", ["cat", "dog"])
    rebuilt = timm.create_model(base["name"], **base["options"])
    fp.load_adapter(rebuilt, tmp_path, check_base=False)
    assert (rebuilt.pos_embed.shape, rebuilt.head.weight.requires_grad) == (model.pos_embed.shape, False)
    assert load_file(tmp_path / FILE_NAME)["head.weight"].equal(rebuilt.head.weight)


@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize("resize_method", ["on loading", "with a new head", "after loading"])
def test_resized_weight_is_saved_whole_if_its_leading_rows_are_random_too(resize_method, copied, tmp_path):
    (build_llama().model if resize_method == "with a new head" else build_llama()).save_pretrained(tmp_path)

    def load_base():
        options = {"vocab_size": 67, "ignore_mismatched_sizes": True} if resize_method == "on loading" else {}
        model = transformers.LlamaForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16, **options)
        model.resize_token_embeddings(67, mean_resizing=False)
        return copy.deepcopy(model) if copied else model

    model = perturb_trainable(fp.adapt(load_base(), fp.SRSAConfig()))
    shapes = save_and_get_stored_shapes(model, tmp_path)
    rows = shapes["model.embed_tokens.weight"][0], shapes["lm_head.weight"][0]
    assert rows == {"on loading": (67, 67), "with a new head": (3, 67), "after loading": (3, 3)}[resize_method]
    assert_same_logits(fp.load_adapter(load_base(), tmp_path), model)


def test_random_tensors_inside_the_blocks_of_a_deep_copy_are_saved(tmp_path):
    build_text_model("bert", "ForCausalLM", is_decoder=True).save_pretrained(tmp_path)
    first, second = (transformers.BertLMHeadModel.from_pretrained(tmp_path, add_cross_attention=True) for _ in range(2))
    first = perturb_trainable(fp.adapt(copy.deepcopy(first), fp.SRSAConfig()))
    assert {name.split(".")[4] for name in save_and_get_stored_shapes(first, tmp_path) if ".layer." in name} == {
        "crossattention"
    }
    assert_identical(fp.load_adapter(second, tmp_path).state_dict(), first.state_dict())


def test_experts_that_loading_stacks_are_not_saved_and_each_is_compared(tmp_path):
    build_text_model("mixtral", "ForCausalLM", num_local_experts=32).save_pretrained(tmp_path)
    base = transformers.MixtralForCausalLM.from_pretrained(tmp_path)
    assert save_and_get_stored_shapes(fp.adapt(copy.deepcopy(base), fp.SRSAConfig()), tmp_path) == {}
    fp.load_adapter(copy.deepcopy(base).bfloat16(), tmp_path)
    base.model.layers[1].mlp.experts.down_proj.data[1].normal_()
    assert_load_refused(base, tmp_path, r"other values in model\.layers\.1\.mlp\.experts\.down_proj")


def test_small_update_merged_into_a_convolution_is_refused(tmp_path):
    model = fp.adapt(nn.Sequential(nn.Conv2d(32, 32, 1), nn.Flatten(), nn.Linear(32, 2)).bfloat16(), FIRST_LAYER_CONFIG)
    model[0].lam.data.normal_(std=5e-4)
    fp.save_adapter(model, tmp_path)
    assert_load_refused(fp.merge(model), tmp_path, r"other values in 0\.weight")


def test_merge_record_is_checked_for_weights_without_a_fingerprint(tmp_path):
    model = perturb_trainable(fp.adapt(build_llama(), fp.SRSAConfig()))
    manifest, tensors = save.collect_adapter_tensors(model)
    unread = [f"{name}.weight" for name in manifest.layers]  # as when they are offloaded
    manifest.unchecked += unread
    manifest.base_fingerprints = {name: v for name, v in manifest.base_fingerprints.items() if name not in unread}
    adapter_file.write_adapter(tmp_path, manifest, tensors)
    fp.load_adapter(build_llama(), tmp_path)
    assert_load_refused(fp.merge(model), tmp_path, "did not have this adapter merged")


def test_interpolated_tensors_may_differ_slightly(tmp_path):
    base = build_tiny_vit()
    fp.save_adapter(fp.adapt(copy.deepcopy(base), fp.SRSAConfig()), tmp_path)
    for grid in (base.pos_embed, base.patch_embed.proj.weight):
        grid.data *= 1 + 5e-5
    fp.load_adapter(copy.deepcopy(base), tmp_path)
    base.pos_embed.data *= 1.1
    assert_load_refused(base, tmp_path, "other values in pos_embed")


def test_base_with_an_extra_parameter_is_refused(tmp_path):
    fp.save_adapter(fp.adapt(build_llama(), fp.SRSAConfig()), tmp_path)
    other = build_llama()
    other.model.layers[1].mlp.up_proj.bias = nn.Parameter(torch.ones(48))
    assert_load_refused(other, tmp_path, r"did not have model\.layers\.1\.mlp\.up_proj\.bias")
    fp.load_adapter(other, tmp_path, check_base=False)


def test_map_location_does_not_move_the_row_hashes(tmp_path):
    model = fp.adapt(build_llama(), fp.SRSAConfig())
    torch.save(model, tmp_path / "model.pt")
    moved = torch.load(tmp_path / "model.pt", weights_only=False, map_location="meta")
    model_state.get_model_state(model).base.hashes = model_state.get_model_state(moved).base.hashes
    assert save_and_get_stored_shapes(model, tmp_path) == {}


def test_base_loaded_after_adapt_remains_the_base_after_load_adapter(tmp_path):
    model = fp.adapt(build_llama(seed=1), fp.SRSAConfig())
    model.load_state_dict(build_llama().state_dict(), strict=False)
    before = save_and_get_stored_shapes(perturb_trainable(model), tmp_path)
    with fp.disabled(fp.load_adapter(model, tmp_path)):
        assert_same_logits(model, build_llama())
    assert save_and_get_stored_shapes(model, tmp_path) == before


def test_rounding_twice_is_named_as_a_cause(tmp_path):
    fp.save_adapter(fp.adapt(build_llama().half().bfloat16(), fp.SRSAConfig()), tmp_path)
    assert_load_refused(build_llama().bfloat16(), tmp_path, "rounded twice")
    fp.load_adapter(build_llama().half().bfloat16(), tmp_path)


@pytest.mark.parametrize("name", ["model.embed_tokens", "model.layers.0.mlp.up_proj"])
def test_weight_replaced_before_adapt_is_saved(name, tmp_path):
    build_llama(pad_token_id=0).save_pretrained(tmp_path)
    model, base = (transformers.LlamaForCausalLM.from_pretrained(tmp_path) for _ in range(2))
    module = model.get_submodule(name)
    module.weight = nn.Parameter(torch.cat([module.weight[:1], torch.randn_like(module.weight[1:])]).detach())
    assert save_and_get_stored_shapes(fp.adapt(model, fp.SRSAConfig()), tmp_path).keys() == {f"{name}.weight"}
    assert_same_logits(fp.load_adapter(base, tmp_path), model)


@pytest.mark.parametrize("modules_to_save", [[], ["lm_head"]])
@pytest.mark.parametrize("tie_word_embeddings", [True, False])
def test_head_untied_before_adapt_reloads(tie_word_embeddings, modules_to_save, tmp_path):
    build_llama(tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    model = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base")
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())
    model.config.tie_word_embeddings = tie_word_embeddings
    fp.save_adapter(perturb_trainable(fp.adapt(model, fp.SRSAConfig(modules_to_save=modules_to_save))), tmp_path)
    assert_same_logits(fp.from_pretrained(tmp_path), model)


@pytest.mark.parametrize(("commit", "subfolder"), [("a", None), ("b", None), ("c", None), ("b", "variants/first")])
def test_loaded_revision_and_subfolder_are_recorded(commit, subfolder, tmp_path, monkeypatch):
    repository, edited = tmp_path / "models--some--llama", build_llama()
    edited.lm_head.weight.data[30] += 0.01  # commit c differs from a in one row only
    models = {"a": build_llama(), "b": build_llama(1), "c": edited, "d": build_llama().config}
    for letter, model in models.items():
        model.save_pretrained(repository / "snapshots" / (letter * 40))
    build_llama(2).save_pretrained(repository / "snapshots" / ("b" * 40) / "variants/first")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    options = {"revision": commit * 40, "subfolder": subfolder or "", "dtype": torch.bfloat16}
    model = fp.adapt(transformers.LlamaForCausalLM.from_pretrained("some/llama", **options), fp.SRSAConfig())
    fp.save_adapter(perturb_trainable(model), tmp_path)
    base = adapter_file.read_manifest(tmp_path).base
    assert (base["revision"], base["subfolder"]) == (commit * 40, subfolder)
    assert_same_logits(fp.from_pretrained(tmp_path, dtype=torch.bfloat16), model)


@pytest.mark.parametrize(("subfolder", "expected"), [("", None), ("copy", None), ("variant", "variant")])
def test_subfolder_of_a_local_directory_is_recorded_if_its_weights_differ(subfolder, expected, tmp_path):
    for name, seed in (("", 0), ("copy", 0), ("variant", 1)):
        build_llama(seed).save_pretrained(tmp_path / name)
    model = transformers.LlamaForCausalLM.from_pretrained(tmp_path, subfolder=subfolder)
    fp.save_adapter(fp.adapt(model, fp.SRSAConfig()), tmp_path / "run")
    assert adapter_file.read_manifest(tmp_path / "run").base["subfolder"] == expected
