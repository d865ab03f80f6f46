"""A model's call passes the right image mask to its ORFLEX layers."""

import concurrent.futures
import copy
import functools
import pickle
import sys
import threading
import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fused_peft as fp
from fused_peft import verify
from fused_peft.layers import mask_scope
from fused_peft.models.state.named_tensors import get_adapter_layers
from tests import tiny_models as tiny
from tests.tiny_models import IMAGE, TINY_ORFLEX, VIDEO, build_llava_batch, build_tiny_llava

FAMILIES = {
    "llava": (build_tiny_llava, build_llava_batch),
    "llava_next": (tiny.build_tiny_llava_next, tiny.build_llava_next_batch),
    "idefics3": (tiny.build_tiny_idefics3, tiny.build_idefics3_batch),
    "smolvlm": (tiny.build_tiny_smolvlm, tiny.build_idefics3_batch),
    "qwen2_5_vl": (tiny.build_tiny_qwen2_5_vl, tiny.build_qwen2_5_vl_batch),
    "qwen3_vl": (tiny.build_tiny_qwen3_vl, tiny.build_qwen3_vl_batch),
    "gemma3": (tiny.build_tiny_gemma3, tiny.build_gemma3_batch),
}
each_family = pytest.mark.parametrize(("build", "batch"), FAMILIES.values(), ids=FAMILIES)
each_checkpoint_kind = pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])
NO_MASK = "does not know which tokens"


def adapt_and_randomize(model, **options):
    fp.adapt(model, fp.ORFLEXConfig(**TINY_ORFLEX | options))
    verify.randomize_adapters(model)
    return model


def find_image_tokens(ids):
    return (ids == IMAGE) | (ids == VIDEO)


def copy_with_fixed_mask(model, mask):
    """Return a copy whose layers get ``mask`` as an argument, which bypasses the code under test."""
    model = copy.deepcopy(model)
    for layer in get_adapter_layers(model).values():
        layer.forward = functools.partial(layer.forward, image_mask=mask)
    return model


def pop_gradients(model):
    gradients = {name: tensor.grad for name, tensor in model.named_parameters() if tensor.requires_grad}
    assert all(gradient is not None for gradient in gradients.values())
    model.zero_grad()
    return gradients


def assert_nearly_equal(actual, expected):
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def drop_labels(inputs):
    return {name: value for name, value in inputs.items() if name != "labels"}


def generate_logits(model, **inputs):
    output = model.eval().generate(
        **inputs, max_new_tokens=3, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    return torch.stack(output.logits)


@each_family
def test_a_family_routes_by_its_input_ids(build, batch):
    model, inputs = build(), batch()
    base = model(**inputs).logits
    fp.adapt(model, fp.ORFLEXConfig(**TINY_ORFLEX))
    names = list(get_adapter_layers(model))
    assert [name.rpartition(".")[2] for name in names] == ["gate_proj", "up_proj", "down_proj"] * 2
    assert all("language_model" in name or "text_model" in name for name in names)
    assert_nearly_equal(model(**inputs).logits, base)

    verify.randomize_adapters(model)
    mask, output = find_image_tokens(inputs["input_ids"]), model(**inputs)
    assert_nearly_equal(output.logits, copy_with_fixed_mask(model, mask)(**inputs).logits)
    assert not torch.allclose(output.logits, copy_with_fixed_mask(model, mask & False)(**inputs).logits, atol=1e-2)
    output.loss.backward()
    assert all(gradient.any() for gradient in pop_gradients(model).values())


@each_family
@pytest.mark.parametrize("beams", [1, 3])
def test_generate_agrees_with_and_without_the_cache(build, batch, beams):
    model, inputs = adapt_and_randomize(build()).eval(), drop_labels(batch())
    options = {"num_beams": beams, "suppress_tokens": [IMAGE, VIDEO, tiny.VISION_START]}
    cached = generate_logits(model, **inputs, **options)
    assert_nearly_equal(cached, generate_logits(model, **inputs, **options, use_cache=False))
    first = copy_with_fixed_mask(model, find_image_tokens(inputs["input_ids"]))(**inputs).logits[:, -1]
    assert_nearly_equal(cached[0], first.repeat_interleave(beams, 0))


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"cache_implementation": "static"}], ids=str)
def test_a_placeholder_generated_without_an_image_is_text_also_when_trained_on(options):
    model, ids = adapt_and_randomize(build_tiny_llava()).eval(), build_llava_batch(images=False)["input_ids"]
    logits = generate_logits(model, input_ids=ids, sequence_bias=[[[IMAGE], 1e4]], **options).transpose(0, 1)
    all_ids = nn.functional.pad(ids, (0, 2), value=IMAGE)
    assert_nearly_equal(logits, copy_with_fixed_mask(model, all_ids < 0)(all_ids).logits[:, -3:])
    assert_nearly_equal(logits, model(all_ids).logits[:, -3:])


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}], ids=str)
def test_a_placeholder_generated_after_an_image_is_text(options):
    model, inputs = adapt_and_randomize(build_tiny_llava()).eval(), drop_labels(build_llava_batch())
    logits = generate_logits(model, **inputs, sequence_bias=[[[IMAGE], 1e4]], **options)
    with torch.no_grad():
        cache, token = model(**inputs, use_cache=True).past_key_values, torch.full((2, 1), IMAGE)
    expected = copy_with_fixed_mask(model, token < 0)(token, past_key_values=copy.deepcopy(cache)).logits[:, -1]
    assert_nearly_equal(logits[1], expected)
    assert_nearly_equal(model(token, past_key_values=cache).logits[:, -1], expected)  # the caller's own decoding loop


def test_a_video_placeholder_is_text_in_a_call_with_only_an_image():
    model, inputs = adapt_and_randomize(tiny.build_tiny_qwen2_5_vl()), tiny.build_qwen2_5_vl_batch()
    inputs = {name: value for name, value in inputs.items() if "video" not in name}
    mask = inputs["input_ids"] == IMAGE
    inputs["mm_token_type_ids"] = mask.int()
    assert_nearly_equal(model(**inputs).logits, copy_with_fixed_mask(model, mask)(**inputs).logits)


def test_pixel_values_may_be_positional():
    model, inputs = adapt_and_randomize(build_tiny_llava()), build_llava_batch()
    ids, pixels = inputs["input_ids"], inputs["pixel_values"]
    assert_nearly_equal(
        model(ids, pixels).logits, copy_with_fixed_mask(model, find_image_tokens(ids))(ids, pixels).logits
    )


def test_generate_continues_a_cache_and_prefills_in_chunks():
    model, inputs = adapt_and_randomize(build_tiny_llava()).eval(), drop_labels(build_llava_batch(start=6))
    ids, expected = inputs["input_ids"], generate_logits(model, **inputs)
    assert_nearly_equal(generate_logits(model, **inputs, prefill_chunk_size=5), expected)
    for rest in (ids, ids[:, 4:]):
        with torch.no_grad():
            cache = model(ids[:, :4], use_cache=True).past_key_values
        assert_nearly_equal(generate_logits(model, **inputs | {"input_ids": rest}, past_key_values=cache), expected)


def test_the_negative_prompt_of_guidance_is_text():
    model, inputs = adapt_and_randomize(build_tiny_llava()).eval(), drop_labels(build_llava_batch(batch=1))
    negative = build_llava_batch(batch=1, images=False)["input_ids"]
    options = {"guidance_scale": 3.0, "negative_prompt_ids": negative, "max_new_tokens": 1, "do_sample": False}
    (scores,) = model.generate(**inputs, **options, output_scores=True, return_dict_in_generate=True).scores
    guided, plain = (output.logits[:, -1].log_softmax(-1) for output in (model(**inputs), model(negative)))
    assert_nearly_equal(scores, plain + 3 * (guided - plain))


def embed_inputs(model, inputs):
    """The language model's input, with the image's features in place."""
    embeds = model.get_input_embeddings()(inputs["input_ids"])
    features = torch.cat(model.model.get_image_features(inputs["pixel_values"]).pooler_output)
    return embeds.masked_scatter(find_image_tokens(inputs["input_ids"])[..., None], features).detach()


@pytest.mark.parametrize("beams", [1, 2])
def test_inputs_embeds_need_a_mask(beams):
    model, inputs = adapt_and_randomize(build_tiny_llava()).eval(), drop_labels(build_llava_batch())
    ids, embeds = inputs["input_ids"], embed_inputs(model, inputs)
    for call in (model, functools.partial(generate_logits, model)):
        with pytest.raises(RuntimeError, match=NO_MASK):
            call(inputs_embeds=embeds)
    with fp.image_mask(find_image_tokens(ids)):
        logits = model(inputs_embeds=embeds).logits
        steps = generate_logits(model, inputs_embeds=embeds, num_beams=beams)
    assert_nearly_equal(logits, model(**inputs).logits)
    assert_nearly_equal(steps, generate_logits(model, **inputs, num_beams=beams))


def test_explicit_mask_overrides_input_ids_also_in_generate():
    model, ids = adapt_and_randomize(build_tiny_llava()).eval(), build_llava_batch()["input_ids"]
    mask = torch.rand(ids.shape) < 0.5
    expected = copy_with_fixed_mask(model, mask)(ids).logits
    with fp.image_mask(mask):
        assert_nearly_equal(model(ids).logits, expected)
        steps = generate_logits(model, input_ids=ids, use_cache=False)
        assert_nearly_equal(generate_logits(model, input_ids=ids), steps)
        with pytest.raises(ValueError, match=r"image_mask has shape \(2, 12\)"):
            generate_logits(model, input_ids=ids[:, 1:])
    assert_nearly_equal(steps[0], expected[:, -1])


def test_inner_modules_can_be_called_directly():
    model, inputs = adapt_and_randomize(build_tiny_llava()), drop_labels(build_llava_batch())
    ids = inputs["input_ids"]
    expected = copy_with_fixed_mask(model, find_image_tokens(ids)).model(**inputs).last_hidden_state
    assert_nearly_equal(model.model(**inputs).last_hidden_state, expected)
    assert_nearly_equal(model.forward(**inputs).logits, model.lm_head(expected))
    text = copy_with_fixed_mask(model, ids < 0).model(ids).last_hidden_state
    assert_nearly_equal(model.model.language_model(input_ids=ids).last_hidden_state, text)
    with pytest.raises(RuntimeError, match=NO_MASK):
        model.model.language_model.layers[0].mlp(expected)


def test_a_wrapper_around_a_family_finds_its_tokens():
    model = adapt_and_randomize(nn.ModuleDict({"vision_language": build_tiny_llava()}))["vision_language"]
    inputs = build_llava_batch()
    assert_nearly_equal(
        model(**inputs).logits, copy_with_fixed_mask(model, find_image_tokens(inputs["input_ids"]))(**inputs).logits
    )


def test_a_custom_model_that_names_no_image_argument_routes_every_placeholder():
    class Embeds(nn.Sequential):
        config = types.SimpleNamespace(image_token_id=IMAGE)

        def forward(self, input_ids):
            return super().forward(input_ids)

    model, ids = adapt_and_randomize(Embeds(nn.Embedding(64, 16), Block())), build_llava_batch()["input_ids"]
    assert_nearly_equal(model(ids), copy_with_fixed_mask(model, find_image_tokens(ids))(ids))


def test_replicas_in_threads_each_use_their_own_mask_and_weights():
    """The replicas are created and run as in DataParallel."""

    def replicate(module):
        replica = module._replicate_for_data_parallel()
        vars(replica).update({name: None if p is None else p * 2 for name, p in module._parameters.items()})
        replica._modules = {
            name: None if child is None else replicate(child) for name, child in module._modules.items()
        }
        return replica

    model, batches = (
        adapt_and_randomize(build_tiny_llava()).eval(),
        [build_llava_batch(start=1), build_llava_batch(start=6)],
    )
    model(**batches[0])  # transformers installs its hooks at the first call
    doubled, barrier = copy.deepcopy(model), threading.Barrier(2, timeout=30)
    with torch.no_grad():
        for tensor in doubled.parameters():
            tensor.mul_(2)
    model.model.language_model.layers[0].register_forward_pre_hook(lambda *args: [barrier.wait(), None][1])
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        outputs = list(pool.map(lambda replica, inputs: replica(**inputs), [replicate(model) for _ in "ab"], batches))
    for output, inputs in zip(outputs, batches, strict=True):
        assert_nearly_equal(output.logits, doubled(**inputs).logits)


def test_a_layer_looks_its_mask_up_in_three_python_calls():
    calls = []
    with fp.image_mask(torch.ones(1, dtype=torch.bool)):
        sys.setprofile(lambda frame, event, _: calls.append(frame.f_code.co_name) if event == "call" else None)
        try:
            mask_scope.get_current_mask()
        finally:
            sys.setprofile(None)
    assert len(calls) <= 3


def test_text_only_model_raises_without_a_mask():
    with pytest.raises(RuntimeError, match=NO_MASK):
        adapt_and_randomize(tiny.build_tiny_llama())(build_llava_batch()["input_ids"])


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_interrupted_call_leaves_no_mask_behind(error):
    def interrupt(*args):
        raise error

    model, first, second = (
        adapt_and_randomize(build_tiny_llava()),
        build_llava_batch(start=1),
        build_llava_batch(start=6),
    )
    expected = model(**second).logits
    with model.lm_head.register_forward_hook(interrupt), pytest.raises(error):
        model(**first)
    with pytest.raises(RuntimeError, match=NO_MASK):
        model.model.language_model.layers[0].mlp(torch.randn(2, 12, 32))
    with model.lm_head.register_forward_hook(interrupt), pytest.raises(error):
        generate_logits(model, **drop_labels(first))
    assert mask_scope.get_current_scope() is None
    assert_nearly_equal(model(**second).logits, expected)


def test_a_copy_generates_with_its_own_weights():
    model, inputs = adapt_and_randomize(build_tiny_llava()), drop_labels(build_llava_batch())
    expected = generate_logits(model, **inputs)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(adapt_and_randomize(build_tiny_llava())))
    copies[1].load_state_dict(model.state_dict())
    verify.randomize_adapters(model)
    for other in copies:
        assert_nearly_equal(generate_logits(other, **inputs), expected)


def test_unroutable_targets_are_rejected():
    with pytest.raises(ValueError, match="is outside it"):
        adapt_and_randomize(build_tiny_llava(), target_modules=r".*vision_tower.*fc1")
    with pytest.raises(ValueError, match="is an expert"):
        adapt_and_randomize(nn.ModuleDict({"experts": nn.ModuleList([Block()])}))
    model = tiny.build_tiny_llama()
    model.config.is_encoder_decoder = True
    with pytest.raises(ValueError, match="encoder-decoder"):
        adapt_and_randomize(model)
    with pytest.raises(ValueError, match="cannot be merged"):
        fp.merge(adapt_and_randomize(build_tiny_llava()))


@each_checkpoint_kind
@pytest.mark.parametrize("family", ["llava", "qwen2_5_vl"])
def test_two_checkpointed_forwards_then_one_backward(family, reentrant):
    build, batch = FAMILIES[family]
    model, batches = adapt_and_randomize(build()).train(), [batch(start=1), batch(start=4)]
    sum(model(**inputs).loss for inputs in batches).backward()
    expected = pop_gradients(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.disable_input_require_grads()
    sum(model(**inputs).loss for inputs in batches).backward()
    assert_nearly_equal(pop_gradients(model), expected)


@each_checkpoint_kind
def test_checkpointed_inputs_embeds(reentrant):
    model, inputs = adapt_and_randomize(build_tiny_llava()).train(), build_llava_batch()
    model(**inputs).loss.backward()
    expected = pop_gradients(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with fp.image_mask(find_image_tokens(inputs["input_ids"])):
        loss = model(inputs_embeds=embed_inputs(model, inputs), labels=inputs["labels"]).loss
    loss.backward()
    assert_nearly_equal(pop_gradients(model), expected)


@each_checkpoint_kind
def test_one_checkpoint_around_two_calls(reentrant):
    model, batches = adapt_and_randomize(build_tiny_llava()), [build_llava_batch(start=1), build_llava_batch(start=6)]

    def compute_both_losses(scale):
        return scale * model(**batches[0], use_cache=False).loss + model(**batches[1], use_cache=False).loss

    scale = torch.ones((), requires_grad=True)
    compute_both_losses(scale).backward()
    expected = pop_gradients(model)
    checkpoint(compute_both_losses, scale, use_reentrant=reentrant).backward()
    assert_nearly_equal(pop_gradients(model), expected)


@pytest.mark.parametrize("callee", ["same model", "inner model", "second model"])
@pytest.mark.parametrize("in_generate", [False, True])
def test_call_from_a_hook_uses_its_own_mask(callee, in_generate):
    model, inner_batch, outputs = adapt_and_randomize(build_tiny_llava()), drop_labels(build_llava_batch(start=6)), []
    inner = {"same model": model, "inner model": model.model, "second model": copy.deepcopy(model)}[callee]

    def call_inner_model(*args):
        handle.remove()
        outputs.append(inner(**inner_batch)[0])

    handle = model.model.language_model.layers[0].register_forward_hook(call_inner_model)
    (functools.partial(generate_logits, model) if in_generate else model)(**drop_labels(build_llava_batch(start=1)))
    assert_nearly_equal(outputs[0], inner(**inner_batch)[0])


def test_loss_term_from_a_hook_is_recomputed_with_its_calls_mask():
    model, batches = adapt_and_randomize(build_tiny_llava()).train(), [build_llava_batch(start=i) for i in (1, 6)]
    terms = []
    model.model.language_model.layers[-1].mlp.register_forward_hook(lambda *args: terms.append(args[2].square().mean()))

    def compute_gradients():
        terms.clear()
        for inputs in batches:
            model(**inputs, use_cache=False)
        sum(terms).backward()
        return pop_gradients(model)

    expected = compute_gradients()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_nearly_equal(compute_gradients(), expected)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(16, 24), nn.Linear(24, 16)

    def forward(self, x):
        return (x + self.fc2(self.fc1(x).tanh())).sin()


class CustomModel(nn.Module):
    reentrant = None  # None: no checkpointing

    def __init__(self, depth=2):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(depth))

    def forward(self, x, mask=None):
        if mask is None:
            return self.encode(x)
        with fp.image_mask(mask):
            return self.encode(x)

    def encode(self, x):
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return x


def call_inside_mask_block(model, x, mask):
    with fp.image_mask(mask):
        return model(x)


def call_with_mask_argument(model, x, mask):
    return model(x, mask)


def call_method_inside_mask_block(model, x, mask):
    with fp.image_mask(mask):
        return model.encode(x.clone().requires_grad_())


def call_inside_nested_mask_blocks(model, x, mask):
    with fp.image_mask(~mask):
        return call_method_inside_mask_block(model, model(x), mask)


@each_checkpoint_kind
@pytest.mark.parametrize(
    "call",
    [call_inside_mask_block, call_with_mask_argument, call_method_inside_mask_block, call_inside_nested_mask_blocks],
)
@pytest.mark.parametrize("backward_inside", [False, True])
def test_a_custom_model_is_recomputed_with_each_calls_mask(call, reentrant, backward_inside):
    model, x, masks = adapt_and_randomize(CustomModel()), torch.randn(2, 2, 9, 16), torch.rand(2, 2, 9) < 0.5
    sum(call(model, *pair).square().sum() for pair in zip(x, masks, strict=True)).backward()
    expected = pop_gradients(model)

    model.reentrant, mask = reentrant, masks[0].clone()
    loss = call(model, x[0], mask).square().sum()
    mask.copy_(masks[1])  # one buffer, refilled
    with fp.image_mask(mask):
        loss = loss + call(model, x[1], mask).square().sum()
        if backward_inside:
            loss.backward()
    if not backward_inside:
        loss.backward()
    assert_nearly_equal(pop_gradients(model), expected)


def test_a_custom_model_takes_the_mask_of_the_block():
    model, x, mask = adapt_and_randomize(CustomModel()), torch.randn(2, 9, 16), torch.rand(2, 9) < 0.5
    assert_nearly_equal(model(x, mask), copy_with_fixed_mask(model, mask)(x))
    with pytest.raises(RuntimeError, match=NO_MASK):
        model(x)
    with pytest.raises(RuntimeError, match=r"image_mask has shape \(9, 2\)"):
        model(x, mask.T)
    with pytest.raises(TypeError, match=r"dtype torch\.bool"):
        model(x, mask.int())


def test_a_checkpointed_vision_language_model_compiles_with_fullgraph():
    model, batches = build_tiny_llava(num_hidden_layers=1), [build_llava_batch(start=start) for start in (1, 6)]
    if torch.__version__ < "2.12":  # which cannot compile the masked_scatter that puts LLaVA's image in
        model = tiny.build_tiny_llama(num_hidden_layers=1, image_token_id=IMAGE)
        batches = [{"input_ids": inputs["input_ids"], "labels": inputs["labels"]} for inputs in batches]
    adapt_and_randomize(model).train()
    sum(model(**inputs, use_cache=False).loss for inputs in batches).backward()
    expected = pop_gradients(model)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    # With the kernels package installed, transformers' attention writes a global inside the checkpoint.
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        loss = compiled(**batches[0], use_cache=False).loss
    with torch.compiler.set_stance("fail_on_recompile"):
        (loss + compiled(**batches[1], use_cache=False).loss).backward()
    assert_nearly_equal(pop_gradients(model), expected)


def test_a_checkpointed_custom_model_compiles_with_fullgraph():
    model, x, masks = adapt_and_randomize(CustomModel(depth=1)), torch.randn(2, 9, 16), torch.rand(2, 2, 9) < 0.5
    (model(x, masks[0]) * model(x, masks[1])).sum().backward()
    expected = pop_gradients(model)
    model.reentrant = False
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    (compiled(x, masks[0]) * call_inside_mask_block(compiled, x, masks[1])).sum().backward()
    assert_nearly_equal(pop_gradients(model), expected)


def test_a_compiled_block_in_an_eager_checkpoint_never_takes_another_calls_mask():
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[0], x, use_reentrant=False)

    model = adapt_and_randomize(Checkpointed(nn.Sequential(nn.Linear(16, 16))), target_modules=["0.0"])
    torch.compiler.reset()
    model[0] = torch.compile(model[0], backend="aot_eager")
    x, mask = torch.randn(2, 9, 16), torch.rand(2, 9) < 0.5
    with fp.image_mask(mask):
        loss = model(x).sum()
    with fp.image_mask(~mask), pytest.raises(RuntimeError, match="which tokens are image tokens"):
        loss.backward()


def test_open_mask_block_is_restored_after_a_backward():
    model, x = adapt_and_randomize(nn.Sequential(nn.Linear(16, 16)), target_modules=["0"]), torch.randn(2, 9, 16)
    with fp.image_mask(x[..., 0] > 0):
        first = model(x)
        first.sum().backward()
        assert torch.equal(model(x), first)
