"""Random shapes, layouts, dtypes, ranks and masks against the reference."""

import pytest
import torch
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from tests.helpers import assert_accurate, build_orflex_layer, build_srsa_layer, build_token_mask, sample_activations

pytestmark = pytest.mark.usefixtures("guard_bands")
quick_settings = settings(max_examples=30, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))

# Products of two factors, so that the Kronecker basis takes them too.
widths = st.builds(int.__mul__, st.integers(4, 9), st.integers(4, 11))
batches = st.lists(st.integers(0, 12), max_size=2)
dtypes = st.sampled_from([torch.float64, torch.float32, torch.float16, torch.bfloat16])
common_options = {"reflections": st.sampled_from([0, 0, 1, 4]), "dropout": st.sampled_from([0, 0, 0.25])}


def assert_layer_is_accurate(layer, batch, reversed_layout, *args):
    tensors = sample_activations(layer, *batch)
    if reversed_layout:
        order = list(range(len(batch) + 1))[::-1]
        tensors = [tensor.permute(order).contiguous().permute(order) for tensor in tensors]
    assert_accurate(layer, *tensors, *args)


@quick_settings
@given(
    widths,
    widths,
    batches,
    dtypes,
    st.booleans(),
    st.sampled_from(["direct", "folded", "refolded"]),
    st.fixed_dictionaries(
        {
            "rank": st.integers(0, 20),
            "slices": st.integers(1, 3),
            "basis": st.sampled_from(["orthonormal", "kaiming", "kronecker", None]),
            "share_within_layer": st.booleans(),
            **common_options,
        }
    ),
)
def test_srsa(backend, device, in_features, width, batch, dtype, reversed_layout, plan, options):
    assume(backend == "torch" or dtype is not torch.float64)
    assume(options["rank"] or options["basis"])
    torch.manual_seed(0)
    assert_layer_is_accurate(
        build_srsa_layer(in_features, width * options["slices"], device, dtype, plan, **options), batch, reversed_layout
    )


@quick_settings
@given(
    widths,
    widths,
    batches,
    dtypes,
    st.booleans(),
    st.sampled_from(["text", "image", "contiguous", "scattered"]),
    st.fixed_dictionaries(
        {"rank": st.integers(2, 20), "basis_scale": st.integers(1, 3), "mlp": st.booleans(), **common_options}
    ),
)
def test_orflex(backend, device, extra_features, out_features, batch, dtype, reversed_layout, mask, options):
    assume(backend == "torch" or dtype is not torch.float64)
    torch.manual_seed(0)
    layer = build_orflex_layer(
        2 * options["rank"] * options["basis_scale"] + extra_features, out_features, device, dtype, **options
    )
    assert_layer_is_accurate(
        layer, batch, reversed_layout, build_token_mask(mask, torch.Size(batch).numel(), device).view(batch)
    )
