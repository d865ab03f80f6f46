"""Counts a GPU's launches, bytes and FLOPs by running a step on the meta device, and estimates its device time."""

import contextlib
import dataclasses
import gc
import math
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch._library import simple_registry
from torch.overrides import TorchFunctionMode, handle_torch_function
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry
from triton.runtime import KernelInterface

import fused_peft as fp
from benchmarks.cases import Workload
from benchmarks.kernel_costs import KERNEL_COSTS, KernelCost
from fused_peft.triton_kernels import launch

META = torch.device("meta")
# Rates that an H100 sustains in bf16, per millisecond.
BYTES_PER_MS, FLOPS_PER_MS, ATTENTION_FLOPS_PER_MS = 2.7e9, 680e9, 350e9
MIN_LAUNCH_MS = 0.002
# Operators that launch nothing, although their schemas do not declare them views.
_NO_LAUNCH = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "unsafe_split"}
# Operators that do not read their first argument.
_WRITE_ONLY = {"copy_", "fill_", "zero_", "bernoulli_", "zeros_like", "ones_like", "new_zeros", "new_ones", "new_full"}
_WRITE_ONLY |= {"_foreach_copy_", "_foreach_zero_", "random_", "uniform_"}
# Operators that read only as much of their first argument as they return.
_GATHERS = {"embedding", "index_select", "gather", "index"}


class Launch(NamedTuple):
    name: str  # of the operator or the Triton kernel
    operands: tuple[tuple[torch.dtype, torch.Size], ...]
    moved_bytes: int
    flops: float  # of matrix products, convolutions and attention
    is_triton: bool = False

    @property
    def estimated_ms(self) -> float:
        """The roofline: every kernel is assumed to reach the rate of its memory traffic or of its arithmetic."""
        flops_per_ms = ATTENTION_FLOPS_PER_MS if "flash_attention" in self.name else FLOPS_PER_MS
        return max(self.moved_bytes / BYTES_PER_MS, self.flops / flops_per_ms, MIN_LAUNCH_MS)

    def format_operands(self) -> str:
        return " ".join(f"{'f32' * (dtype is torch.float32)}{list(shape)}" for dtype, shape in self.operands[:12])


class Allocation(NamedTuple):
    byte_count: int
    operator: str
    shape: torch.Size
    launch_index: int  # the number of launches before it


@dataclasses.dataclass
class Counts:
    forward_calls: int = 0  # of Python functions
    backward_calls: int = 0
    launches: list[Launch] = dataclasses.field(default_factory=list)
    saved_bytes: int = 0  # alive after the forward, its input included
    peak_bytes: int = 0  # alive at once, apart from parameters and buffers
    peak_allocations: list[Allocation] = dataclasses.field(default_factory=list)

    @property
    def python_calls(self) -> int:
        return self.forward_calls + self.backward_calls

    @property
    def operators(self) -> Counter[str]:
        return Counter(launch.name for launch in self.launches if not launch.is_triton)

    @property
    def kernels(self) -> Counter[str]:
        return Counter(launch.name for launch in self.launches if launch.is_triton)

    @property
    def launch_count(self) -> int:
        """A Triton launch counts as two, on the assumption that it takes the host twice as long."""
        return sum(1 + launch.is_triton for launch in self.launches)

    @property
    def flops(self) -> float:
        return sum(launch.flops for launch in self.launches)

    @property
    def moved_bytes(self) -> int:
        return sum(launch.moved_bytes for launch in self.launches)

    @property
    def estimated_ms(self) -> float:
        """A lower bound that ranks designs. It is not a time."""
        return sum(launch.estimated_ms for launch in self.launches)


def count_step(workload: Workload, autocast: torch.dtype | None = None, count_calls: bool = True) -> Counts:
    """Count one forward and backward. ``count_calls=False`` skips the Python calls, and is several times faster."""
    with fp.backend("triton"):
        if count_calls:  # the first step creates the bases and fills the caches
            record_step(workload, autocast, count_calls=False)
        return record_step(workload, autocast, count_calls)


def record_step(workload: Workload, autocast: torch.dtype | None, count_calls: bool) -> Counts:
    workload.module.zero_grad()
    workload.x.grad = None
    with contextlib.ExitStack() as stack:
        if gc.isenabled():  # a collection would change the calls and the live bytes nondeterministically
            gc.disable()
            stack.callback(gc.enable)
        stack.enter_context(workload.context())
        gpu = stack.enter_context(_EmulatedGPU())
        stack.enter_context(mock.patch.object(nn.functional, "scaled_dot_product_attention", _run_flash_attention))
        stack.enter_context(mock.patch.object(launch, "dispatch_kernel", gpu.dispatch_kernel))
        stack.enter_context(mock.patch.object(KernelInterface, "__getitem__", gpu.make_launcher_getter()))
        x = workload.x.clone()  # stays alive only if the forward saves it
        counts = gpu.counts = Counts()
        with _CudaAutocast(autocast) if autocast else contextlib.nullcontext(), _CallCounter(count_calls) as calls:
            y = workload.forward(workload.module, x)
        counts.forward_calls = calls.count
        if workload.dy is not None:
            edge = torch.autograd.graph.get_gradient_edge(y)
            del x, y
            counts.saved_bytes = gpu.count_live_bytes()
            with _CallCounter(count_calls) as calls:
                torch.autograd.backward([edge], [workload.dy])
            counts.backward_calls = calls.count
    return counts


def describe_triton_launch(kernel: Any, args: Any, constants: dict[str, Any]) -> Launch:
    arguments = dict(zip(kernel.arg_names, args, strict=False)) | constants
    cost = KERNEL_COSTS.get(name := kernel.fn.__name__, KernelCost())
    moved_bytes = _count_bytes((arguments, [arguments[operand] for operand in cost.in_place(arguments)]))
    return Launch(name, _describe_operands(arguments), moved_bytes, 2 * cost.multiply_adds(arguments), is_triton=True)


def _iter_tensors(tree: Any) -> Iterator[Tensor]:
    return (leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))


def _describe_operands(tree: Any) -> tuple[tuple[torch.dtype, torch.Size], ...]:
    return tuple((tensor.dtype, tensor.shape) for tensor in _iter_tensors(tree))


def _count_bytes(operands: Any) -> int:
    """A broadcast dimension counts once."""
    return sum(
        tensor.itemsize * math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
        for tensor in _iter_tensors(operands)
    )


class _EmulatedGPU(TorchDispatchMode):
    """Records each operator on meta tensors. Integers and booleans get real values: transformers branches on them."""

    def __init__(self) -> None:
        super().__init__()
        self.counts = Counts()
        # By storage. A WeakKeyDictionary would remove its entries by Python calls, which would be counted.
        self._allocations: dict[weakref.ref, Allocation] = {}
        self._host_storages: dict[weakref.ref, torch.UntypedStorage] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise torch wraps __torch_dispatch__ in Python calls of its own

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if name == "_local_scalar_dense":
            return self._get_host_tensor(args[0]).item()
        if name == "gemm_4bit":
            with self:
                return _run_gemm_4bit(*args, **kwargs)
        result = func(*args, **kwargs)
        results = [tensor for tensor in _iter_tensors(result) if tensor.is_meta]
        if func.is_view or torch.Tag.inplace_view in func.tags or (result is not None and not results):
            return result
        self._record_allocations(name, (args, kwargs), results)
        if name in _NO_LAUNCH or (results and not any(tensor.numel() for tensor in results)):
            return result
        inputs = args[name in _WRITE_ONLY :], [value for key, value in kwargs.items() if key != "out"]
        if name in _GATHERS:
            inputs = results, args[1:]
        outputs = args[0] if result is None and name.startswith("_foreach") else results
        flops = _count_flops(name, args, kwargs, result)
        self.counts.launches.append(Launch(name, _describe_operands(args), _count_bytes((inputs, outputs)), flops))
        if results and not any(tensor.is_floating_point() for tensor in results):
            args, kwargs = tree_map_only(Tensor, self._get_host_tensor, (args, kwargs))
            values = func(*args, **tree_map_only(torch.device, lambda _: torch.device("cpu"), kwargs))
            for tensor, value in zip(results, _iter_tensors(values), strict=True):
                self._get_host_tensor(tensor).copy_(value)
        return result

    def count_live_bytes(self) -> int:
        return sum([allocation.byte_count for allocation in self._allocations.values()])

    def dispatch_kernel(self, kernel: Any, grid: Any, device: torch.device, args: Any, constants: Any) -> None:
        self.counts.launches.append(describe_triton_launch(kernel, args, constants))

    def make_launcher_getter(self) -> Callable[..., Any]:
        """A replacement for ``kernel[grid]``, which is how other libraries launch."""
        return lambda kernel, grid: lambda *args, **constants: self.dispatch_kernel(kernel, grid, META, args, constants)

    def _record_allocations(self, operator: str, inputs: Any, results: list[Tensor]) -> None:
        counts, input_storages = self.counts, [tensor.untyped_storage() for tensor in _iter_tensors(inputs)]
        for tensor in results:
            if (storage := tensor.untyped_storage()) not in input_storages:
                allocation = Allocation(storage.nbytes(), operator, tensor.shape, len(counts.launches))
                self._allocations[weakref.ref(storage, self._allocations.pop)] = allocation
        if (live_bytes := self.count_live_bytes()) > counts.peak_bytes:
            counts.peak_bytes, counts.peak_allocations = live_bytes, list(self._allocations.values())

    def _get_host_tensor(self, tensor: Tensor) -> Tensor:
        """The tensor's values on the CPU; zeros where none were computed."""
        if not tensor.is_meta:
            return tensor
        storage = tensor.untyped_storage()
        if (key := weakref.ref(storage, self._host_storages.pop)) not in self._host_storages:
            self._host_storages[key] = torch.zeros(storage.nbytes(), dtype=torch.uint8).untyped_storage()
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return torch.empty(0, dtype=tensor.dtype).set_(self._host_storages[key], *layout)


def _count_flops(name: str, args: Any, kwargs: Any, result: Any) -> float:
    if name.rstrip("_") in ("mm", "bmm", "mv", "addmm", "baddbmm", "addmv"):  # torch's registry lacks some of them
        return 2 * result.numel() * args[name.startswith(("add", "badd"))].shape[-1]
    if "flash_attention" in name:
        is_backward = name.endswith("backward")
        query, key = args[is_backward : is_backward + 2]
        is_causal = any(arg is True for arg in args)
        # Two products forward and five backward. Causal attention skips the upper triangle.
        return (5 if is_backward else 2) * query.numel() * key.shape[2] * (1 if is_causal else 2)
    formula = flop_registry.get(getattr(torch.ops.aten, name, None))
    return formula(*args, **kwargs, out_val=result) if formula else 0


def _run_gemm_4bit(
    x: Tensor, packed: Tensor, shape: Any, absmax: Tensor, block_size: int, quant_type: str, bias: Tensor | None = None
) -> Tensor:
    """What bitsandbytes' operator launches on a GPU above 1,536 tokens."""
    weight = torch.ops.bitsandbytes.dequantize_4bit(packed, absmax, block_size, quant_type, shape, x.dtype)
    y = torch.mm(x.view(-1, x.shape[-1]), weight.t())
    return torch.ops.aten._unsafe_view(y if bias is None else y.add_(bias), (*x.shape[:-1], -1))


def _run_flash_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False, **_: Any
) -> Tensor:
    """The meta device would decompose attention and save its softmax matrix."""
    if attn_mask is not None:
        raise NotImplementedError("attention with an attn_mask is not counted")
    return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, is_causal=is_causal)[0]


class _CudaAutocast(TorchFunctionMode):
    """Emulates CUDA's autocast, which skips meta tensors, for the functions that the benchmarks' models call."""

    LOW_PRECISION_FUNCTIONS = frozenset({"linear", "conv2d", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm"})
    FP32_FUNCTIONS = frozenset({"layer_norm", "softmax", "cross_entropy"})

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __enter__(self) -> Any:
        self._previous_state = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
        self._set_state(True, self.dtype)
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._set_state(*self._previous_state)
        super().__exit__(*exception)

    @staticmethod
    def _set_state(enabled: bool, dtype: torch.dtype) -> None:
        torch.set_autocast_enabled("cuda", enabled)
        torch.set_autocast_dtype("cuda", dtype)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        is_listed = name in self.LOW_PRECISION_FUNCTIONS or name in self.FP32_FUNCTIONS
        if is_listed and torch.is_autocast_enabled("cuda") and "out" not in kwargs:
            dtype = torch.float32 if name in self.FP32_FUNCTIONS else self.dtype
            args, kwargs = tree_map_only(Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, (args, kwargs))
        return func(*args, **kwargs)


class _CallCounter:
    """Counts the Python functions entered, apart from this file's emulation, a launch, and all that those call."""

    # torch consults simple_registry before each call to a dispatch mode.
    EXCLUDED_FILES = __file__, simple_registry.__file__
    EXCLUDED_FUNCTIONS = launch.launch_kernel.__code__, handle_torch_function.__code__

    def __init__(self, enabled: bool) -> None:
        self.enabled, self.count = enabled, 0
        self._excluded_frame: FrameType | None = None

    def __enter__(self) -> "_CallCounter":
        sys.setprofile(self._handle_event if self.enabled else None)
        return self

    def __exit__(self, *exception: Any) -> None:
        sys.setprofile(None)

    def _handle_event(self, frame: FrameType, event: str, _: Any) -> None:
        if self._excluded_frame is None:
            if event == "call":
                if frame.f_code.co_filename in self.EXCLUDED_FILES or frame.f_code in self.EXCLUDED_FUNCTIONS:
                    self._excluded_frame = frame
                else:
                    self.count += 1
        elif frame is self._excluded_frame and event == "return":
            self._excluded_frame = None
