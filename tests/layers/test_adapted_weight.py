"""Code that computes with an adapted layer's ``.weight`` gets the update and its gradient, or an error."""

import copy

import pytest
import torch
from accelerate.utils import set_module_tensor_to_device
from torch import nn
from torch.nn.functional import linear
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import fused_peft as fp
from fused_peft import verify
from tests.helpers import assert_accurate, record_group_sizes
from tests.layers.test_weight_cache import assert_matches_reference


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.second(self.first(x).tanh())


class ReadsInAMethod(Encoder):
    def encode(self, x):
        assert self.second is not None
        return linear(x, self.first.weight, self.first.bias)


class ReadsThroughAVariable(Encoder):
    def encode(self, x):
        layer = self.first
        return linear(x, layer.weight, layer.bias)


def multiply_by_weight(layer, x):
    return x @ layer.weight.T + layer.bias


class ReadsInAFunction(Encoder):
    """Nothing in the class shows that it reads the weight."""

    reentrant = None

    def forward(self, x):
        if self.reentrant is None:
            return self.second(multiply_by_weight(self.first, x).tanh())
        return self.second(checkpoint(multiply_by_weight, self.first, x, use_reentrant=self.reentrant).tanh())


def adapt_and_randomize(model, config=fp.SRSAConfig, **options):
    verify.randomize_adapters(
        fp.adapt(model, config(target_modules=["first", "second"], modules_to_save=[], **options))
    )
    return model, torch.randn(5, 8, requires_grad=True)


@pytest.mark.parametrize("kind", [ReadsInAMethod, ReadsThroughAVariable])
def test_method_that_is_called_directly(kind):
    model, x = adapt_and_randomize(kind())
    assert_matches_reference(model, lambda: model.encode(x), lambda: model.first(x))
    assert model.second.weight is model.second.base_weight


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_function_that_the_model_calls_or_checkpoints(reentrant):
    model, x = adapt_and_randomize(ReadsInAFunction())
    model.reentrant = reentrant
    assert_matches_reference(model, lambda: model(x), lambda: Encoder.forward(model, x))
    assert model.first.weight is model.first.base_weight


def test_a_fused_loss_gets_the_weights_gradient():
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.x = x if weight.requires_grad else None
            return x @ weight.T

        @staticmethod
        def backward(ctx, dy):
            return None, dy.T @ ctx.x

    model, x = adapt_and_randomize(ReadsInAMethod())
    assert_matches_reference(
        model, lambda: Fused.apply(x, model.first.weight), lambda: model.first(x) - model.first.bias
    )


def test_writes_and_moves_reach_the_base_weight():
    model, _ = adapt_and_randomize(ReadsInAMethod())
    layer = model.first
    nn.init.ones_(layer.weight)
    layer.weight.data.mul_(2)
    with torch.no_grad():
        layer.weight[0] = 5
        layer.weight.add_(1)
    assert layer.base_weight[:2, 0].tolist() == [6, 3]
    torch.testing.assert_close(
        model.get_parameter("first.weight").double(), (layer.base_weight + layer.delta_weight()).double()
    )
    assert not layer.weight.to("meta").requires_grad and layer.weight.to("cpu").requires_grad
    layer.weight.requires_grad = True
    model(torch.ones(8)).sum().backward()
    assert layer.weight.grad is layer.base_weight.grad is not None


@pytest.mark.parametrize(
    ("config", "options"), [(fp.SRSAConfig, {"dropout": 0.1}), (fp.ORFLEXConfig, {"rank": 1, "basis_scale": 2})]
)
def test_update_that_is_not_a_matrix_exposes_only_metadata(config, options):
    model, x = adapt_and_randomize(ReadsInAMethod(), config, **options)
    assert (model.first.weight.dtype, model.first.weight.shape) == (torch.float32, (8, 8))
    for use in (lambda: model.encode(x), lambda: multiply_by_weight(model.first, x)):
        with pytest.raises(RuntimeError, match="would bypass"):
            use()


@pytest.mark.parametrize("method_name", ["init_state", "load_features", "reset_cache"])
def test_only_exact_initializer_names_are_exempt(method_name):
    def initialize(self):
        self.second.weight[0].zero_()

    namespace = {method_name: lambda self, x: linear(x, self.first.weight, self.first.bias), "init_weights": initialize}
    model, x = adapt_and_randomize(type("Model", (Encoder,), namespace)())
    assert_matches_reference(model, lambda: getattr(model, method_name)(x), lambda: model.first(x))
    assert model.second.weight is model.second.base_weight


def test_reading_metadata_is_not_a_use(monkeypatch):
    class ReadsMetadata(Encoder):
        def forward(self, x):
            if isinstance(self.second.weight, torch.Tensor) and self.second.weight.size(1) == x.shape[-1]:
                x = x.to(self.second.weight.device, self.second.weight.dtype)
            return super().forward(x)

    model, x = adapt_and_randomize(ReadsMetadata())
    model.first.plan = model.second.plan = "direct"
    group_sizes = record_group_sizes(monkeypatch)
    for _ in range(20):  # Python specializes the bytecode after a few runs
        model(x)
    assert not (group_sizes or model.second.weight_is_read or model.second.weight_was_read)


@pytest.mark.parametrize("name", ["linear1", "self_attn.out_proj"])
def test_layer_placed_by_hand_is_not_bypassed(name):
    model, x = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).eval(), torch.randn(2, 5, 16)
    merged, layer = copy.deepcopy(model), fp.FusedSRSALinear.from_linear(model.get_submodule(name))
    verify.randomize_adapters(layer)
    model.set_submodule(name, layer)
    merged.get_submodule(name).weight = nn.Parameter(layer.base_weight + layer.delta_weight())
    with torch.no_grad():  # which enables torch's fast path
        torch.testing.assert_close(model(x), merged(x), rtol=1e-4, atol=1e-4)


def build_gpt2_conv1d():
    from transformers.pytorch_utils import Conv1D

    return Conv1D(36, 20)


BASES = {
    "Conv1D": (build_gpt2_conv1d, (3, 5, 20)),
    "Conv1d": (lambda: nn.Conv1d(20, 36, 1), (3, 20, 5)),
    "Conv2d": (lambda: nn.Conv2d(20, 36, 1, bias=False), (2, 20, 3, 4)),
    "unbatched Conv2d": (lambda: nn.Conv2d(20, 36, 1), (20, 3, 4)),
}


@pytest.mark.parametrize("plan", ["direct", "folded", "refolded"])
@pytest.mark.parametrize("kind", BASES)
def test_bases_with_other_weight_layouts(backend, device, kind, plan):
    base, x = BASES[kind][0]().to(device), torch.randn(BASES[kind][1], device=device)
    layer = fp.FusedSRSALinear.from_linear(base, slices=3, rank=2)
    layer.plan = plan
    torch.testing.assert_close(layer(x), base(x), check_stride=True, rtol=1e-3, atol=1e-3)
    verify.randomize_adapters(layer)
    assert_accurate(layer.requires_grad_(), x, torch.randn_like(base(x)))
    expected = layer(x)
    torch.testing.assert_close(layer.weight + 0, layer.compute_merged_weight())
    torch.testing.assert_close(fp.merge(layer)(x), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("options", [{"kernel_size": 3}, {"stride": 2}, {"padding": 1}, {"groups": 2}], ids=str)
def test_other_convolutions_are_refused(options):
    with pytest.raises(TypeError, match="1×1 convolution"):
        fp.FusedSRSALinear.from_linear(nn.Conv2d(4, 4, **{"kernel_size": 1} | options))


@pytest.mark.parametrize("dropout", [0, 0.5])
def test_parameter_utilities_get_the_base_weight_of_a_layer_placed_by_hand(dropout):
    layer = fp.FusedSRSALinear(8, 8, dropout=dropout)
    verify.randomize_adapters(layer)
    set_module_tensor_to_device(layer, "weight", "cpu")
    set_module_tensor_to_device(layer, "weight", "cpu", value=torch.ones(8, 8))
    base = layer.base_weight
    assert base.eq(1).all() and not base.requires_grad
    torch.func.functional_call(layer, {"weight": 2 * base}, (torch.randn(2, 8),))
    assert layer.base_weight is base
    assert prune.identity(layer, "weight").weight_orig is base


def test_first_reads_of_weights_may_be_inside_a_checkpoint():
    """The forward prepares each layer alone, and the recomputation, which knows that both are read, as a group."""
    config = fp.SRSAConfig(target_modules=["first", "second"], modules_to_save=[])
    model, x = fp.adapt(Encoder(), config), torch.randn(5, 8)
    verify.randomize_adapters(model)
    model.first.plan = model.second.plan = "direct"
    model.forward = lambda x: linear(linear(x, model.first.weight).tanh(), model.second.weight)
    assert_matches_reference(model, lambda: checkpoint(model, x, use_reentrant=False))
