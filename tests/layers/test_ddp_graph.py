"""DDP works with adapter layers that the loss does not use, and the model's outputs stay in the loss's graph."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import fused_peft as fp
from fused_peft import verify
from tests.helpers import record_group_sizes
from tests.layers.block_stack import assert_relatively_close, build_block_stack, each_method, pop_gradients


@pytest.fixture(autouse=True)
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("is_grouped", [True, False])
@pytest.mark.parametrize("kind", [None, "non-reentrant"])
@pytest.mark.parametrize("options", [{}, {"find_unused_parameters": True}], ids=str)
def test_unused_layers(options, kind, is_grouped):
    def compute_gradients(model):
        # Block 1 does not run, and the loss does not depend on block 2.
        (model(x, 1)[0] * (1 if options else model(-x, 1)[0])).sum().backward()
        return pop_gradients(getattr(model, "module", model))

    model, x = build_block_stack("srsa", kind)
    for block in model.blocks:
        block[0].plan = "folded" if is_grouped else "direct"
    expected = compute_gradients(model)
    if not options:  # default DDP reduces every gradient
        expected = {
            name: torch.zeros_like(model.get_parameter(name)) if g is None else g for name, g in expected.items()
        }
    parallel = DistributedDataParallel(model, **options)
    for _ in range(2):  # DDP reports an unfinished reduction in the next forward
        assert_relatively_close(compute_gradients(parallel), expected)


def test_outputs_stay_in_the_graph_of_later_outputs():
    def compute_gradient(model):
        outputs = model(x)
        return torch.autograd.grad(outputs[2].sum(), outputs[0])

    model, x = build_block_stack("srsa")
    expected = compute_gradient(model)
    torch.testing.assert_close(compute_gradient(DistributedDataParallel(model)), expected)


@each_method
def test_reentrant_checkpoint_after_a_layer_outside_it(method):
    model, x = build_block_stack(method)
    model.blocks[1].forward = functools.partial(checkpoint, model.blocks[1].forward, use_reentrant=True)
    parallel, results = DistributedDataParallel(model), []
    for module in (parallel, parallel, model):
        module(x)[-1].sum().backward()
        results.append(pop_gradients(model))
    for actual in results[:2]:
        assert_relatively_close(actual, results[2])


def test_layers_are_grouped_from_the_second_step(monkeypatch):
    (model, x), group_sizes = build_block_stack("srsa"), record_group_sizes(monkeypatch)
    parallel = DistributedDataParallel(model)
    for _ in range(2):
        parallel(x)[-1].sum().backward()
    assert group_sizes == [1, 1, 1, 3]


class UnequalTokens(torch.nn.Module):
    """Like cross-attention: alone, the second layer would choose another plan than it gets in the first one's group."""

    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(256, 256), torch.nn.Linear(256, 256)

    def forward(self, x):
        return self.second(self.first(x)[:1])


def test_first_step_and_its_recomputation_form_the_same_groups():
    config = fp.SRSAConfig(target_modules=["first", "second"], modules_to_save=[])
    block, x, model = fp.adapt(UnequalTokens(), config), torch.randn(1024, 256), torch.nn.Sequential()
    verify.randomize_adapters(block)
    assert block.first.plan_for(x.device, 1024) == "folded" != block.second.plan_for(x.device, 1)
    block(x).sum().backward()
    expected = pop_gradients(block)
    model.append(block).forward = functools.partial(checkpoint, block, use_reentrant=False)
    (parallel := DistributedDataParallel(model))(x).sum().backward()
    assert_relatively_close(pop_gradients(parallel.module[0]), expected)
