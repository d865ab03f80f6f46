"""Trainable token rows equal a model whose whole embedding trains, restricted to those rows."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import fused_peft as fp
from fused_peft.models.token_rows import add_token_rows
from tests.stack_helpers import assert_identical, get_trainable_parameters, perturb_trainable
from tests.tiny_models import TEXT_CONFIG

INDICES = [65, 7, 64]
INPUT_IDS = torch.tensor([[1, 65, 7, 9, 65, 0], [64, 2, 3, 7, 5, 64]])
HEAD_KINDS = ["tied", "untied", "frozen"]


def build_base(head="tied", model_type="llama"):
    torch.manual_seed(0)
    options = TEXT_CONFIG | {"num_hidden_layers": 1, "tie_word_embeddings": head == "tied", "pad_token_id": 0}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **options))
    model.resize_token_embeddings(66, mean_resizing=False)
    return model.eval()


def build_model(head="tied", model_type="llama", indices=INDICES):
    model = fp.adapt(build_base(head, model_type), fp.SRSAConfig(basis=None, rank=2))
    return perturb_trainable(add_token_rows(model, indices, include_head=head == "untied"))


def compute_logits(model):
    return model(INPUT_IDS).logits


def compute_fused_logits(model):
    """As a fused loss does, read the head's weight instead of calling the head."""
    return model.model(INPUT_IDS).last_hidden_state @ model.lm_head.weight.T


@pytest.mark.parametrize("compute", [compute_logits, compute_fused_logits])
@pytest.mark.parametrize(
    ("head", "model_type", "indices"),
    [*((head, "llama", INDICES) for head in HEAD_KINDS), ("tied", "gemma", INDICES), ("untied", "llama", [0, 7])],
    ids=[*HEAD_KINDS, "scaled embedding", "padding row"],
)
def test_logits_and_gradients_equal_those_of_the_whole_weight(head, model_type, indices, compute):
    model = build_model(head, model_type, indices).double()
    rows = {name: value for name, value in get_trainable_parameters(model).items() if name.endswith(".token_rows")}
    assert [value.shape for value in rows.values()] == [(len(indices), 32)] * (2 if head == "untied" else 1)
    reference = fp.adapt(build_base(head, model_type).double(), fp.SRSAConfig(basis=None, rank=2))
    reference.load_state_dict(model.state_dict(), strict=False)
    weights = [reference.get_parameter(name.replace("token_rows", "weight")).requires_grad_() for name in rows]
    for weight, values in zip(weights, rows.values(), strict=True):
        weight.data[indices] = values.detach()

    actual, expected = compute(model), compute(reference)
    assert_close(actual, expected)
    grad_logits = torch.randn_like(actual)
    expected_gradients = [gradient[indices] for gradient in torch.autograd.grad(expected, weights, grad_logits)]
    assert_close(list(torch.autograd.grad(actual, list(rows.values()), grad_logits)), expected_gradients)
    assert_close(model.get_input_embeddings()(INPUT_IDS), reference.get_input_embeddings()(INPUT_IDS))


@pytest.mark.parametrize("head", HEAD_KINDS)
def test_rows_survive_saving_switching_disabling_and_merging(head, tmp_path):
    model, base_logits = build_model(head), compute_logits(build_base(head))
    expected, parameters = compute_logits(model), get_trainable_parameters(model)
    fp.save_adapter(model, tmp_path / "rows")
    loaded = fp.load_adapter(build_base(head), tmp_path / "rows")
    assert_identical(get_trainable_parameters(loaded), parameters)
    for other in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_identical(compute_logits(other), expected)
    with fp.disabled(model):
        assert_close((compute_logits(model), compute_fused_logits(model)), (base_logits, base_logits))

    without_rows = perturb_trainable(fp.adapt(build_base(head), fp.SRSAConfig(target_modules=["lm_head"])))
    fp.save_adapter(without_rows, tmp_path / "other")
    fp.load_adapter(model, tmp_path / "other", name="other")
    assert_identical(model.state_dict(), without_rows.state_dict())
    assert_identical(compute_logits(fp.set_adapter(model, "default")), expected)
    assert all(parameter is parameters[name] for name, parameter in get_trainable_parameters(model).items())

    assert_identical(fp.unload(loaded).state_dict(), build_base(head).state_dict())
    fp.merge(model).save_pretrained(tmp_path / "merged")
    assert (type(model.lm_head), type(model.get_input_embeddings())) == (nn.Linear, nn.Embedding)
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == (head == "tied")
    assert_close(compute_logits(type(model).from_pretrained(tmp_path / "merged")), expected)


def test_loading_the_same_rows_keeps_their_parameter_and_other_rows_replace_it(tmp_path):
    model = build_model()
    parameter = model.get_input_embeddings().token_rows
    for indices in (INDICES, [7, 9, 64]):
        other = perturb_trainable(build_model(indices=indices))
        fp.save_adapter(other, tmp_path)
        assert_identical(compute_logits(fp.load_adapter(model, tmp_path)), compute_logits(other))
        assert (model.get_input_embeddings().token_rows is parameter) == (indices == INDICES)


@pytest.mark.parametrize("head", ["tied", "untied"])
def test_trained_rows_survive_resizing_and_adding_more(head, tmp_path):
    model = build_model(head)
    expected = compute_logits(model)
    model.resize_token_embeddings(68, mean_resizing=False)
    add_token_rows(model, [66, 67, 7], include_head=True)
    assert model.get_input_embeddings().token_rows.shape == (5, 32)
    assert_close(compute_logits(model)[..., :66], expected)
    model.save_pretrained(tmp_path)
    assert_close(compute_logits(fp.from_pretrained(tmp_path)), compute_logits(model))


def test_rows_of_a_half_precision_model_are_fp32_and_compile():
    model = nn.Sequential(nn.Embedding(66, 8), nn.Linear(8, 8), nn.Linear(8, 66)).bfloat16()
    model[2].weight = model[0].weight
    fp.adapt(model, fp.SRSAConfig(target_modules=["1"], modules_to_save=[]))
    expected = model(INPUT_IDS)
    assert_close(add_token_rows(model, INDICES)(INPUT_IDS), expected)
    assert model[0].token_rows.dtype is torch.float32
    compiled = torch.compile(perturb_trainable(model), backend="eager", fullgraph=True)
    gradients = [torch.autograd.grad(m(INPUT_IDS).square().sum(), model[0].token_rows) for m in (compiled, model)]
    assert_close(*gradients)


def test_a_weight_that_trains_whole_gets_no_rows():
    model = fp.adapt(build_base("untied"), fp.SRSAConfig(modules_to_save=["lm_head"]))
    names = get_trainable_parameters(add_token_rows(model, INDICES, include_head=True))
    assert [name for name in names if "token_rows" in name] == ["model.embed_tokens.token_rows"]


@pytest.mark.parametrize(
    ("indices", "target", "message"),
    [
        ([66], "q", "has 66 rows, and no row 66"),
        ([-1], "q", "no row -1"),
        ({"embedding": [1]}, "q", "'embedding', which matches no module"),
        ({"norm": [1]}, "q", "not an nn.Embedding or nn.Linear"),
        ([1], "lm_head", "lm_head: it has an adapter layer"),
    ],
)
def test_invalid_rows_are_refused(indices, target, message):
    model = fp.adapt(build_base(), fp.SRSAConfig(target_modules=[target]))
    keys = list(model.state_dict())
    with pytest.raises(ValueError, match=message):
        add_token_rows(model, indices)
    assert list(model.state_dict()) == keys


def test_saving_names_a_module_that_was_replaced(tmp_path):
    model = build_model("untied")
    model.set_output_embeddings(nn.Linear(32, 66, bias=False))
    with pytest.raises(ValueError, match="lm_head was replaced"):
        fp.save_adapter(model, tmp_path)
