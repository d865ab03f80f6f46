"""A recomputation runs the same adapter as its forward, or the backward raises."""

import dataclasses
import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fused_peft as fp
from tests.layers.block_stack import CHECKPOINTS, assert_step_matches_reference, build_block_stack

# The checkpoint is inside the model's call, around it, or around a layer that has no patched module of its own.
each_location = pytest.mark.parametrize("location", ["blocks", "model", "layer"])
each_kind = pytest.mark.parametrize("kind", ["reentrant", "non-reentrant"])


def compute_loss(model, x, location, kind):
    x, run_checkpointed = x.requires_grad_(), functools.partial(checkpoint, **CHECKPOINTS[kind])
    if location == "model":
        return run_checkpointed(lambda x: model(x)[-1], x).sum()
    if location == "layer":
        model.blocks[1].forward = lambda x: run_checkpointed(lambda x: model.blocks[1][0](x).tanh(), x)
    else:
        model.checkpoint_kind = kind
    return model(x)[-1].sum()


def add_second_adapter(model, directory):
    fp.save_adapter(model, directory)
    return fp.set_adapter(fp.load_adapter(model, directory, name="second"), "default")


@each_location
@each_kind
def test_backward_after_set_adapter_raises(location, kind, tmp_path):
    model, x = build_block_stack("srsa")
    loss = compute_loss(add_second_adapter(model, tmp_path), x, location, kind)
    fp.set_adapter(model, "second")
    with pytest.raises(RuntimeError, match="the active adapter changed"):
        loss.backward()


@each_location
@each_kind
def test_backward_inside_disabled_raises(location, kind):
    model, x = build_block_stack("lora")
    loss = compute_loss(model, x, location, kind)
    with fp.disabled(model), pytest.raises(RuntimeError, match=r"fused_peft\.disabled"):
        loss.backward()


@each_kind
def test_backward_outside_disabled_raises_if_the_forward_was_inside(kind):
    model, x = build_block_stack("lora")
    with fp.disabled(model):
        loss = compute_loss(model, x, "blocks", kind)
    with pytest.raises(RuntimeError, match=r"fused_peft\.disabled"):
        loss.backward()


@each_kind
def test_changes_that_are_undone_before_the_backward_are_allowed(kind, tmp_path):
    def run_step(model, x):
        loss = add_second_adapter(model, tmp_path)(x)[-1].square().sum()
        with fp.disabled(fp.set_adapter(model, "second")):
            model(x)
        fp.set_adapter(model, "default")
        loss.backward()

    assert_step_matches_reference("orflex", run_step, kind)


def test_backward_without_a_checkpoint_may_run_inside_disabled():
    def run_step(model, x):
        loss = model(x)[-1].square().sum()
        with fp.disabled(model):
            loss.backward()

    assert_step_matches_reference("srsa", run_step)


@each_kind
def test_disabled_call_under_no_grad_may_return_its_input(kind):
    def run_step(model, x):
        x, forward = x.requires_grad_() * 2, model.forward
        model.forward = lambda x: [x, *forward(x)]  # like the hidden states of a transformer
        loss = model(x)[-1].square().sum()
        with torch.no_grad(), fp.disabled(model):
            model(x)
        loss.backward()

    assert_step_matches_reference("lora", run_step, kind)


def test_output_may_be_a_dataclass_with_slots():
    output_class = dataclasses.make_dataclass("Output", ["last"], slots=True)
    model, x = build_block_stack("lora", "non-reentrant")
    forward = model.forward
    model.forward = lambda x: output_class(forward(x)[-1])
    loss = model(x).last.sum()
    with fp.disabled(model), pytest.raises(RuntimeError, match=r"fused_peft\.disabled"):
        loss.backward()


def test_reentrant_checkpoint_around_the_model_raises_only_if_no_input_requires_grad():
    model, x = build_block_stack("lora")
    run = functools.partial(checkpoint, lambda x: model(x)[-1], use_reentrant=True)
    with pytest.raises(RuntimeError, match="would get no gradient"), pytest.warns(UserWarning, match="requires_grad"):
        run(x)
    with torch.no_grad():
        torch.testing.assert_close(run(x.requires_grad_()), model(x)[-1])
