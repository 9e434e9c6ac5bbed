"""Images as token ids, against each family's processor in transformers."""

import pickle
import shutil

import numpy as np
import pytest

from finetune.data.types import Conversation, RowError
from finetune.errors import UserError
from finetune.vision.markers import FIRST_IMAGE_ID
from finetune.vision.pictures import Picture
from tests.data.test_tokenize_mistral import write_mistral
from tests.tiny_chats import SYSTEM, reply
from tests.tiny_models import family_folder
from tests.vision.models import (
    asking,
    noise,
    seeing_folder,
    seeing_tokenizer,
    their_inputs,
)

WIDE, TALL = noise(30, 13), noise(9, 21)
CHAT = [SYSTEM, asking("Is ", WIDE, " like ", TALL, "?"), reply("No"), asking("And this?", TALL)]
SIDES = [(1, 1), (3, 3), (8, 8), (17, 16), (24, 25), (33, 7), (5, 64), (100, 75), (300, 4), (4, 700)]
LIMITS = {"smolvlm": 8, "ministral3": 13, "qwen3_5": 14, "gemma3": 16, "gemma4": 71}


def as_placeholders(tokenizer, tokens):
    placeholder = tokenizer.token_id(tokenizer.vision.sizing.placeholder)
    return [placeholder if token >= FIRST_IMAGE_ID else token for token in tokens]


@pytest.mark.parametrize("name", LIMITS)
def test_prompts_are_the_processors_and_only_replies_are_trained(name):
    tokenizer = pickle.loads(pickle.dumps(seeing_tokenizer(seeing_folder(name))))
    prompt = tokenizer.encode_prompt(CHAT)
    assert (
        as_placeholders(tokenizer, prompt) == their_inputs(seeing_folder(name), CHAT)["input_ids"][0].tolist()
    )
    assert tokenizer.vision.pictures_in(prompt) == CHAT[1]["images"] + CHAT[3]["images"]
    assert tokenizer.vision.sizing.placeholder in tokenizer.decode(prompt)

    samples = tokenizer.encode_conversation(Conversation([*CHAT, reply("Yes")]), set())
    assert samples[-1].tokens[: len(prompt)].tolist() == prompt
    trained = "".join(tokenizer.decode(sample.tokens[sample.trained]) for sample in samples)
    assert trained.replace(tokenizer.decode(tokenizer.stop_ids[:1]), " ").split() == ["No", "Yes"]


@pytest.mark.parametrize("name", LIMITS)
def test_a_saved_processor_sizes_images_as_trained(name, tmp_path):
    folder = shutil.copytree(seeing_folder(name), tmp_path / name)
    counts = []
    for size in (0, LIMITS[name]):
        tokenizer = seeing_tokenizer(folder, size)
        tokenizer.vision.save(folder)
        chat = [asking(*(noise(*sides) for sides in SIDES))]
        if name == "ministral3":  # its processor fails on an image that scales to one token or none
            chat = [asking(*(noise(*sides) for sides in SIDES[2:-2]))]
        ours = as_placeholders(tokenizer, tokenizer.encode_prompt(chat))
        assert ours == their_inputs(folder, chat)["input_ids"][0].tolist()
        counts.append(len(ours))
    assert counts[0] != counts[1] or name == "gemma3"


def test_mistrals_own_tokenizer_writes_what_its_template_does(tmp_path):
    folder = shutil.copytree(seeing_folder("ministral3"), tmp_path / "model")
    by_template = seeing_tokenizer(folder)
    write_mistral(folder, "v13")
    by_tekken = pickle.loads(pickle.dumps(seeing_tokenizer(folder)))
    chat = [*CHAT, reply("[IMG]"), asking(WIDE, "[IMG]")]
    prompts = [np.array(tokenizer.encode_prompt(chat)) for tokenizer in (by_tekken, by_template)]
    assert by_tekken.decode(prompts[0]) == by_template.decode(prompts[1])
    assert np.array_equal(*(prompt[prompt >= FIRST_IMAGE_ID] for prompt in prompts))
    (sample,) = by_tekken.encode_conversation(Conversation([*chat, reply("Yes")]), set())
    assert np.array_equal(sample.tokens[: len(prompts[0])], prompts[0])


def test_refusals(tmp_path):
    def refusal(folder, *messages, size=0):
        with pytest.raises((RowError, UserError)) as caught:
            seeing_tokenizer(folder, size).encode_conversation(Conversation([*messages, reply("A")]), set())
        return str(caught.value)

    assert "qwen3, a qwen3 model, takes no images" in refusal(family_folder("qwen3"), asking(WIDE))
    assert "`data.image_size` has no use" in refusal(family_folder("qwen3"), size=512)
    assert "preprocessor_config.json is missing" in refusal(family_folder("gemma3"), asking(WIDE))
    assert "must be 8 or 16 or 24 or 32" in refusal(seeing_folder("smolvlm"), size=12)
    assert "200 times" in refusal(seeing_folder("qwen3_5"), asking(noise(402, 2)))
    for tiny in (noise(402, 2), noise(3, 3)):
        assert "too small or too thin" in refusal(seeing_folder("ministral3"), asking(tiny))
    in_system = asking("Rules", WIDE) | {"role": "system"}
    assert "does not write one <start_of_image>" in refusal(seeing_folder("gemma3"), in_system, asking("Hi"))
    twins = [Picture(digit + "0" * 63, 8, 8, b"") for digit in "12"]
    assert "same short hash" in refusal(seeing_folder("smolvlm"), asking(WIDE, TALL) | {"images": twins})


@pytest.mark.parametrize(
    "name, sides, size",
    [
        ("smolvlm", [3, 9], 8),
        ("smolvlm", [7] * 9 + [99], 8),
        ("smolvlm", [99], 16),
        ("ministral3", [5] * 9 + [20], 20),
    ],
)
def test_the_chosen_size_enlarges_nothing_needlessly(name, sides, size):
    vision = seeing_tokenizer(seeing_folder(name)).vision
    assert vision.choose_size(Picture("", side, 2, b"") for side in sides)[0] == size
