"""``fp.adapt(model, peft.LoraConfig(...))``, compared with ``peft.get_peft_model``."""

import copy
import dataclasses
import json
import re

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import fused_peft as fp
from fused_peft.models.state.model_state import get_model_state
from fused_peft.models.state.named_tensors import get_adapter_layers
from tests.peft_helpers import copy_peft_parameters, pair_trainable_parameters
from tests.stack_helpers import compute_logits, perturb_trainable
from tests.tiny_models import TEXT_CONFIG, build_llava_batch, build_tiny_llama, build_tiny_llava, build_tiny_vit

BERT_CONFIG = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
BERT_CONFIG |= {"intermediate_size": 24, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


def build_bert(task):
    return getattr(transformers, f"BertFor{task}")(transformers.BertConfig(**BERT_CONFIG))


def build_gpt2():
    config = transformers.GPT2Config(vocab_size=64, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def build_distilbert():
    config = transformers.DistilBertConfig(vocab_size=64, dim=16, n_layers=1, n_heads=2, hidden_dim=24)
    return transformers.DistilBertForSequenceClassification(config)


def build_mixtral():
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**TEXT_CONFIG, num_local_experts=2))


def build_token_inputs():
    return {"input_ids": torch.randint(1, 60, (2, 7))}


# For each model: its constructor, and the constructor of its inputs.
MODELS = {
    "llama": (build_tiny_llama, build_token_inputs),
    "biased_llama": (lambda: build_tiny_llama(attention_bias=True, mlp_bias=True), build_token_inputs),
    "tied_llama": (lambda: build_tiny_llama(tie_word_embeddings=True), build_token_inputs),
    "gpt2": (build_gpt2, build_token_inputs),
    "mixtral": (build_mixtral, build_token_inputs),
    "sequence_bert": (lambda: build_bert("SequenceClassification"), build_token_inputs),
    "token_bert": (lambda: build_bert("TokenClassification"), build_token_inputs),
    "qa_bert": (lambda: build_bert("QuestionAnswering"), build_token_inputs),
    "distilbert": (build_distilbert, build_token_inputs),
    "llava": (build_tiny_llava, lambda: build_llava_batch() | {"labels": None}),
    "vit": (build_tiny_vit, lambda: {"x": torch.randn(2, 3, 16, 16)}),
    "encoder": (lambda: nn.TransformerEncoderLayer(16, 2, 24, dropout=0), lambda: {"src": torch.randn(5, 2, 16)}),
    "convolutions": (
        lambda: nn.Sequential(nn.Conv2d(3, 6, 3), nn.Conv2d(6, 4, 1), nn.Linear(2, 3)),
        lambda: {"input": torch.randn(2, 3, 4, 4)},
    ),
}

EQUIVALENCE_CASES = [
    ("llama", {}),
    ("llama", {"task_type": "CAUSAL_LM", "target_modules": "all-linear", "r": 4, "lora_alpha": 12}),
    ("llama", {"target_modules": r".*\.1\..*(q|down)_proj", "use_rslora": True}),
    ("llama", {"target_modules": ["k_proj", "lm_head", "unmatched"], "modules_to_save": ["unmatched", "norm"]}),
    ("llama", {"target_modules": "all-linear", "exclude_modules": ["mlp", "o_proj", "unmatched"]}),
    ("llama", {"exclude_modules": r".*\.0\..*"}),
    ("llama", {"layers_to_transform": 0}),
    ("llama", {"target_modules": ["q_proj", "model.layers.0.mlp.up_proj"], "layers_to_transform": [1]}),
    ("llama", {"rank_pattern": {r"0\.self_attn.q_proj": 2, "q_proj": 3}, "alpha_pattern": {"v_proj": 1}}),
    ("llama", {"rank_pattern": {"v_proj": 2}, "use_rslora": True}),
    ("llama", {"target_modules": "all-linear", "modules_to_save": ["layers.1"]}),
    ("biased_llama", {"target_modules": ["q_proj", "up_proj", "down_proj"], "bias": "lora_only"}),
    ("biased_llama", {"target_modules": "all-linear", "bias": "all"}),
    ("tied_llama", {"modules_to_save": ["lm_head"]}),
    ("tied_llama", {"modules_to_save": ["embed_tokens"], "target_modules": ["lm_head"]}),
    ("tied_llama", {"modules_to_save": ["embed_tokens", "lm_head"]}),
    ("tied_llama", {"modules_to_save": ["lm_head"], "ensure_weight_tying": True}),
    ("llama", {"trainable_token_indices": [9, 3, *range(20, 50)]}),
    ("llama", {"trainable_token_indices": {"embed_tokens": [*range(30)], "lm_head": [5, 2]}}),
    ("tied_llama", {"trainable_token_indices": [*range(30)]}),
    ("tied_llama", {"trainable_token_indices": [*range(30)], "ensure_weight_tying": True}),
    ("tied_llama", {"trainable_token_indices": {"embed_tokens": [*range(30)], "lm_head": [5]}}),
    ("gpt2", {"fan_in_fan_out": True}),
    ("gpt2", {"target_modules": "all-linear", "bias": "lora_only"}),
    ("mixtral", {"target_modules": ["q_proj"]}),
    ("sequence_bert", {}),
    ("sequence_bert", {"task_type": "SEQ_CLS", "target_modules": "all-linear", "bias": "all"}),
    ("token_bert", {"task_type": peft.TaskType.TOKEN_CLS}),
    ("qa_bert", {"task_type": "QUESTION_ANS", "modules_to_save": ["LayerNorm"]}),
    ("distilbert", {"task_type": "SEQ_CLS", "target_modules": ["q_lin"]}),
    ("llava", {"target_modules": ["q_proj", "linear_1"]}),
    ("llava", {"target_modules": ["v_proj"], "layers_to_transform": [0], "layers_pattern": r"encoder\.layers"}),
    ("vit", {"target_modules": ["qkv"], "modules_to_save": ["head"]}),
    ("vit", {"target_modules": "all-linear"}),
    ("convolutions", {"target_modules": ["1"]}),
    ("convolutions", {"target_modules": "all-linear"}),
]


def adapt_with_both(model_name, **options):
    """Return our model and peft's, adapted from copies of one base model."""
    base, config = MODELS[model_name][0]().eval(), peft.LoraConfig(**options)
    unmodified = copy.deepcopy(config)
    model = fp.adapt(copy.deepcopy(base), config)
    assert config == unmodified
    return model, peft.get_peft_model(base, config)


def compute_output(model, inputs):
    output = compute_logits(model, inputs)
    return getattr(output, "start_logits", output)


@pytest.mark.parametrize(("model_name", "options"), EQUIVALENCE_CASES, ids=str)
def test_trainable_parameters_outputs_and_gradients_match_peft(model_name, options):
    model, peft_model = adapt_with_both(model_name, **options)
    with torch.no_grad():
        for parameter in filter(lambda parameter: parameter.requires_grad, peft_model.parameters()):
            parameter += 0.1 * torch.randn_like(parameter)
    copy_peft_parameters(peft_model, model)

    inputs = MODELS[model_name][1]()
    output, expected = compute_output(model, inputs), compute_output(peft_model, inputs)
    assert_close(output, expected, rtol=1e-4, atol=1e-4)
    grad_output = torch.randn_like(expected)
    output.backward(grad_output)
    expected.backward(grad_output)
    pairs = pair_trainable_parameters(peft_model, model)
    largest_norm = max(pair.theirs.grad.norm() for pair in pairs if pair.theirs.grad is not None)
    for pair in pairs:
        if pair.theirs.grad is None:  # LLaVA does not use its last vision block
            assert pair.ours.grad is None or not pair.ours.grad.any(), pair.name
        else:
            error = (pair.to_peft_layout(pair.ours.grad) - pair.theirs.grad).norm()
            assert error <= 1e-4 * pair.theirs.grad.norm() + 1e-6 * largest_norm, pair.name


@pytest.mark.parametrize("init_lora_weights", [True, False, "gaussian"])
def test_initial_distribution_matches_peft(init_lora_weights):
    options = {"r": 64, "target_modules": ["0"], "init_lora_weights": init_lora_weights}
    model = fp.adapt(nn.Sequential(nn.Linear(512, 256)), peft.LoraConfig(**options))
    peft_model = peft.get_peft_model(nn.Sequential(nn.Linear(512, 256)), peft.LoraConfig(**options))
    levels = torch.tensor([0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99])
    for pair in pair_trainable_parameters(peft_model, model):
        expected = pair.theirs.detach().quantile(levels)
        assert_close(pair.ours.detach().quantile(levels), expected, rtol=0, atol=0.05 * expected[-1].item())


def test_lora_dropout_drops_input_elements_as_in_peft():
    config = peft.LoraConfig(r=1, lora_alpha=1, lora_dropout=0.25, target_modules=["0"])
    model, peft_model = (
        adapt(nn.Sequential(nn.Linear(4, 1, bias=False)), copy.deepcopy(config))
        for adapt in (fp.adapt, peft.get_peft_model)
    )
    histograms = []
    for adapted in (model, peft_model):
        for parameter in adapted.parameters():
            nn.init.constant_(parameter, float(parameter.requires_grad))
        kept_counts = (adapted.train()(torch.ones(20_000, 4)) * 0.75).round().long().flatten()
        histograms.append(kept_counts.bincount(minlength=5) / len(kept_counts))
    assert_close(*histograms, rtol=0, atol=0.02)


def test_multihead_attention_matches_the_output_of_peft_and_its_finite_differences():
    """peft 0.22's own gradient for the input projection differs from its finite differences."""
    options = {"target_modules": ["self_attn"], "rank_pattern": {"self_attn": 2}, "bias": "lora_only"}
    model, peft_model = adapt_with_both("encoder", **options, lora_dropout=0.5, init_lora_weights=False)
    copy_peft_parameters(peft_model.double().train(), model.double().train())
    x, grad_output = torch.randn(2, 5, 2, 16, dtype=torch.float64)
    assert_close(output := model(x), peft_model(x))
    output.backward(grad_output)
    with torch.no_grad():
        for pair in pair_trainable_parameters(peft_model, model):
            step, before = 1e-7 * torch.randn_like(pair.theirs), peft_model(x)
            pair.theirs.add_(step)
            expected = ((peft_model(x) - before) * grad_output).sum()
            assert_close((pair.to_peft_layout(pair.ours.grad) * step).sum(), expected, rtol=1e-3, atol=0)


def test_inference_mode_freezes_the_adapter_the_saved_modules_and_the_token_rows():
    model, peft_model = adapt_with_both(
        "sequence_bert", task_type="SEQ_CLS", trainable_token_indices=[3], inference_mode=True
    )
    assert not any(parameter.requires_grad for adapted in (model, peft_model) for parameter in adapted.parameters())
    assert len(get_adapter_layers(model)) == 4


@pytest.mark.parametrize("modules_to_save", [["lm_head"], ["embed_tokens", "lm_head"]])
def test_untied_modules_survive_saving_disabling_and_unloading(modules_to_save, tmp_path):
    base, inputs = MODELS["tied_llama"][0](), build_token_inputs()
    base_logits = compute_logits(base, inputs)
    model = perturb_trainable(fp.adapt(copy.deepcopy(base), peft.LoraConfig(modules_to_save=modules_to_save)))
    with fp.disabled(model):
        assert_close(compute_logits(model, inputs), base_logits)
    fp.save_adapter(model, tmp_path)
    assert_close(compute_logits(fp.load_adapter(base, tmp_path), inputs), compute_logits(model, inputs))
    assert get_model_state(base).adapter.config == get_model_state(model).adapter.config
    fp.unload(model)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_close(compute_logits(model, inputs), base_logits)


def test_a_frozen_randomly_initialized_head_is_saved(tmp_path):
    transformers.BertModel(transformers.BertConfig(**BERT_CONFIG)).save_pretrained(tmp_path / "base")
    first, second = (transformers.BertForSequenceClassification.from_pretrained(tmp_path / "base") for _ in range(2))
    fp.adapt(first, peft.LoraConfig())
    assert fp.summary(first).also_trained == []
    fp.save_adapter(first, tmp_path / "adapter")
    inputs = build_token_inputs()
    assert_close(compute_logits(fp.load_adapter(second, tmp_path / "adapter"), inputs), compute_logits(first, inputs))


def test_the_adapter_and_the_head_are_fp32_on_a_bf16_base():
    model = fp.adapt(build_bert("SequenceClassification").bfloat16(), peft.LoraConfig(task_type="SEQ_CLS"))
    assert {parameter.dtype for parameter in model.parameters() if parameter.requires_grad} == {torch.float32}


def test_a_config_is_recorded_as_json_with_its_defaults_resolved():
    model = fp.adapt(build_bert("SequenceClassification"), peft.LoraConfig(task_type=peft.TaskType.SEQ_CLS))
    recorded = json.loads(json.dumps(get_model_state(model).adapter.config))["peft_config"]
    assert (recorded["task_type"], recorded["target_modules"]) == ("SEQ_CLS", ["query", "value"])
    assert "classifier" in recorded["modules_to_save"]


@dataclasses.dataclass
class FutureLoraConfig(peft.LoraConfig):
    future_option: bool = True


def test_a_field_of_a_later_release_is_accepted_at_its_default():
    assert len(get_adapter_layers(fp.adapt(build_tiny_llama(), FutureLoraConfig()))) == 4


@pytest.mark.parametrize(
    ("model_name", "config", "message"),
    [
        ("llama", peft.LoraConfig(use_dora=True), "use_dora=True is not supported"),
        ("llama", peft.LoraConfig(lora_bias=True), "lora_bias=True is not supported"),
        ("llama", peft.LoraConfig(layer_replication=[(0, 2)]), "layer_replication"),
        ("llama", peft.LoraConfig(init_lora_weights="pissa"), "init_lora_weights='pissa'"),
        ("llama", peft.LoraConfig(bias="some"), "bias='some'"),
        ("llama", peft.LoraConfig(r=0), "rank=0"),
        ("llama", FutureLoraConfig(future_option=False), "future_option=False is not supported"),
        ("llama", peft.AdaLoraConfig(total_step=10), "ADALORA"),
        ("llama", peft.IA3Config(), "IA3"),
        ("llama", peft.LoraConfig(target_modules=["q"]), "selected by target_modules=['q']"),
        ("llama", peft.LoraConfig(target_modules="(q"), "not a regular expression"),
        ("llama", peft.LoraConfig(layers_to_transform=[5]), "layers_to_transform=[5]"),
        ("llama", peft.LoraConfig(target_modules=["q_proj", "embed_tokens"]), "exclude_modules=['embed_tokens']"),
        ("tied_llama", peft.LoraConfig(target_modules=["lm_head"], ensure_weight_tying=True), "tied embedding"),
        ("llama", peft.LoraConfig(trainable_token_indices=[64]), "no row 64"),
        (
            "tied_llama",
            peft.LoraConfig(trainable_token_indices={"embed_tokens": [1], "lm_head": [2]}, ensure_weight_tying=True),
            "needs equal trainable_token_indices",
        ),
        (
            "tied_llama",
            peft.LoraConfig(trainable_token_indices=[1], target_modules=["lm_head"]),
            "token rows of lm_head",
        ),
        ("mixtral", peft.LoraConfig(target_modules="all-linear"), "stacked expert weights"),
        ("mixtral", peft.LoraConfig(target_modules=["q_proj", "w2"]), "stacked expert weights"),
        ("vit", peft.LoraConfig(), "no default target_modules"),
        ("vit", peft.LoraConfig(target_modules=["proj"]), "exclude_modules=['patch_embed.proj']"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsupported_config_raises_and_leaves_the_model_unchanged(model_name, config, message):
    model = MODELS[model_name][0]()
    with pytest.raises(ValueError, match=re.escape(message)):
        fp.adapt(model, config)
    assert not get_adapter_layers(model)
    assert all(parameter.requires_grad for parameter in model.parameters())
