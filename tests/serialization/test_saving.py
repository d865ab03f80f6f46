"""Saving, loading, replacing and disabling adapters."""

import copy
import json
import signal
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import fused_peft as fp
from tests.serialization.helpers import (
    FILE_NAME,
    assert_load_refused,
    both_methods,
    build_llama,
    build_mlp,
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
from tests.tiny_models import TINY_ORFLEX, build_tiny_vit


@both_methods
def test_round_trip(method, tmp_path):
    model, inputs = build_trained_model(method, alpha=3.0, seed=5, reflections=2), build_batch(method)
    directory = tmp_path / "mon modèle" / "run 1"
    fp.save_adapter(model, directory, metadata={"classes": ["thé", "café"]})
    assert [path.name for path in directory.iterdir()] == [FILE_NAME]
    assert fp.read_metadata(directory) == {"classes": ["thé", "café"]}
    for source in (str(directory), directory / FILE_NAME):
        loaded = fp.load_adapter(build_base_model(method), source)
        assert_identical(compute_logits(loaded, inputs), compute_logits(model, inputs))
        assert_identical(get_trainable_parameters(loaded), get_trainable_parameters(model))
    assert load_file(directory / FILE_NAME).keys() == get_trainable_parameters(model).keys()


SUBPROCESS_SCRIPT = """
import errno, os, resource, signal, sys
import torch, fused_peft as fp

torch.manual_seed(1234)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
for directory in sys.argv[1:]:
    base, x, mask = torch.load(f"{directory}/base.pt", weights_only=False)
    base[2].reset_parameters()
    model = fp.load_adapter(base, directory)
    with fp.image_mask(mask):
        torch.save(model(x), f"{directory}/output.pt")

resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
try:
    fp.save_adapter(model, directory, {"later": True})
except OSError as error:
    print(errno.errorcode[error.errno], sorted(os.listdir(directory)), flush=True)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # now the kernel kills the process in mid-write
fp.save_adapter(model, directory, {"later": True})
"""


def test_load_in_new_process_and_failed_saves_keep_the_previous_file(tmp_path):
    x, mask, expected = torch.randn(6, 16), torch.arange(6) < 3, {}
    target_options = {"target_modules": ["0"], "modules_to_save": ["2"]}
    for config in (fp.SRSAConfig(**target_options), fp.ORFLEXConfig(**TINY_ORFLEX, **target_options)):
        model, directory = perturb_trainable(fp.adapt(build_mlp(), config)), tmp_path / type(config).__name__
        fp.save_adapter(model, directory)
        torch.save((build_mlp(), x, mask), directory / "base.pt")
        with fp.image_mask(mask):
            expected[directory] = model(x)
    previous_content = (directory / FILE_NAME).read_bytes()

    child = subprocess.run([sys.executable, "-B", "-c", SUBPROCESS_SCRIPT, *expected], capture_output=True, text=True)
    assert child.returncode == -signal.SIGXFSZ, child.stderr
    for case_directory, output in expected.items():
        torch.testing.assert_close(torch.load(case_directory / "output.pt"), output)
    assert child.stdout.strip() == f"EFBIG {[FILE_NAME, 'base.pt', 'output.pt']}"
    assert [partial_file.stat().st_size for partial_file in directory.glob(".saving-*/*")] == [1000]
    assert (directory / FILE_NAME).read_bytes() == previous_content
    fp.save_adapter(model, directory, {"later": True})
    assert fp.read_metadata(directory) == {"later": True}


def test_refused_save_keeps_the_previous_file(tmp_path):
    model = build_trained_model("srsa")
    fp.save_adapter(model, tmp_path)
    previous_content = (tmp_path / FILE_NAME).read_bytes()
    with pytest.raises(TypeError, match="not JSON serializable"):
        fp.save_adapter(model, tmp_path, {"a": object()})
    with pytest.raises(ValueError, match="has no adapter"):
        fp.save_adapter(build_tiny_vit(), tmp_path)
    with fp.disabled(model), pytest.raises(ValueError, match="inside disabled"):
        fp.save_adapter(model, tmp_path)
    with pytest.raises(ValueError, match="meta device"):
        fp.save_adapter(model.to("meta"), tmp_path)
    assert (tmp_path / FILE_NAME).read_bytes() == previous_content


@pytest.mark.parametrize(
    ("old", "new"),
    [(rb"alpha\":3.0", rb"alpha\":7.0"), (rb"version\":3", rb"version\":2"), (b"t_checksum", b"t_checksul")],
)
def test_flipped_bit_in_the_manifest_is_detected(old, new, tmp_path):
    fp.save_adapter(fp.adapt(build_mlp(), fp.SRSAConfig(target_modules=["0"], alpha=3)), tmp_path)
    (tmp_path / FILE_NAME).write_bytes((tmp_path / FILE_NAME).read_bytes().replace(old, new))
    assert_load_refused(build_mlp(), tmp_path, "damaged header.*checksum")


def get_first_key(mapping):
    return next(iter(mapping))


def get_first_layer(header):
    return header["layers"][get_first_key(header["layers"])]


CORRUPTIONS = {
    "version 4.*upgrade": lambda header, _: header.update(format_version=4),
    "damaged header": lambda header, _: header.update(layers=[1]),
    "no layers": lambda header, _: header.update(layers={}),
    "unknown method 'dora'": lambda header, _: get_first_layer(header).update(method="dora"),
    "another base model": lambda header, _: get_first_layer(header).update(in_features=10**12),
    "rank must be": lambda header, _: get_first_layer(header)["options"].update(rank=10**12),
    "reflections must be": lambda header, _: get_first_layer(header)["options"].update(reflections=10**9),
    "has shape": lambda header, _: get_first_layer(header)["options"].update(reflections=1024),
    "colour": lambda header, _: get_first_layer(header)["options"].update(colour=1),
    "differs from its saved fingerprint": lambda header, _: header["fingerprints"][
        get_first_key(header["fingerprints"])
    ].reverse(),
    "basis.*fingerprint": lambda header, _: get_first_layer(header)["options"].update(seed=1),
    "indices must be distinct": lambda header, _: header.update(token_rows={"a": {"indices": [1, 1], "tied": []}}),
    "token rows of a": lambda header, _: header.update(token_rows={"a": {"indices": [1], "tied": []}}),
    "does not have": lambda header, _: header["whole"].append("nowhere.weight"),
    "1 missing": lambda _, tensors: tensors.popitem(),
    "1 unexpected.*stray": lambda _, tensors: tensors.update(stray=torch.zeros(1)),
    "has dtype torch.int64": lambda _, tensors: tensors.update(
        {get_first_key(tensors): tensors[get_first_key(tensors)].long()}
    ),
}


@both_methods
def test_corrupt_files_are_refused_without_modifying_the_model(method, tmp_path):
    fp.save_adapter(build_trained_model(method, reflections=1), tmp_path)
    models = (
        build_base_model(method),
        perturb_trainable(build_trained_model(method, reflections=1)),
        build_trained_model(method, rank=2),
    )
    with safe_open(tmp_path / FILE_NAME, "pt") as file:
        text = file.metadata()["fused_peft"]
    corrupt_path = tmp_path / "damaged.safetensors"
    for message, corrupt in CORRUPTIONS.items():
        header, tensors = json.loads(text), load_file(tmp_path / FILE_NAME)
        corrupt(header, tensors)
        save_file(
            tensors,
            corrupt_path,
            {"fused_peft": (edited := json.dumps(header)), "fused_peft_checksum": str(zlib.crc32(edited.encode()))},
        )
        for model in models:
            assert_load_refused(model, corrupt_path, message)

    content = (tmp_path / FILE_NAME).read_bytes()
    for truncated_content in (
        b"",
        content[:7],
        content[:500],
        content[:-1],
        (2**62).to_bytes(8, "little") + content[8:],
    ):
        corrupt_path.write_bytes(truncated_content)
        assert_load_refused(models[1], corrupt_path, "truncated or not a safetensors file")
    save_file({"a": torch.zeros(1)}, corrupt_path)
    assert_load_refused(models[0], corrupt_path, "not saved by fused-peft")
    with pytest.raises(FileNotFoundError, match="no adapter in"):
        fp.load_adapter(models[0], tmp_path / "nowhere")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"depth": 3}, r"had 2 of blocks\.\* where this has 3"),
        ({"depth": 1}, r"had 2 of blocks\.\* where this has 1"),
        ({"embed_dim": 48}, "was 32→96, and here is 48→144"),
        ({"num_classes": 7}, r"head.weight has shape \(5, 32\) in the file"),
    ],
)
def test_another_base_model_is_refused(options, message, tmp_path):
    fp.save_adapter(build_trained_model("srsa"), tmp_path)
    assert_load_refused(build_tiny_vit(**options), tmp_path, message)
    assert_load_refused(build_mlp(), tmp_path, "not an nn.Linear of this Sequential")


def test_meta_model_is_refused(tmp_path):
    fp.save_adapter(build_trained_model("srsa", modules_to_save=[]), tmp_path)
    for model in (build_tiny_vit(), build_trained_model("srsa", modules_to_save=[])):
        with pytest.raises(ValueError, match="meta device"):
            fp.load_adapter(model.to("meta"), tmp_path)


def test_vit_b_adapter_is_under_half_a_megabyte(tmp_path):
    with torch.device("meta"):
        model = build_tiny_vit(embed_dim=768, depth=12, num_heads=12)
    fp.save_adapter(fp.adapt(model.to_empty(device="cpu"), fp.SRSAConfig(modules_to_save=[])), tmp_path)
    assert 4 * 110_592 < (tmp_path / FILE_NAME).stat().st_size < 500_000


@both_methods
def test_compiled_model_saves_and_loads(method, tmp_path):
    model, inputs = build_trained_model(method), build_batch(method)
    compiled = torch.compile(model, backend="eager")
    fp.save_adapter(compiled, tmp_path)
    assert_identical(
        get_trainable_parameters(fp.load_adapter(build_base_model(method), tmp_path)), get_trainable_parameters(model)
    )
    other = build_trained_model(method, rank=2)
    fp.save_adapter(other, tmp_path)
    assert fp.load_adapter(compiled, tmp_path) is compiled
    assert_identical(compute_logits(model, inputs), compute_logits(other, inputs))


def test_compiled_code_reflects_load_adapter_and_disabled(tmp_path):
    target_options, x = {"target_modules": ["0"], "modules_to_save": ["2"]}, torch.randn(6, 16)
    model, other = (
        perturb_trainable(fp.adapt(build_mlp().eval(), fp.SRSAConfig(seed=seed, **target_options))) for seed in (0, 1)
    )
    fp.save_adapter(other, tmp_path)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), model(x))
    with fp.disabled(compiled):
        torch.testing.assert_close(compiled(x), build_mlp().eval()(x))
    torch.testing.assert_close(fp.load_adapter(compiled, tmp_path)(x), other(x))


def test_compiled_and_checkpointed_blocks_are_saved_under_canonical_names(tmp_path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = build_trained_model("srsa")
    expected = get_trainable_parameters(model)
    model.blocks[0], model.blocks[1] = torch.compile(model.blocks[0]), checkpoint_wrapper(model.blocks[1])
    fp.save_adapter(model, tmp_path)
    assert_identical(get_trainable_parameters(fp.load_adapter(build_base_model("srsa"), tmp_path)), expected)


@both_methods
def test_loading_the_same_config_keeps_the_parameter_objects(method, tmp_path):
    other, model = perturb_trainable(build_trained_model(method)), build_trained_model(method)
    fp.save_adapter(other, tmp_path)
    original_parameters = get_trainable_parameters(model)
    fp.load_adapter(model, tmp_path)
    assert all(parameter is original_parameters[name] for name, parameter in get_trainable_parameters(model).items())
    assert_identical(original_parameters, get_trainable_parameters(other))


def test_loading_another_config_or_method_leaves_no_previous_state(tmp_path):
    configs = [
        fp.ORFLEXConfig(**TINY_ORFLEX, modules_to_save=["multi_modal_projector"]),
        fp.ORFLEXConfig(**TINY_ORFLEX, modules_to_save=["lm_head"]),
        fp.SRSAConfig(rank=2, modules_to_save=["lm_head"]),
        fp.SRSAConfig(target_modules=["fc1", "lm_head"], basis="kronecker"),
        fp.ORFLEXConfig(rank=2, target_modules=["fc2"]),
    ]
    model, inputs = build_base_model("orflex"), build_batch("orflex")
    plain = compute_logits(model, inputs)
    for config in configs:
        other = perturb_trainable(fp.adapt(build_base_model("orflex"), config))
        fp.save_adapter(other, tmp_path)
        fp.load_adapter(model, tmp_path)
        assert_identical(compute_logits(model, inputs), compute_logits(other, inputs))
        assert snapshot_model(model)[:2] == snapshot_model(other)[:2]
        with fp.disabled(model):
            assert_identical(compute_logits(model, inputs), plain)


@both_methods
def test_disabled_computes_the_base_output(method, tmp_path):
    model, inputs = build_trained_model(method), build_batch(method)
    fp.save_adapter(model, tmp_path)
    adapted, plain = compute_logits(model, inputs), compute_logits(build_base_model(method), inputs)
    assert not torch.allclose(adapted, plain)
    with pytest.raises(KeyboardInterrupt), fp.disabled(model):
        with fp.disabled(model):
            pass
        torch.testing.assert_close(compute_logits(model, inputs), plain)
        assert_load_refused(model, tmp_path, "inside disabled")
        raise KeyboardInterrupt
    assert_identical(compute_logits(model, inputs), adapted)


@both_methods
def test_disabled_between_a_forward_and_its_backward(method):
    model, inputs = build_trained_model(method), build_batch(method)
    parameters, target = (
        list(get_trainable_parameters(model).values()),
        compute_logits(build_base_model(method), inputs).detach(),
    )
    expected = torch.autograd.grad((compute_logits(model, inputs) - target).square().sum(), parameters)
    output = compute_logits(model, inputs)
    with fp.disabled(model):
        target = compute_logits(model, inputs)
    torch.testing.assert_close(torch.autograd.grad((output - target).square().sum(), parameters), expected)


def test_parameter_unfrozen_after_adapt_is_saved_but_cannot_be_disabled(tmp_path):
    model = build_trained_model("srsa")
    model.norm.requires_grad_(True)
    fp.save_adapter(perturb_trainable(model), tmp_path)
    assert_identical(
        get_trainable_parameters(fp.load_adapter(build_base_model("srsa"), tmp_path)), get_trainable_parameters(model)
    )
    with pytest.raises(ValueError, match=r"norm.weight is unknown.*modules_to_save"), fp.disabled(model):
        pass


def test_trained_head_is_saved_after_the_model_is_frozen(tmp_path):
    model, inputs = build_trained_model("srsa").requires_grad_(False), build_batch("srsa")
    fp.save_adapter(model, tmp_path)
    torch.testing.assert_close(
        compute_logits(fp.load_adapter(build_base_model("srsa"), tmp_path), inputs), compute_logits(model, inputs)
    )


@pytest.mark.parametrize(("layer_class", "options"), [(fp.FusedSRSALinear, {}), (fp.FusedORFLEXLinear, TINY_ORFLEX)])
def test_manually_placed_layers_and_a_single_layer(layer_class, options, tmp_path):
    model, x = build_mlp(), torch.randn(6, 16)
    model[0] = layer_class.from_linear(model[0], **options)
    with fp.image_mask(torch.arange(6) < 3):
        perturb_trainable(model)(x)
        fp.save_adapter(model, tmp_path)
        assert_identical(fp.load_adapter(build_mlp(), tmp_path).eval()(x), model.eval()(x))

        fp.save_adapter(model[0], tmp_path)
        layer = fp.load_adapter(layer_class.from_linear(build_mlp()[0], **options), tmp_path)
        assert_identical(layer.eval()(x), model[0](x))  # the mode selects the plan, and so the rounding
    with fp.disabled(model[0]):
        assert_identical(model[0](x), build_mlp()[0](x))
    assert_load_refused(build_mlp()[0], tmp_path, "single layer")


def test_batch_norm_statistics(tmp_path):
    model, x = fp.adapt(build_mlp(), fp.SRSAConfig(target_modules=["0"])), torch.randn(6, 16)
    perturb_trainable(model)(x + 3)
    fp.save_adapter(model, tmp_path)
    with fp.disabled(model):
        assert_identical(model.eval()(x), build_mlp().eval()(x))
        model.train()(x)
    assert_identical(fp.load_adapter(build_mlp(), tmp_path).eval()(x), model.eval()(x))


def test_adapted_convolution(tmp_path):
    base, x = nn.Sequential(nn.Conv2d(8, 8, 1), nn.Flatten(), nn.Linear(32, 3)), torch.randn(2, 8, 2, 2)
    model = perturb_trainable(fp.adapt(copy.deepcopy(base), fp.SRSAConfig(target_modules=["0"])))
    model[0].base_weight.data += 1
    fp.save_adapter(model, tmp_path)
    assert_identical(fp.load_adapter(base, tmp_path)(x), model(x))
    assert type(fp.unload(base)[0]) is nn.Conv2d


def test_tied_head(tmp_path):
    model, inputs = (
        perturb_trainable(fp.adapt(build_llama(tie_word_embeddings=True), fp.SRSAConfig(modules_to_save=["lm_head"]))),
        build_batch("orflex", 0, False),
    )
    expected = compute_logits(model, inputs)
    fp.save_adapter(model, tmp_path)
    assert sum(name.endswith(".weight") for name in load_file(tmp_path / FILE_NAME)) == 1
    loaded = fp.load_adapter(build_llama(tie_word_embeddings=True), tmp_path)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert_identical(compute_logits(loaded, inputs), expected)
    with fp.disabled(fp.load_adapter(model, tmp_path)):
        torch.testing.assert_close(
            compute_logits(model, inputs), compute_logits(build_llama(tie_word_embeddings=True), inputs)
        )

    fp.save_adapter(fp.adapt(build_llama(), fp.SRSAConfig(modules_to_save=["lm_head"])), tmp_path)
    assert_load_refused(build_llama(tie_word_embeddings=True), tmp_path, "is tied to lm_head.weight here")


def test_multihead_attention_adapted_or_trained_whole(tmp_path):
    def build_encoder():
        torch.manual_seed(0)
        return nn.Sequential(*(nn.TransformerEncoderLayer(16, 2, 16, dropout=0) for _ in range(2)))

    config = fp.SRSAConfig(target_modules=r"0\.self_attn\..*", modules_to_save=["1.self_attn"])
    model, x = perturb_trainable(fp.adapt(build_encoder(), config)), torch.randn(5, 2, 16)
    fp.save_adapter(model, tmp_path)
    loaded = fp.load_adapter(build_encoder(), tmp_path)
    assert_identical(loaded(x), model(x))
    with fp.disabled(loaded):
        torch.testing.assert_close(loaded(x), build_encoder()(x))


@pytest.mark.parametrize("name", ["srsa", "srsa-kronecker", "orflex"])
def test_format_1_still_loads(name, backend, device):
    directory = Path(__file__).parents[1] / "format_1" / name
    case = load_file(directory / "case.safetensors", device.type)
    x, mask, expected = (case.pop(key) for key in ("input", "image_mask", "output"))
    model = nn.Sequential(nn.Linear(12, 24), nn.Tanh(), nn.Linear(24, 16), nn.Tanh(), nn.Linear(16, 3)).to(device)
    model.load_state_dict(case)
    with fp.image_mask(mask):
        torch.testing.assert_close(fp.load_adapter(model, directory)(x), expected)


def build_guard_base():
    """A language model with 12 tokens, whose head is tied to its embedding."""
    layers = nn.Linear(16, 24), nn.LayerNorm(24), nn.Linear(24, 16), nn.Tanh()
    model = nn.Sequential(nn.Embedding(12, 16), *layers, nn.Linear(16, 12, bias=False))
    model[-1].weight = model[0].weight
    return model


@pytest.mark.parametrize("name", ["srsa-added-rows", "srsa-untied", "orflex-wrapped-bf16"])
def test_format_2_still_loads(name, backend, device):
    directory = Path(__file__).parents[1] / "format_2" / name
    case = load_file(directory / "case.safetensors", device.type)
    ids, mask, expected = (case.pop(key) for key in ("input", "image_mask", "output"))
    model = build_guard_base().to(device)
    model.load_state_dict(case)
    other = copy.deepcopy(model)
    with fp.image_mask(mask):
        torch.testing.assert_close(fp.load_adapter(model, directory)(ids), expected)
    assert sorted(get_trainable_parameters(model)) == fp.read_metadata(directory)["trains"]
    other[3].weight.data[5, 5] += 0.1
    assert_load_refused(other, directory, r"other values in 3\.weight")


@pytest.mark.parametrize("name", ["peft-lora-token-rows", "two-configs-wrapped-bf16"])
def test_format_3_still_loads(name, backend, device):
    directory = Path(__file__).parents[1] / "format_3" / name
    case = load_file(directory / "case.safetensors", device.type)
    input_ids, mask, expected = (case.pop(key) for key in ("input", "image_mask", "output"))
    model = build_guard_base().to(device).eval()
    model.load_state_dict(case)
    other = copy.deepcopy(model).half()
    with fp.image_mask(mask):
        torch.testing.assert_close(fp.load_adapter(model, directory)(input_ids), expected)
    metadata = fp.read_metadata(directory)
    assert sorted(get_trainable_parameters(model)) == metadata["trainable"]
    assert [getattr(model[index].options, "dropout_target", None) for index in (1, 3)] == metadata["dropout_targets"]
    assert hasattr(model, "merge_and_unload") == name.startswith("peft")
    other[3].weight.data[5, 5] *= -1
    assert_load_refused(other, directory, r"other values in 3\.weight")
