"""Fingerprints, which distinguish an adapter's base model from any other, whatever precision either has."""

import base64
import hashlib
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fused_peft.bases import get_sample_indices
from fused_peft.compat.bitsandbytes import get_dequantizer
from fused_peft.compat.module_names import join_names
from fused_peft.models.state.row_hashes import SIGN_BITS, RowHashes, is_readable
from fused_peft.ops.dense import FLOAT_DTYPES, HALF_DTYPES

# Dequantizing every layer of a large model would take minutes on a CPU.
_MAX_QUANTIZED_LAYERS = 8
# Relative to a sample's norm. 4-bit quantization has an error of about 0.1, and unrelated values of 1.4.
_TOLERANCES = {"float": 1e-4, "half": 2**-7, "quantized": 0.7}
_FP16_MAX, _FP16_SMALLEST = 65504.0, 2**-24


class Fingerprint(NamedTuple):
    shape: list[int]
    sample: str  # evenly spaced elements, as float32 in base64
    digests: list[str]  # of all elements rounded to bf16 and to fp16; [] if quantized
    sign_digest: str = ""  # of all elements' sign bits; empty if quantized, or before format 3

    def decode_sample(self) -> Tensor:
        return torch.from_numpy(np.frombuffer(base64.b64decode(self.sample, validate=True), "<f4").copy())

    def infer_half_dtype(self) -> torch.dtype | None:
        """Return the half-precision dtype that the values were rounded to, whichever dtype holds them now."""
        sample = self.decode_sample()
        return next((dtype for dtype in HALF_DTYPES if torch.equal(sample.to(dtype).float(), sample)), None)


def can_compute_fingerprint(tensor: Tensor) -> bool:
    return is_readable(tensor) and tensor.dtype in FLOAT_DTYPES


def compute_fingerprint(tensor: Tensor, hashes: RowHashes | None, row_count: int | None = None) -> Fingerprint:
    """Fingerprint the first ``row_count`` rows, or all. ``hashes`` is None for a dequantized tensor."""
    values = torch.atleast_1d(tensor.detach())[:row_count].flatten()
    sample = values[get_sample_indices(len(values))].float().cpu().numpy().astype("<f4").tobytes()
    rows = [hashes.rows[dtype][:row_count].astype("<i8") for dtype in (*HALF_DTYPES, SIGN_BITS)] if hashes else []
    digests = [hashlib.sha256(row_hashes.data).hexdigest()[:8] for row_hashes in rows]
    return Fingerprint(list(tensor.shape), base64.b64encode(sample).decode(), digests[:2], *digests[2:])


def compute_quantized_fingerprints(
    modules: dict[str, nn.Module], weight_names: set[str] | None = None
) -> dict[str, Fingerprint]:
    """Fingerprint a few evenly spaced quantized weights of ``modules``, chosen among ``weight_names`` if given."""
    weights = [(join_names(name, "weight"), get_dequantizer(module)) for name, module in modules.items()]
    chosen = [(name, fn) for name, fn in weights if fn and (weight_names is None or name in weight_names)]
    step = max(math.ceil(len(chosen) / _MAX_QUANTIZED_LAYERS), 1)
    return {name: compute_fingerprint(fn(torch.float32, torch.float32).weight, None) for name, fn in chosen[::step]}


def have_different_half_dtypes(saved: Fingerprint, current: Fingerprint) -> bool:
    """Return whether one is bf16 and the other fp16, so that rounding one may not give the other."""
    dtypes = {saved.infer_half_dtype(), current.infer_half_dtype()}
    return bool(saved.digests and current.digests) and dtypes == set(HALF_DTYPES)


def match_fingerprints(saved: Fingerprint, current: Fingerprint, exact: bool) -> bool:
    """Return whether the samples are equal up to rounding; with ``exact``, one digest must be equal too."""
    precision = "half" if saved.infer_half_dtype() or current.infer_half_dtype() else "float"
    tolerance = _TOLERANCES[precision if saved.digests and current.digests else "quantized"]
    old, new = (side.decode_sample().nan_to_num().clamp(-_FP16_MAX, _FP16_MAX) for side in (saved, current))
    if old.shape != new.shape or (old - new).norm() > tolerance * max(old.norm(), new.norm()) + 4 * _FP16_SMALLEST:
        return False
    return not exact or any(a == b for a, b in zip(saved.digests, current.digests, strict=False))


def match_signs(saved: Fingerprint, current: Fingerprint) -> bool:
    """Return False if both have a digest of their sign bits, and the two differ."""
    return not (saved.sign_digest and current.sign_digest) or saved.sign_digest == current.sign_digest
