"""`Op` with nested, optional operands, in eager mode and under torch.compile."""

from typing import NamedTuple

import pytest
import torch
from torch import Tensor

from fused_peft.ops.op import Op
from fused_peft.ops.operand_schema import OperandSchema


class Shift(NamedTuple):
    factor: float
    offset: Tensor


class Affine(NamedTuple):
    shift: Shift | None
    weight: Tensor


class Operands(NamedTuple):
    use_kernels: bool
    first: Affine
    x: Tensor
    second: Affine | None = None


def compute_outputs(p):
    """One output for each affine map; ``2 x`` for an absent one."""
    outputs = []
    for affine in (p.first, p.second):
        y = 2 * p.x if affine is None else p.x * affine.weight
        outputs.append(y if affine is None or affine.shift is None else y + affine.shift.factor * affine.shift.offset)
    return outputs


def compute_gradients(dys, p, saved, needs_grad):
    grads = dict.fromkeys(needs_grad) | {"x": torch.zeros_like(p.x)}
    for name, affine, dy in zip(("first", "second"), (p.first, p.second), dys, strict=True):
        if dy is not None:
            grads["x"] += dy * (2 if affine is None else affine.weight)
            grads[f"{name}.weight"] = dy * p.x
            grads[f"{name}.shift.offset"] = affine and affine.shift and dy * affine.shift.factor
    return grads


OP = Op("nested_test", Operands, compute_outputs, compute_gradients, compute_outputs, 2, materialize_grads=False)


def build_operands(tensors, second):
    x, first_weight, first_offset, second_weight, second_offset = tensors
    shift = Shift(factor=-3.0, offset=second_offset) if second == "shifted" else None
    return Operands(
        use_kernels=False,
        first=Affine(shift=Shift(factor=0.5, offset=first_offset), weight=first_weight),
        x=x,
        second=Affine(shift=shift, weight=second_weight) if second else None,
    )


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("second", [None, "unshifted", "shifted"])
def test_nested_operands_get_the_gradients_of_autograd(second, compiled):
    tensors, results = [torch.randn(5, requires_grad=True) for _ in range(5)], []
    for function in (OP, compute_outputs):

        def compute_loss(*tensors, function=function):
            first_output, second_output = function(build_operands(tensors, second))
            return (first_output * second_output).sum()

        if compiled and function is OP:
            torch.compiler.reset()
            compute_loss = torch.compile(compute_loss, fullgraph=True, backend="aot_eager")
        loss = compute_loss(*tensors)
        results.append((loss, torch.autograd.grad(loss, tensors, allow_unused=True)))
    torch.testing.assert_close(*results)


def test_the_operands_of_an_unused_output_get_no_gradient():
    tensors = [torch.randn(5, requires_grad=True) for _ in range(5)]
    OP(build_operands(tensors, "shifted"))[0].sum().backward()
    assert [tensor.grad is None for tensor in tensors] == [False, False, False, True, True]


def test_an_optional_tuple_without_a_required_field_is_rejected():
    inner = NamedTuple("Inner", [("tensor", Tensor | None)])  # noqa: UP014
    with pytest.raises(TypeError, match="inner needs a required field"):
        OperandSchema(NamedTuple("Outer", [("inner", inner | None)]))
