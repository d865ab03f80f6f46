"""The base class of the adapter layers: the frozen base, ``weight``, input validation and the state dict."""

import dataclasses
import math
import sys
from collections.abc import Callable, Hashable, Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from fused_peft import _private
from fused_peft.backends import AUTOCAST_DEVICES
from fused_peft.bases import LazyBasis
from fused_peft.compat import bitsandbytes, deepspeed, distributed
from fused_peft.layers import adapted_weight, base_layers, weight_cache
from fused_peft.layers.layer_group import Preparer
from fused_peft.layers.option_signature import OptionSignatureMixin
from fused_peft.layers.options import Options
from fused_peft.ops.dense import FLOAT_DTYPES, cast, get_accumulation_dtype


class AdapterLinear(OptionSignatureMixin, nn.Linear):
    """A frozen linear map plus a trainable update. A method subclasses this and its `Options`."""

    method: ClassVar[str]
    options_class: ClassVar[type[Options]]
    methods: ClassVar[dict[str, type["AdapterLinear"]]] = {}

    options: Any
    # The wrapped module, or None if it is a plain nn.Linear, whose weight and bias this layer then registers itself.
    base_layer: Any
    # False for a layer placed by hand: any code may compute with its `weight`, which therefore includes the update.
    has_known_owner = False
    # Whether the owner has a method that computes with `weight`, which then includes the update too.
    weight_is_read = False
    # Whether a model call has computed with `weight`. Its recomputation, outside the call, must get the same value.
    weight_was_read = False
    # Whether the layer has run in the graph of a DDP forward, and so not in a reentrant checkpoint.
    has_run_in_ddp_graph = False
    # A fused gated MLP uses the layer's low-rank path, whichever plan the layer would choose itself.
    is_in_gated_mlp = False
    # For each kind of operands, a key that is equal for layers that may be prepared together.
    group_keys: dict[type[Preparer], Hashable]

    # Whether `fused_peft.layers.low_rank_forward` can compute the update, and whether it depends on the image mask.
    has_low_rank_path = False
    is_routed = False

    def __init_subclass__(cls) -> None:
        if "method" in vars(cls):
            AdapterLinear.methods[cls.method] = cls

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        self._adapt(nn.Linear(in_features, out_features, bias, device, dtype), options)
        self._freeze_base()

    @classmethod
    def from_linear(cls, linear: Any, **options: Any) -> Self:
        """Create an adapter layer that shares the weight and bias of ``linear``, and freeze them.

        Args:
            linear: An ``nn.Linear`` or a subclass, GPT-2's ``Conv1D``, or a 1×1 convolution.
            **options: The fields of the layer's ``options_class``.

        Returns:
            A layer whose output equals that of ``linear`` until it is trained.

        Raises:
            TypeError: ``linear`` is of an unsupported class, or an option is unknown.
            ValueError: An option is invalid, or ``linear`` is lazy, sharded or already adapted.
        """
        layer = cls.wrap_base_layer(linear, options)
        layer._freeze_base()
        return layer

    @classmethod
    def wrap_base_layer(cls, linear: Any, options: dict[str, Any], on_meta: bool = False) -> Self:
        """Like `from_linear`, without freezing or otherwise modifying ``linear``."""
        layer = cls.__new__(cls)
        layer._adapt(linear, options, on_meta)
        return layer

    def _adapt(self, linear: Any, options: dict[str, Any], on_meta: bool = False) -> None:
        nn.Module.__init__(self)
        if isinstance(linear, AdapterLinear):
            raise ValueError("the layer already has an adapter")
        self.in_features, self.out_features = base_layers.require_adaptable(linear)
        self.options = self.options_class(**options)
        self.training, self.enabled, self.group_keys = linear.training, True, {}
        self.layout, self.has_plain_base = base_layers.get_layout(linear), not base_layers.requires_forward_call(linear)
        if not self.has_plain_base or not isinstance(linear, nn.Linear):
            self.base_layer = linear
        else:
            self.base_layer = None
            self._parameters.update({name: linear._parameters.get(name) for name in ("weight", "bias")})
        shapes = self._configure()
        self.adapter_parameter_names = tuple(name for name, shape in shapes.items() if shape is not None)
        device = "meta" if on_meta else base_layers.get_execution_device(linear)
        dtype = get_accumulation_dtype(linear.weight.dtype)
        for name, shape in shapes.items():
            parameter = None if shape is None else nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
            self.register_parameter(name, parameter)
        self._tensor_names = ("weight", "bias", *shapes)
        self.register_signature()
        if not self._get_first_parameter().is_meta:
            self.reset_adapter()

    def _configure(self) -> dict[str, tuple[int, ...] | None]:
        """Validate the options against the feature counts, select the frozen bases, and return the parameter shapes."""
        raise NotImplementedError

    def get_frozen_bases(self) -> list[LazyBasis]:
        raise NotImplementedError

    def reset_adapter(self) -> None:
        """Initialize the adapter's parameters, so that the layer's output equals its base's."""
        raise NotImplementedError

    def get_merge_unsupported_reason(self) -> str:
        """Return why the update cannot be merged into the weight, or an empty string if it can."""
        raise NotImplementedError

    def compute_merged_weight(self) -> Tensor:
        raise NotImplementedError

    def _compute_adapted_weight(self) -> Tensor | None:
        """Return the base weight plus the update in the compute dtype, or None if the update is not one matrix."""
        return None

    def skips_preparation(self, input: Tensor) -> bool:
        """Return whether the layer's own ``forward`` is cheaper for this input than its low-rank path."""
        return False

    def get_expected_device_and_dtype(self) -> tuple[torch.device, torch.dtype]:
        """Return the device and compute dtype of a call whose input matches the base weight."""
        device, dtype = self._get_first_parameter().device, self.base_weight.dtype
        device_type = AUTOCAST_DEVICES.get(device.type, device.type)
        uses_autocast = dtype is not torch.float64 and torch.is_autocast_enabled(device_type)
        return device, torch.get_autocast_dtype(device_type) if uses_autocast else dtype

    def get_adapter_parameters(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in self.adapter_parameter_names}

    def reset_parameters(self) -> None:
        if self.base_layer is None:
            super().reset_parameters()
        self.reset_adapter()

    def extra_repr(self) -> str:
        options = (f"{name}={value!r}" for name, value in dataclasses.asdict(self.options).items())
        return ", ".join([super().extra_repr(), *options])

    @property
    def base_weight(self) -> Tensor:
        """The base layer's weight parameter, without the update."""
        return self._get_base_tensor("weight")

    @property
    def weight(self) -> Tensor:
        """The adapted weight while the model runs or if the layer's owner may compute with it, else `base_weight`."""
        base, is_running = self._get_base_tensor("weight"), weight_cache.state.cache is not None
        is_compiling = torch.compiler.is_dynamo_compiling()
        if not is_running and self.weight_was_read and not is_compiling:
            is_running = _private.is_in_backward()
        if not self.enabled or not (is_running or self.weight_is_read or not self.has_known_owner):
            return base
        # bitsandbytes, FSDP2 and accelerate read a quantized, sharded or offloaded weight in order to move it.
        is_dense = base.is_floating_point() and base.numel() == self.in_features * self.out_features
        if not is_dense or distributed.is_sharded(base) or base_layers.is_offloaded(self):
            return base
        if is_compiling:
            adapted = self._compute_adapted_weight()
            return base.as_subclass(adapted_weight.AdaptedWeight) if adapted is None else adapted
        if adapted_weight.needs_base_weight(sys._getframe(1)):
            return base
        if not is_running and (base.is_meta or base.device != self._get_first_parameter().device):
            return base
        self.weight_was_read |= is_running
        adapted = self._compute_adapted_weight()
        return adapted if is_running and adapted is not None else adapted_weight.wrap_adapted_weight(adapted, base)

    # Parameters go through nn.Module.__setattr__; DataParallel and pruning assign plain tensors.
    @weight.setter
    def weight(self, tensor: Tensor) -> None:
        vars(self)["weight"] = tensor

    @property  # type: ignore[override]
    def bias(self) -> Tensor | None:
        return self._get_base_tensor("bias")

    @bias.setter
    def bias(self, tensor: Tensor | None) -> None:
        vars(self)["bias"] = tensor

    def _get_base_tensor(self, name: str) -> Any:
        if name in self._parameters:
            return self._parameters[name]
        if name in self.__dict__:
            return self.__dict__[name]
        if "parametrizations" in self._modules:
            raise RuntimeError(f"the layer's {name} was parametrized after adapt; parametrize it first")
        return getattr(self.base_layer, name)  # an AttributeError while DataParallel is filling a replica

    def _get_tensors(self) -> Mapping[str, Any]:
        """Return the adapter's parameters and a plain base's weight and bias, without a Python call for each."""
        if tuple(self._parameters) == self._tensor_names:
            return self._parameters
        base = {name: self._get_base_tensor(name) if self.has_plain_base else None for name in self._tensor_names[:2]}
        return base | {name: getattr(self, name) for name in self._tensor_names[2:]}

    def _freeze_base(self) -> None:
        if self.base_layer is not None:
            bitsandbytes.ensure_differentiable(self.base_layer)
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(name in self.adapter_parameter_names)

    def _base_forward(self, x: Tensor) -> Tensor:
        if self.base_layer is None:
            return nn.functional.linear(x, self._get_base_tensor("weight"), self._get_base_tensor("bias"))
        y = self.base_layer(x)
        needs_grad = self.enabled and torch.is_grad_enabled() and x.requires_grad
        if needs_grad and isinstance(y, Tensor) and not y.requires_grad:
            raise RuntimeError(
                f"the base {type(self.base_layer).__name__} is not differentiable, so the layers before it would get "
                "wrong gradients; use a base layer that supports training"
            )
        return y

    def _add_to_base(self, x: Tensor, delta: Tensor) -> Tensor:
        """Return the base layer's output for x plus ``delta``, which is ``[tokens, out]``."""
        y, delta = self._base_forward(x), self._unflatten_output(delta, x)
        if not isinstance(y, Tensor) or y.shape != delta.shape:
            class_name, shape = type(self.base_layer).__name__, tuple(delta.shape)
            raise RuntimeError(f"the base {class_name} must return one tensor of shape {shape}")
        return y + cast(delta, y.dtype)

    def _validate_input(self, x: Tensor, tensors: Mapping[str, Any]) -> torch.dtype:
        """Validate the input as ``nn.Linear`` would, and return the compute dtype."""
        if not isinstance(x, Tensor):
            raise TypeError(f"the input must be a tensor, got {type(x).__name__}")
        axis, dtype, device = self.layout.channel_dim, x.dtype, x.device
        if x.dim() < -axis or x.size(axis) != self.in_features:
            raise RuntimeError(
                f"axis {axis} of the input's shape {tuple(x.shape)} must be in_features={self.in_features}"
            )
        if dtype not in FLOAT_DTYPES:
            raise RuntimeError(f"the input's dtype is {dtype}; it must be one of {FLOAT_DTYPES}")
        parameter = tensors[self.adapter_parameter_names[0]]
        base = x if tensors["weight"] is None else tensors["weight"]
        if self._forward_pre_hooks or "forward" in self.__dict__:  # another library may manage the parameters
            deepspeed.check_not_partitioned(parameter)
            if parameter.requires_grad and base_layers.is_offloaded(self):
                parameter.register_hook(_reject_gradient)  # accelerate discards this copy after the call
        if base.device != device or parameter.device != device:
            layer_device = base.device if base.device != device else parameter.device
            raise RuntimeError(f"the input is on device {device}, but the layer is on {layer_device}")
        device_type = AUTOCAST_DEVICES.get(device.type, device.type)
        if torch.is_autocast_enabled(device_type) and torch.float64 not in (dtype, base.dtype):
            return torch.get_autocast_dtype(device_type)
        if dtype is not base.dtype:
            raise RuntimeError(
                f"the input's dtype is {dtype}, but the weight's is {base.dtype}; cast one, or use autocast"
            )
        return dtype

    def _flatten_tokens(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the input as ``[tokens, in]``."""
        if self.layout.channel_dim != -1:
            x = x.movedim(self.layout.channel_dim, -1)
        x = x if x.dim() == 2 else x.reshape(-1, self.in_features)
        return x if x.dtype is dtype else x.to(dtype)

    def _unflatten_output(self, y: Tensor, x: Tensor) -> Tensor:
        """Reshape ``[tokens, out]`` to the shape and memory format of the base layer's output for x."""
        if (axis := self.layout.channel_dim) == -1:
            return y if x.dim() == 2 else y.view(*x.shape[:-1], self.out_features)
        y = y.view(*x.movedim(axis, -1).shape[:-1], self.out_features).movedim(-1, axis)
        channels_last = x.dim() == 4 and x.is_contiguous(memory_format=torch.channels_last)
        return y if channels_last else y.contiguous()

    def materialize_adapter(self) -> None:
        """Replace the adapter's meta parameters by uninitialized ones on the base weight's device."""
        base = self.base_layer
        device = self._get_base_tensor("weight").device if base is None else base_layers.get_execution_device(base)
        for name, parameter in self.get_adapter_parameters().items():
            setattr(self, name, nn.Parameter(torch.empty(parameter.shape, dtype=parameter.dtype, device=device)))

    def _get_first_parameter(self) -> Tensor:
        return getattr(self, self.adapter_parameter_names[0])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        was_meta = self._get_first_parameter().is_meta
        super()._apply(fn, recurse)
        # After to_empty, a base checkpoint would leave the adapter as uninitialized memory.
        if was_meta and not self._get_first_parameter().is_meta:
            self.reset_adapter()
        return self

    def _load_from_state_dict(
        self, state: dict[str, Tensor], prefix: str, metadata: Any, strict: bool, missing: list[str], *args: Any
    ) -> None:
        """Also accept a plain ``nn.Linear``'s state dict, which leaves the adapter unchanged."""
        adapter_keys = [prefix + name for name in self.adapter_parameter_names]
        if self.base_layer is not None:
            for key in (prefix + "weight", prefix + "bias"):
                if key in state:
                    state[f"{prefix}base_layer.{key.removeprefix(prefix)}"] = state.pop(key)
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *args)
        if any(key in state for key in adapter_keys):
            return
        missing[:] = [key for key in missing if key not in adapter_keys]
        if self._get_first_parameter().is_meta and not self._get_base_tensor("weight").is_meta:
            self.materialize_adapter()
            self.reset_adapter()


def _reject_gradient(gradient: Tensor) -> None:
    raise RuntimeError("the adapter is offloaded and cannot train; dispatch the model first, then adapt it")


def init_linear(tensor: Tensor | None, fan_in: int) -> None:
    """Apply ``nn.Linear``'s initialization, which LoRA also uses for its down-projection."""
    if tensor is not None:
        nn.init.uniform_(tensor, -1 / math.sqrt(fan_in), 1 / math.sqrt(fan_in))


def init_reflectors(reflectors: Tensor | None) -> None:
    if reflectors is not None:
        nn.init.normal_(reflectors, std=1 / math.sqrt(reflectors.shape[1]))
