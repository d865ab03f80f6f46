"""Configs: a layer's options, plus the selection of the layers to adapt and the modules to train."""

import dataclasses
import operator
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, Literal

import torch
from torch import nn

from fused_peft.compat import image_text_families, module_names
from fused_peft.compat.module_names import find_enclosing
from fused_peft.layers import base_layers
from fused_peft.layers.adapter import AdapterLinear
from fused_peft.layers.options import MAX_RANK, MAX_SEED
from fused_peft.layers.orflex import FusedORFLEXLinear, ORFLEXOptions
from fused_peft.layers.srsa import FusedSRSALinear, SRSAOptions
from fused_peft.models.discovery import heads, projections, targets, towers
from fused_peft.models.discovery.projections import Target
from fused_peft.models.patching import image_tokens
from fused_peft.models.state import named_tensors
from fused_peft.models.state.manifest import LayerSpec
from fused_peft.models.token_rows import TokenIndices


@dataclasses.dataclass
class ResolvedConfig:
    """What a config means for one model."""

    description: dict[str, Any]  # stored in the adapter file
    layers: dict[str, LayerSpec]
    saved_tensors: list[str]  # the base tensors that are saved with the adapter
    untied_names: list[str] = dataclasses.field(default_factory=list)  # the saved tensors that get their own copy
    frozen_names: list[str] = dataclasses.field(default_factory=list)  # saved tensors and token rows that do not train
    token_indices: TokenIndices | None = None
    seed: int = 0  # of the initial parameters, if there are several ranks
    initialize_layer: Callable[[Any], None] = lambda layer: None  # runs after the layer's own initialization


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdapterConfig:
    """The base class of configs. A method's config subclasses this and its layer's options.

    Args:
        target_modules: Names, name suffixes or roles (``"q"``, ``"k"``, ``"v"``, ``"o"``, ``"fc1"``, ``"fc2"``);
            one regular expression; or ``"all-linear"``. None selects the method's default roles.
        exclude_modules: Names, name suffixes or one regular expression. These modules and their descendants are not
            adapted.
        modules_to_save: Modules that train in full and are saved with the adapter. None selects the task head.
        extra_modules_to_save: More such modules, which do not replace the default head.
        trainable_token_indices: Token ids whose rows of the input embedding train, and of a head that is tied to it.
            A dict gives the row indices for each of several module names.

    Raises:
        ValueError: An option has an invalid type or value.
    """

    method: ClassVar[str]
    layer_class: ClassVar[type[AdapterLinear]]
    default_targets: ClassVar[tuple[str, ...]]
    for_method: ClassVar[dict[str, type["AdapterConfig"]]] = {}

    target_modules: str | Sequence[str] | None = None
    exclude_modules: str | Sequence[str] | None = None
    modules_to_save: Sequence[str] | None = None
    extra_modules_to_save: Sequence[str] | None = None
    trainable_token_indices: TokenIndices | None = None

    def __init_subclass__(cls) -> None:
        # Lets torch.load open a checkpoint that holds a config, as Lightning's hyperparameters do.
        torch.serialization.add_safe_globals([cls])
        if "layer_class" in vars(cls):
            cls.method = cls.layer_class.method
            AdapterConfig.for_method[cls.method] = cls

    def __post_init__(self) -> None:
        super().__post_init__()  # type: ignore[misc]
        self._require_names("modules_to_save")
        self._require_names("extra_modules_to_save")
        self._require_names_or_regex("exclude_modules")
        self._require_names_or_regex("target_modules")
        object.__setattr__(self, "trainable_token_indices", normalize_token_indices(self.trainable_token_indices))
        if self.target_modules == ():
            raise ValueError("target_modules is empty; leave it out to get the default")

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Validate an unpickled config like any other."""
        constants = {field.name for field in dataclasses.fields(self) if not field.init}
        type(self).__init__(self, **{name: value for name, value in state.items() if name not in constants})

    def _require_names_or_regex(self, field: str) -> None:
        if not isinstance(expression := getattr(self, field), str):
            self._require_names(field)
            return
        try:
            re.compile(expression)
        except re.error as error:
            raise ValueError(f"{field} is not a regular expression: {error}") from error

    def _require_names(self, field: str) -> None:
        if (names := getattr(self, field)) is None:
            return
        if not isinstance(names, list | tuple | set | frozenset) or not all(isinstance(n, str) and n for n in names):
            raise ValueError(f"{field} must be a list of names, got {names!r}")
        object.__setattr__(self, field, tuple(sorted(names) if isinstance(names, set | frozenset) else names))

    def resolve(self, root: nn.Module) -> ResolvedConfig:
        """Return the layers and base tensors that this config selects in ``root``, which is not modified.

        Raises:
            ValueError: An entry matches nothing, or a target cannot be adapted.
        """
        selected, saved_modules = self.find_targets(root), self._find_modules_to_save(root)
        if overlap := {target.name for target in selected}.intersection(saved_modules):
            raise ValueError(f"{min(overlap)} is in both target_modules and modules_to_save")
        # A block that trains in full needs no adapter.
        if not (selected := [target for target in selected if not find_enclosing(target.name, saved_modules)]):
            raise ValueError("modules_to_save holds every target, which leaves nothing to adapt")
        layers = {
            target.name: create_layer_spec(self.layer_class, target.linear, self.get_layer_options(target, index))
            for index, target in enumerate(selected)
        }
        saved_modules += _find_default_heads(root) if self.modules_to_save is None else []
        description = {
            "method": self.method,
            **{f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.init},
        }
        return ResolvedConfig(
            description,
            layers,
            find_saved_tensors(root, saved_modules, layers),
            token_indices=self.trainable_token_indices,
            seed=description["seed"],
        )

    def _find_modules_to_save(self, root: nn.Module) -> list[str]:
        modules, names = module_names.get_named_modules(root), []
        for entry in (*(self.modules_to_save or ()), *(self.extra_modules_to_save or ())):
            if not (matches := [name for name in modules if module_names.matches_suffix(name, entry)]):
                raise ValueError(f"modules_to_save entry {entry!r} matches no module")
            names += matches
        return names

    def find_targets(self, model: nn.Module) -> list[Target]:
        excluded = towers.find_towers(model) if towers.contains_language_model(model) else []
        return targets.select_targets(model, self.target_modules, self.exclude_modules, self.default_targets, excluded)

    def get_layer_options(self, target: Target, index: int) -> dict[str, Any]:
        """Return the options of the ``index``-th layer that this config adapts."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self.layer_class.options_class)}

    @staticmethod
    def attach(model: nn.Module, layer_names: list[str]) -> None:
        """Patch the model as this method's layers require."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class SRSAConfig(AdapterConfig, SRSAOptions):
    """SRSA. The default is the paper's SRSA-SOR: rank 1 on the q, k, v and output projections of every attention block.

    Takes the options of `AdapterConfig` and of `SRSAOptions`.

    Args:
        slices: The number of equal output slices, each with its own adapter. None means 3 for a fused qkv projection,
            2 for a fused kv projection, and otherwise 1.
        share_across_layers: If False, layer ``i`` generates its basis from ``seed + i``.
    """

    layer_class = FusedSRSALinear
    default_targets = projections.ATTENTION_ROLES

    slices: int | None = None  # type: ignore[assignment]
    share_across_layers: bool = True

    def _check_slices(self) -> None:
        self._require_choice("share_across_layers", True, False)
        if self.slices is not None:
            super()._check_slices()
        elif self.adapted_slices is not None:
            raise ValueError('adapted_slices needs slices; or pass target_modules=["q", "v"]')

    def get_layer_options(self, target: Target, index: int) -> dict[str, Any]:
        options = super().get_layer_options(target, index)
        if self.slices is None:
            options.update(slices=target.slices, adapted_slices=target.selected_slices)
        elif target.selected_slices is not None:
            raise ValueError(f"cannot adapt {target.name}: target_modules selects its slices, so leave slices=None")
        if not self.share_across_layers:
            options["seed"] = (self.seed + index) % (MAX_SEED + 1)
        return options


def _fix_option(value: Any) -> Any:
    """Return a field that has a constant value and is not a constructor argument."""
    return dataclasses.field(default=value, init=False, repr=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoRAConfig(SRSAConfig):
    """Plain LoRA, ``y = x W0 + b + (alpha / rank) dropout(x) A B``, by default on every attention projection.

    Takes the options of `AdapterConfig`. Its layers are `FusedSRSALinear` without a basis.

    Args:
        rank: The inner dimension of ``A B``.
        alpha: The update is scaled by ``alpha / rank``. None means a scale of 1.
        dropout: The probability with which an element of the adapter's input is zeroed in training, as in peft.
        slices: As in `SRSAConfig`. 1 gives a fused qkv projection a single adapter, as in peft.
    """

    method = "lora"

    rank: int = 8
    basis: None = _fix_option(None)
    reflections: int = _fix_option(0)
    dropout_target: Literal["input"] = _fix_option("input")
    share_within_layer: bool = _fix_option(True)
    share_across_layers: bool = _fix_option(True)

    def __post_init__(self) -> None:
        self._require_integer("rank", 1, MAX_RANK)
        super().__post_init__()


@dataclasses.dataclass(frozen=True, kw_only=True)
class ORFLEXConfig(AdapterConfig, ORFLEXOptions):
    """ORFLEX. The default is the paper's setting: rank 32 on the language model's gate, up and down projections.

    Takes the options of `AdapterConfig` and of `ORFLEXOptions`.
    """

    layer_class = FusedORFLEXLinear
    default_targets = projections.MLP_ROLES
    attach = staticmethod(image_tokens.add_mask_readers)

    def find_targets(self, model: nn.Module) -> list[Target]:
        _require_routable(model)
        excluded, modules = towers.find_towers(model), module_names.get_named_modules(model)
        selected = targets.select_targets(
            model, self.target_modules, self.exclude_modules, self.default_targets, excluded
        )
        for name in dict.fromkeys(name for target in selected for name in module_names.iter_ancestors(target.name)):
            _require_routable(modules[name])
        for target in selected:
            if find_enclosing(target.name, excluded):
                raise ValueError(f"ORFLEX routes the language model's tokens, and {target.name} is outside it")
            if re.search(r"\bexperts\.\w*\d", target.name):
                raise ValueError(
                    f"{target.name} is an expert, which sees only some of the tokens. To adapt only the other targets, "
                    "pass exclude_modules=['experts']"
                )
        return selected

    def get_layer_options(self, target: Target, index: int) -> dict[str, Any]:
        if target.selected_slices is not None:
            raise ValueError(
                f"cannot adapt {target.name}: ORFLEX adapts a fused projection whole; name it in target_modules"
            )
        return {**super().get_layer_options(target, index), "layer_index": self.layer_index + index}


def _require_routable(model: nn.Module) -> None:
    if reason := image_text_families.get_routing_unsupported_reason(model):
        raise ValueError(f"ORFLEX cannot route the tokens of {type(model).__name__}: {reason}")


def normalize_token_indices(indices: Any) -> TokenIndices | None:
    """Return ``trainable_token_indices`` with tuples of Python integers, which JSON and ``torch.load`` accept."""
    try:
        if isinstance(indices, Mapping):
            return {str(name): tuple(map(operator.index, rows)) for name, rows in indices.items()}
        return None if indices is None else tuple(map(operator.index, indices))
    except TypeError as error:
        raise ValueError(
            f"trainable_token_indices must be a list of token ids, or a dict of such lists, got {indices!r}"
        ) from error


def create_layer_spec(layer_class: type[AdapterLinear], linear: nn.Module, options: dict[str, Any]) -> LayerSpec:
    in_features, out_features = base_layers.get_feature_counts(linear) or (0, 0)
    return LayerSpec(layer_class.method, in_features, out_features, options)


def find_saved_tensors(root: nn.Module, saved_modules: Collection[str], layer_names: Collection[str]) -> list[str]:
    """Return the names of the base tensors inside ``saved_modules``, except those of the adapted layers."""
    modules = module_names.get_named_modules(root)
    return [
        named_tensors.get_base_tensor_name(name, modules)
        for name in module_names.get_named_tensors(root)
        if find_enclosing(name, saved_modules) and not find_enclosing(name, layer_names)
    ]


def _find_default_heads(root: nn.Module) -> list[str]:
    """The last head must train. An earlier one that is quantized, as a pretrained pooler may be, stays frozen."""
    modules, names = module_names.get_named_modules(root), heads.find_task_heads(root)
    return [name for name in names[:-1] if all(map(can_train, modules[name].parameters()))] + names[-1:]


def can_train(parameter: torch.Tensor) -> bool:
    return type(parameter) is nn.Parameter and parameter.is_floating_point()
