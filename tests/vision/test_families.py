"""Each family with images, against transformers: logits, gradients and generated tokens."""

import functools
from pathlib import Path

import numpy as np
import pytest
import torch

from finetune.args import LoraArgs
from finetune.data.batches import build_batch
from finetune.data.types import Conversation
from finetune.engine.own import OwnEngine
from finetune.engine.sampler import Sampling, answer_all
from finetune.model.formats.reader import WeightReader
from finetune.model.formats.tensors import hf_name
from finetune.vision.tower import ImageRows
from finetune.wrapped_model import load_model
from tests.test_utils import MODEL_PATH
from tests.tiny_chats import reply
from tests.tiny_models import their_model
from tests.vision.models import SEEING, asking, noise, seeing_folder, seeing_tokenizer, their_inputs

WIDE, TALL = noise(30, 13), noise(9, 21)
TWO = [asking("Is ", WIDE, " like ", TALL, "?")]
# Two questions about one image, one question about two images, a later turn's image, and none.
CHATS = [
    TWO,
    [asking(WIDE, "What?")],
    [asking(WIDE, "Where?")],
    [asking(noise(30, 13, seed=1), "What?")],
    [asking("Hi"), reply("Hi") | {"weight": 0}, asking(TALL, TALL)],
    [asking("What?")],
]


@functools.cache
def models(name):
    folder = seeing_folder(name)
    tokenizer = seeing_tokenizer(folder)
    model = load_model(folder, LoraArgs(enable=False), False, torch.float32)
    engine = OwnEngine(model, None, torch.device("cpu"), torch.float32)
    cache = Path(MODEL_PATH).parent / "image_cache"
    engine.images = ImageRows(tokenizer.vision, WeightReader(folder), torch.float32, cache)
    inputs = [their_inputs(folder, chat) for chat in CHATS]
    return tokenizer, engine, their_model(folder).eval(), inputs


def samples_of(tokenizer, chats):
    return [tokenizer.encode_conversation(Conversation([*chat, reply("Yes")]), set())[0] for chat in chats]


@pytest.mark.parametrize("name", SEEING)
@torch.no_grad()
def test_logits(name):
    tokenizer, engine, theirs, inputs = models(name)
    tokens = np.array(tokenizer.encode_prompt(TWO))
    x, layout = engine.inputs(tokens, np.arange(len(tokens)))
    torch.testing.assert_close(
        engine.model(x, layout=layout), theirs(**inputs[0]).logits[0], atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("name", SEEING)
def test_a_prefix_tree_gives_the_gradients_of_lone_samples(name):
    tokenizer, engine, theirs, all_inputs = models(name)
    samples = samples_of(tokenizer, CHATS)
    total = 0
    for (tokens, trained), inputs in zip(samples, all_inputs, strict=True):
        answer = torch.from_numpy(tokens[inputs["input_ids"].size(1) :]).long()[None]
        longer = {key: torch.cat([inputs[key], answer * 0], 1) for key in inputs if key.endswith("type_ids")}
        longer |= {"input_ids": torch.cat([inputs["input_ids"], answer], 1), "attention_mask": None}
        logits = theirs(**inputs | longer).logits[0, :-1][trained[1:]]
        total += torch.nn.functional.cross_entropy(logits, answer[0], reduction="sum")
    total.backward()

    batch = build_batch(samples, share_prefixes=True)
    image = tokenizer.vision.tokens_of(CHATS[1][0]["images"][0])
    assert len(batch.x) < sum(len(sample.tokens) - 1 for sample in samples) - image
    loss = engine.loss(batch.padded(len(batch.x) + 40))  # the padding repeats a part of an image
    loss.backward()
    assert loss.item() == pytest.approx(total.item(), rel=1e-5)
    for own_name, param in engine.model.named_parameters():
        if param.requires_grad:
            wanted = theirs.get_parameter(hf_name(own_name, engine.args)).grad
            torch.testing.assert_close(
                param.grad, wanted, atol=2e-4 * wanted.abs().max() + 1e-6, rtol=0, msg=own_name
            )


@pytest.mark.parametrize("name", SEEING)
@torch.no_grad()
def test_generated_tokens(name):
    tokenizer, engine, theirs, all_inputs = models(name)
    prompts = [tokenizer.encode_prompt(chat) for chat in CHATS]
    # One at a time, a prompt starts from the pages of the one before, which may end inside an image.
    ours = [answer_all(engine, prompts, [], Sampling(5, batch_size=size)) for size in (0, 1)]
    options = {"do_sample": False, "max_new_tokens": 5, "eos_token_id": -1, "pad_token_id": 0}
    for number in (0, 2):
        made = theirs.generate(
            **all_inputs[number], **options, output_logits=True, return_dict_in_generate=True
        )
        log_probs = torch.cat(made.logits).log_softmax(-1).amax(-1).tolist()
        for answers in ours:
            assert answers[number].tokens == made.sequences[0, -5:].tolist()
            assert answers[number].log_probs == pytest.approx(log_probs, abs=1e-4)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", ["gemma3", "gemma4_moe"])
@torch.no_grad()
def test_flex_attention_sees_what_the_plain_kernel_does(name, monkeypatch):
    tokenizer, engine, _, _ = models(name)
    monkeypatch.setattr(engine, "has_flex", True)
    batch = build_batch(samples_of(tokenizer, [[asking("a" * 110, WIDE)], *CHATS]), share_prefixes=False)
    batch = batch.padded(len(batch.x) // 128 * 128 + 128)
    plain, flex = (engine.inputs(batch.x, batch.positions, compiled)[1].attend for compiled in (False, True))
    tokens = torch.arange(len(batch.x))
    zeros = torch.zeros(1, 1, len(tokens), len(tokens))
    for own, kernel in zip(plain, flex, strict=True):
        seen = own(zeros, zeros, torch.eye(len(tokens))[None, None])[0, 0] > 0
        assert torch.equal(kernel.mask.mask_mod(0, 0, tokens[:, None], tokens), seen)
        blocks = seen.unflatten(1, (-1, 128)).unflatten(0, (-1, 128)).any(3).any(1)
        assert (kernel.mask.to_dense()[0, 0] >= blocks).all()
        assert blocks.triu(1).any() == (kernel.lasts is not None)  # an image lies across two blocks
