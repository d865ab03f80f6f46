"""Canonical module and tensor names: those of the model without torch.compile, checkpointing or FSDP wrappers."""

import functools
import re
from collections.abc import Collection, Iterable, Iterator

from torch import Tensor, nn

from fused_peft.compat import deepspeed

# The path components that torch.compile, activation checkpointing and FSDP insert.
_WRAPPER_ATTRIBUTES = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})

# As in peft: one regular expression for the whole name, or a collection of name suffixes.
NamePatterns = str | Collection[str] | None


def unwrap_model(model: nn.Module) -> nn.Module:
    """Return the model inside torch.compile, DDP, DataParallel or a DeepSpeed engine.

    Raises:
        TypeError: ``model`` is not an ``nn.Module``.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) or deepspeed.is_engine(model):
        return unwrap_model(model.get_submodule("module"))
    inner = [child for name, child in model.named_children() if name in _WRAPPER_ATTRIBUTES]
    return unwrap_model(inner[0]) if inner else model


@functools.cache
def get_canonical_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_ATTRIBUTES)


def get_named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Return every module under each of its canonical names. A wrapper's name maps to the module that it wraps."""
    modules: dict[str, nn.Module] = {}
    stack: list[tuple[str, nn.Module | None]] = [("", model)]
    while stack:  # named_modules passes each item through a generator for each ancestor, which is slower
        name, module = stack.pop()
        if module is not None:
            modules[name] = module
            for key, child in reversed(module._modules.items()):
                stack.append((name if key in _WRAPPER_ATTRIBUTES else f"{name}.{key}" if name else key, child))
    return modules


def get_named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and persistent buffers by canonical name, without running state-dict hooks."""
    return {
        join_names(name, key): tensor
        for name, module in get_named_modules(model).items()
        for key, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None and key not in module._non_persistent_buffers_set
    }


def join_names(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def iter_ancestors(name: str) -> Iterator[str]:
    """Yield the names of a module's ancestors, from its parent to the root (``""``)."""
    while name:
        name = name.rpartition(".")[0]
        yield name


def mask_indices(name: str) -> str:
    """Replace each numeric path component by ``*``."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def matches_suffix(name: str, suffix: str) -> bool:
    """Return whether ``name`` ends with the whole path components of ``suffix``."""
    return name == suffix or name.endswith(f".{suffix}")


def matches_patterns(name: str, patterns: NamePatterns) -> bool:
    if isinstance(patterns, str):
        return re.fullmatch(patterns, name) is not None
    return any(matches_suffix(name, suffix) for suffix in patterns or ())


def find_enclosing(name: str, modules: Iterable[str]) -> str:
    """Return the first of ``modules`` that is ``name`` or one of its ancestors, or ``""``."""
    return next((module for module in modules if f"{name}.".startswith(f"{module}.")), "")


def replace_modules(model: nn.Module, replacements: dict[nn.Module, nn.Module]) -> None:
    """Replace each key of ``replacements`` by its value, in every parent that has it as a child."""
    for parent in list(model.modules()):
        for key, child in parent._modules.items():
            if child in replacements:
                parent._modules[key] = replacements[child]
