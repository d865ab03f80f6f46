"""Scripts written for peft, run as they are and with the changes that docs/from-peft.md lists."""

import copy
import json
import sys
from pathlib import Path

import peft
import pytest
import timm
import torch
import transformers
from torch.testing import assert_close

import fused_peft as fp
from tests.peft_helpers import copy_peft_parameters
from tests.stack_helpers import build_tiny_tokenizer, compute_logits
from tests.tiny_models import TEXT_CONFIG, build_tiny_llama

SCRIPTS = Path(__file__).with_name("peft_scripts")


def convert_script(source, trainer_class):
    """Replace the ``get_peft_model`` call and, optionally, the trainer's class."""
    replacements = {"= get_peft_model(": "= fp.adapt("}
    if trainer_class:
        replacements[f"= {trainer_class.removeprefix('Adapter')}("] = f"= {trainer_class}("
    for old, new in replacements.items():
        assert source.count(old) == 1
        source = source.replace(old, new)
    return "\n".join(["import fused_peft as fp", "from fused_peft.integrations.trl import AdapterSFTTrainer", source])


def write_text_inputs(model, directory):
    model.save_pretrained(directory / "base")
    build_tiny_tokenizer().save_pretrained(directory / "base")
    rows = [
        {"text": " ".join(f"w{2 + row * word % 50}" for word in range(5 + row % 3)), "label": row % 3}
        for row in range(8)
    ]
    (directory / "data").write_text("\n".join(map(json.dumps, rows)))
    return {"input_ids": torch.randint(2, 60, (2, 6))}


def write_qlora_inputs(directory):
    return write_text_inputs(build_tiny_llama(hidden_size=64, intermediate_size=128), directory)


def write_classifier_inputs(directory):
    config = transformers.BertConfig(**TEXT_CONFIG, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    return write_text_inputs(transformers.BertModel(config), directory)


def write_timm_inputs(directory):
    torch.save(timm.create_model("test_vit", img_size=32, depth=2).state_dict(), directory / "base")
    torch.save((torch.randn(6, 3, 32, 32), torch.arange(6) % 3), directory / "data")
    return {"x": torch.randn(2, 3, 32, 32)}


@pytest.mark.parametrize(
    ("script", "write_inputs", "trainer_class"),
    [
        ("qlora_sft", write_qlora_inputs, "AdapterSFTTrainer"),
        ("qlora_sft", write_qlora_inputs, None),
        ("sequence_classifier", write_classifier_inputs, None),
        ("timm_loop", write_timm_inputs, None),
    ],
)
def test_a_converted_script_matches_peft_resumes_and_saves_for_peft(
    script, write_inputs, trainer_class, tmp_path, monkeypatch
):
    inputs, source = write_inputs(tmp_path), (SCRIPTS / f"{script}.py").read_text()
    get_peft_model, adapt, initial = peft.get_peft_model, fp.adapt, {}

    def run_script(source, output_name, *checkpoint):
        """Return the trained model, and the loss of each step."""
        paths = ("base", "data", output_name, *checkpoint)
        monkeypatch.setattr(sys, "argv", [script, *(str(tmp_path / path) for path in paths)])
        exec(compile(source, script, "exec"), namespace := {})
        history = namespace["trainer"].state.log_history if "trainer" in namespace else []
        return namespace["model"], namespace.get("losses") or [entry["loss"] for entry in history if "loss" in entry]

    def record_initial_weights(model, config):
        initial["base"] = copy.deepcopy(model)
        initial["adapted"] = copy.deepcopy(model := get_peft_model(model, config))
        return model

    def adapt_with_initial_weights(model, config):
        copy_peft_parameters(initial["adapted"], adapt(model, config))
        return model

    with monkeypatch.context() as patch:
        patch.setattr(peft, "get_peft_model", record_initial_weights)
        _, expected_losses = run_script(source, "peft")
    converted = convert_script(source, trainer_class)
    with monkeypatch.context() as patch:
        patch.setattr(fp, "adapt", adapt_with_initial_weights)
        model, losses = run_script(converted, "ours")
    assert len(losses) == 4
    assert losses == pytest.approx(expected_losses, rel=1e-4)

    # This run starts from different random adapter weights, which the checkpoint must replace.
    resumed_model, resumed_losses = run_script(converted, "resumed", "ours/checkpoint-2")
    assert resumed_losses == pytest.approx(losses, rel=1e-5)

    # Training mode has no dropout here, and in eval mode bitsandbytes may round a 4-bit base again.
    with torch.no_grad():
        logits, base_logits = (compute_logits(m.train(), inputs) for m in (model, initial["adapted"]))
        assert (logits - base_logits).norm() > 0.01 * logits.norm()
        assert_close(compute_logits(resumed_model.train(), inputs), logits, rtol=1e-4, atol=1e-4)
        loaded = peft.PeftModel.from_pretrained(initial["base"], tmp_path / "ours")
        assert_close(compute_logits(loaded.train(), inputs), logits, rtol=1e-4, atol=1e-4)
