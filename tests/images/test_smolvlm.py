"""SmolVLM with its real weights, against transformers."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw, ImageFont

from cpuinfer import LLM, SamplingParams
from cpuinfer.checkpoint.hub import locate
from cpuinfer.checkpoint.open import open_checkpoint
from cpuinfer.checkpoint.towers.open import open_own_tower
from cpuinfer.images.conversation import ConversationImages
from cpuinfer.text.chat.template import load_template
from cpuinfer.text.tokenizer.tokenizer import load_tokenizer
from tests.images.checkpoints import conversation, picture

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
GREEDY = SamplingParams(temperature=0, max_tokens=12, logprobs=0)


def processor(**settings):
    return transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil.from_pretrained(NAME, **settings),
        tokenizer := transformers.AutoTokenizer.from_pretrained(NAME),
        image_seq_len=64,
        chat_template=tokenizer.chat_template,
    )


def their_inputs(messages, images, **settings):
    reference = processor(**settings)
    text = reference.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return reference(text=text, images=[images], return_tensors="pt")


def test_it_reads_a_sign_as_transformers_does():
    sign = Image.new("RGB", (640, 300), "navy")
    ImageDraw.Draw(sign).text((60, 80), "HARBOUR", "white", ImageFont.load_default(110))
    messages = conversation(sign, "What word is written here?")
    with LLM(NAME, image_max_tokens=64, quiet=True) as llm:
        (result,) = llm.chat(messages, GREEDY)
    answer = result.outputs[0]
    assert "harbour" in answer.text.lower()
    inputs = their_inputs(messages, [sign], size={"longest_edge": 512})
    assert inputs["input_ids"][0].tolist() == result.prompt_token_ids
    model = transformers.AutoModelForImageTextToText.from_pretrained(NAME, dtype=torch.float32)
    ids = torch.tensor([result.prompt_token_ids + answer.token_ids[:-1]])
    with torch.no_grad():
        logits = model(input_ids=ids, pixel_values=inputs["pixel_values"]).logits[0]
    theirs = logits[-len(answer.token_ids) :].log_softmax(-1)
    ours = [
        top[token].logprob for token, top in zip(answer.token_ids, answer.logprobs, strict=True)
    ]
    assert theirs.argmax(-1).tolist() == answer.token_ids
    assert np.abs(theirs.amax(-1).numpy() - ours).max() < 0.05


@pytest.mark.parametrize("sizes", [[(640, 488)], [(90, 700), (3000, 2001)]])
def test_prompts_with_tiles_have_transformers_ids(sizes):
    checkpoint = open_checkpoint(locate(NAME))
    template = load_template(load_tokenizer(checkpoint.folder, checkpoint.spec.vocab_size))
    images = ConversationImages(open_own_tower(checkpoint, None).processor, (), None)
    pictures = [picture(*size) for size in sizes]
    messages = conversation(*pictures, "What is this?")
    inputs = their_inputs(messages, pictures)
    assert template.encode(messages, images=images) == inputs["input_ids"][0].tolist()
    levels = (inputs["pixel_values"][0].permute(0, 2, 3, 1) * 127.5 + 127.5).round()
    np.testing.assert_array_equal([tile.pixels() for tile in images.tiles()], levels)
