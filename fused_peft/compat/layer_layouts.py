"""The layer classes that compute ``x W + b``, and how each stores its weight."""

from typing import Any, NamedTuple

from torch import Tensor, nn


class Layout(NamedTuple):
    transposed: bool = False  # the weight is [in_features, out_features]
    channel_dim: int = -1  # the input's feature dimension

    def to_matrix(self, weight: Tensor) -> Tensor:
        """Return a view of the weight as ``[out_features, in_features]``."""
        return weight.T if self.transposed else weight.flatten(1)

    def to_weight_shape(self, matrix: Tensor, weight: Tensor) -> Tensor:
        """Return a view of an ``[out_features, in_features]`` matrix in the shape of ``weight``."""
        return matrix.T if self.transposed else matrix.view(weight.shape)


LINEAR_LAYOUT = Layout()
# Keyed by qualified class name, so that no library has to be imported.
LAYOUTS = {
    "torch.nn.modules.linear.Linear": LINEAR_LAYOUT,
    **{f"torch.nn.modules.conv.Conv{dims}d": Layout(channel_dim=-1 - dims) for dims in (1, 2, 3)},
    "transformers.pytorch_utils.Conv1D": Layout(transposed=True),  # GPT-2's linear layer
}


def find_layer_class(module: nn.Module) -> tuple[Any, Layout] | None:
    """Return the module's nearest base class in `LAYOUTS` with its layout, or None."""
    names = ((cls, f"{cls.__module__}.{cls.__qualname__}") for cls in type(module).__mro__)
    return next(((cls, LAYOUTS[name]) for cls, name in names if name in LAYOUTS), None)
