"""The private torch APIs that the package uses, each with the reason why no public API will do."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils import _python_dispatch, _pytree

Function = TypeVar("Function", bound=Callable[..., Any])

# torch.autocast(enabled=False) makes a dozen Python calls, and covers one device type.
disable_autocast = torch._C._DisableAutocast
# Lets a tensor subclass run an operator as a plain tensor would.
disable_tensor_subclasses = torch._C.DisableTorchFunctionSubclass
# No public function reports whether torch.func or a dispatch mode is active.
is_functorch_active = torch._C._are_functorch_transforms_active
count_dispatch_modes = torch._C._len_torch_dispatch_stack
# With the argument False, returns the innermost (pack, unpack) hooks. A non-reentrant checkpoint installs such hooks.
get_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks
# A recomputation finds its forward's image mask through the node whose backward is running.
get_current_node = torch._C._current_autograd_node
get_next_sequence_number = torch.autograd._get_sequence_nr
# Properties of the running backward. Outside a backward the id is -1.
get_backward_id = torch._C._current_graph_task_id
is_graph_retained = torch._C._autograd._get_current_graph_task_keep_graph
will_run_node = torch._C._will_engine_execute_node
# Returns the DistributedDataParallel whose forward is running, or None.
get_active_ddp_module = nn.parallel.DistributedDataParallel._get_active_ddp_module
# Hooks that are registered for all modules expect every module to be called.
has_global_hooks = nn.modules.module._has_any_global_hook
# These traverse nested containers, including transformers' output classes.
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
# FSDP2 sets this attribute on each module whose parameters it gathers and frees.
FSDP_ATTRIBUTE = "_is_fsdp_managed_module"

_CHECKPOINT_MODULE = "torch.utils.checkpoint"


def needs_plain_operators() -> bool:
    """Return whether torch.func, forward-mode AD or an export is active. None of them supports a fused op."""
    return (
        is_functorch_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch.compiler._is_exporting_flag
        or torch._C._get_tracing_state() is not None
    )


def get_direct_apply(function: Any) -> Callable[..., Any]:
    """Return ``function.apply`` without the Python wrapper of older releases, which only torch.func needs."""
    return super(torch.autograd.Function, function).apply


def is_in_selective_checkpoint() -> bool:
    """A selective checkpoint is a dispatch mode that stores operator results, and returns them on recomputation."""
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    return any(type(mode).__module__ == _CHECKPOINT_MODULE for mode in modes)


def is_in_non_reentrant_checkpoint() -> bool:
    hooks = get_saved_tensor_hooks(False)
    return hooks is not None and getattr(hooks[0], "__module__", "") == _CHECKPOINT_MODULE


def is_in_recomputation() -> bool:
    """Return whether a non-reentrant checkpoint is recomputing its saved tensors. It discards the graph it builds."""
    hooks = get_saved_tensor_hooks(False)
    return hooks is not None and getattr(hooks[1], "__qualname__", "").startswith("_recomputation_hook.")


def run_outside_checkpoint(function: Callable[..., Any], *args: Any) -> Any:
    """Call ``function`` without the active saved-tensor hooks and selective checkpoints' dispatch modes."""
    hooks, modes = list[Any](), list[Any]()
    try:
        while (innermost := get_saved_tensor_hooks(False)) is not None:
            torch._C._autograd._pop_saved_tensors_default_hooks()
            hooks.append(innermost)
        while hooks and count_dispatch_modes() and is_in_selective_checkpoint():
            modes.append(_python_dispatch._pop_mode())
        return function(*args)
    finally:
        for mode in reversed(modes):
            _python_dispatch._push_mode(mode)
        for pack, unpack in reversed(hooks):
            torch._C._autograd._push_saved_tensors_default_hooks(pack, unpack)


def are_saved_tensors_private() -> bool:
    """Return whether a tensor that is saved now reaches only autograd and torch's checkpoint, and no other hook."""
    return get_saved_tensor_hooks(False) is None or is_in_non_reentrant_checkpoint()


def get_sequence_number(node: Any) -> int:
    return node._sequence_nr()


def get_output_nodes(output: Any) -> list[Any]:
    """Return the ``grad_fn`` of each tensor in a module's output, which may nest containers and dataclasses."""
    nodes = []
    for leaf in tree_leaves(output):
        if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
            nodes.append(leaf.grad_fn)
        elif dataclasses.is_dataclass(type(leaf)):
            nodes += get_output_nodes([getattr(leaf, field.name, None) for field in dataclasses.fields(leaf)])
    return nodes


def is_in_function_forward() -> bool:
    """Return whether an ``autograd.Function``'s forward is running, such as a reentrant checkpoint's."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def get_running_function_nodes() -> list[Any]:
    """Return the ``ctx`` of each running ``autograd.Function.forward`` with an input that requires grad."""
    frame: Any = sys._getframe()
    nodes = []
    while (frame := frame.f_back) is not None:  # only the stack has them
        if frame.f_code.co_name == "forward" and frame.f_code.co_varnames[:1] == ("ctx",):
            nodes += [frame.f_locals["ctx"]]
    return [node for node in nodes if any(getattr(node, "needs_input_grad", ()))]


def is_in_backward() -> bool:
    return get_backward_id() != -1


def is_in_full_backward() -> bool:
    """Return whether the running backward gives every leaf its gradient, unlike ``torch.autograd.grad``."""
    return torch.autograd._is_checkpoint_valid()


def queue_backward_callback(callback: Callable[[], None]) -> None:
    """Run ``callback`` when the running backward ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def run_nested_backward(root: Tensor, leaves: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    """``torch.autograd.grad`` with the running backward's options, without its Python calls for each leaf."""
    return torch.autograd.Variable._execution_engine.run_backward(
        (root,), (root.detach(),), is_graph_retained(), torch.is_grad_enabled(), tuple(leaves), True, False
    )


def get_version(tensor: Tensor) -> int:
    """Return the number of in-place writes that autograd has recorded."""
    return 0 if tensor.is_inference() else tensor._version


def run_at_trace_time(function: Function) -> Function:
    """``torch.compiler.assume_constant_result``, without the second that it takes to import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@run_at_trace_time
def get_trace_id() -> str:
    """In compiled code, return a constant that differs between the graphs before and after a graph break."""
    return str(torch._guards.CompileContext.current_trace_id())


def set_traced_attribute(state: object, name: str, value: Any) -> None:
    """``setattr`` in compiled code, for a write that will be undone. Dynamo rejects even that inside a checkpoint."""
    torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(_set_attribute, state, name, value)


def _set_attribute(state: object, name: str, value: Any) -> None:
    setattr(state, name, value)


@contextlib.contextmanager
def disable_all_modes() -> Iterator[None]:
    """Leave inference mode, dispatch modes, torch.func and tracing, to create a tensor that outlives them."""
    tracing_state = torch._C._get_tracing_state()
    try:
        torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
        with torch.inference_mode(False), _python_dispatch._disable_current_modes(), torch._C._DisableFuncTorch():
            yield
    finally:
        torch._C._set_tracing_state(tracing_state)  # type: ignore[attr-defined]


def mark_static_address(tensor: Tensor) -> None:
    """``torch._dynamo.mark_static_address`` without importing Dynamo. CUDA graphs then do not copy the tensor."""
    tensor._dynamo_static_input_type = "unguarded"  # type: ignore[attr-defined]


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    )


def find_modules_with_parameter_hooks(modules: Sequence[nn.Module]) -> set[nn.Module]:
    """Return the modules with a parameter on which ``register_hook`` was called."""
    return {m for m in modules for p in m._parameters.values() if p is not None and p._backward_hooks}


def remove_hooks(module: nn.Module, *functions: Callable[..., Any]) -> None:
    """Remove forward hooks by function, because their handles do not apply to a deep copy of the module."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if hook in functions]:
            del hooks[key]
            module._forward_pre_hooks_with_kwargs.pop(key, None)
            module._forward_hooks_always_called.pop(key, None)


def has_native_cpu_bf16() -> bool:
    """oneDNN also reports bf16 support on CPUs that only convert it, where fp32 is faster."""
    return torch.cpu._is_avx512_bf16_supported()


def is_emulated_on_cpu(dtype: torch.dtype) -> bool:
    """Return whether oneDNN lacks matrix multiplication in ``dtype``, bf16 or fp16, on this CPU."""
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}[dtype]
    return not (torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")())
