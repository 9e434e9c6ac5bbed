"""Tiny models that see, with their families' real templates and processors, and pictures for them."""

import functools
import io
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from transformers import Gemma4Processor, Qwen3VLProcessor
from transformers.models.pixtral import image_processing_pil_pixtral

from finetune.build.base_model import find_model
from finetune.data.tokenize.tokenizer import load_tokenizer
from finetune.vision.markers import open_vision
from finetune.vision.pictures import IMAGE_MARK, read_picture
from tests.family_tokenizers import TOKENS, template_source
from tests.test_utils import MODEL_PATH
from tests.tiny_models import GEMMA3, GEMMA4, MISTRAL3, QWEN3_5, TOWER, write_model
from tests.tiny_tokenizer import write_tokenizer

VOCABULARY = 384
GEMMAS_NAMES = ["image_token", "boi_token", "eoi_token", "audio_token", "boa_token", "eoa_token"]
TILES = [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]
SMOLVLM = {"model_type": "idefics3", "vision_config": TOWER | {"image_size": 8, "patch_size": 2}}
GEMMA4_PROCESSOR = {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 2, "max_soft_tokens": 70}
GEMMA4_CASE = {
    "wrapper": GEMMA4
    | {"vision_config": GEMMA4["vision_config"] | {"patch_size": 2, "position_embedding_size": 256}},
    "template": "gemma4",
    "tokens": ["<|image|>", "<|image>", "<image|>", "<|audio|>", "<|audio>", "<audio|>"],
    "image_processor": GEMMA4_PROCESSOR,
}
# The first of `tokens` is the placeholder. Each Gemma's images are longer than its window of 11.
SEEING = {
    "smolvlm": {
        "family": "llama",
        "wrapper": SMOLVLM | {"scale_factor": 2},
        "template": "smolvlm",
        "tokens": ["<image>", "<fake_token_around_image>", "<global-img>", *TILES],
        "image_processor": {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 16},
            "max_image_size": {"longest_edge": 8},
        },
        "outer": {"processor_class": "Idefics3Processor", "image_seq_len": 4},
    },
    "ministral3": {
        "wrapper": MISTRAL3 | {"vision_config": MISTRAL3["vision_config"] | {"image_size": 32}},
        "template": "mistral_ministral_3",
        "tokens": ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        "image_processor": {
            "image_processor_type": "PixtralImageProcessor",
            "size": {"longest_edge": 24},
            "patch_size": 2,
        },
        "outer": {"processor_class": "PixtralProcessor", "patch_size": 2, "spatial_merge_size": 2},
    },
    "qwen3_5": {
        "family": "qwen3_5_text",
        "wrapper": QWEN3_5,
        "template": "qwen3_5_nothink",
        "tokens": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"],
        "image_processor": {
            "image_processor_type": "Qwen2VLImageProcessor",
            "size": {"shortest_edge": 64, "longest_edge": 576},
            "patch_size": 2,
        },
    },
    "gemma3": {
        "wrapper": GEMMA3
        | {"vision_config": TOWER | {"image_size": 16, "patch_size": 2}, "mm_tokens_per_image": 16},
        "template": "gemma3",
        "tokens": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        "image_processor": {
            "image_processor_type": "Gemma3ImageProcessor",
            "size": {"height": 16, "width": 16},
        },
        "outer": {"processor_class": "Gemma3Processor", "image_seq_length": 16},
    },
    "gemma4": GEMMA4_CASE
    | {"text": {"vocab_size_per_layer_input": VOCABULARY, "pad_token_id": VOCABULARY - 1}},
    "gemma4_moe": GEMMA4_CASE,
}


@functools.cache
def seeing_folder(name):
    case, folder = SEEING[name], Path(MODEL_PATH).parent / f"seeing_{name}"
    tokens = next((tokens for start, tokens in TOKENS.items() if case["template"].startswith(start)), None)
    stops = tokens.stops.split() if tokens else ["<end_of_utterance>"]
    special = [*stops, *(tokens.special.split() if tokens else ["<|im_start|>"]), *case["tokens"]]
    ids = {"image_token_id": special.index(case["tokens"][0])}
    if name == "qwen3_5":
        ids["vision_start_token_id"] = special.index("<|vision_start|>")
    text = {"vocab_size": VOCABULARY, "eos_token_id": 0, "max_position_embeddings": 2048} | case.get(
        "text", {}
    )
    write_model(folder, case.get("family", name), wrapper=case["wrapper"] | ids, **text)

    named = {"eos_token": stops[0], "bos_token": tokens and tokens.begin}
    if name.startswith("gemma"):
        named |= dict(zip(GEMMAS_NAMES, case["tokens"], strict=False))
    write_tokenizer(folder, special, chat_template=template_source(case["template"]), **named)
    if name == "smolvlm":  # as older models have it
        (folder / "preprocessor_config.json").write_text(json.dumps(case["image_processor"]))
        (folder / "processor_config.json").write_text(json.dumps(case["outer"]))
    else:
        nested = case.get("outer", {}) | {"image_processor": case["image_processor"]}
        (folder / "processor_config.json").write_text(json.dumps(nested))
    return folder


def seeing_tokenizer(folder, image_size=0):
    source = find_model(folder)
    return load_tokenizer(folder, vision=open_vision(source.folder, source.args, source.name, image_size))


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def file_bytes(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def asking(*parts):
    """A user's message of texts and Pillow images."""
    content = "".join(part if isinstance(part, str) else IMAGE_MARK for part in parts)
    images = [read_picture(part) for part in parts if not isinstance(part, str)]
    return {"role": "user", "content": content} | ({"images": images} if images else {})


def their_processor(folder):
    """transformers' whole processor. Its parts for video and sound need torchvision, so they are left out."""
    kind = json.loads((folder / "config.json").read_text())["model_type"]
    if kind in ("idefics3", "gemma3"):
        return transformers.AutoProcessor.from_pretrained(folder)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    images = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    with pytest.MonkeyPatch.context() as patch:  # it imports one function, which the Pillow version has too
        patch.setitem(
            sys.modules, "transformers.models.pixtral.image_processing_pixtral", image_processing_pil_pixtral
        )
        from transformers.models.pixtral.processing_pixtral import PixtralProcessor
    whole = {"mistral3": PixtralProcessor, "qwen3_5": Qwen3VLProcessor, "gemma4": Gemma4Processor}[kind]
    outer = json.loads((folder / "processor_config.json").read_text())
    options = {key: outer[key] for key in ("patch_size", "spatial_merge_size") if key in outer}
    options |= {} if kind == "mistral3" else {"video_processor": None}
    options |= {"feature_extractor": None} if kind == "gemma4" else {}
    unchecked = type(whole.__name__, (whole,), {"check_argument_for_proper_class": lambda *_: None})
    return unchecked(
        image_processor=images, tokenizer=tokenizer, chat_template=tokenizer.chat_template, **options
    )


def their_inputs(folder, messages):
    """What transformers makes of our messages, for the next reply."""
    chat = []
    for message in messages:
        texts = message["content"].split(IMAGE_MARK)
        parts = [{"type": "text", "text": texts[0]}]
        for text in texts[1:]:
            parts += [{"type": "image"}, {"type": "text", "text": text}]
        parts = [part for part in parts if part.get("text") != ""]
        is_text = len(texts) == 1 and "gemma4" in str(
            folder
        )  # which spaces a system prompt's parts otherwise
        chat.append({"role": message["role"], "content": texts[0] if is_text else parts})
    processor = their_processor(folder)
    text = processor.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    images = [picture.open() for message in messages for picture in message.get("images", [])]
    inputs = processor(
        text=[text], images=[images] if images else None, add_special_tokens=False, return_tensors="pt"
    )
    return {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor)}
