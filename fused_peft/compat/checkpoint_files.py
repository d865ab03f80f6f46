"""Looks up a model's tensors in the safetensors files of its transformers checkpoint, by sampling each tensor."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

from fused_peft.compat import module_names

_SAMPLE_SIZE = 16
_WEIGHT_FILES = "model*.safetensors"


def find_missing_tensors(directory: Path | None, model: Any, tensors: Collection[Tensor]) -> set[Tensor]:
    """Return those of the model's ``tensors`` that the checkpoint in ``directory`` lacks; all, if that is None.

    The first and last elements decide, since loading may rename or stack tensors, and a user may replace one under
    the same name. Values that are constant, or that occur twice in the model, also need a match of name and shape.
    """

    def strip_prefix(name: str) -> str:
        return name.removeprefix(f"{model.base_model_prefix}.")

    stored = _iter_stored_tensors(directory if tensors else None)
    if not (samples := {(strip_prefix(key), shape): _sample_ends(value, shape) for key, shape, value in stored}):
        return set(tensors)
    named_tensors, missing = module_names.get_named_tensors(model), set()
    own_samples = {tensor: _sample_ends(tensor, tensor.shape) for tensor in {*tensors, *get_plain_parameters(model)}}
    all_stored, all_own = torch.stack(list(samples.values())), torch.stack(list(own_samples.values()))
    for tensor in tensors:
        matches = _is_close(sample := own_samples[tensor], all_stored)  # [stored tensors, 2]
        if sample[:, : tensor.numel()].unique().numel() <= 1 or (sample == all_own).flatten(1).all(1).sum() > 1:
            keys = {(strip_prefix(name), tuple(t.shape)) for name, t in named_tensors.items() if t is tensor}
            matches = matches[[key in keys for key in samples]]
        missing |= set() if matches.any(0).all() else {tensor}
    return missing


def get_plain_parameters(model: nn.Module) -> list[Tensor]:
    return [p for p in model.parameters() if type(p) is nn.Parameter and p.is_floating_point() and not p.is_meta]


def select_checkpoint(directories: list[Path], model: nn.Module) -> Path | None:
    """Return the first of the directories whose weights agree best with the model's; None if none has any of them."""
    parameters = sorted(get_plain_parameters(model), key=Tensor.numel)
    # Commits that did not change the weights link to the same files.
    distinct = {frozenset(path.resolve() for path in d.glob(_WEIGHT_FILES)): d for d in reversed(directories)}.values()
    missing = {d: find_missing_tensors(d, model, parameters) for d in directories if d in distinct}
    missing_counts = {directory: sum(map(Tensor.numel, tensors)) for directory, tensors in missing.items()}
    best = [directory for directory, count in missing_counts.items() if count == min(missing_counts.values())]
    if len(missing[best[0]]) == len(parameters):
        return None
    for parameter in parameters:  # samples miss a difference in a few rows
        if len(best) > 1:
            best = [directory for directory in best if _has_stored_tensor(directory, parameter)] or best
    return best[0]


def _has_stored_tensor(directory: Path, tensor: Tensor) -> bool:
    sample = _sample_ends(tensor, tensor.shape)
    return any(
        _is_close(sample, _sample_ends(stored, shape)).all() and _is_close(tensor, stored[...]).all()
        for _, shape, stored in _iter_stored_tensors(directory)
        if shape == tensor.shape
    )


def has_stored_rows(directory: Path | None, tensor: Tensor, row_count: int) -> bool:
    """Return whether the tensor's leading rows are those of a stored tensor with ``row_count`` rows."""
    common_count = min(row_count, len(tensor))
    rows = (common_count // 2, common_count - 1)  # two, since a padding token's row is always zero
    return common_count > 0 and any(
        all(_is_close(tensor[row : row + 1].flatten(), stored[row : row + 1].flatten()) for row in rows)
        for _, shape, stored in _iter_stored_tensors(directory)
        if shape == (row_count, *tensor.shape[1:])
    )


def _iter_stored_tensors(directory: Path | None) -> Iterator[tuple[str, tuple[int, ...], Any]]:
    for path in directory.glob(_WEIGHT_FILES) if directory else ():
        with safetensors.safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                stored = file.get_slice(key)
                yield key, tuple(stored.get_shape()), stored


def _sample_ends(tensor: Any, shape: tuple[int, ...]) -> Tensor:
    """Return ``[2, _SAMPLE_SIZE]``: the start of the first row and the end of the last, padded with zeros."""
    if not all(shape):
        return torch.zeros(2, _SAMPLE_SIZE)
    first, last = (tensor[:1], tensor[shape[0] - 1 :]) if len(shape) > 1 else (tensor[...],) * 2
    ends = torch.stack([first.flatten()[:_SAMPLE_SIZE], last.flatten()[-_SAMPLE_SIZE:]]).detach().float().cpu()
    return torch.nn.functional.pad(ends, (0, _SAMPLE_SIZE - ends.shape[1]))


def _is_close(actual: Tensor, stored: Tensor) -> Tensor:
    """Compare along the last dimension, allowing for rounding to half precision."""
    return torch.isclose(actual.detach().float().cpu(), stored.float(), rtol=2**-7, atol=2**-23).all(-1)
