"""from_pretrained, the Hub, and the export and import commands."""

import copy
import html.parser
import json

import peft
import pytest
import timm
import torch
import transformers
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from safetensors.torch import load, load_file

import fused_peft as fp
from fused_peft.serialization import adapter_file
from fused_peft.trainer import AdapterTrainer
from tests.integrations import mock_hub
from tests.recipes.fixtures import run_cli
from tests.stack_helpers import assert_identical, build_config, build_tiny_tokenizer, compute_logits, perturb_trainable
from tests.tiny_models import VISION_CONFIG, build_llava_batch, build_tiny_llama, build_tiny_llava

IMAGES = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
TOKENS = {"input_ids": torch.arange(1, 13).view(2, 6)}
LABELS = ["cat", "dog", "newt"]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with mock_hub.serve_mock_hub(monkeypatch, tmp_path / "cache") as server:
        yield server


def save_vit_base(directory):
    transformers.ViTForImageClassification(transformers.ViTConfig(**VISION_CONFIG)).save_pretrained(directory)
    return directory


def build_adapted_classifier(source, labels=LABELS):
    options = {"id2label": dict(enumerate(labels)), "ignore_mismatched_sizes": True, "layer_norm_eps": 0.1}
    base = transformers.AutoModelForImageClassification.from_pretrained(source, **options)
    return perturb_trainable(fp.adapt(base, fp.SRSAConfig())).eval()


def build_adapted_timm_classifier(directory):
    timm.models.save_for_hf(
        timm.create_model("test_vit", depth=1), directory, model_args={"depth": 1}, safe_serialization=True
    )
    base = timm.create_model(f"local-dir:{directory}", pretrained=True, num_classes=3, img_size=16)
    base.pretrained_cfg["label_names"] = LABELS
    return perturb_trainable(fp.adapt(base, fp.SRSAConfig())).eval()


def edit_base_description(directory, **fields):
    manifest, tensors = adapter_file.read_adapter(directory)
    manifest.base |= fields
    adapter_file.write_adapter(directory, manifest, tensors)


def test_from_pretrained_rebuilds_a_transformers_classifier(tmp_path):
    model = build_adapted_classifier(save_vit_base(tmp_path / "base"))
    fp.save_adapter(model, tmp_path / "adapter")
    loaded = fp.from_pretrained(tmp_path / "adapter")
    assert not loaded.training and list(loaded.config.id2label.values()) == LABELS
    assert_identical(loaded(IMAGES).logits, model(IMAGES).logits)

    fp.save_adapter(model, tmp_path / "base")
    assert_identical(fp.from_pretrained(tmp_path / "base")(IMAGES).logits, model(IMAGES).logits)

    moved = (tmp_path / "base").rename(tmp_path / "moved")
    assert fp.from_pretrained(tmp_path / "adapter", base=moved, dtype=torch.bfloat16).dtype == torch.bfloat16
    with pytest.raises(ValueError, match="base model"):
        fp.from_pretrained(tmp_path / "adapter", base=save_vit_base(tmp_path / "another"))


def test_from_pretrained_rebuilds_a_timm_classifier(tmp_path):
    model = build_adapted_timm_classifier(tmp_path / "base")
    fp.save_adapter(model, tmp_path / "adapter")
    edit_base_description(
        tmp_path / "adapter",
        options=adapter_file.read_manifest(tmp_path / "adapter").base["options"] | {"checkpoint_path": "x"},
    )
    loaded = fp.from_pretrained(tmp_path / "adapter")
    assert loaded.pretrained_cfg["label_names"] == LABELS
    assert_identical(loaded(IMAGES), model(IMAGES))


def test_from_pretrained_rebuilds_a_vision_language_model(tmp_path):
    build_tiny_llava().save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "base")
    model, inputs = perturb_trainable(fp.adapt(base, build_config("orflex"))), build_llava_batch()
    fp.save_adapter(model, tmp_path / "adapter")
    assert_identical(compute_logits(fp.from_pretrained(tmp_path / "adapter"), inputs), compute_logits(model, inputs))


@pytest.mark.parametrize(
    "fields",
    [{"class": "os.system"}, {"class": "pipeline"}, {"class": "Trainer"}, {"library": "os"}, {"name": None}],
    ids=str,
)
def test_from_pretrained_builds_only_timm_and_transformers_models(fields, tmp_path):
    fp.save_adapter(build_adapted_classifier(save_vit_base(tmp_path / "base")), tmp_path)
    edit_base_description(tmp_path, **fields)
    with pytest.raises(ValueError, match="build the base model yourself"):
        fp.from_pretrained(tmp_path)


def test_pushed_adapter_loads_by_id_on_the_recorded_base_revision(hub, tmp_path):
    hub.upload_directory("lab/vit", save_vit_base(tmp_path / "base"))
    model = build_adapted_classifier("lab/vit")
    commit_url = fp.push_adapter(model, "me/pets", metadata={"epochs": 3}, private=True)
    assert hub.get_files("me/pets").keys() == {"README.md", "adapter.safetensors"} and hub.private["me/pets"]
    card = ModelCard(hub.get_files("me/pets")["README.md"].decode())
    assert (card.data.base_model, card.data.library_name) == ("lab/vit", "fused-peft")

    hub.upload_directory("lab/vit", save_vit_base(tmp_path / "retrained"))
    first_logits = model(IMAGES).logits
    assert_identical(fp.from_pretrained("me/pets")(IMAGES).logits, first_logits)
    assert fp.read_metadata("me/pets") == {"epochs": 3}
    fp.push_adapter(perturb_trainable(model), "me/pets")
    assert_identical(fp.load_adapter(model, f"me/pets@{commit_url.rpartition('/')[2]}")(IMAGES).logits, first_logits)
    with pytest.raises(FileNotFoundError, match="run/final is not a directory"):
        fp.load_adapter(model, "run/final")


def test_model_card_escapes_user_text_and_keeps_existing_content(hub, tmp_path):
    labels = ["</pre><img src=x>", "a\n\n# b [c](d) ```", "<!-- fused-peft: end --> {{ 7 * 7 }} é &amp;"]
    hub.commit_files("me/pets", {"README.md": b"---\r\nlicense: mit\r\ntags: [pets]\r\n---\r\nMy own words.\r\n"})
    model = build_adapted_classifier(save_vit_base(tmp_path / "base"), labels)
    for _ in range(2):
        fp.push_adapter(model, "me/pets", metadata={"---\nlicense": "*x*"})
    card = ModelCard(hub.get_files("me/pets")["README.md"].decode())
    assert card.data.license == "mit" and card.data.tags == ["pets", "fused-peft", "srsa"] and not card.data.base_model
    assert card.text.count("My own words.") == card.text.count("Labels:") == 1

    tags, texts, parser = set(), [], html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(MarkdownIt().render(card.text))
    assert tags == {"p", "pre", "code"}
    assert labels in [json.loads(text) for text in texts if text.startswith("[")]


def test_adapter_trainer_uploads_weights_while_it_trains(hub, tmp_path):
    examples = [{"pixel_values": IMAGES[0], "labels": 1}] * 2
    push_options = {"push_to_hub": True, "hub_model_id": "me/run", "hub_always_push": True}
    args = transformers.TrainingArguments(
        tmp_path / "run", max_steps=2, save_steps=2, use_cpu=True, report_to=[], **push_options
    )
    AdapterTrainer(build_adapted_classifier(save_vit_base(tmp_path / "base")), args, train_dataset=examples).train()
    assert_identical(
        load(hub.get_files("me/run")["adapter.safetensors"]),
        load_file(tmp_path / "run/checkpoint-2/adapter.safetensors"),
    )


def test_export_command_reports_the_error_and_keeps_existing_files(tmp_path, capsys):
    fp.save_adapter(model := build_adapted_classifier(save_vit_base(tmp_path / "base")), tmp_path / "adapter")
    assert run_cli("export", tmp_path / "adapter", tmp_path / "small", "--rank", 4) == 0
    assert f"{fp.export_lora(model, tmp_path / 'same', rank=4):.2%}" in capsys.readouterr().out
    assert run_cli("export", tmp_path / "adapter", tmp_path / "base", "--merged") == 1
    assert "base is not empty" in capsys.readouterr().err


def test_merged_export_from_the_hub_has_the_tokenizer_and_loads_by_id(hub, tmp_path):
    build_tiny_llama().save_pretrained(tmp_path / "base")
    build_tiny_tokenizer().save_pretrained(tmp_path / "base")
    hub.upload_directory("lab/llama", tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained("lab/llama")
    fp.push_adapter(model := perturb_trainable(fp.adapt(base, fp.SRSAConfig())), "me/adapter")
    hub.commit_files("lab/llama", {"tokenizer.json": b"a later revision"})
    assert run_cli("export", "me/adapter", tmp_path / "merged", "--merged") == 0
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "merged")("w7").input_ids == [7]
    hub.upload_directory("me/merged", tmp_path / "merged")
    logits = compute_logits(fp.from_pretrained("me/merged"), TOKENS)
    torch.testing.assert_close(logits, compute_logits(model, TOKENS), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("library", "fields"),
    [
        ("transformers", {"options": {"num_hidden_layers": 10**6}}),
        ("transformers", {"options": {"intermediate_size": 10**9}}),
        ("transformers", {"vocab_size": 10**10}),
        ("timm", {"options": {"depth": 10**9}}),
        ("timm", {"options": {"img_size": [10**6, 10**6]}}),
    ],
    ids=str,
)
def test_a_declared_size_that_the_checkpoint_lacks_is_refused(library, fields, tmp_path):
    if library == "timm":
        model = build_adapted_timm_classifier(tmp_path / "base")
    else:
        build_tiny_llama().save_pretrained(tmp_path / "base")
        model = fp.adapt(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base"), fp.SRSAConfig())
    fp.save_adapter(model, tmp_path)
    edit_base_description(tmp_path, **fields)
    with pytest.raises(ValueError, match=f"declares .*{min(fields.get('options', fields))}"):
        fp.from_pretrained(tmp_path)


def test_diffusers_save_pretrained_writes_the_adapter_alone(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "sample_size": 4, "num_layers": 1, "in_channels": 3}
    base = diffusers.DiTTransformer2DModel(**sizes, num_embeds_ada_norm=4).eval()
    model = perturb_trainable(fp.adapt(copy.deepcopy(base), fp.SRSAConfig(target_modules=["to_v"], modules_to_save=[])))
    model.save_pretrained(tmp_path)
    with pytest.raises(OSError, match=r"config\.json"):
        type(base).from_pretrained(tmp_path)
    inputs = IMAGES[..., :4, :4], torch.tensor([1, 2]), torch.tensor([0, 1])
    assert_identical(fp.load_adapter(base, tmp_path)(*inputs).sample, model(*inputs).sample)


def test_a_lightning_checkpoint_loads_with_weights_only_and_exports(tmp_path):
    lightning = pytest.importorskip("lightning")
    base = save_vit_base(tmp_path / "base")
    load_base = transformers.AutoModelForImageClassification.from_pretrained

    class Task(lightning.LightningModule):
        def __init__(self, config):
            super().__init__()
            self.save_hyperparameters()
            self.network = fp.adapt(load_base(base), config)

        def training_step(self, images):
            return self.network(images).logits.sin().sum()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.01)

    task = Task(fp.SRSAConfig(target_modules=["q", "v"], reflections=2))
    trainer = lightning.Trainer(accelerator="cpu", max_steps=2, logger=False, default_root_dir=tmp_path)
    trainer.fit(task, torch.utils.data.DataLoader(IMAGES))
    fp.export_lora(Task.load_from_checkpoint(trainer.checkpoint_callback.best_model_path, weights_only=True), tmp_path)
    peft_model = peft.PeftModel.from_pretrained(load_base(base), tmp_path)
    torch.testing.assert_close(peft_model(IMAGES).logits, task.network(IMAGES).logits)


def test_from_pretrained_resizes_a_head_whose_config_stores_num_labels_separately(tmp_path):
    stage = {"depths": [1], "hidden_sizes": [8], "num_attention_heads": [1], "num_encoder_blocks": 1, "image_size": 16}
    config = transformers.PvtConfig(**stage, sequence_reduction_ratios=[1])
    transformers.PvtForImageClassification(config).save_pretrained(tmp_path / "base")
    base = transformers.PvtForImageClassification.from_pretrained(
        tmp_path / "base", num_labels=3, id2label=dict(enumerate(LABELS)), ignore_mismatched_sizes=True
    )
    fp.save_adapter(perturb_trainable(fp.adapt(base, fp.SRSAConfig())), tmp_path)
    assert_identical(fp.from_pretrained(tmp_path)(IMAGES).logits, base(IMAGES).logits)
