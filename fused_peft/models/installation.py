"""Installs adapter layers in a model with the patches that they need, and removes both."""

import contextlib
from collections.abc import Collection, Iterator

from torch import Tensor, nn

from fused_peft.compat import bitsandbytes, module_names
from fused_peft.layers.adapter import AdapterLinear
from fused_peft.models import token_rows
from fused_peft.models.config import AdapterConfig
from fused_peft.models.discovery import heads
from fused_peft.models.patching import (
    call_scope,
    checkpointing,
    gated_mlp_forward,
    module_patch,
    multihead_attention,
    precision,
)
from fused_peft.models.patching.model_patches import MODEL_PATCHES
from fused_peft.models.state import model_state, named_tensors
from fused_peft.models.state.manifest import LayerSpec
from fused_peft.models.state.model_state import ModelState, StartRows


@contextlib.contextmanager
def expose_attention_projections(root: nn.Module) -> Iterator[None]:
    """Give each ``nn.MultiheadAttention`` linear children inside the context; only the adapted ones remain after it."""
    attentions = [module for module in root.modules() if isinstance(module, nn.MultiheadAttention)]
    try:
        for attention in attentions:
            multihead_attention.add_projection_modules(attention)
        yield
    finally:
        for attention in attentions:
            multihead_attention.remove_unadapted_projections(attention)


def create_layers(root: nn.Module, specs: dict[str, LayerSpec], on_meta: bool = False) -> dict[str, AdapterLinear]:
    """Return an adapter layer for each spec, without modifying ``root``.

    Args:
        root: The model, inside `expose_attention_projections`.
        specs: The layers by name.
        on_meta: Create the adapter's parameters on the meta device, instead of initializing them.

    Raises:
        ValueError: A spec's options do not fit its base layer.
    """
    modules, layers = module_names.get_named_modules(root), {}
    for name, spec in specs.items():
        base = get_base_linear(module) if isinstance(module := modules[name], AdapterLinear) else module
        try:
            layers[name] = AdapterLinear.methods[spec.method].wrap_base_layer(base, spec.options, on_meta)
        except (TypeError, ValueError) as error:
            raise ValueError(f"cannot adapt {name}: {error}") from error
    return layers


def install_adapter(
    root: nn.Module,
    state: ModelState,
    layers: dict[str, AdapterLinear],
    *,
    owned_rows: StartRows,
    trained_names: Collection[str],
    fp32_names: Collection[str],
    untied_names: Collection[str] = (),
    unknown_names: Collection[str] = (),
) -> None:
    """Make ``layers`` the model's adapter, in place of any other. `adapt` and `load_adapter` both end here.

    Args:
        root: The model, inside `expose_attention_projections`. Its tensors have their base values.
        state: The model's state, which is updated and attached to ``root``.
        layers: From `create_layers`, or the layers that the model already has.
        owned_rows: The base tensors that belong to the adapter, each with its first such row.
        trained_names: The parameters among those that train.
        fp32_names: The trained parameters to upcast to fp32.
        untied_names: The tied parameters that get their own copy.
        unknown_names: The tensors whose base values are lost.
    """
    precision.restore_base_dtypes(root)
    if layers != named_tensors.get_adapter_layers(root):
        _install_layers(root, layers)
    set_untied_parameters(root, state, untied_names)
    tensors = named_tensors.get_base_tensors(root)
    for name in tensors.keys() & {*trained_names, *state.adapter.trained_names}:
        tensors[name].requires_grad_(name in trained_names)
    model_state.attach_model_state(root, state, owned_rows, trained_names, unknown_names)
    precision.upcast_trainable_modules(root, [tensors[name] for name in fp32_names])
    for patch in MODEL_PATCHES:
        patch.attach(root)


def set_untied_parameters(root: nn.Module, state: ModelState, untied_names: Collection[str]) -> None:
    """Restore the base model's parameter ties, and then give each of ``untied_names`` its own copy."""
    modules = named_tensors.get_base_modules(root)

    def set_parameter(name: str, parameter: Tensor) -> None:
        owner, _, key = name.rpartition(".")
        setattr(modules[owner], key, parameter)

    for name, source in state.adapter.untied.items():
        set_parameter(name, named_tensors.get_base_tensors(root)[source])
    state.adapter.untied = {}
    for name in untied_names:
        tensors = named_tensors.get_base_tensors(root)
        if aliases := [alias for alias, tensor in tensors.items() if tensor is tensors[name] and alias != name]:
            set_parameter(name, nn.Parameter(tensors[name].detach().clone(), requires_grad=False))
            state.adapter.untied[name] = next((alias for alias in aliases if alias not in untied_names), aliases[-1])


def _install_layers(root: nn.Module, layers: dict[str, AdapterLinear]) -> None:
    if model_state.get_adapted_modules(root) or named_tensors.get_adapter_layers(root):
        uninstall_layers(root)
    modules, outputs = module_names.get_named_modules(root), heads.find_output_heads(root)
    root.requires_grad_(False)
    module_names.replace_modules(root, {modules[name]: layer for name, layer in layers.items()})
    for module in root.modules():
        bitsandbytes.ensure_differentiable(module)  # gradients pass through unadapted layers too
    installed = {n: m for n, m in module_names.get_named_modules(root).items() if isinstance(m, AdapterLinear)}
    for name, layer in installed.items():
        layer.weight_is_read |= bool(module_names.find_enclosing(name, outputs))  # as a fused loss does
    call_scope.patch_calls(root)
    for method in {layer.method for layer in installed.values()}:
        AdapterConfig.for_method[method].attach(root, [name for name in installed if installed[name].method == method])
    checkpointing.patch_checkpoint_inputs(root, list(installed))


def uninstall_layers(root: nn.Module) -> None:
    """Remove the adapter layers, the patches and the model state."""
    module_names.replace_modules(
        root, {layer: get_base_linear(layer) for layer in named_tensors.get_adapter_layers(root).values()}
    )
    token_rows.remove_token_rows(root)
    precision.restore_base_dtypes(root)
    for module in list(root.modules()):
        for patch in MODEL_PATCHES:
            patch.detach(module)
        gated_mlp_forward.restore_forward(module)
        module_patch.remove_patch(module)
    model_state.remove_model_state(root)


def get_base_linear(layer: AdapterLinear) -> nn.Module:
    """Return the module that the adapter layer replaced, or an ``nn.Linear`` with the same parameters."""
    if layer.base_layer is not None:
        return layer.base_layer
    return multihead_attention.create_linear(layer.base_weight, layer.bias).train(layer.training)
