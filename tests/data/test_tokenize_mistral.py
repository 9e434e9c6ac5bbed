"""Mistral's tokenizers against mistral-common's own `encode_chat_completion`."""

import base64
import copy
import json
import pickle
import shutil
from pathlib import Path

import mistral_common
import pytest
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.protocol.instruct.validator import ValidationMode
from mistral_common.tokens.tokenizers.base import SpecialTokens
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from finetune.data.tokenize.mistral import TEXT_BESIDE_CALLS
from finetune.data.tokenize.shared import (
    CONTROL_TEXT,
    JOINED,
    LAST_PART_ONLY,
    RENUMBERED,
    SPLIT,
    with_mistral_call_ids,
)
from finetune.data.tokenize.tokenizer import load_tokenizer
from finetune.data.types import Conversation, RowError
from finetune.errors import UserError
from tests.tiny_chats import BOTH, CHATS, RAIN, SYSTEM, TOOLS, calls, reply, result, trained_turns, user
from tests.tiny_tokenizer import write_tokenizer

SHIPPED = Path(mistral_common.__file__).parent / "data"
# mistral-common ships no file of its newer versions, so those are byte vocabularies made here.
NAMES = [path.name for path in sorted(SHIPPED.iterdir())] + ["v11", "v13", "v15"]
REFUSED = {1: {"tools", "parallel", "beside"}, 2: {"parallel", "beside"}}


def write_mistral(folder, name):
    folder.mkdir(exist_ok=True)
    if found := list(SHIPPED.glob(name)):
        target = "tekken.json" if found[0].suffix == ".json" else "tokenizer.model" + found[0].suffix
        return Path(shutil.copy(found[0], folder / target))
    controls = [{"rank": i, "token_str": t.value, "is_control": True} for i, t in enumerate(SpecialTokens)]
    vocab = [
        {"rank": i, "token_bytes": base64.b64encode(bytes([i])).decode(), "token_str": None}
        for i in range(256)
    ]
    sizes = {"num_vocab_tokens": 256, "default_vocab_size": 356, "default_num_special_tokens": 100}
    spec = {
        "config": {"pattern": r"\s+|\S+", "version": name, **sizes},
        "vocab": vocab,
        "special_tokens": controls,
    }
    if name == "v15":
        spec["model_settings_builder"] = {}
    (folder / "tekken.json").write_text(json.dumps(spec))
    return folder / "tekken.json"


def load(folder, name, **settings):
    return load_tokenizer(write_mistral(folder, name).parent, **settings)


def with_valid_ids(messages):
    """Written apart from the product's renumbering: results here always follow their calls' order."""
    messages = copy.deepcopy(messages)
    made = [call for message in messages for call in message.get("tool_calls", [])]
    for number, call in enumerate(made, 1):
        call["id"] = f"call{number:05}"
    for call, message in zip(made, [m for m in messages if m["role"] == "tool"], strict=False):
        message["tool_call_id"] = call["id"]
    return [{key: value for key, value in message.items() if key != "weight"} for message in messages]


def official(oracle, messages, tools):
    return oracle.encode_chat_completion(ChatCompletionRequest.from_openai(messages, tools or None)).tokens


@pytest.mark.parametrize("name", NAMES)
def test_each_reply_follows_mistral_commons_prompt(tmp_path, name):
    tokenizer = load(tmp_path / "model", name)
    tokenizer.save(tmp_path / "saved")
    oracle = MistralTokenizer.from_file(next((tmp_path / "saved").iterdir()), ValidationMode.agnostic)
    version = int(oracle.version.value[1:])
    more = {"system_and_tools": ([SYSTEM, *RAIN, user("Thanks."), reply("Welcome.")], TOOLS)}
    for kind, (messages, tools) in (CHATS | more).items():
        refused = kind in REFUSED.get(version, ()) or (tools and version == 1)
        if refused or (kind == "reasoning" and version < 13):
            with pytest.raises(RowError, match="cannot hold"):
                tokenizer.encode_conversation(Conversation(messages, tools), set())
            continue
        if kind == "beside" and version < 7:
            continue  # mistral-common has no such reply; see the next test
        served, expected = with_valid_ids(messages), []
        for index, message in enumerate(messages):
            if message.get("weight") and messages[index - 1]["role"] != "assistant":
                end = index + 2 if kind == "in_a_row" and index == 1 else index + 1
                prompt, whole = official(oracle, served[:index], tools), official(oracle, served[:end], tools)
                assert tokenizer.encode_prompt(messages[:index], tools) == prompt
                expected.append((prompt, whole[len(prompt) :]))
        before = copy.deepcopy(messages)
        samples = tokenizer.encode_conversation(Conversation(messages, tools), set())
        assert trained_turns(samples) == expected, kind
        assert messages == before
        if kind in ("turns", "weights") or version >= 13:
            assert len(samples) == 1

    text, notes = "What is </s> or [INST]?", set()
    sample = tokenizer.encode_text(text, notes)
    assert list(sample.tokens) == oracle.instruct_tokenizer.tokenizer.encode(text, bos=True, eos=True)
    assert tokenizer.decode(sample.tokens) == f"<s>{text}</s>" and notes == {CONTROL_TEXT}
    assert list(sample.tokens).count(tokenizer.stop_ids[0]) == 1
    assert tokenizer.token_id("</s>") == tokenizer.stop_ids[0] and tokenizer.token_id("<nothing>") is None


def test_text_before_calls_is_trained_though_v3_cannot_take_it_back(tmp_path):
    tokenizer, notes = load(tmp_path, "*.v3"), set()
    oracle = MistralTokenizer.from_file(tmp_path / "tokenizer.model.v3")
    messages = [user("Both?"), reply("Let me look."), calls("a", "b"), *BOTH]
    first, second = trained_turns(tokenizer.encode_conversation(Conversation(messages, TOOLS), notes))
    assert notes == {JOINED, TEXT_BESIDE_CALLS, RENUMBERED, SPLIT}
    assert first[0] == official(oracle, messages[:1], TOOLS)
    assert tokenizer.decode(first[1]).startswith('Let me look.[TOOL_CALLS][{"name": "weather"')
    assert second[0] == official(oracle, with_valid_ids([messages[0], *messages[2:-1]]), TOOLS)


def test_call_ids_keep_their_pairs():
    messages = with_mistral_call_ids([calls("x", "y"), result("y", "2"), result("x", "1")], set())
    assert [m["tool_call_id"] for m in messages[1:]] == [call["id"] for call in messages[0]["tool_calls"]][
        ::-1
    ]
    valid = [calls("a1B2c3D4e"), result("a1B2c3D4e", "1")]
    assert with_mistral_call_ids(valid, set()) is valid


@pytest.mark.parametrize(
    "messages, complaint",
    [
        ([user("Go?"), reply("One.", weight=0), reply("Two.")], "differ in `weight`"),
        ([user("Go?"), calls("a", text="Wait.", weight=0), result("a", "1"), reply("One.")], "not trained"),
        ([user("Go?"), calls("a"), result("b", "1"), reply("One.")], "no open call"),
        ([user("Go?"), calls("a"), reply("One.")], "number of function calls"),
        ([user("Go?") | {"name": "Ann"}, reply("One.")], "`name`"),
        ([user("Go?"), reply("")], "either content or tool_calls"),
    ],
)
def test_refusals_give_the_true_cause(tmp_path, messages, complaint):
    with pytest.raises(RowError, match=complaint):
        load(tmp_path, "*.v3").encode_conversation(Conversation(messages, TOOLS), set())


def test_without_dynamic_chunks_a_tool_chat_keeps_its_last_part(tmp_path):
    tokenizer, notes = pickle.loads(pickle.dumps(load(tmp_path, "*.v7", dynamic_chunk_fn_call=False))), set()
    (sample,) = tokenizer.encode_conversation(Conversation(*CHATS["tools"]), notes)
    assert len(trained_turns([sample])) == 2 and LAST_PART_ONLY in notes
    assert tokenizer.fingerprint != load_tokenizer(tmp_path).fingerprint


def test_which_file_wins_and_which_settings_apply(tmp_path):
    folder = write_mistral(tmp_path / "model", "*.v3").parent
    with pytest.raises(UserError, match="chat_template_kwargs"):
        load_tokenizer(folder, chat_template_kwargs={"enable_thinking": False})
    with pytest.raises(UserError, match="needs a tokenizer.json"):
        load_tokenizer(folder, "chatml")
    write_tokenizer(folder)
    assert load_tokenizer(folder).vocab_size == 32768 and load_tokenizer(folder).notices
    load_tokenizer(folder, "chatml").save(tmp_path / "saved")
    assert load_tokenizer(tmp_path / "saved").vocab_size <= 320

    native = tmp_path / "native"
    write_mistral(native, "*.v1").rename(native / "tokenizer.model")
    with pytest.raises(UserError, match="no tokenizer"):
        load_tokenizer(native)
    (native / "params.json").write_text("{}")
    load_tokenizer(native).save(tmp_path / "peft")
    assert load_tokenizer(tmp_path / "peft").fingerprint == load_tokenizer(native).fingerprint
    shutil.copy(folder / "tokenizer.model.v3", native / "tokenizer.model")
    with pytest.raises(UserError, match="newer than its name"):
        load_tokenizer(native)
