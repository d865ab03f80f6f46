"""Non-finite ORFLEX weights affect only their own branch, and the kernels read only the branches that they need."""

import numpy as np
import pytest
import torch

from fused_peft.triton_kernels.operands import LowRank
from tests.helpers import build_orflex_layer, build_token_mask, sample_activations


@pytest.mark.filterwarnings("ignore:invalid value")  # NumPy's, in Triton's interpreter
@pytest.mark.parametrize(("name", "branch", "value"), [("down", 0, torch.nan), ("up", 1, torch.inf)])
def test_a_nonfinite_weight_affects_only_the_tokens_of_its_branch(backend, device, name, branch, value):
    """The weight is in the last block of ranks and, for ``up``, in the second chunk of features."""
    layer = build_orflex_layer(72, 1030, device, rank=34, basis_scale=1, reflections=1)
    x, mask = sample_activations(layer, 6)[0], build_token_mask("contiguous", 6, device)
    expected, is_in_branch = layer(x, mask), mask == bool(branch)
    getattr(layer, name).data[branch, -1, -1] = value
    y = layer(x, mask)
    assert torch.equal(y[~is_in_branch], expected[~is_in_branch]) and y[is_in_branch].isnan().all()


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the interpreter exposes the addresses of loads")
@pytest.mark.parametrize(("modality", "branch"), [("text", 0), ("image", 1)])
def test_the_bottleneck_kernels_load_no_weights_of_an_unused_branch(monkeypatch, modality, branch):
    from triton.runtime.interpreter import interpreter_builder

    from fused_peft.triton_kernels import orflex_bottleneck

    addresses, load = [], interpreter_builder.create_masked_load

    def record_load(pointers, mask, *args):
        addresses.append(pointers.data[np.broadcast_to(mask.data, pointers.data.shape)])
        return load(pointers, mask, *args)

    monkeypatch.setattr(interpreter_builder, "create_masked_load", record_load)
    (down, up), x, mask = torch.randn(2, 8, 40), torch.randn(70, 40), build_token_mask(modality, 70)
    path = LowRank(down=down, up=up, scales=torch.ones(2))
    orflex_bottleneck.compute_bottlenecks(x, mask, [path])
    orflex_bottleneck.compute_bottleneck_gradients(x, mask, path, None)
    for weight in (down, up):
        is_loaded = np.isin(weight.data_ptr() + 4 * np.arange(weight.numel()), np.concatenate(addresses).astype(int))
        assert is_loaded.reshape(2, -1)[branch].all() and not is_loaded.reshape(2, -1)[1 - branch].any()
