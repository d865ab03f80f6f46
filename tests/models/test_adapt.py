"""Adapting, training and merging whole models."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import fused_peft as fp
from fused_peft import verify
from fused_peft.models.state.named_tensors import get_adapter_layers
from tests.helpers import force_plan, record_group_sizes
from tests.tiny_models import build_tiny_llama, build_tiny_vit


def adapt_and_randomize(model, **options):
    fp.adapt(model, fp.SRSAConfig(**options))
    verify.randomize_adapters(model, gain=0.3)
    return model


def sample_images(device="cpu"):
    return torch.randn(4, 3, 16, 16, device=device)


def compute_gradients(model, output):
    output.square().sum().backward()
    computed = {name: tensor.grad for name, tensor in model.named_parameters() if tensor.requires_grad}
    assert all(gradient is not None and gradient.any() for gradient in computed.values())
    model.zero_grad()
    return computed


def assert_approximately_equal(actual, expected):
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def snapshot_structure(model):
    """Return the parameters, state-dict keys, classes, attributes and hooks that adapt may change."""
    return (
        [(name, id(tensor), tensor.requires_grad) for name, tensor in model.named_parameters()],
        list(model.state_dict()),
        [
            (name, id(m), type(m), sorted(vars(m)), len(m._forward_pre_hooks), len(m._forward_hooks))
            for name, m in model.named_modules()
        ],
    )


def build_encoder():
    layer = nn.TransformerEncoderLayer(16, 2, 24, dropout=0, batch_first=True)
    return nn.TransformerEncoder(layer, 2)


def test_by_default_the_adapters_and_the_head_train():
    model, x = build_tiny_vit(), sample_images()
    base = model(x)
    assert fp.adapt(model, fp.SRSAConfig()) is model
    assert_close(model(x), base)
    layers = [f"blocks.{block}.attn.{name}" for block in (0, 1) for name in ("qkv", "proj")]
    expected = [f"{layer}.{name}" for layer in layers for name in ("lam", "down", "up")] + ["head.weight", "head.bias"]
    assert [name for name, tensor in model.named_parameters() if tensor.requires_grad] == expected
    assert str(fp.summary(model)).splitlines() == [
        "   2 × blocks.*.attn.qkv   srsa 32→96",
        "   2 × blocks.*.attn.proj  srsa 32→32",
        "also trained:         head",
        "adapter parameters:   768",
        "trainable parameters: 933 of 28,549 (3.27%)",
    ]


@pytest.mark.parametrize("plan", ["direct", "folded"])
def test_vit_training_matches_the_reference_loss(device, backend, plan):
    model = fp.adapt(build_tiny_vit(depth=1).to(device), fp.SRSAConfig(modules_to_save=[]))
    nn.init.normal_(model.head.weight)
    for layer in get_adapter_layers(model).values():
        force_plan(layer, plan)
    x, labels = sample_images(device)[:2], torch.arange(2, device=device)

    def iter_losses(model):
        optimizer = torch.optim.SGD([tensor for tensor in model.parameters() if tensor.requires_grad], 5e-3)
        for _ in range(4):
            loss = nn.functional.cross_entropy(model(x), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    with fp.backend("reference"):
        expected = list(iter_losses(copy.deepcopy(model)))
    assert expected[-1] < 0.9 * expected[0]
    assert list(iter_losses(model)) == pytest.approx(expected, rel=1e-4)


def test_merge_restores_the_base_structure():
    base, x = build_tiny_vit(), sample_images()
    model = adapt_and_randomize(copy.deepcopy(base), alpha=3)
    expected = model(x)
    assert_approximately_equal(fp.merge(model)(x), expected)
    assert list(model.state_dict()) == list(base.state_dict())
    del model._fused_peft_merged_tensors  # the record of the merge, which later exports read
    assert [entry[2:] for entry in snapshot_structure(model)[2]] == [entry[2:] for entry in snapshot_structure(base)[2]]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (fp.SRSAConfig(target_modules=["q", "qvk"]), "entry 'qvk' matches no nn.Linear"),
        (fp.SRSAConfig(modules_to_save=["haed"]), "entry 'haed' matches no module"),
        (fp.SRSAConfig(modules_to_save=["out_proj"]), "in both"),
        (fp.SRSAConfig(modules_to_save=["self_attn"]), "nothing to adapt"),
        (fp.SRSAConfig(slices=3), "cannot adapt layers.0.self_attn.out_proj: slices=3"),
        (fp.ORFLEXConfig(), "cannot adapt layers.0.linear1: two bases"),
    ],
)
def test_a_failed_adapt_leaves_the_model_unchanged(config, message):
    model = build_encoder()
    model.layers[0].norm1.requires_grad_(False)
    before = snapshot_structure(model)
    with pytest.raises(ValueError, match=message):
        fp.adapt(model, config)
    assert snapshot_structure(model) == before


def test_a_second_adapter_and_a_wrong_config_are_refused():
    with pytest.raises(ValueError, match="already has an adapter"):
        adapt_and_randomize(adapt_and_randomize(build_tiny_vit()))
    with pytest.raises(TypeError, match="must be an SRSAConfig"):
        fp.adapt(build_tiny_vit(), {"rank": 1})
    with pytest.raises(ValueError, match="must be a list of names"):
        fp.SRSAConfig(modules_to_save="head")


@pytest.mark.parametrize("targets", [None, ["q", "v"], ["o"], "all-linear"])
def test_multihead_attention_applies_the_adapter_on_its_slow_and_fast_paths(targets):
    base, x = build_encoder(), torch.randn(2, 5, 16)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    model = adapt_and_randomize(copy.deepcopy(base), target_modules=targets)
    assert not model.load_state_dict(base.state_dict()).missing_keys
    output = model(x, src_key_padding_mask=padding)[~padding]
    compute_gradients(model, output * torch.randn(16))
    assert not torch.allclose(output, base(x, src_key_padding_mask=padding)[~padding], atol=1e-3)
    with torch.no_grad():
        assert_approximately_equal(model.eval()(x, src_key_padding_mask=padding)[~padding], output)
    assert_approximately_equal(pickle.loads(pickle.dumps(model))(x, src_key_padding_mask=padding)[~padding], output)
    assert_approximately_equal(fp.merge(model)(x, src_key_padding_mask=padding)[~padding], output)
    assert list(model.state_dict()) == list(base.state_dict())
    assert type(model.layers[0].self_attn) is nn.MultiheadAttention


def test_multihead_attention_with_other_key_and_value_widths():
    model = adapt_and_randomize(nn.MultiheadAttention(16, 2, kdim=8, vdim=12), target_modules=["q", "v"])
    assert list(get_adapter_layers(model)) == ["q_proj", "v_proj"]
    inputs = torch.randn(5, 16), torch.randn(7, 8), torch.randn(7, 12)
    output = model(*inputs)[0]
    compute_gradients(model, output)
    assert_approximately_equal(fp.merge(model)(*inputs)[0], output)


def test_a_block_in_modules_to_save_trains_in_full_and_is_saved(tmp_path):
    base, x = build_encoder(), torch.randn(2, 5, 16)
    model = adapt_and_randomize(copy.deepcopy(base), modules_to_save=["layers.1"])
    assert all(name.startswith("layers.0") for name in get_adapter_layers(model))
    assert all(tensor.requires_grad for tensor in model.layers[1].parameters())
    nn.init.normal_(model.layers[1].self_attn.in_proj_weight)
    with fp.disabled(model):
        assert_approximately_equal(model(x), base(x))
    fp.save_adapter(model, tmp_path)
    assert_approximately_equal(fp.load_adapter(base, tmp_path)(x), model(x))


class Grandparent(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn = nn.Sequential()
        self.attn.qkv = nn.Linear(8, 24)

    def forward(self, x):
        return nn.functional.linear(x, self.attn.qkv.weight)


def test_a_grandparent_that_reads_the_weight_gets_the_update():
    model, x = adapt_and_randomize(Grandparent()), torch.randn(3, 8)
    compute_gradients(model, model(x))
    assert_approximately_equal(model(x), model.attn.qkv(x) - model.attn.qkv.bias)


def test_reading_the_weight_of_a_layer_with_dropout_raises():
    with pytest.raises(RuntimeError, match="would bypass"):
        adapt_and_randomize(Grandparent(), dropout=0.1)(torch.randn(3, 8))


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_after_an_interrupted_call_the_weight_is_the_parameter_again(error):
    def interrupt(*args):
        raise error

    model = adapt_and_randomize(build_tiny_vit())
    with model.blocks[0].attn.qkv.register_forward_hook(interrupt), pytest.raises(error):
        model(sample_images())
    assert isinstance(model.blocks[0].attn.qkv.weight, nn.Parameter)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_over_a_frozen_patch_embedding(reentrant):
    model, x = adapt_and_randomize(build_tiny_vit()), sample_images()
    expected = compute_gradients(model, model(x))
    tokens = model._pos_embed(model.patch_embed(x))
    for block in model.blocks:
        tokens = checkpoint(block, tokens, use_reentrant=reentrant)
    assert_approximately_equal(compute_gradients(model, model.forward_head(model.norm(tokens))), expected)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("targets", [None, ["layers.1.mlp.down_proj"]])
def test_checkpointing_over_a_frozen_token_embedding(reentrant, targets):
    model, ids = adapt_and_randomize(build_tiny_llama(), target_modules=targets).train(), torch.randint(1, 60, (2, 7))
    expected = compute_gradients(model, model(ids).logits / 10)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.disable_input_require_grads()
    assert_approximately_equal(compute_gradients(model, model(ids).logits / 10), expected)


def test_reentrant_checkpoints_in_a_custom_model_that_adapts_only_its_last_layer():
    model, x = (
        adapt_and_randomize(nn.Sequential(*(nn.Linear(8, 8) for _ in range(12))), target_modules=["11"]),
        torch.randn(5, 8),
    )
    expected = compute_gradients(model, model(x))
    model.append(nn.Identity())  # the last segment is never checkpointed
    model.forward = lambda x: checkpoint_sequential(model, 13, x, use_reentrant=True)
    assert_approximately_equal(compute_gradients(model, model(x)), expected)


def run_reentrant_blocks(model, x, needs_gradient=False):
    """Embed the input without a graph, and run every block in a reentrant checkpoint."""
    with torch.no_grad():
        tokens = model._pos_embed(model.patch_embed(x))
    tokens.requires_grad_(needs_gradient)
    for block in model.blocks:
        tokens = checkpoint(block, tokens, use_reentrant=True)
    return model.forward_head(model.norm(tokens))


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_reentrant_checkpoint_that_has_no_backward_raises():
    model, x = adapt_and_randomize(build_tiny_vit()), sample_images()
    expected = compute_gradients(model, model(x))
    for model_copy in (model, copy.deepcopy(model)):
        with pytest.raises(RuntimeError, match=r"blocks\.0\.attn\.qkv got no gradient.*use_reentrant=False"):
            run_reentrant_blocks(model_copy, x).sum().backward()
    model.zero_grad()
    # No error for an evaluation between a forward and its backward, nor for a gradient of the head alone.
    output = run_reentrant_blocks(model, x, needs_gradient=True)
    with torch.no_grad():
        run_reentrant_blocks(model, x)
    assert_approximately_equal(compute_gradients(model, output), expected)
    torch.autograd.grad(run_reentrant_blocks(model, x).sum(), model.head.weight)
    assert_approximately_equal(compute_gradients(model, model(x)), expected)


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_reentrant_checkpoint_around_a_late_first_adapter_raises_if_the_checkpointing_flag_is_off():
    model = adapt_and_randomize(build_tiny_vit(depth=5), target_modules=r"blocks\.[34]\.attn\.qkv", modules_to_save=[])
    forward = model.blocks[3].forward
    model.blocks[3].forward = lambda x, **_: checkpoint(forward, x, use_reentrant=True)
    with pytest.raises(RuntimeError, match=r"blocks\.3\.attn\.qkv got no gradient"):
        model(sample_images()).sum().backward()


def test_without_checkpointing_inputs_before_the_first_adapter_require_no_gradient():
    model, requires_grad_flags = (
        adapt_and_randomize(build_tiny_llama(), target_modules=["layers.1.mlp.down_proj"]).train(),
        [],
    )
    model.model.layers[1].mlp.register_forward_pre_hook(
        lambda module, args: requires_grad_flags.append(args[0].requires_grad)
    )
    model(torch.randint(1, 60, (2, 7)))
    assert requires_grad_flags == [False]


@pytest.mark.parametrize("assign", [False, True])
def test_a_model_adapted_on_the_meta_device_loads_a_state_dict(assign):
    source, x = adapt_and_randomize(build_tiny_vit()), sample_images()
    with torch.device("meta"):
        model = fp.adapt(build_tiny_vit(), fp.SRSAConfig())
    (model if assign else model.to_empty(device="cpu")).load_state_dict(source.state_dict(), assign=assign)
    assert_close(model(x), source(x))


def test_a_base_checkpoint_after_to_empty_gives_a_fresh_adapter():
    base, x = build_tiny_vit(), sample_images()
    with torch.device("meta"):
        model = fp.adapt(build_tiny_vit(), fp.SRSAConfig())
    model.to_empty(device="cpu").load_state_dict(base.state_dict())
    assert_close(model(x), base(x))


def test_all_layers_of_all_copies_share_one_basis():
    model, x = adapt_and_randomize(build_tiny_vit()), sample_images()
    copies = [model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), copy.deepcopy(model).double().float()]
    layers = [layer for other in copies for layer in get_adapter_layers(other).values()]
    assert len({basis.data_ptr() for layer in layers for basis in layer.dense_bases(x.device, x.dtype)}) == 1
    for other in copies:
        assert_close(other(x), model(x))


def test_a_model_split_over_devices_runs(device, tmp_path):
    from accelerate import dispatch_model

    model, ids = build_tiny_llama(), torch.randint(1, 60, (2, 7))
    unsplit = adapt_and_randomize(copy.deepcopy(model))
    first = 0 if device.type == "cuda" else "cpu"
    device_map = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], first)
    device_map |= {"model.layers.1": "disk", "model.norm": "cpu", "lm_head": "cpu"}
    split = dispatch_model(copy.deepcopy(unsplit), device_map, offload_dir=tmp_path)
    assert_approximately_equal(split(ids).logits.cpu(), unsplit(ids).logits)


def test_a_shared_layer_gets_one_adapter():
    model = build_tiny_vit()
    model.blocks[1].attn.proj = model.blocks[0].attn.proj
    adapt_and_randomize(model)
    assert model.blocks[1].attn.proj is model.blocks[0].attn.proj
    assert len(get_adapter_layers(model)) == 3


def test_a_parent_that_reads_the_weight_often_folds_once_per_call(monkeypatch):
    model, x = adapt_and_randomize(nn.MultiheadAttention(16, 2, batch_first=True)), torch.randn(2, 3, 16)
    group_sizes = record_group_sizes(monkeypatch)
    model(x, x, x), model(x, x, x)
    assert group_sizes == [2, 2]


class WeightReader(nn.Module):
    def __init__(self, graph_break):
        super().__init__()
        self.qkv, self.graph_break = nn.Linear(16, 48), graph_break

    def forward(self, x):
        x = x.sin()
        if self.graph_break:
            torch._dynamo.graph_break()
        return nn.functional.linear(x, self.qkv.weight)


@pytest.mark.parametrize("case", ["whole", "graph break", "checkpoint"])
def test_a_compiled_parent_that_reads_the_weight_sees_the_adapter(case):
    model = adapt_and_randomize(
        nn.Sequential(WeightReader(case == "graph break")), target_modules=["qkv"], modules_to_save=[]
    )

    def run(x):
        return checkpoint(model[0], x, use_reentrant=False) if case == "checkpoint" else model(x)

    torch.compiler.reset()
    compiled = torch.compile(run, backend="aot_eager", fullgraph=case != "graph break")
    x, dy = torch.randn(5, 16), torch.randn(5, 48)
    torch.testing.assert_close(
        *(verify.compute_outputs_and_gradients(model, x, dy, call=call) for call in (compiled, run))
    )
