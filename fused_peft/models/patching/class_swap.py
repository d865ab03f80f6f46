"""Adds methods to a module by changing its class to a subclass of the same name, as ``parametrize`` and FSDP2 do.

Unlike a hook, a method can wrap the call in ``try`` and ``finally``, so a KeyboardInterrupt leaves no state behind.
Unlike a function stored on the instance, it is bound to the right ``self`` in deep copies and DataParallel replicas.

A mixin subclasses ``nn.Module`` and calls ``super()``. The mixin that was added last runs first.
"""

import functools
from typing import Any

import torch.fx
from torch import nn


def add_mixin(module: nn.Module, mixin: Any) -> None:
    # A GraphModule rewrites its own class, and could neither be copied nor recompiled as a subclass.
    if not isinstance(module, mixin | torch.fx.GraphModule):
        base, mixins = _split_class(type(module))
        module.__class__ = _create_class(base, (mixin, *mixins))


def remove_mixin(module: nn.Module, mixin: Any) -> None:
    """Remove ``mixin`` and its subclasses from the module's class."""
    base, mixins = _split_class(type(module))
    if mixins:
        module.__class__ = _create_class(base, tuple(other for other in mixins if not issubclass(other, mixin)))


def get_original_class(module: nn.Module) -> type[nn.Module]:
    """Return the module's class without the mixins."""
    return _split_class(type(module))[0]


def _split_class(cls: type[nn.Module]) -> tuple[Any, tuple[Any, ...]]:
    return vars(cls).get("_fused_peft_bases", (cls, ()))


@functools.cache
def _create_class(base: Any, mixins: Any) -> type[nn.Module]:
    if not mixins:
        return base
    # transformers looks up tables and source files by a class's name and module.
    namespace = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    namespace |= {"_fused_peft_bases": (base, mixins), "__reduce_ex__": _reduce_module}
    metaclass: Any = type(base)
    return metaclass(base.__name__, (*mixins, base), namespace)


def _reduce_module(module: nn.Module, protocol: Any) -> tuple[Any, ...]:
    """Replace pickle's lookup by name, which would find the class without the mixins."""
    return _create_instance, _split_class(type(module)), module.__getstate__()


def _create_instance(base: Any, mixins: Any) -> nn.Module:
    return object.__new__(_create_class(base, mixins))
