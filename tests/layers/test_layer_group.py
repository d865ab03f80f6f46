"""Preparing layers as a group is not observable in gradients, optimizer steps or memory."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import fused_peft as fp
from tests.layers.block_stack import (
    CHECKPOINTS,
    METHODS,
    assert_relatively_close,
    assert_step_matches_reference,
    build_block_stack,
    each_method,
    pop_gradients,
)

each_checkpoint_kind = pytest.mark.parametrize("kind", [None, *CHECKPOINTS])


@each_method
@each_checkpoint_kind
def test_fused_adamw_steps_match_reference(method, kind):
    """A fused optimizer does not change the parameters' versions, so stale operands would pass validation."""

    def train(model, x):
        parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        initial = {name: parameter.detach().clone() for name, parameter in parameters.items()}
        optimizer, unused_outputs = torch.optim.AdamW(parameters.values(), lr=0.05, eps=1e-3, fused=True), []
        for _ in range(4):
            unused_outputs.append(model(x))  # a graph without a backward keeps its operands alive
            model(x)[-1].square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return {name: parameter.detach() - initial[name] for name, parameter in parameters.items()}

    with fp.backend("reference"):
        expected = train(*build_block_stack(method))
    assert_relatively_close(train(*build_block_stack(method, kind)), expected, tolerance=1e-3)


@pytest.mark.parametrize("method", ["lora", "orflex"])
@pytest.mark.parametrize(("kind", "expected"), [("non-reentrant", [3]), ("selective", [3]), ("reentrant", [1] * 6)])
def test_recomputation_reuses_small_operands(method, kind, expected, monkeypatch):
    (model, x), preparer, group_sizes = build_block_stack(method, kind), METHODS[method][-1], []
    prepare = preparer.prepare
    monkeypatch.setattr(preparer, "prepare", lambda *args: group_sizes.append(len(args[0])) or prepare(*args))
    (model(x)[-1] * model(-x)[-1]).sum().backward()
    assert group_sizes == expected * 2


def test_recomputation_ignores_operands_of_an_earlier_call():
    def run_step(model, x):
        earlier_outputs, layer = model(x), model.blocks[0][0]
        layer.down.data.mul_(-2)
        checkpoint(layer, earlier_outputs[0].detach(), use_reentrant=False).square().sum().backward()

    assert_step_matches_reference("lora", run_step, "non-reentrant")


def test_recomputation_ignores_operands_of_a_call_in_another_thread():
    """Each thread numbers its nodes from zero, including the thread that runs the backward of a GPU."""

    def run_in_new_thread(function):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(function).result()

    def run_step(model, x):
        earlier_outputs, layer = run_in_new_thread(lambda: model(x)), model.blocks[0][0]
        layer.down.data.mul_(-2)
        run_in_new_thread(lambda: checkpoint(layer, x, use_reentrant=False).square().sum().backward())
        assert earlier_outputs[0].requires_grad

    assert_step_matches_reference("lora", run_step, "non-reentrant")


@each_method
@each_checkpoint_kind
def test_skipped_and_unused_blocks_get_no_gradient(method, kind):
    # Block 1 does not run, and the loss does not depend on block 2.
    assert_step_matches_reference(method, lambda model, x: model(x, skipped_index=1)[0].sum().backward(), kind)


@each_method
@pytest.mark.parametrize("kind", [None, "non-reentrant"])
def test_backward_can_be_repeated_with_retain_graph(method, kind):
    def run_step(model, x):
        outputs = model(x)
        outputs[0].square().sum().backward(retain_graph=True)
        outputs[2].square().sum().backward()

    assert_step_matches_reference(method, run_step, kind)


@each_method
@pytest.mark.parametrize("is_grouped", [True, False])
def test_one_layer_may_feed_two_separate_losses(method, is_grouped):
    def run_step(model, x):
        for block in model.blocks[1:]:
            block[0].enabled = is_grouped
        outputs = []
        model.blocks[0].register_forward_hook(lambda block, *_: outputs.extend([block[0](x), block[0](-x)]))
        model(x)
        for output in outputs:
            output.sin().sum().backward()

    assert_step_matches_reference(method, run_step)


def test_second_loss_raises_if_its_parameters_were_updated():
    (model, x), outputs = build_block_stack("srsa"), []
    model.blocks[0].register_forward_hook(lambda *_: outputs.append(model.blocks[1](x)))
    model(x)[0].sum().backward()
    with torch.no_grad():
        model.blocks[1][0].lam.add_(1)
    with pytest.raises(RuntimeError, match="modified after the forward"):
        outputs[0].sum().backward()


@each_method
def test_update_during_a_call_takes_effect(method):
    def run_step(model, x):
        model.blocks[0].register_forward_hook(torch.no_grad()(lambda *_: [model.blocks[2][0].up.mul_(5), None][1]))
        model(x)[-1].square().sum().backward()

    assert_step_matches_reference(method, run_step)


@each_method
def test_parameter_hook_runs_once(method):
    def run_step(model, x):
        model.blocks[1][0].up.register_hook(lambda gradient: 3 * gradient)
        model(x)[-1].square().sum().backward()

    assert_step_matches_reference(method, run_step)


@each_method
def test_parameter_hook_of_a_skipped_block_does_not_run(method):
    (model, x), gradients = build_block_stack(method), []
    model.blocks[1][0].up.register_hook(gradients.append)
    model(x, skipped_index=1)[-1].sum().backward()
    assert gradients == []


@each_method
def test_biases_train_under_a_frozen_adapter(method):
    def run_step(model, x):
        for block in model.requires_grad_(False).blocks:
            block[0].bias.requires_grad_()
        model(x)[-1].square().sum().backward()

    assert_step_matches_reference(method, run_step, "non-reentrant")


class StorageRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.storages = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view:
            tensors = [leaf for leaf in tree_leaves(result) if torch.is_tensor(leaf) and leaf.numel() > 1]
            self.storages.update(StorageWeakRef(t.untyped_storage()) for t in tensors if t.is_floating_point())
        return result


@each_method
@pytest.mark.parametrize("kind", [None, "non-reentrant"])
def test_retained_loss_holds_no_tensors_or_layers(method, kind):
    model, x = build_block_stack(method, kind)
    model(x)  # creates the frozen bases
    with StorageRecorder() as recorder:
        loss = model(x)[-1].sum()
        loss.backward()
    pop_gradients(model)
    weight_reference = weakref.ref(model.blocks[2][0].base_weight)
    del model.blocks[2]
    gc.collect()
    assert recorder.storages and all(storage.expired() for storage in recorder.storages)
    assert weight_reference() is None


@each_method
def test_graph_without_a_backward_is_freed_without_the_garbage_collector(method):
    model, x = build_block_stack(method)
    model(x)
    gc.disable()
    try:
        with StorageRecorder() as recorder:
            model(x)
        assert recorder.storages and all(storage.expired() for storage in recorder.storages)
    finally:
        gc.enable()
