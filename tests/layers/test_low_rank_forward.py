"""q, k and v run as one op wherever that gives the results of separate calls."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fused_peft as fp
from fused_peft import verify
from fused_peft.layers import low_rank_forward
from fused_peft.models.patching import call_scope
from tests.helpers import assert_accurate, build_token_mask, record_launches
from tests.ops.gated_mlp.blocks import get_lora_factory, get_orflex_factory

NAMES = "q_proj", "k_proj", "v_proj"
WIDTH = 40


@pytest.fixture(autouse=True)
def unfolded_lora(monkeypatch):
    monkeypatch.setattr("fused_peft.layers.srsa.MAX_FOLDED_LORA_FEATURES", 0)


@pytest.fixture
def op_sizes(monkeypatch):
    """The number of projections in each call of the low-rank op."""
    sizes, apply_projections = [], low_rank_forward.apply_projections

    def record(x, image_mask, projections, use_kernels):
        sizes.append(len(projections))
        return apply_projections(x, image_mask, projections, use_kernels)

    monkeypatch.setattr(low_rank_forward, "apply_projections", record)
    return sizes


def combine(q, k, v):
    return q * torch.cat([k, v], -1).tanh()


class Attention(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.q_proj = nn.Linear(WIDTH, WIDTH, **options)
        self.k_proj, self.v_proj = (nn.Linear(WIDTH, WIDTH // 2, bias, **options) for bias in (False, True))

    def forward(self, x):
        return combine(self.q_proj(x), self.k_proj(x), self.v_proj(x))


def build_attention(*factories, forward=Attention.forward, **options):
    block = type("Attention", (Attention,), {"forward": forward})(**options).requires_grad_(False)
    for name, factory in zip(NAMES, factories * (3 // len(factories)), strict=True):
        if factory is not None:
            setattr(block, name, factory(getattr(block, name)))
    verify.randomize_adapters(block)
    call_scope.patch_calls(block)
    return block


INPUT_DROPOUT = {"dropout": 0.3, "dropout_target": "input"}
ADAPTERS = {
    "LoRA": ([get_lora_factory()], [3]),
    "input dropout": ([get_lora_factory(**INPUT_DROPOUT)], [3]),
    "bottleneck dropout": ([get_lora_factory(dropout=0.3)], [3]),
    "q and v": ([get_lora_factory(**INPUT_DROPOUT), None, get_lora_factory(**INPUT_DROPOUT)], [2]),
    "three ranks": ([get_lora_factory(rank=rank) for rank in (1, 8, 20)], [3]),
    "dropout on k alone": ([get_lora_factory(), get_lora_factory(**INPUT_DROPOUT), get_lora_factory()], [3]),
    "LoRA of rank 40": ([get_lora_factory(rank=40)], [3]),
    "dropout with three ranks": ([get_lora_factory(rank=rank, **INPUT_DROPOUT) for rank in (1, 8, 20)], [3]),
    "dropout with 130 columns": ([get_orflex_factory(rank=65, basis=None, reflections=0, mlp=False, dropout=0.3)], [3]),
    "ORFLEX": ([get_orflex_factory()], [3]),
    "ORFLEX with dropout": ([get_orflex_factory(dropout=0.3)], [3]),
    "two methods": ([get_orflex_factory(), get_lora_factory(), get_lora_factory()], [1, 2]),
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_matches_fp64(backend, device, guard_bands, op_sizes, name):
    factories, expected_sizes = ADAPTERS[name]
    block = build_attention(*factories, device=device, dtype=torch.bfloat16)
    with fp.image_mask(build_token_mask("scattered", 36, device).view(2, 18)):
        assert_accurate(block, *torch.randn(2, 2, 18, WIDTH, device=device, dtype=torch.bfloat16))
    assert op_sizes == expected_sizes


@pytest.mark.parametrize(
    ("name", "expected_kernels"),
    [
        ("input dropout", ["bottleneck_kernel", "dropout_backward_kernel"]),
        ("LoRA of rank 40", []),
        ("dropout with three ranks", ["bottleneck_kernel"] * 3 + ["dropout_backward_kernel"] * 3),
        (
            "dropout with 130 columns",
            ["bottleneck_kernel"] + ["bottleneck_backward_kernel"] * 3 + ["dropout_backward_kernel"] * 3,
        ),
    ],
)
def test_paths_share_a_launch_only_with_equal_and_small_ranks(device, monkeypatch, name, expected_kernels):
    block, x = build_attention(*ADAPTERS[name][0], device=device), torch.randn(7, WIDTH, device=device)
    with fp.backend("triton"), fp.image_mask(x[:, 0] > 0), record_launches(monkeypatch, run=False) as launches:
        block(x.requires_grad_()).sum().backward()
    assert [kernel.fn.__name__ for kernel, _, _ in launches] == expected_kernels


def change_input_in_place(block, x):
    x = x.clone()
    with torch.no_grad():
        q = block.q_proj(x)
        k = block.k_proj(x.mul_(2))
    return combine(q, k, block.v_proj(x))


def change_parameter_in_place(block, x):
    q = block.q_proj(x)
    with torch.no_grad():
        block.k_proj.up.neg_()
        k = block.k_proj(x)
        block.k_proj.up.neg_()
    return combine(q, k, k).detach() + x


def enable_autocast_after_q(block, x):
    q = block.q_proj(x)
    with torch.autocast("cpu", torch.float16):
        k = block.k_proj(x)
    assert k.dtype is torch.float16
    return combine(q, 0 * k.float(), block.v_proj(x))


FORWARDS = {
    "another order": lambda m, x: (lambda v, k, q: combine(q, k, v))(m.v_proj(x), m.k_proj(x), m.q_proj(x)),
    "another input": lambda m, x: combine(m.q_proj(x), m.k_proj(x.flip(0)), m.v_proj(x)),
    "a layer called twice": lambda m, x: combine(m.q_proj(x) + m.q_proj(x), m.k_proj(x), m.k_proj(x) + m.v_proj(x)),
    "a skipped layer": lambda m, x: combine(m.q_proj(x), *[m.v_proj(x)] * 2),
    "a checkpoint around q": lambda m, x: combine(
        checkpoint(m.q_proj, x, use_reentrant=False), m.k_proj(x), m.v_proj(x)
    ),
    "a checkpoint around k": lambda m, x: combine(
        m.q_proj(x), checkpoint(m.k_proj, x, use_reentrant=True), m.v_proj(x)
    ),
    "an output changed in place": lambda m, x: combine(m.q_proj(x).mul_(2), m.k_proj(x).add_(1), m.v_proj(x)),
    "the input changed in place": change_input_in_place,
    "a parameter changed in place": change_parameter_in_place,
    "autocast for k": enable_autocast_after_q,
}


@pytest.mark.parametrize("grad_enabled", [True, False])
@pytest.mark.parametrize("name", FORWARDS)
def test_any_forward_gives_the_results_of_separate_calls(name, grad_enabled):
    block, x = build_attention(get_lora_factory(), forward=FORWARDS[name]), torch.randn(7, WIDTH, requires_grad=True)

    def run_step():
        block.zero_grad()
        x.grad = None
        with torch.set_grad_enabled(grad_enabled):
            y = block(x)
        if grad_enabled:
            y.sum().backward()
        return y, x.grad, {name: parameter.grad for name, parameter in block.named_parameters()}

    results = run_step()
    with fp.backend("reference"):
        torch.testing.assert_close(results, run_step(), rtol=1e-4, atol=1e-4)


def test_input_changed_in_place_in_inference_mode():
    block, x = build_attention(get_lora_factory(), forward=change_input_in_place), torch.randn(7, WIDTH)
    with torch.inference_mode():
        y = block(x)
        with fp.backend("reference"):
            torch.testing.assert_close(y, block(x), rtol=1e-4, atol=1e-4)


def test_each_projection_uses_the_image_mask_of_its_own_call():
    def project(layer, x, column):
        with fp.image_mask(x[:, column] > 0):  # freed on exit, so the next mask can get the same id
            return layer(x)

    def forward(block, x):
        return combine(*(project(getattr(block, name), x, column) for column, name in enumerate(NAMES)))

    block, x = build_attention(get_orflex_factory(), forward=forward), torch.randn(30, WIDTH)
    with torch.no_grad():
        y = block(x)
        with fp.backend("reference"):
            torch.testing.assert_close(y, block(x), rtol=1e-4, atol=1e-4)


def test_layer_with_a_hook_is_called_alone(op_sizes):
    block, x = build_attention(get_lora_factory()), torch.randn(7, WIDTH)
    block.k_proj.register_forward_pre_hook(lambda _, args: 2 * args[0])
    torch.testing.assert_close(block(x), combine(block.q_proj(x), block.k_proj(x), block.v_proj(x)))
    assert op_sizes[:2] == [2, 1]


def test_cross_attention_computes_nothing_ahead(op_sizes):
    def forward(block, x, key_value_states):
        return combine(block.q_proj(x), block.k_proj(key_value_states), block.v_proj(key_value_states))

    build_attention(get_lora_factory(), forward=forward)(*torch.randn(2, 7, WIDTH))
    assert op_sizes == [1, 1, 1]
