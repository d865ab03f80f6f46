"""``F.linear`` with the weight's gradient in fp32.

In fp16, ``G = dyᵀ x`` overflows under loss scaling long before an adapter's gradients would. Autograd gives a
tensor a gradient of its own dtype, so G goes to ``grad_proxy``, an fp32 tensor of the weight's shape, instead.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import linear

from fused_peft.ops.dense import sum_outer_products
from fused_peft.ops.op import Gradients, Op


class Operands(NamedTuple):
    x: Tensor  # [tokens, in]
    weight: Tensor  # gets no gradient
    bias: Tensor | None
    grad_proxy: Tensor
    use_kernels: bool


def _backward(dy: Tensor, p: Operands, saved: Sequence[Tensor], needs_grad: Collection[str]) -> Gradients:
    return {
        "x": dy @ p.weight if "x" in needs_grad else None,
        "bias": dy.sum(0) if "bias" in needs_grad else None,
        "grad_proxy": sum_outer_products(dy, p.x) if "grad_proxy" in needs_grad else None,
    }


LINEAR = Op(
    "linear",
    Operands,
    lambda p: [linear(p.x, p.weight, p.bias)],
    _backward,
    lambda p: [p.x.new_empty(p.x.shape[0], p.weight.shape[0])],
)
