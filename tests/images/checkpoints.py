"""Tiny checkpoints with towers, pictures, and what transformers makes of both."""

import io
import json
from typing import NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.models.mllama import processing_mllama as mllama

from cpuinfer.model.weights.synthetic import noise
from tests.checkpoint.cases import CASES
from tests.checkpoint.gguf.tiny import CONFIGS, FILES
from tests.checkpoint.reference import random_model
from tests.support.tiny import SPECIAL, byte_tokenizer, write_tokenizer

IMAGE_TOKEN = 259
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ part.text if part.type == 'text' else 'MARKER' }}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.25]}
_LONG = {"max_position_embeddings": 1024}


class Family(NamedTuple):
    config: dict
    processor: str
    settings: dict
    tokens: tuple  # The first stands for a row.
    marker: str


def _config(model_type, text, vision, **more):
    ids = {"image_token_id": IMAGE_TOKEN, "image_token_index": IMAGE_TOKEN}
    parts = {"text_config": text | _LONG, "vision_config": vision}
    return {"model_type": model_type, **parts, **ids, **more}


def _text(case):
    return CASES[case].config["text_config"]


_SIGLIP = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
_SIGLIP |= {"num_hidden_layers": 2, "image_size": 48, "patch_size": 4, "layer_norm_eps": 1e-2}


def _smolvlm(model_type, processor, **settings):
    config = _config(model_type, _text("smolvlm-vision"), _SIGLIP, scale_factor=3, pad_token_id=0)
    sizes = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 48}}
    tokens = ("<image>", "<fake_token_around_image>", "<global-img>")
    return Family(config, processor, _COLOURS | sizes | settings, tokens, "<image>")


def _qwen(model_type, text, **vision):
    vision |= {"hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "depth": 3}
    vision |= {"patch_size": 4, "out_hidden_size": text["hidden_size"]}
    config = _config(model_type, text, vision, vision_start_token_id=IMAGE_TOKEN + 1)
    sizes = {"patch_size": 4, "size": {"shortest_edge": 24**2, "longest_edge": 56**2}}
    tokens = ("<|image_pad|>", "<|vision_start|>", "<|vision_end|>")
    return Family(config, "Qwen2VL", _COLOURS | sizes, tokens, tokens[1] + tokens[0] + tokens[2])


def _gemma4(model_type, text, vision):
    config = _config(model_type, text, {"patch_size": 4, "pooling_kernel_size": 3} | vision)
    tokens = ("<|image|>", "<|image>", "<image|>")
    return Family(config, "Gemma4", {"patch_size": 4, "max_soft_tokens": 70}, tokens, tokens[0])


_GRID = {"num_position_embeddings": 25}
_DEEPSTACK = _GRID | {"deepstack_visual_indexes": [0, 1]}
_SECTIONS = {"rope_type": "default", "mrope_section": [2, 1, 1], "mrope_interleaved": True}
_MROPE = {"rope_scaling": _SECTIONS, "rope_theta": 20.0}
_GEMMA3 = CONFIGS["gemma3"]
_GEMMA4 = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
_GEMMA4 |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 210}
_UNIFIED = {"mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 70}
_SEES_ITSELF = {"use_bidirectional_attention": "vision"}
FAMILIES = {
    "idefics3": _smolvlm("idefics3", "Idefics3"),
    "smolvlm": _smolvlm("smolvlm", "SmolVLM", do_image_splitting=False),
    "qwen2.5": _qwen(
        "qwen2_5_vl", _text("qwen2.5-vision"), window_size=24, fullatt_block_indexes=[2]
    ),
    "qwen3": _qwen("qwen3_vl", _text("qwen3-vision") | {"attention_bias": False}, **_DEEPSTACK),
    "qwen3-moe": _qwen("qwen3_vl_moe", _text("qwen3-moe-vision"), **_DEEPSTACK),
    "qwen3.5": _qwen("qwen3_5", CONFIGS["qwen3.5"] | _MROPE, **_GRID),
    "qwen4-moe": _qwen("qwen4_moe", _text("qwen4-moe-vision") | _MROPE, **_GRID),
    "gemma3": Family(
        _config("gemma3", _GEMMA3, _SIGLIP, mm_tokens_per_image=36),
        "Gemma3",
        _COLOURS | {"size": {"height": 48, "width": 48}, "image_seq_length": 36},
        ("<image_soft_token>", "<start_of_image>", "<end_of_image>"),
        "<start_of_image>",
    ),
    "mllama": Family(
        CASES["mllama-vision"].config | {"text_config": _text("mllama-vision") | _LONG},
        "Mllama",
        _COLOURS | {"size": {"height": 24, "width": 24}},
        (
            "<|finetune_right_pad_id|>",
            *(f"<{n}>" for n in range(IMAGE_TOKEN + 1, 300)),
            "<|image|>",
        ),
        "<|image|>",
    ),
    "gemma4": _gemma4("gemma4", CONFIGS["gemma4"], _GEMMA4 | {"use_clipped_linears": True}),
    "gemma4-moe": _gemma4("gemma4", CONFIGS["gemma4-moe"], _GEMMA4 | {"standardize": True}),
    "gemma4-unified": _gemma4(
        "gemma4_unified", _text("gemma4-unified-vision") | _SEES_ITSELF, _UNIFIED
    ),
}

GGUF_FILES = FILES / "images"
GGUF_FAMILIES = {"idefics3": None, "qwen2.5": 49, "qwen3": 49, "qwen3.5": 49, "gemma3": None}
GGUF_FAMILIES |= {"gemma4": 70, "gemma4-moe": 70, "gemma4-unified": 70}


def picture(width, height, seed=0):
    """Smooth colours, as a photograph has them."""
    coarse = (noise(seed, (5, 6, 3)) * 128 + 128).astype(np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def image_processor(family):
    return getattr(transformers, f"{family.processor}ImageProcessorPil")(**family.settings)


def tower_model(name):
    model = random_model(FAMILIES[name].config)
    for key, tensor in model.state_dict().items():
        if key.endswith(("put_min", "put_max")):  # Near enough to clip many values.
            tensor.fill_(1.5 if key.endswith("max") else -1.25)
    return model


def write_family(name, folder):
    family, model = FAMILIES[name], tower_model(name)
    model.save_pretrained(folder)
    image_processor(family).save_pretrained(folder)
    write_tokenizer(folder)
    tokenizer = byte_tokenizer()
    tokenizer["added_tokens"] += [
        tokenizer["added_tokens"][0] | {"id": 256 + len(SPECIAL) + index, "content": token}
        for index, token in enumerate(family.tokens)
    ]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text(template(family))
    return model


def template(family):
    return _TEMPLATE.replace("MARKER", family.marker)


def reference_logprobs(name, model, ids, pictures):
    """Return transformers' logprobs after each token. It checks the number of image tokens."""
    if name == "mllama":
        return _cross_logprobs(model, ids, pictures)
    family, tokens = FAMILIES[name], torch.tensor([ids])
    is_smolvlm = "<image>" in family.tokens
    inputs = dict(
        image_processor(family)([pictures] if is_smolvlm else pictures, return_tensors="pt")
    )
    inputs = {key: x for key, x in inputs.items() if key.startswith(("pixel_", "image_"))}
    if not is_smolvlm:
        key = "token_type_ids" if name == "gemma3" else "mm_token_type_ids"
        inputs[key] = (tokens == IMAGE_TOKEN).long()
    if name == "gemma4-unified":
        inputs |= _whole_tokens(inputs["pixel_values"], inputs["image_position_ids"])
        # Its `forward` alone would let images see themselves in all layers, unlike Gemma 4's.
        inputs["attention_mask"] = model.create_masks_for_generate(
            model.config, torch.zeros(1, len(ids), 1), None, None, None, inputs["mm_token_type_ids"]
        )
    with torch.no_grad():
        return model(input_ids=tokens, use_cache=False, **inputs).logits[0].log_softmax(-1).numpy()


def _cross_logprobs(model, ids, pictures):
    """Our prompt starts with the images' rows, which have no logprobs."""
    inputs = dict(image_processor(FAMILIES["mllama"])([pictures], return_tensors="pt"))
    squares = inputs.pop("num_tiles")
    leading = 37 * int(sum(squares[0]))
    assert set(ids[:leading]) == {IMAGE_TOKEN}
    text = [300 if token == IMAGE_TOKEN else token for token in ids[leading:]]
    ranges = mllama.get_cross_attention_token_mask(text, 300)
    mask = torch.tensor(
        mllama.convert_sparse_cross_attention_mask_to_dense([ranges], squares, 4, len(text))
    )
    # As in Meta's code, and unlike in transformers', tokens before the first image see none.
    sees = mask.flatten(2).any(-1, keepdim=True)
    hooks = [
        layer.register_forward_hook(lambda _, __, out: (out[0] * sees, out[1]))
        for key, layer in model.named_modules()
        if key.endswith("cross_attn")
    ]
    with torch.no_grad():
        logits = model(
            torch.tensor([text]), cross_attention_mask=mask, use_cache=False, **inputs
        ).logits
    for hook in hooks:
        hook.remove()
    return np.pad(logits[0].log_softmax(-1).numpy(), ((leading, 0), (0, 0)))


def _whole_tokens(patches, positions):
    """Join each square of 3 by 3 patches, as the unified model's processor does."""
    rows, places = torch.zeros(len(patches), 70, 12 * 12 * 3), torch.full((len(patches), 70, 2), -1)
    for image, (width, height) in enumerate((positions.amax(1) + 1) // 3):
        grid = patches[image, : 9 * width * height].reshape(height, 3, width, 3, 4, 4, 3)
        rows[image, : width * height] = grid.permute(0, 2, 1, 4, 3, 5, 6).flatten(2).flatten(0, 1)
        squares = torch.cartesian_prod(torch.arange(height), torch.arange(width))
        places[image, : width * height] = squares.flip(1)
    return {"pixel_values": rows, "image_position_ids": places}


def conversation(*parts):
    """One user's message, of texts and images."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image", "image": part}
        for part in parts
    ]
    return [{"role": "user", "content": content}]
