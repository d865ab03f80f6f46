"""Tiny models and data sets on disk, in the formats that the recipes read."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from fused_peft import cli
from fused_peft.recipes import data
from fused_peft.recipes.runtime import Runtime
from fused_peft.recipes.training import Trainer

CPU_RUNTIME = Runtime(torch.device("cpu"), "fp32")
COLORS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue sky": (40, 40, 200)}
TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }} {% for part in turn.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }} {% endfor %}<end_of_utterance> {% endfor %}"
    "{% if add_generation_prompt %}assistant{% endif %}"
)


def write_color_images(root, count, seed=0):
    """Write `count` noisy solid-color images into each of three class directories."""
    random = np.random.RandomState(seed)
    for name, color in COLORS.items():
        (root / name).mkdir(parents=True)
        for index in range(count):
            pixels = np.array(color) + random.randint(-40, 40, (12, 12, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{index}.png")
    return root


def write_parquet_shard(file, labels, **columns):
    """Write the Hub's schema: the image is a struct, and the label indexes the names in the metadata."""
    images = []
    for label in labels:
        Image.new("RGB", (4, 4), (100 * label, 0, 0)).save(content := io.BytesIO(), "png")
        images.append({"bytes": content.getvalue(), "path": None})
    features = {"img": {"_type": "Image"}, "label": {"names": ["cat", "dog"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"img": images, "label": labels, **columns}, metadata=metadata), file)


def read_class_splits(*arguments, **options):
    return data.read_splits("classify", data.DataSource(*arguments, **options))


@pytest.fixture(scope="session")
def color_dataset(tmp_path_factory):
    """21 training images, so that a batch of 4 or 10 leaves a remainder of one, and 6 test images."""
    root = tmp_path_factory.mktemp("colours")
    write_color_images(root / "train", 7)
    write_color_images(root / "test", 2, seed=1)
    return root


@pytest.fixture(scope="session")
def question_file(color_dataset):
    file = color_dataset / "questions.jsonl"
    records = [
        {"image": str(path.relative_to(color_dataset)), "question": "which colour", "answer": path.parent.name}
        for path in sorted(color_dataset.glob("train/*/*"))
    ]
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


def save_timm_model(directory, architecture, **arguments):
    import timm

    torch.manual_seed(0)
    model = timm.create_model(architecture, **arguments)
    save_file(model.state_dict(), directory / "model.safetensors")
    config = {"architecture": architecture, "model_args": arguments, "pretrained_cfg": model.pretrained_cfg}
    (directory / "config.json").write_text(json.dumps(config))
    return directory


@pytest.fixture(scope="session")
def vit_directory(tmp_path_factory):
    return save_timm_model(tmp_path_factory.mktemp("vit"), "test_vit", depth=2)


@pytest.fixture(scope="session")
def vlm_directory(tmp_path_factory):
    import tokenizers
    import transformers

    special = ["<pad>", "<unk>", "<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>"]
    words = [*special, "user", "assistant", "which", "colour", "red", "green", "blue", "sky"]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    core.add_special_tokens(special)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", unk_token="<unk>")
    edge = {"longest_edge": 32}
    images = transformers.Idefics3ImageProcessor(size=edge, max_image_size=edge, do_image_splitting=False)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "initializer_range": 0.2}
    config = transformers.Idefics3Config(
        vision_config={**shape, "num_hidden_layers": 1, "image_size": 32, "patch_size": 8},
        text_config={**shape, "num_hidden_layers": 2, "vocab_size": len(words), "pad_token_id": 0, "eos_token_id": 2},
        scale_factor=2,
        image_token_id=3,
        pad_token_id=0,
    )
    torch.manual_seed(0)
    directory = tmp_path_factory.mktemp("vlm")
    transformers.Idefics3ForConditionalGeneration(config).save_pretrained(directory)
    transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=TEMPLATE).save_pretrained(
        directory
    )
    return directory


@pytest.fixture(scope="session")
def finetune_arguments(vit_directory, color_dataset):
    """The command line of an 18-step run, without --output."""
    options = "--image-size 32 --epochs 3 --batch-size 4 --lr 0.01 --precision fp32 --device cpu"
    return ["finetune", "--model", vit_directory, "--data", color_dataset, *options.split(), "--checkpoint-every", 4]


@pytest.fixture(scope="session")
def finetune_vqa_arguments(vlm_directory, question_file):
    options = "--rank 4 --basis-scale 2 --epochs 3 --batch-size 4 --lr 0.01 --precision fp32 --device cpu"
    return [
        "finetune-vqa",
        "--model",
        vlm_directory,
        "--data",
        question_file,
        *options.split(),
        "--checkpoint-every",
        4,
    ]


def run_cli(*arguments):
    return cli.main([str(argument) for argument in arguments])


def run_cli_until_interrupt(*arguments, after):
    """Raise KeyboardInterrupt once `after` steps are complete."""
    step = Trainer.run_step

    def run_step_or_interrupt(trainer, *batch):
        if trainer.completed_steps == after:
            raise KeyboardInterrupt
        return step(trainer, *batch)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "run_step", run_step_or_interrupt)
        assert run_cli(*arguments) == 130


def run_cli_for_error(capsys, *arguments):
    """Return the error line of a command that must exit with status 1."""
    assert run_cli(*arguments) == 1
    line = capsys.readouterr().err.splitlines()[-1]
    assert line.startswith("error: ")
    return line


def load_adapter_weights(directory):
    return load_file(directory / "adapter.safetensors")


def save_fixed_vit(directory):
    """Save the base model of `recipe_run_1`. Its weights do not depend on the torch or timm version."""
    directory.mkdir()
    file = save_timm_model(directory, "test_vit", depth=1) / "model.safetensors"
    random = np.random.RandomState(0)
    shapes = {name: tensor.shape for name, tensor in sorted(load_file(file).items())}
    save_file({name: torch.tensor(random.normal(0, 0.1, shape)).float() for name, shape in shapes.items()}, file)
    return directory
