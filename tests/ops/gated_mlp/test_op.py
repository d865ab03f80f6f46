"""The fused gated MLP: its accuracy, the buffers that it reuses, and the layers that it must call."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fused_peft as fp
from fused_peft import verify
from fused_peft.layers import fused_gated_mlp
from fused_peft.models.patching import call_scope
from fused_peft.triton_kernels import gated_activation
from fused_peft.triton_kernels.tile_configs import TileConfig, clear_tile_config_cache, override_tile_config
from tests.helpers import assert_accurate, build_token_mask, record_launches
from tests.ops.gated_mlp.blocks import ACTIVATIONS, MLP, ROLES, adapt_block, get_lora_factory, get_orflex_factory


@pytest.fixture
def fused_calls(monkeypatch):
    """For each call of the fused op, the roles of the layers whose paths it computed."""
    roles, op = [], fused_gated_mlp.GATED_MLP

    def record(operands):
        paths = operands.gate.path, operands.up.path, operands.down
        roles.append([role for role, path in zip(ROLES, paths, strict=True) if path is not None])
        return op(operands)

    monkeypatch.setattr(fused_gated_mlp, "GATED_MLP", record)
    return roles


def assert_block_is_accurate(block, *token_shape, **options):
    parameter = next(block.parameters())
    x, dy = torch.randn(2, *token_shape, block.gate.in_features).to(
        parameter.device, options.pop("dtype", parameter.dtype)
    )
    with fp.image_mask(build_token_mask("scattered", x.shape[:-1].numel(), x.device).view(token_shape)):
        assert_accurate(block, x, dy, **options)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_matches_fp64(backend, device, guard_bands, fused_calls, activation, dtype):
    assert_block_is_accurate(
        adapt_block(MLP(27, 70, activation, True, device, dtype), get_orflex_factory(rank=6)), 2, 35
    )
    assert fused_calls == [list(ROLES)]


BLOCKS = {
    **{
        " and ".join(itertools.compress(ROLES, chosen)): [
            get_orflex_factory() if is_adapted else None for is_adapted in chosen
        ]
        for chosen in list(itertools.product((0, 1), repeat=3))[1:-1]
    },
    "dropout": [get_orflex_factory(dropout=0.3)],
    "dropout on the gate alone": [get_orflex_factory(dropout=0.3, mlp=False), get_orflex_factory(), None],
    "a frozen basis": [get_orflex_factory(train_down=False, basis_scale=1, mlp=False, reflections=0)],
    "plain LoRA": [get_lora_factory()],
    "plain LoRA with dropout": [get_lora_factory(dropout=0.3)],
    "plain LoRA with input dropout": [get_lora_factory(dropout=0.3, dropout_target="input")],
    "three methods": [
        get_lora_factory(rank=1, alpha=None),
        get_orflex_factory(rank=3, basis=None, mlp=False),
        get_orflex_factory(rank=9, dropout=0.1),
    ],
}


@pytest.mark.parametrize("name", BLOCKS)
def test_any_choice_of_adapters(backend, device, guard_bands, fused_calls, name):
    block = adapt_block(MLP(24, 40, device=device), *BLOCKS[name])
    assert_block_is_accurate(block, 30)
    assert fused_calls == [[role for role in ROLES if type(getattr(block, role)) is not nn.Linear]]


INPUT_DROPOUT = {"dropout": 0.3, "dropout_target": "input"}
FUSED_SUMS = {
    "LoRA": [get_lora_factory()],
    "LoRA with input dropout": [get_lora_factory(rank=24, **INPUT_DROPOUT)],
    "LoRA with bottleneck dropout": [get_lora_factory(dropout=0.3)],
    "ORFLEX with dropout": [get_orflex_factory(dropout=0.3)],
    "three ranks": [
        get_lora_factory(rank=1),
        get_orflex_factory(rank=12, basis=None),
        get_lora_factory(rank=3, **INPUT_DROPOUT),
    ],
    "up alone": [None, get_lora_factory(), None],
    "down alone": [None, None, get_lora_factory()],
}


@pytest.fixture
def set_min_fused_tokens(monkeypatch):
    def set_value(token_count):
        monkeypatch.setattr(gated_activation, "MIN_FUSED_TOKENS", token_count)
        clear_tile_config_cache()

    yield set_value
    clear_tile_config_cache()


def get_activation_launches(launches):
    return [
        dict(zip(kernel.arg_names, args, strict=False))
        for kernel, args, _ in launches
        if kernel.fn.__name__.startswith("activate")
    ]


@pytest.mark.parametrize("name", FUSED_SUMS)
def test_skinny_products_inside_the_activation_kernels(device, guard_bands, monkeypatch, set_min_fused_tokens, name):
    set_min_fused_tokens(0)
    block = adapt_block(MLP(24, 136, device=device, dtype=torch.bfloat16), *FUSED_SUMS[name])
    # Several chunks of columns and of tokens, each of several tiles.
    tile = TileConfig(16, 32, 64, 4, 2)
    with (
        override_tile_config(("activate", "fused", "any"), tile),
        override_tile_config(("activate_backward", "fused", "any"), tile),
        fp.backend("triton"),
        record_launches(monkeypatch) as launches,
    ):
        assert_block_is_accurate(block, 70)
    assert get_activation_launches(launches)[-1]["partial_ptr"].shape[0] == 2


class JointMLP(nn.Module):
    """Gate and up in one layer, as in Phi-3."""

    def __init__(self, width, hidden_width, **options):
        super().__init__()
        self.gate, self.down = nn.Linear(width, 2 * hidden_width, **options), nn.Linear(hidden_width, width, **options)

    def forward(self, x):
        gate, up = self.gate(x).chunk(2, -1)
        return self.down(nn.functional.silu(gate) * up)


@pytest.mark.parametrize(
    ("factory", "hidden_width", "min_fused_tokens"),
    [
        (get_lora_factory(**INPUT_DROPOUT), 72, 0),
        (get_lora_factory(slices=2, adapted_slices=[1]), 72, 0),
        (get_orflex_factory(), 72, 1024),
        (get_lora_factory(), 35, 0),
        (None, 72, 0),
    ],
    ids=["LoRA", "one slice", "ORFLEX", "odd width", "down alone"],
)
def test_gate_and_up_in_one_layer(
    backend, device, guard_bands, fused_calls, set_min_fused_tokens, factory, hidden_width, min_fused_tokens
):
    set_min_fused_tokens(min_fused_tokens)
    block = JointMLP(24, hidden_width, device=device, dtype=torch.bfloat16).requires_grad_(False)
    block.gate, block.down = factory(block.gate) if factory else block.gate, get_lora_factory()(block.down)
    verify.randomize_adapters(block)
    call_scope.patch_calls(block)
    assert_block_is_accurate(block, 2, 20)
    assert fused_calls == [["gate", "down"] if factory else ["down"]]


def record_with_saved_tensor_hooks(block, x, seen):
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: seen.append(tensor) or tensor, lambda tensor: tensor):
        return block(x)


def record_with_forward_hook(block, x, seen):
    block.gate.register_forward_hook(lambda module, args, output: seen.append(output))
    return block(x)


def record_with_backward_hook(block, x, seen):
    block.down.register_full_backward_hook(
        lambda module, grad_input, _: seen.append((grad_input[0], grad_input[0].clone()))
    )
    return block(x)


@pytest.mark.parametrize(
    ("forward", "retain_graph", "is_reused"),
    [
        (lambda block, x, _: block(x), False, True),
        (lambda block, x, _: checkpoint(block, x, use_reentrant=False), False, True),
        (lambda block, x, _: block(x), True, False),
        (record_with_saved_tensor_hooks, False, False),
        (record_with_forward_hook, False, False),
        (record_with_backward_hook, False, False),
    ],
    ids=["plain", "checkpoint", "retained graph", "saved-tensor hooks", "forward hook", "backward hook"],
)
def test_backward_overwrites_only_buffers_that_no_other_code_holds(
    device, monkeypatch, forward, retain_graph, is_reused
):
    block, seen = adapt_block(MLP(24, 40, device=device), get_lora_factory()), []
    x, dy = torch.randn(2, 9, 24, device=device)
    with fp.backend("triton"), record_launches(monkeypatch) as launches:
        y = forward(block, x.requires_grad_(), seen)
        seen[:] = [(tensor, tensor.clone()) for tensor in (x, dy, y, *seen)]
        y.backward(dy, retain_graph=retain_graph)
    arguments = get_activation_launches(launches)[-1]
    assert (arguments["dg_ptr"] is arguments["g_ptr"]) == is_reused
    assert all(torch.equal(tensor, copy) for tensor, copy in seen)


@pytest.mark.parametrize(("rank", "tokens"), [(1, 1), (8, 0), (128, 20), (130, 3)])
def test_ranks_and_token_counts(backend, device, guard_bands, rank, tokens):
    block = MLP(20, 24, device=device, dtype=torch.float16)
    assert_block_is_accurate(
        adapt_block(block, get_orflex_factory(rank=rank, alpha=None, basis=None, dropout=0.1)), tokens
    )


@pytest.mark.parametrize("trained", ["", "down.", "gate.up", "mix"])
def test_autocast_with_any_parameters_trained(backend, device, trained):
    block = adapt_block(MLP(24, 40, bias=True, device=device), get_orflex_factory())
    for name, parameter in block.named_parameters():
        parameter.requires_grad_(trained in name)
    assert_block_is_accurate(block, 30, autocast=torch.float16)


@pytest.mark.parametrize("factory", [get_orflex_factory(), get_lora_factory()], ids=["ORFLEX", "LoRA"])
def test_strided_inputs_and_retained_graph(backend, device, factory):
    block = adapt_block(MLP(24, 40, device=device), factory)
    x, dy = torch.randn(24, 5, 3, device=device).permute(2, 1, 0), torch.randn(24, device=device).expand(3, 5, 24)
    before, leaves = x.clone(), [x.requires_grad_(), *(p for p in block.parameters() if p.requires_grad)]
    with fp.image_mask(x[..., 0] > 0):
        y = block(x)
        with fp.backend("reference"):
            expected = torch.autograd.grad(block(x), leaves, dy)
    for _ in range(2):
        torch.testing.assert_close(
            torch.autograd.grad(y, leaves, dy, retain_graph=True), expected, rtol=1e-4, atol=1e-4
        )
    assert torch.equal(x, before)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_bitsandbytes_base(fused_calls, bits, autocast):
    bnb = pytest.importorskip("bitsandbytes")
    block = MLP(64, 128)
    for name in ROLES:
        plain = getattr(block, name)
        layer_class, options = (
            (bnb.nn.Linear4bit, {}) if bits == 4 else (bnb.nn.Linear8bitLt, {"has_fp16_weights": False})
        )
        quantized = layer_class(plain.in_features, plain.out_features, False, **options)
        quantized.load_state_dict(plain.state_dict())
        setattr(block, name, quantized.to("cpu"))
    block, (x, dy) = adapt_block(block, get_orflex_factory()), torch.randn(2, 2, 9, 64)
    with fp.image_mask(x[..., 0] > 0), torch.autocast("cpu", enabled=autocast):
        ours = verify.compute_outputs_and_gradients(block, x, dy)
        with fp.backend("reference"):
            expected = verify.compute_outputs_and_gradients(block, x, dy)
    assert fused_calls == [list(ROLES)]
    for name, value in expected.items():
        # An 8-bit layer rounds its input, so a last bit's difference in h can change its output.
        assert (ours[name] - value).norm() <= (5e-2 if autocast else 1e-2 if bits == 8 else 1e-4) * value.norm(), name
        assert ours[name].dtype == value.dtype


@pytest.mark.filterwarnings("ignore:invalid value")  # NumPy's, in Triton's interpreter
@pytest.mark.parametrize("branch", [0, 1], ids=["text", "image"])
@pytest.mark.parametrize("fused", [False, True], ids=["layer", "block"])
def test_nan_in_one_branch_reaches_only_its_own_tokens(backend, device, fused, branch):
    block = adapt_block(MLP(16, 16, device=device), get_orflex_factory())
    x, dy = torch.randn(2, 12, 16, device=device)
    mask = torch.arange(12, device=device) % 3 == 0
    is_in_branch = mask == bool(branch)

    def run_step(module, rows=slice(None)):
        with fp.image_mask(mask[rows]):
            return verify.compute_outputs_and_gradients(module if fused else module.gate, x[rows], dy[rows])

    expected = run_step(block)
    names = "down", "down_bias", "mix", "mix_bias", "up"
    for (role, value), name in zip(itertools.cycle(zip(ROLES, (torch.nan, torch.inf, torch.nan), strict=True)), names):
        corrupted = copy.deepcopy(block)
        getattr(getattr(corrupted, role if fused else "gate"), name).data[branch].view(-1)[1] = value
        mixed = run_step(corrupted)
        for key in ("y", "dx"):
            torch.testing.assert_close(mixed[key][~is_in_branch], expected[key][~is_in_branch])
        assert not mixed["y"][is_in_branch].isfinite().all(1).any(), "the NaN must reach the branch's tokens"
        assert all(tensor.isfinite().all() for tensor in run_step(corrupted, ~is_in_branch).values()), name


def double_output(module, args, output):
    return 2 * output


# Each change, and the layers that remain fused.
CHANGES = {
    "a hook on the gate": (lambda block: block.gate.register_forward_hook(double_output), ["up", "down"]),
    "a hook on down": (lambda block: block.down.register_forward_pre_hook(lambda _, x: 2 * x[0]), ["gate", "up"]),
    "a patched layer": (lambda block: setattr(block.up, "forward", block.up._base_forward), ["gate", "down"]),
    "a wrapped layer": (lambda block: setattr(block, "up", nn.Sequential(block.up, nn.Tanh())), ["gate", "down"]),
    "a disabled layer": (lambda block: setattr(block.down, "enabled", False), ["gate", "up"]),
    "a hook on the activation": (lambda block: block.act.register_forward_hook(double_output), None),
    "another activation": (lambda block: setattr(block, "act", nn.GELU()), None),
    "a hook on all modules": (lambda block: nn.modules.module.register_module_forward_hook(double_output), None),
}


@pytest.mark.parametrize("name", CHANGES)
def test_changes_after_adapting_take_effect(fused_calls, name):
    (change, roles), block, x = CHANGES[name], adapt_block(MLP(16, 24), get_orflex_factory()), torch.randn(9, 16)
    handle = change(block)
    try:
        with fp.image_mask(x[:, 0] > 0):
            y = block(x)
            with fp.backend("reference"):
                torch.testing.assert_close(y, block(x), rtol=1e-4, atol=1e-4)
        assert fused_calls == ([roles] if roles else [])
        assert bool(fp.summary(block).fused_blocks) == bool(roles)
    finally:
        if handle:
            handle.remove()


def test_fp32_input_of_a_bf16_block_is_fused_under_autocast(fused_calls):
    block = adapt_block(MLP(24, 40, dtype=torch.bfloat16), get_lora_factory())
    assert_block_is_accurate(block, 30, dtype=torch.float32, autocast=torch.bfloat16)
    assert fused_calls == [list(ROLES)]


def test_block_that_casts_between_its_layers_runs_its_own_forward():
    def forward(block, x):
        return block.down((block.act(block.gate(x)) * block.up(x)).double())

    block = type("Block", (MLP,), {"forward": forward})(16, 24)
    block.down.double()
    x = torch.randn(3, 16)
    y = adapt_block(block, get_lora_factory())(x)
    assert fp.summary(block).fused_blocks
    torch.testing.assert_close(y, forward(block, x))


def test_invalid_input_raises_the_errors_of_the_layers():
    block = adapt_block(MLP(16, 24), get_orflex_factory())
    with pytest.raises(RuntimeError, match="which tokens are image tokens"):
        block(torch.ones(3, 16))
    with fp.image_mask(torch.ones(3, dtype=torch.bool)):
        with pytest.raises(RuntimeError, match="in_features=16"):
            block(torch.ones(3, 15))
        with pytest.raises(RuntimeError, match=r"image_mask has shape \(3,\)"):
            block(torch.ones(4, 16))
