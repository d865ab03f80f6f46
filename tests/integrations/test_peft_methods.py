"""The methods of a model whose adapter came from peft's config, compared with peft's own."""

import copy
import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import fused_peft as fp
from fused_peft.trainer import AdapterTrainer
from tests.stack_helpers import assert_identical, compute_logits, get_trainable_parameters, perturb_trainable
from tests.tiny_models import build_tiny_llama, build_tiny_vit

TOKENS = {"input_ids": torch.arange(1, 13).view(2, 6)}
IMAGES = {"x": torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))}


def build_tied_llama():
    return build_tiny_llama(tie_word_embeddings=True)


def build_roberta():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.RobertaForSequenceClassification(transformers.RobertaConfig(vocab_size=64, **sizes))


def build_mlp():
    return nn.Sequential(nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 2))


def assert_same_logits(actual, expected, inputs):
    actual_logits, expected_logits = (compute_logits(model.eval(), inputs) for model in (actual, expected))
    torch.testing.assert_close(actual_logits, expected_logits, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("error:.*missing adapter keys")
@pytest.mark.parametrize(
    ("build_model", "options", "inputs"),
    [
        (build_tiny_llama, {"rank_pattern": {"v_proj": 2}, "use_rslora": True, "lora_dropout": 0.1}, TOKENS),
        (build_tied_llama, {"task_type": "CAUSAL_LM", "modules_to_save": ["lm_head"]}, TOKENS),
        (build_tied_llama, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, TOKENS),
        (build_roberta, {"task_type": "SEQ_CLS", "bias": "all"}, TOKENS),
        (build_tiny_vit, {"target_modules": ["qkv"], "modules_to_save": ["head"]}, IMAGES),
        (build_mlp, {"target_modules": ["0"], "modules_to_save": ["2"]}, {"input": IMAGES["x"]}),
    ],
)
def test_methods_match_those_of_a_peft_model(build_model, options, inputs, tmp_path, capsys):
    base = build_model().eval()
    config = peft.LoraConfig(r=4, lora_alpha=6, **options)
    model = perturb_trainable(fp.adapt(copy.deepcopy(base), config))
    model.save_pretrained(tmp_path)
    peft_model = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path, is_trainable=True)
    assert_same_logits(peft_model, model, inputs)
    assert_same_logits(fp.load_adapter(copy.deepcopy(base), tmp_path), model, inputs)

    # peft continues training with the same parameters, scales and dropout.
    def describe_training(peft_model):
        layers = [module for module in peft_model.modules() if isinstance(module, peft.tuners.lora.LoraLayer)]
        shapes = {name: parameter.shape for name, parameter in get_trainable_parameters(peft_model).items()}
        return shapes, [(round(layer.scaling["default"], 6), repr(layer.lora_dropout)) for layer in layers]

    assert describe_training(peft_model) == describe_training(peft.get_peft_model(copy.deepcopy(base), config))
    model.print_trainable_parameters()
    assert f"trainable params: {peft_model.get_nb_trainable_parameters()[0]:,} ||" in capsys.readouterr().out
    with model.disable_adapter():
        assert_same_logits(model, base, inputs)
    assert_same_logits(merged := model.merge_and_unload(), peft_model, inputs)
    assert type(merged) is type(base)


def build_trainer(trainer_class, base_directory, output_directory, lora_alpha=6, **arguments):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=lora_alpha, lora_dropout=0.1, task_type="CAUSAL_LM")
    model = fp.adapt(transformers.AutoModelForCausalLM.from_pretrained(base_directory), config)
    steps = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.01, "per_device_train_batch_size": 1}
    arguments = transformers.TrainingArguments(str(output_directory), use_cpu=True, report_to=[], **steps | arguments)
    examples = [{"input_ids": row, "labels": row} for row in TOKENS["input_ids"]]
    return trainer_class(model, arguments, train_dataset=examples, eval_dataset=examples)


@pytest.mark.parametrize("trainer_class", [transformers.Trainer, AdapterTrainer])
def test_checkpoints_resume_and_load_in_peft(trainer_class, tmp_path):
    build_tiny_llama().save_pretrained(base := tmp_path / "base")
    (uninterrupted := build_trainer(trainer_class, base, tmp_path / "first")).train()
    checkpoint = str(tmp_path / "first/checkpoint-2")
    (resumed := build_trainer(trainer_class, base, tmp_path / "second")).train(checkpoint)
    assert_identical(get_trainable_parameters(resumed.model), get_trainable_parameters(uninterrupted.model))
    for model_class in (peft.AutoPeftModelForCausalLM, transformers.AutoModelForCausalLM, fp):
        assert_same_logits(model_class.from_pretrained(tmp_path / "second/checkpoint-4"), resumed.model, TOKENS)

    with pytest.raises(ValueError, match=r"had alpha=6(\.0)?, and here it is 8"):
        build_trainer(trainer_class, base, tmp_path / "third", lora_alpha=8).train(checkpoint)
    build_tiny_llama().save_pretrained(other_base := tmp_path / "other_base")
    with pytest.raises(ValueError, match="another base model"):
        build_trainer(trainer_class, other_base, tmp_path / "third").train(checkpoint)


def test_plain_trainer_loads_the_best_model_at_the_end(tmp_path):
    build_tiny_llama().save_pretrained(base := tmp_path / "base")
    # The highest loss counts as best, so that the best checkpoint is not the last.
    options = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    (
        trainer := build_trainer(transformers.Trainer, base, tmp_path, eval_strategy="steps", eval_steps=2, **options)
    ).train()
    assert_same_logits(trainer.model, fp.from_pretrained(tmp_path / "checkpoint-2"), TOKENS)


@pytest.mark.parametrize("max_shard_size", ["20KB", "1GB"])
def test_a_merged_model_can_be_saved_over_its_adapter(max_shard_size, tmp_path):
    model = perturb_trainable(fp.adapt(build_tiny_llama(), peft.LoraConfig()))
    model.save_pretrained(tmp_path)
    adapter_tensors = load_file(tmp_path / "adapter_model.safetensors")
    model.merge_and_unload().save_pretrained(tmp_path, max_shard_size=max_shard_size)
    assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), model, TOKENS)
    assert_identical(load_file(tmp_path / "adapter_model.safetensors"), adapter_tensors)


def test_a_model_prepared_for_kbit_training_trains_and_saves(tmp_path):
    pytest.importorskip("bitsandbytes")
    (base := build_tiny_llama()).bfloat16().save_pretrained(tmp_path / "base")

    def load_base():
        options = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", **options)

    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = fp.adapt(peft.prepare_model_for_kbit_training(load_base()), config).train()
    model(**TOKENS, labels=TOKENS["input_ids"]).loss.backward()
    assert all(parameter.grad.any() for parameter in get_trainable_parameters(model).values())
    trainable_count, total_count = model.get_nb_trainable_parameters()
    assert total_count - trainable_count == base.num_parameters()

    model.save_pretrained(tmp_path)
    assert all(".lora_" in key for key in load_file(tmp_path / "adapter_model.safetensors"))
    assert json.loads((tmp_path / "adapter_config.json").read_text())["task_type"] == "CAUSAL_LM"
    peft_model = peft.PeftModel.from_pretrained(peft.prepare_model_for_kbit_training(load_base()), tmp_path)
    # In eval mode on some CPUs, bitsandbytes switches to a bf16 kernel.
    torch.testing.assert_close(
        compute_logits(peft_model.train(), TOKENS), compute_logits(model, TOKENS), rtol=1e-4, atol=1e-4
    )
