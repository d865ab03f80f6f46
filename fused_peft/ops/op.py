"""Wraps a forward and a hand-written backward function for autograd and torch.compile."""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from fused_peft import _private
from fused_peft.ops import dense
from fused_peft.ops.operand_schema import OperandSchema

Operands = TypeVar("Operands", bound=NamedTuple)
Gradients = Mapping[str, Tensor | None]


def needs_custom_op() -> bool:
    """Return whether the compiler or a selective checkpoint records the operators, and may keep their results."""
    return torch.compiler.is_dynamo_compiling() or bool(
        _private.get_saved_tensor_hooks(False)
        and _private.count_dispatch_modes()
        and _private.is_in_selective_checkpoint()
    )


class Op(Generic[Operands]):
    """A differentiable op over one named tuple of operands.

    Both passes run with autocast disabled, and may write in place into tensors that they allocated. Where the CPU
    emulates half-precision matmuls, they receive fp32 copies of the operands, which are freed after the pass.

    Eager calls use a plain ``autograd.Function``, which costs a sixth of the host time of a custom op. The
    compiler sees one opaque custom op in each direction. So does a selective checkpoint, which would otherwise
    cache a matmul result that a kernel then overwrites.

    Args:
        name: The name of the custom op, in the namespace ``fused_peft``.
        operand_type: A named tuple as described in `OperandSchema`, with a bool field ``use_kernels``. A
            ``Sequence[Tensor]`` field gets no gradient and is empty in the backward.
        forward: Returns new contiguous tensors: the outputs, then the tensors to save for ``backward``.
        backward: Takes the output's gradient (a tuple for several outputs), the operands, the saved tensors and
            ``needs_grad``, the dotted paths of the operands that need a gradient. Returns the gradients by dotted
            path, in any floating-point dtype; ``None`` stands for zero.
        allocate_outputs: Returns empty tensors with the shapes and dtypes of ``forward``'s results.
        output_count: How many of ``forward``'s results are outputs.
        materialize_grads: If false, an eager ``backward`` gets ``None`` instead of zeros for an unused output.
        unsaved_operand: A tensor that ``backward`` does not read. An eager ``backward`` gets ``None`` for it.
    """

    def __init__(
        self,
        name: str,
        operand_type: type[Operands],
        forward: Callable[[Operands], list[Tensor]],
        backward: Callable[[Any, Operands, Sequence[Tensor], Collection[str]], Gradients],
        allocate_outputs: Callable[[Operands], list[Tensor]],
        output_count: int = 1,
        materialize_grads: bool = True,
        unsaved_operand: str | None = None,
    ) -> None:
        self.name, self.output_count, self.schema = name, output_count, OperandSchema(operand_type)
        self._forward, self._backward, self._allocate_outputs = forward, backward, allocate_outputs
        self.materialize_grads, self.tensor_count = materialize_grads, len(self.schema.tensor_names)
        self.scalar_start = self.tensor_count + self.schema.sequence_count
        self.unsaved_index = None if unsaved_operand is None else self.schema.tensor_names.index(unsaved_operand)
        self._register_custom_ops()

    def __call__(self, operands: Operands) -> Any:
        """Run the op.

        Args:
            operands: An instance of ``operand_type``.

        Returns:
            The output, or a tuple of ``output_count`` outputs.
        """
        if needs_custom_op():
            results = self._custom_op(*self.schema.flatten_operands(operands))
        elif torch.is_grad_enabled():
            leaves = self.schema.flatten_operands(operands)
            results = _apply(self, operands, leaves, *leaves[: self.tensor_count])
        else:
            results = self.forward(operands)
        return results[0] if self.output_count == 1 else tuple(results[: self.output_count])

    def forward(self, operands: Any, leaves: Sequence[Any] | None = None) -> list[Tensor]:
        """Run the forward function without autograd. ``leaves`` are the flattened operands, if already known."""
        with _private.disable_autocast():
            leaves = () if operands.use_kernels else leaves or self.schema.flatten_operands(operands)
            if not leaves or not dense.has_emulated_dtype(leaves):
                return self._forward(operands)
            results = self._forward(self.schema.unflatten_operands(dense.upcast_emulated(leaves)))
        templates = self._allocate_outputs(operands)
        return [dense.cast(result, template.dtype) for result, template in zip(results, templates, strict=True)]

    def backward(self, dys: Sequence[Any], leaves: Sequence[Any], saved: Sequence[Any], flags: Sequence[bool]) -> Any:
        """Return a gradient for each tensor leaf whose entry in ``flags`` is true, and ``None`` for the others."""
        needs_grad = set(itertools.compress(self.schema.tensor_names, flags))
        operands = self.schema.unflatten_operands(leaves)
        if not operands.use_kernels and dense.has_emulated_dtype(leaves):
            dys, leaves, saved = map(dense.upcast_emulated, (dys, leaves, saved))
            operands = self.schema.unflatten_operands(leaves)
        with _private.disable_autocast():
            grads = self._backward(dys[0] if self.output_count == 1 else tuple(dys), operands, saved, needs_grad)
        return [grads[name] if name in needs_grad else None for name in self.schema.tensor_names]

    def load_saved_operands(self, ctx: Any) -> tuple[Sequence[Any], Sequence[Tensor]]:
        """Return the flattened operands and the additional saved tensors of an autograd context."""
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"the fused {self.name} op has no second derivative (create_graph=True); "
                'run the forward under fused_peft.backend("reference") to get one'
            )
        tensors, count = ctx.saved_tensors, self.tensor_count
        return (*tensors[:count], *[[]] * self.schema.sequence_count, *ctx.scalars), tensors[count:]

    def _register_custom_ops(self) -> None:
        count, unflatten, signature = self.tensor_count, self.schema.unflatten_operands, self.schema.signature

        def backward(dys: list[Tensor], saved: list[Tensor], flags: list[bool], *leaves: Any) -> list[Tensor]:
            pairs = itertools.compress(zip(self.backward(dys, leaves, saved, flags), leaves, strict=False), flags)
            grads = []
            for grad, tensor in pairs:
                grad = tensor.new_zeros(tensor.shape) if grad is None else grad
                # A custom op's results must have the strides of its fake results and must not share storage.
                is_aliased = grad.untyped_storage().nbytes() > grad.nbytes or any(grad is dy for dy in dys)
                grads.append(grad.to(tensor.dtype, copy=is_aliased, memory_format=torch.contiguous_format).contiguous())
            return grads

        def allocate_gradients(dys: list[Tensor], saved: list[Tensor], flags: list[bool], *leaves: Any) -> list[Tensor]:
            return [tensor.new_empty(tensor.shape) for tensor in itertools.compress(leaves, flags)]

        def setup_context(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
            ctx.scalars = inputs[self.scalar_start :]
            ctx.null_gradients = [[None] * len(value) if isinstance(value, list) else None for value in inputs[count:]]
            ctx.save_for_backward(*inputs[:count], *output[self.output_count :])
            ctx.mark_non_differentiable(*output[self.output_count :])
            ctx.set_materialize_grads(self.output_count > 1)

        def call_backward_op(ctx: Any, dys: list[Tensor]) -> tuple[Any, ...]:
            (leaves, saved), flags = self.load_saved_operands(ctx), list(ctx.needs_input_grad[:count])
            grads = iter(backward_op(list(dys[: self.output_count]), list(saved), flags, *leaves))
            return *(next(grads) if flag else None for flag in flags), *ctx.null_gradients

        backward_op = torch.library.custom_op(
            f"fused_peft::{self.name}_backward",
            backward,
            mutates_args=(),
            schema=f"(Tensor[] dys, Tensor[] saved, bool[] flags, {signature}) -> Tensor[]",
        )
        backward_op.register_fake(allocate_gradients)
        self._custom_op = torch.library.custom_op(
            f"fused_peft::{self.name}",
            lambda *leaves: self.forward(unflatten(leaves), leaves),
            mutates_args=(),
            schema=f"({signature}) -> Tensor[]",
        )
        self._custom_op.register_fake(lambda *leaves: self._allocate_outputs(unflatten(leaves)))
        self._custom_op.register_autograd(call_backward_op, setup_context=setup_context)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Op, operands: NamedTuple, leaves: list[Any], *tensors: Any) -> Any:
        results = op.forward(operands, leaves)
        ctx.materialize_grads = op.materialize_grads and op.output_count > 1
        ctx.op, ctx.scalars = op, leaves[op.scalar_start :]
        saved = [*tensors, *results[op.output_count :]]
        if op.unsaved_index is not None:
            saved[op.unsaved_index] = None
        ctx.save_for_backward(*saved)
        return tuple(results[: op.output_count])

    @staticmethod
    def backward(ctx: Any, *dys: Any) -> tuple[Tensor | None, ...]:
        # DDP passes None for a model output that the loss does not use. Zeros would make an optimizer update the layer.
        if dys[0] is None and len(dys) == 1:
            return (None,) * len(ctx.needs_input_grad)
        return None, None, None, *ctx.op.backward(dys, *ctx.op.load_saved_operands(ctx), ctx.needs_input_grad[3:])


_apply = _private.get_direct_apply(_Function)
