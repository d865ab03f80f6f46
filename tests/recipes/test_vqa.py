# ruff: noqa: F401, F811 (fixtures are imported, then named as arguments)
import json
import shutil

import pytest
import torch

from fused_peft.recipes import vqa
from fused_peft.recipes.examples import Example
from fused_peft.recipes.settings import Settings
from tests.recipes.fixtures import (
    CPU_RUNTIME,
    TEMPLATE,
    color_dataset,
    finetune_vqa_arguments,
    question_file,
    run_cli,
    run_cli_for_error,
    vlm_directory,
)

END = "<end_of_utterance>"


def test_vqa_finetune_evaluate_and_ask(tmp_path, capsys, finetune_vqa_arguments, color_dataset, question_file, device):
    assert (
        run_cli(
            *finetune_vqa_arguments, "--epochs", 15, "--batch-size", 6, "--device", device.type, "--output", tmp_path
        )
        == 0
    )
    assert capsys.readouterr().out.endswith("Test accuracy after the last epoch: 100.00% on 4 examples\n")
    assert run_cli("evaluate", tmp_path, "--data", question_file, "--precision", "fp32") == 0
    assert capsys.readouterr().out == "Accuracy: 100.00% on 4 examples\n"
    assert run_cli("ask", tmp_path, color_dataset / "test/blue sky/0.png", "which colour", "--precision", "fp32") == 0
    assert capsys.readouterr().out == "blue sky\n"
    assert "<image>" in run_cli_for_error(capsys, "ask", tmp_path, color_dataset / "test/red/0.png", "<image> which")


def copy_with_template(vlm_directory, directory, template):
    shutil.copytree(vlm_directory, directory)
    (directory / "chat_template.jinja").write_text(template)
    return directory


@pytest.mark.parametrize(
    ("image_size", "image_tokens", "template"),
    [(None, 4, TEMPLATE), (16, 1, TEMPLATE.replace(END, ""))],
    ids=["ends", "open"],
)
def test_loss_covers_only_answer_and_stop_tokens(
    tmp_path, vlm_directory, color_dataset, image_size, image_tokens, template
):
    directory = copy_with_template(vlm_directory, tmp_path / "model", template)
    model, task = vqa.load_model_and_task(Settings(str(directory), 1, 0.01, 2, image_size=image_size), CPU_RUNTIME)
    image = color_dataset / "test/red/0.png"
    examples = {
        Example(image, "red", "which"): f"red {END}",
        Example(image, "green", "colour", history=(("which colour", "blue sky"),)): f"blue sky {END} green {END}",
        Example(None, "red red", "colour"): f"red red {END}",
    }
    expected = []
    for example, trained in examples.items():  # unpadded, by transformers' own loss
        inputs = task.collate([example])
        del inputs["targets"], inputs["positions"]
        labels, speaker = inputs["input_ids"].clone(), "user"
        assert (labels == model.config.image_token_id).sum() == (image_tokens if example.source else 0)
        for index, word in enumerate(task.tokenizer.convert_ids_to_tokens(labels[0].tolist())):
            if speaker != "assistant" or word == "user":
                labels[0, index] = -100
            speaker = word if word in ("user", "assistant") else speaker
        assert task.tokenizer.decode(labels[labels >= 0]) == trained
        expected.append(model(**inputs, labels=labels).loss)
    torch.testing.assert_close(task.compute_loss(model, task.collate(list(examples))), sum(expected) / 3)


def test_a_template_that_drops_earlier_answers_is_refused(tmp_path, vlm_directory):
    directory = copy_with_template(
        vlm_directory, tmp_path / "model", TEMPLATE.replace("in messages", "in messages[-2:]")
    )
    _, task = vqa.load_model_and_task(Settings(str(directory), 1, 0.01, 2), CPU_RUNTIME)
    with pytest.raises(ValueError, match="rewrites earlier turns"):
        task.collate([Example(None, "green", "colour", history=(("which", "red"),))])


def test_conversations_are_learned_with_a_template_without_stop_token(
    tmp_path, capsys, finetune_vqa_arguments, vlm_directory, color_dataset
):
    def build_record(path):
        texts = "<image>\nwhich colour", path.parent.name, "which", "sky"
        messages = [{"from": speaker, "value": text} for speaker, text in zip(["human", "gpt"] * 2, texts, strict=True)]
        return {"image": str(path.relative_to(color_dataset)), "conversations": messages}

    (tmp_path / "llava.json").write_text(
        json.dumps([build_record(path) for path in sorted(color_dataset.glob("train/*/*"))])
    )
    model = copy_with_template(vlm_directory, tmp_path / "model", TEMPLATE.replace(END, ""))
    options = ["--model", model, "--data", tmp_path / "llava.json", "--image-folder", color_dataset, "--batch-size", 6]
    assert run_cli(*finetune_vqa_arguments, *options, "--epochs", 20, "--output", tmp_path / "run") == 0
    assert capsys.readouterr().out.endswith("100.00% on 8 examples\n")


@pytest.mark.parametrize("batch_size", [1, 2])
def test_text_only_and_image_conversations_train_together(tmp_path, finetune_vqa_arguments, color_dataset, batch_size):
    messages = [{"from": "human", "value": "which"}, {"from": "gpt", "value": "red"}]
    records = [{"conversations": messages}, {"conversations": messages, "image": str(color_dataset / "test/red/0.png")}]
    (file := tmp_path / "llava.json").write_text(json.dumps(records))
    options = ["--data", file, "--test-data", file, "--batch-size", batch_size]
    assert run_cli(*finetune_vqa_arguments, *options, "--output", tmp_path / "run") == 0


def test_lora_run_and_its_exports_give_the_same_answer(tmp_path, capsys, vlm_directory, question_file, color_dataset):
    options = ["--model", vlm_directory, "--data", question_file, "--epochs", 8, "--lr", 0.02, "--precision", "fp32"]
    assert run_cli("finetune-vqa", *options, "--method", "lora", "--output", tmp_path / "run") == 0
    assert run_cli("export", tmp_path / "run", tmp_path / "lora") == 0
    assert run_cli("export", tmp_path / "run", tmp_path / "merged", "--merged") == 0
    capsys.readouterr()
    for name in ("run", "lora", "merged"):
        question = [color_dataset / "test/red/0.png", "which colour", "--max-tokens", 4, "--precision", "fp32"]
        assert run_cli("ask", tmp_path / name, *question) == 0
    assert capsys.readouterr().out == "red\n" * 3
