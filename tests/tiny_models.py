"""Real model classes with small configs and random weights, and input batches for them."""

import torch

VOCAB_SIZE = 64
PAD, IMAGE, VIDEO, VISION_START = 0, 63, 62, 61
TEXT_TOKEN_RANGE = 1, 60  # the range of ordinary token ids
# Two bases of rank · basis_scale columns must fit in the width of 32.
TINY_ORFLEX = {"rank": 4, "basis_scale": 2}

TEXT_CONFIG = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "pad_token_id": PAD,
    "bos_token_id": None,
    "eos_token_id": None,
    "initializer_range": 0.2,
}
VISION_CONFIG = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 8,
}


def build_tiny_vit(**options):
    """timm's ViT for ``[batch, 3, 16, 16]`` images: 17 tokens of width 32, two blocks, five classes."""
    from timm.models.vision_transformer import VisionTransformer

    sizes = {"img_size": 16, "patch_size": 4, "embed_dim": 32, "depth": 2, "num_heads": 2, "num_classes": 5}
    return VisionTransformer(**sizes | options)


def build_tiny_llama(**options):
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(**TEXT_CONFIG | options))


def build_tiny_llava(**text_options):
    """An image is four tokens. Adapt it with ``fp.ORFLEXConfig(**TINY_ORFLEX)``."""
    from transformers import LlavaConfig, LlavaForConditionalGeneration

    return LlavaForConditionalGeneration(LlavaConfig(**_build_llava_options(text_options)))


def _build_llava_options(text_options):
    return {
        "text_config": {"model_type": "llama", **TEXT_CONFIG, **text_options},
        "vision_config": {"model_type": "clip_vision_model", **VISION_CONFIG},
        "image_token_index": IMAGE,
        "image_seq_length": 4,
    }


def build_token_batch(batch, tokens, start, special_ids):
    """Random text tokens, with `special_ids` at index `start` in even rows and `start + 1` in odd rows."""
    ids = torch.randint(*TEXT_TOKEN_RANGE, (batch, tokens))
    for row in range(batch):
        ids[row, start + row % 2 :][: len(special_ids)] = torch.tensor(special_ids, dtype=ids.dtype)
    return {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "labels": ids.masked_fill(ids >= TEXT_TOKEN_RANGE[1], -100),
    }


def build_llava_batch(batch=2, tokens=12, start=1, images=True):
    """Keyword arguments for `build_tiny_llava`, with labels: one image per row, or text only if `images=False`."""
    if not images:
        return build_token_batch(batch, tokens, start, [])
    return build_token_batch(batch, tokens, start, [IMAGE] * 4) | {"pixel_values": torch.randn(batch, 3, 16, 16)}


def build_tiny_llava_next():
    from transformers import LlavaNextConfig, LlavaNextForConditionalGeneration

    return LlavaNextForConditionalGeneration(
        LlavaNextConfig(**_build_llava_options({}), image_grid_pinpoints=[[16, 16]])
    )


def build_llava_next_batch(batch=2, tokens=16, start=1):
    """An image is ten tokens: an overview of four, and one tile of two rows that each end in a newline."""
    images = {"pixel_values": torch.randn(batch, 2, 3, 16, 16), "image_sizes": torch.full((batch, 2), 16)}
    return build_token_batch(batch, tokens, start, [IMAGE] * 10) | images


def build_tiny_idefics3():
    from transformers import Idefics3Config, Idefics3ForConditionalGeneration

    return Idefics3ForConditionalGeneration(Idefics3Config(**_build_idefics3_options()))


def build_tiny_smolvlm():
    from transformers import SmolVLMConfig, SmolVLMForConditionalGeneration

    return SmolVLMForConditionalGeneration(SmolVLMConfig(**_build_idefics3_options()))


def _build_idefics3_options():
    towers = {"text_config": {"model_type": "llama", **TEXT_CONFIG}, "vision_config": dict(VISION_CONFIG)}
    return {**towers, "image_token_id": IMAGE, "scale_factor": 1, "pad_token_id": PAD}


def build_idefics3_batch(batch=2, tokens=12, start=1):
    return build_token_batch(batch, tokens, start, [IMAGE] * 4) | {"pixel_values": torch.randn(batch, 1, 3, 16, 16)}


def build_tiny_qwen2_5_vl():
    from transformers import Qwen2_5_VLConfig, Qwen2_5_VLForConditionalGeneration

    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 1, 1]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}
    config = Qwen2_5_VLConfig(
        text_config=TEXT_CONFIG | {"rope_parameters": rope},
        vision_config=vision | {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [0]},
        image_token_id=IMAGE,
        video_token_id=VIDEO,
        vision_start_token_id=VISION_START,
    )
    return Qwen2_5_VLForConditionalGeneration(config)


def build_qwen2_5_vl_batch(batch=2, tokens=16, start=1):
    """Each row has an image and a video of four tokens each."""
    inputs = build_token_batch(batch, tokens, start, [VISION_START, *[IMAGE] * 4, VISION_START, *[VIDEO] * 4])
    grid, ids = torch.tensor([[1, 4, 4]] * batch), inputs["input_ids"]
    return inputs | {
        "pixel_values": torch.randn(16 * batch, 96),
        "image_grid_thw": grid,
        "pixel_values_videos": torch.randn(16 * batch, 96),
        "video_grid_thw": grid,
        "mm_token_type_ids": (ids == IMAGE).int() + 2 * (ids == VIDEO).int(),
    }


def build_tiny_qwen3_vl():
    from transformers import Qwen3VLConfig, Qwen3VLForConditionalGeneration

    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 1, 1]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}
    config = Qwen3VLConfig(
        text_config=TEXT_CONFIG | {"head_dim": 8, "rope_parameters": rope},
        vision_config=vision | {"patch_size": 4, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
        image_token_id=IMAGE,
        video_token_id=VIDEO,
        vision_start_token_id=VISION_START,
    )
    return Qwen3VLForConditionalGeneration(config)


build_qwen3_vl_batch = build_qwen2_5_vl_batch


def build_tiny_gemma3():
    """Its MLP's activation is the tanh GELU."""
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    text = TEXT_CONFIG | {"head_dim": 8, "query_pre_attn_scalar": 8}
    config = Gemma3Config(
        text_config=text, vision_config=dict(VISION_CONFIG), mm_tokens_per_image=4, image_token_index=IMAGE
    )
    model = Gemma3ForConditionalGeneration(config)
    # This weight is zero-initialised, which would make every image token zero.
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.2)
    return model


def build_gemma3_batch(batch=2, tokens=12, start=1):
    inputs = build_llava_batch(batch, tokens, start)
    return inputs | {"token_type_ids": (inputs["input_ids"] == IMAGE).long()}
