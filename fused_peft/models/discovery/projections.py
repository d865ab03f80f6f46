"""Finds a model's projections and assigns each its role in an attention block or an MLP, by name and shape."""

import collections
import dataclasses
import re

from torch import nn

from fused_peft.compat import model_families, module_names, peft
from fused_peft.layers import base_layers
from fused_peft.layers.adapter import AdapterLinear

ATTENTION_ROLES = ("q", "k", "v", "o")
MLP_ROLES = ("fc1", "fc2")
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)

_ROLE_OF_WORD = {"query": "q", "queries": "q", "key": "k", "keys": "k", "value": "v", "values": "v"}
_FUSED_NAME = r"in_proj|c_attn|att_proj"
_OUTPUT_NAME = (
    r"(to_|w_?|proj_|linear_|attn_|attention_)?(o|out|output)(_\w*(proj|lin|projection))?"
    r"|(c_|post_)?proj|projection(_layer)?|dense|linear"
)
_MLP_NAMES = {
    "fc1": r"fc_?1(_[gx])?|(gate|up|gate_up)_proj|linear_?1|lin1|w[13]|wi(_\d)?|c_fc|dense_h_to_4h|intermediate",
    "fc2": r"fc_?2|down_proj|linear_?2|lin2|w2|wo|dense_4h_to_h",
}
# A path suffix that only descends into a wrapper, as in ``qkv.linear``, ``to_out.0`` or ``query.proj``.
_WRAPPER_SUFFIX = r"\.(\d+|linear|l|ln|dense|conv(olution)?|c|([qkv]|query|key|value|output)\.proj)$"

Modules = dict[str, nn.Module]
Roles = dict[str, tuple[str, ...]]
Labels = dict[str, str]  # for each member of one block: its name in the model, and its attribute name in the block


@dataclasses.dataclass(frozen=True)
class Target:
    name: str  # of a module or, for stacked experts, of a parameter
    linear: nn.Module
    roles: tuple[str, ...] = ()  # several for a fused projection; empty if unknown
    slices: int = 1  # the number of roles if their outputs have equal widths, otherwise 1
    block: str = ""  # the attention module that contains a fused projection
    selected_slices: tuple[int, ...] | None = None  # None selects all
    unsupported_reason: str = ""  # why it cannot be adapted


Targets = dict[str, Target]


def find_projections(model: nn.Module) -> list[Target]:
    """Return every adaptable layer under each of its names, and the projections that cannot be adapted."""
    modules = module_names.get_named_modules(model)
    targets = _find_layers(modules)
    groups = _group_by_owner(targets)
    for owner, labels in groups.items():
        for name, role in _find_mlp_roles(owner, labels, modules, targets).items():
            targets[name] = dataclasses.replace(targets[name], roles=(role,))
    for owner in groups:
        _assign_attention_roles(targets, owner, _find_attention_roles(owner, groups, modules, targets))
    for owner, block in modules.items():
        if table := model_families.get_attention_spec(block).roles:
            paths = {module_names.join_names(owner, path): path for path in module_names.get_named_modules(block)}
            roles = {n: tuple(table[p]) for n in paths if n in targets for p in table if re.fullmatch(p, paths[n])}
            _assign_attention_roles(targets, owner, roles)
    # An unsupported module without a role, such as a patch embedding named "proj", is not a projection.
    projections = [t for t in targets.values() if t.roles or not t.unsupported_reason or peft.is_peft_layer(t.linear)]
    return projections + _find_stacked_experts(modules)


def get_layer_unsupported_reason(module: nn.Module) -> str:
    """Return why an adapter layer cannot replace this module, or ``""`` if it can."""
    if peft.is_peft_layer(module):
        return "peft has wrapped it; call peft's merge_and_unload() or unload() first"
    if base_layers.get_feature_counts(module):
        return ""
    return f"this {type(module).__name__} is neither a linear layer nor a 1×1 convolution with one group and no stride"


def _find_layers(modules: Modules) -> Targets:
    """Return the adaptable layers, and the other leaf modules that hold a matrix."""
    targets, inside_adapter = {}, set[str]()
    for name, module in modules.items():
        is_nested = name.rpartition(".")[0] in inside_adapter
        if name and (is_nested or peft.is_peft_layer(module) or isinstance(module, AdapterLinear)):
            inside_adapter.add(name)
        if name and not is_nested:
            reason = get_layer_unsupported_reason(module)
            if not reason or name in inside_adapter or _is_leaf_with_matrix(module):
                targets[name] = Target(name, module, unsupported_reason=reason)
    return targets


def _is_leaf_with_matrix(module: nn.Module) -> bool:
    if module._modules or isinstance(module, nn.Embedding):
        return False
    tensors = (*module._parameters.values(), *module._buffers.values())
    return any(tensor is not None and not nn.parameter.is_lazy(tensor) and tensor.dim() > 1 for tensor in tensors)


def _find_stacked_experts(modules: Modules) -> list[Target]:
    """Return the parameters that hold one projection of all the experts of a mixture."""
    targets, reason = [], "it is a stack of experts' weights, not a layer"
    for owner, module in modules.items():
        if isinstance(module, (nn.Linear, *CONVOLUTIONS)):
            continue
        is_experts = "expert" in f"{owner} {type(module).__name__}".lower()
        for key, tensor in module._parameters.items():
            if tensor is None or nn.parameter.is_lazy(tensor):
                continue
            has_mlp_name = re.fullmatch(rf"({'|'.join(_MLP_NAMES.values())})(_blocks)?", key)
            if (has_mlp_name and tensor.dim() > (1 if is_experts else 2)) or (is_experts and tensor.dim() == 3):
                name = owner if key == "weight" else module_names.join_names(owner, key)
                input_role, output_role = ("q", "o") if re.search("attn|attention", owner) else MLP_ROLES
                role = output_role if re.search(r"(down|out|2)\w*$", name) else input_role
                targets.append(Target(name, module, (role,), unsupported_reason=reason))
    return targets


def _group_by_owner(targets: Targets) -> dict[str, Labels]:
    """Return each block's members. A wrapper that holds a single layer counts as that layer."""
    adaptable = [name for name, target in targets.items() if not target.unsupported_reason]
    layer_counts = collections.Counter(ancestor for name in adaptable for ancestor in module_names.iter_ancestors(name))
    groups = collections.defaultdict[str, Labels](dict)
    for name, target in targets.items():
        path, own_count = name, 0 if target.unsupported_reason else 1
        while re.search(_WRAPPER_SUFFIX, f".{path}".lower()) and (wrapper := path.rpartition(".")[0]):
            if layer_counts[wrapper] != own_count:
                break
            path = wrapper
        owner, _, label = path.rpartition(".")
        groups[owner][name] = label.lower()
    return groups


def _is_attention(name: str, modules: Modules, *attribute_names: str) -> bool:
    identifiers = " ".join([name.rpartition(".")[2], type(modules[name]).__name__, *attribute_names])
    return re.search(r"attn|attention", identifiers, re.IGNORECASE) is not None


def _find_attention_roles(owner: str, groups: dict[str, Labels], modules: Modules, targets: Targets) -> Roles:
    labels = groups[owner]
    if not (inputs := _find_qkv_roles(owner, labels, modules)):
        return {}
    outputs = _find_output_projections(labels)
    # BERT's layout: attention.self.query and attention.output.dense.
    if not outputs and owner and _is_attention(parent := owner.rpartition(".")[0], modules):
        outputs = _find_output_projections(groups.get(parent, {}))
    others = [n for n in labels if not targets[n].roles and not targets[n].unsupported_reason and n not in inputs]
    if not outputs and len(others) == 1:
        outputs = [n for n in others if _get_widths(targets[n])[1] in {_get_widths(targets[i])[0] for i in inputs}]
    return dict.fromkeys(outputs, ("o",)) | inputs


def _find_qkv_roles(owner: str, labels: Labels, modules: Modules) -> Roles:
    """Return the members that compute queries, keys or values: ``q_proj``, ``Wqkv``, ``query_key_value`` and so on."""
    is_attention = _is_attention(owner, modules, *vars(modules[owner]))
    roles = {}
    for name, label in labels.items():
        words = (_ROLE_OF_WORD.get(word, word) for word in label.split("_"))
        letters = "".join(match[1] for word in words if (match := re.fullmatch(r"w?(q?k?v?)z?(proj)?", word)))
        if is_attention and re.fullmatch(_FUSED_NAME, label):
            letters = "kv" if "q_attn" in labels.values() else "qkv"  # GPT-2's cross-attention has q_attn
        if letters:
            roles[name] = tuple(letters)
    is_complete = {role for layer_roles in roles.values() for role in layer_roles} == set("qkv")
    return roles if is_attention or is_complete else {}


def _find_output_projections(labels: Labels) -> list[str]:
    return [name for name, label in labels.items() if re.fullmatch(_OUTPUT_NAME, label)]


def _assign_attention_roles(targets: Targets, owner: str, roles_by_name: Roles) -> None:
    adaptable = {name: roles for name, roles in roles_by_name.items() if not targets[name].unsupported_reason}
    adaptable_roles = {role for roles in adaptable.values() for role in roles}
    output = next((targets[name] for name, roles in adaptable.items() if roles == ("o",)), None)
    for name, roles in roles_by_name.items():
        target = targets[name]
        if target.unsupported_reason and adaptable_roles.issuperset(roles):
            continue  # auxiliary to the real projection, such as a depthwise convolution on the values
        # The slices are equal if each is as wide as the output projection's input. Grouped-query attention's are not.
        equal = _get_widths(target)[1] == len(roles) * _get_widths(output or target)[0]
        targets[name] = dataclasses.replace(target, roles=roles, slices=len(roles) if equal else 1, block=owner)


def _get_widths(target: Target) -> tuple[int, int]:
    return base_layers.get_feature_counts(target.linear) or (0, 0)


def _find_mlp_roles(owner: str, labels: Labels, modules: Modules, targets: Targets) -> dict[str, str]:
    # Squeeze-and-excitation blocks and position-bias networks are MLPs too, but not over the tokens.
    if re.search(r"(^|\.)(se|\w*pos\w*|cpb_mlp|meta_mlp)(\.|$)", owner):
        return {}
    identifiers = f"{owner.rpartition('.')[2]} {type(modules[owner]).__name__}"
    has_mlp_name = re.search(r"mlp|ffn|feed_?forward", identifiers, re.IGNORECASE)
    if not has_mlp_name:
        labels = {name: label for name, label in labels.items() if not isinstance(modules[name], CONVOLUTIONS)}
    elif len(pair := [name for name in labels if not targets[name].unsupported_reason]) == 2:
        (in_width, hidden_width), (_, out_width) = (_get_widths(targets[name]) for name in pair)
        if in_width == out_width < hidden_width:
            return dict(zip(pair, MLP_ROLES, strict=True))
    patterns = _MLP_NAMES | ({"fc2": "output"} if "intermediate" in labels.values() else {})  # BERT's layout
    roles = {name: role for name, label in labels.items() for role in MLP_ROLES if re.fullmatch(patterns[role], label)}
    if _is_attention(owner, modules):
        roles = {name: role for name, role in roles.items() if labels[name] != "wo"}
    # A block with only one of the two roles is not an MLP; it may be the gate on an attention block's output.
    return roles if has_mlp_name or set(roles.values()) == set(MLP_ROLES) else {}
