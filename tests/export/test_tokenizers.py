"""An export's tokenizer files make the trained tokens in other tools."""

import json
import random
import shutil

import pytest
import tokenizers
from transformers import AutoConfig, AutoTokenizer

from finetune.data.tokenize.tokenizer import load_tokenizer
from finetune.errors import UserError
from finetune.export.mistral_tokenizer import write_converted
from tests.data.test_tokenize_mistral import SHIPPED, with_valid_ids, write_mistral
from tests.inference.test_generate import finetune
from tests.test_utils import last_checkpoint, run_training, tiny_args, write_native_model
from tests.tiny_chats import CHATS, SYSTEM, TOOLS, calls, result, user
from tests.tiny_models import family_folder

BITS = [" ", " " * 7, " " * 16, "\n", "\t", "\r\n", "a", "the", "The", "'s", "--", "=", "1", "é", "中", "😀"]
RESULTS = ["22.5", "2024-01-01", '{"a": [1]}', "", "true", 'é "q"']
BARE_TOOL = {"function": {"parameters": {}, "strict": True, "name": "weather"}, "type": "function"}


def write_short_tekken(folder):
    """The published one, cut to its first merges."""
    spec = json.loads((SHIPPED / "tekken_240718.json").read_bytes())
    spec["vocab"] = spec["vocab"][:3000]
    spec["config"]["default_vocab_size"] = 4000
    (folder / "tekken.json").write_text(json.dumps(spec))


def prompts():
    chats = [chat for kind, chat in CHATS.items() if kind != "tools"]  # its JSON result lacks a space
    chats += [([user("One"), user("Two"), calls("a"), result("a", text)], TOOLS) for text in RESULTS]
    chats += [([*CHATS["tools"][0][:5], SYSTEM], [BARE_TOOL])]
    for messages, tools in chats:
        messages = with_valid_ids(messages)
        for end, message in enumerate(messages, 1):
            if message["role"] != "assistant" and messages[:end] != [SYSTEM]:
                yield messages[:end], tools


@pytest.mark.parametrize("name", ["*.v1", "*.v2", "*.v3", "*.v7", "tekken", "v11", "v13", "v15"])
def test_mistrals_tokenizers_without_mistral_common(tmp_path, name):
    if name == "tekken":
        write_short_tekken(tmp_path)
    else:
        write_mistral(tmp_path, name)
    ours = load_tokenizer(tmp_path)
    (tmp_path / "out").mkdir()
    write_converted(tmp_path / "out", ours)
    theirs = AutoTokenizer.from_pretrained(tmp_path / "out")

    draw = random.Random(0)
    for text in ("".join(draw.choices(BITS, k=12)) for _ in range(100)):
        assert theirs.encode(text) == ours.backend.encode(text, True, False)
        assert theirs.decode(theirs.encode(text)[1:]) == text
    compared = 0
    for messages, tools in prompts():
        try:
            wanted = ours.encode_prompt(messages, tools)
        except UserError:  # this version cannot hold it
            continue
        assert theirs.apply_chat_template(messages, tools=tools or None)["input_ids"] == wanted, messages
        compared += 1
    assert compared > 15


@pytest.mark.parametrize("name", ["*.v3", "v13"])
def test_an_export_holds_both_forms_of_mistrals_tokenizer(tmp_path, name):
    native = write_native_model(tmp_path / "native")
    for path in native.glob("tokenizer*"):
        path.unlink()
    original = write_mistral(native, name).read_bytes()
    out = tmp_path / "out"
    finetune("export", native, out)
    assert AutoTokenizer.from_pretrained(out).vocab["</s>"] == 2  # llama.cpp's converter reads `vocab`
    assert (out / ("tokenizer.model" if name == "*.v3" else "mistral/tekken.json")).read_bytes() == original
    assert load_tokenizer(out).fingerprint == load_tokenizer(native).fingerprint


def test_a_llama_2_tokenizer_keeps_its_sentencepiece_file(tmp_path, caplog):
    base = write_native_model(tmp_path / "base", vocab_size=32000)
    write_converted(base, load_tokenizer(write_mistral(tmp_path / "v1", "*.v1").parent))
    original = (base / "tokenizer.model").read_bytes()
    run = run_training(tiny_args(tmp_path / "run", {"max_steps": 1}, model_id_or_path=base))
    adapter = shutil.copytree(last_checkpoint(run) / "peft", tmp_path / "adapter")
    assert (adapter / "tokenizer.model").read_bytes() == original

    def export(name):
        caplog.clear()
        finetune("export", adapter, tmp_path / name)
        return json.loads((tmp_path / name / "tokenizer_config.json").read_text())

    (adapter / "tokenizer.model").unlink()  # as earlier releases wrote it
    config = export("old")
    assert (tmp_path / "old/tokenizer.model").read_bytes() == original and "llama.cpp" not in caplog.text
    assert config["add_prefix_space"] and config["added_tokens_decoder"]["2"]["content"] == "</s>"

    # Newer files put no space after a control token. And this tokenizer.model is another model's.
    newer = tokenizers.Tokenizer.from_file(str(adapter / "tokenizer.json"))
    newer.normalizer = None
    newer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    newer.save(str(adapter / "tokenizer.json"))
    shutil.copy(next(SHIPPED.glob("*.v3")), adapter / "tokenizer.model")
    assert not export("newer")["add_prefix_space"]
    assert "no tokenizer.model that fits" in caplog.text and not (tmp_path / "newer/tokenizer.model").exists()


def test_names_that_llama_cpp_and_vllm_go_by(tmp_path):
    finetune("export", family_folder("ministral"), tmp_path / "ministral")
    config = AutoConfig.from_pretrained(tmp_path / "ministral")
    assert (config.architectures, config.model_type) == (["MistralForCausalLM"], "ministral")

    finetune("export", family_folder("phi3"), tmp_path / "phi")
    assert '"tokenizer_class": "GPT2Tokenizer"' in (tmp_path / "phi/tokenizer_config.json").read_text()
    assert (
        type(AutoTokenizer.from_pretrained(tmp_path / "phi")).__name__ == "TokenizersBackend"
    )  # the generic one
