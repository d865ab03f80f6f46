"""The frozen random bases. Each is a pure function of its arguments, and part of the adapter format."""

import enum
import math
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fused_peft import _private

MAX_KRONECKER_FACTOR = 128
FINGERPRINT_LENGTH = 16


class Role(enum.IntEnum):
    """Separates the random streams that derive from one seed."""

    LEFT = 0
    RIGHT = 1
    LEFT_OUTER = 2
    RIGHT_OUTER = 3
    MODALITIES = 4
    SIGNS = 5


def random_basis(kind: str, seed: int, role: int, rows: int, columns: int) -> Tensor:
    """Return ``[rows, columns]`` with orthonormal columns, or nearly so for ``kind="kaiming"``."""
    # RandomState's stream is stable across NumPy releases; torch's is not.
    gaussian = torch.from_numpy(np.random.RandomState([seed, role, rows, columns]).standard_normal((rows, columns)))
    if kind == "kaiming":
        return gaussian.div_(math.sqrt(rows))
    q, r = torch.linalg.qr(gaussian)
    return q.mul_(r.diagonal().sign())


def modality_bases(kind: str, seed: int, width: int, columns: int, gamma: float) -> Tensor:
    """Return ``[2, columns, width]``: ORFLEX's ``Q_textᵀ`` and ``Q_imageᵀ``, at the angle of its equation 24."""
    text, other = random_basis(kind, seed, Role.MODALITIES, width, 2 * columns).T.chunk(2)
    # The two halves are orthogonal, so the QR of their mixture is a normalization.
    return torch.stack([text, (gamma * other + (1 - gamma) * text) / math.hypot(gamma, 1 - gamma)])


def row_signs(seed: int, layer_index: int, width: int) -> Tensor:
    """Return ``[width]`` of ±1, which lets layers that share a basis read different subspaces."""
    gaussian = np.random.RandomState([seed, Role.SIGNS, layer_index, width]).standard_normal(width)
    return torch.from_numpy(np.copysign(1.0, gaussian))


def get_kronecker_factors(width: int) -> tuple[int, int]:
    """Return the closest two factors of ``width``, as ``(outer, inner)`` with ``outer <= inner``."""
    outer = next(factor for factor in range(math.isqrt(width), 0, -1) if width % factor == 0)
    if outer == 1 or width // outer > MAX_KRONECKER_FACTOR:
        raise ValueError(
            f'basis="kronecker" needs a width that is the product of two factors from 2 to '
            f'{MAX_KRONECKER_FACTOR}, and {width} is at best {outer}×{width // outer}; use basis="orthonormal"'
        )
    return outer, width // outer


def get_sample_indices(length: int) -> list[int]:
    """Return evenly spaced indices, including the first and the last."""
    return [i * (length - 1) // (FINGERPRINT_LENGTH - 1) for i in range(FINGERPRINT_LENGTH) if length]


class LazyBasis:
    """The result of ``create(*args)``, built on first use for each device and dtype. See `get_lazy_basis`."""

    def __init__(self, create: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self.create, self.args = create, args
        self._attributes: dict[tuple[torch.device, torch.dtype], str] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return get_lazy_basis, (self.create, *self.args)

    @property
    def name(self) -> str:
        return f"{self.create.__name__}({', '.join(map(str, self.args))})"

    def get_tensor(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        return getattr(self, self.materialize(device, dtype))

    def compute_fingerprint(self) -> list[float]:
        values = self.get_tensor(torch.device("cpu"), torch.float32).flatten()
        return [round(value, 8) for value in values[get_sample_indices(len(values))].tolist()]

    # Copies are attributes, not dict entries: Dynamo would not see an entry added while it traces.
    @_private.run_at_trace_time
    def materialize(self, device: torch.device, dtype: torch.dtype) -> str:
        """Build the tensor for this device and dtype if necessary, and return the name of its attribute."""
        attribute = self._attributes.get((device, dtype))
        if attribute is None:
            attribute = f"{device}_{dtype}".replace(":", "").replace(".", "_")
            # Each layer has its own signs. Build them all now, or Dynamo would compile a graph for each block.
            sign_bases = [other for other in list(_LIVE_BASES.values()) if self.create is row_signs is other.create]
            with _private.disable_all_modes():
                for basis in sign_bases or [self]:
                    if (device, dtype) not in basis._attributes:
                        setattr(basis, attribute, basis._build(device, dtype))
                        basis._attributes[device, dtype] = attribute
        return attribute

    def _build(self, device: torch.device, dtype: torch.dtype) -> Any:
        # Copies in lower precision are cast from the one in fp32 on the CPU, so `create` runs once.
        source = torch.device("cpu"), torch.float32
        needs_creation = dtype == torch.float64 or (device, dtype) == source
        tensor = self.create(*self.args) if needs_creation else self.get_tensor(*source)
        tensor = tensor.to(device, dtype).contiguous()
        _private.mark_static_address(tensor)
        return tensor


class LazyBasisTuple(LazyBasis):
    """Several bases, of which any may be None, returned by one call."""

    def __init__(self, *bases: LazyBasis | None) -> None:
        super().__init__(tuple, bases)

    def __reduce__(self) -> tuple[Any, ...]:
        return get_lazy_basis_tuple, self.args

    def _build(self, device: torch.device, dtype: torch.dtype) -> Any:
        return tuple(None if basis is None else basis.get_tensor(device, dtype) for basis in self.args)


_LIVE_BASES: weakref.WeakValueDictionary[Hashable, LazyBasis] = weakref.WeakValueDictionary()


def get_lazy_basis(create: Callable[..., Tensor], *args: Hashable) -> LazyBasis:
    """Return the unique `LazyBasis` for these arguments, which all layers and their copies share."""
    return _LIVE_BASES.setdefault((create, args), LazyBasis(create, args))


def get_lazy_basis_tuple(*bases: LazyBasis | None) -> LazyBasis:
    """Return the unique `LazyBasisTuple` of these bases."""
    return _LIVE_BASES.setdefault(bases, LazyBasisTuple(*bases))
