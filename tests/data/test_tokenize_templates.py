"""Template tokenizers against transformers, on the real templates that trl ships and on our own."""

import json
import pickle
import re
from itertools import pairwise

import pytest
from transformers import AutoTokenizer, GenerationConfig

from finetune.data.tokenize.jinja import ChatTemplate
from finetune.data.tokenize.reasoning import MOVED
from finetune.data.tokenize.shared import JOINED, LAST_PART_ONLY, RENUMBERED, SPLIT
from finetune.data.tokenize.tokenizer import load_tokenizer
from finetune.data.types import Conversation, RowError
from finetune.errors import UserError
from tests.family_tokenizers import TRL
from tests.tiny_chats import CHATS, SYSTEM, TOOLS, calls, reply, result, trained_turns, user
from tests.tiny_tokenizer import TEMPLATE, write_tokenizer

REAL = sorted(path.stem for path in TRL.glob("*.jinja") if "training" not in path.stem)
# These want each `content` as a list of parts, and drop or refuse a string.
NEED_PARTS = {"idefics2", "idefics3", "llava_next", "smolvlm"}
PLAIN = {"single", "turns", "system", "padded", "weights"}
MUST_ACCEPT = {
    "smollm2": PLAIN,
    "llama3_1": PLAIN | {"tools"},
    "llama3_2": PLAIN | {"tools"},
    "mistral": PLAIN,
    "qwen2_5": set(CHATS) - {"reasoning"},
    "qwen3": set(CHATS),
    "qwen3_thinking_2507": set(CHATS),
}


def real_folder(folder, name):
    source = (TRL / f"{name}.jinja").read_text(encoding="utf-8")
    controls = sorted(
        {"<s>", "</s>", *re.findall(r"<[|｜][^<>\s'\"{}]+>|<\w+\|>|<\w+_of_\w+>|</assistant>", source)}
    )
    return write_tokenizer(folder, controls, bos_token="<s>", eos_token="</s>", chat_template=source)


def encode(tokenizer, messages, tools=(), notes=None):
    return tokenizer.encode_conversation(
        Conversation(messages, list(tools)), set() if notes is None else notes
    )


def replies_of(tokenizer, samples):
    return [tokenizer.decode(answer) for _, answer in trained_turns(samples)]


def assert_served(tokenizer, oracle, messages, tools, **kwargs):
    """Each trained reply appears once, whole, after transformers' prompt for it. Returns the samples."""
    samples = encode(tokenizer, messages, tools, notes := set())
    turns = []
    for before, run in trained_turns(samples):  # with no header between them, two replies make one run
        ends = [i + 1 for i, token in enumerate(run) if token in tokenizer.stop_ids]
        assert ends[-1] == len(run)
        turns += [(before + run[:start], run[start:end]) for start, end in pairwise([0, *ends])]
    served = [{key: value for key, value in message.items() if key != "weight"} for message in messages]
    if MOVED in notes:  # a server hands reasoning to its client apart, and gets it back so
        apart = {"content": "Paris.", "reasoning_content": "Recall."}
        served = [m | apart if m["content"].startswith("<think>") else m for m in served]
    served = [m | {"thinking": m["reasoning_content"]} if "reasoning_content" in m else m for m in served]
    trained = [i for i, message in enumerate(messages) if message.get("weight")]
    if JOINED in notes:
        trained = [i for i in trained if i - 1 not in trained]
    assert len(turns) == len(trained)
    for index in trained:
        options = {"tools": tools or None, **kwargs}
        prompt = oracle.apply_chat_template(served[:index], add_generation_prompt=True, **options)[
            "input_ids"
        ]
        assert tokenizer.encode_prompt(messages[:index], tools) == prompt
        (answer,) = [answer for before, answer in turns if before == prompt]
        text = oracle.decode(answer)
        assert messages[index]["content"].split("</think>")[-1].strip() in text
        assert messages[index].get("reasoning_content", "") in text
        assert all(call["function"]["name"] in text for call in messages[index].get("tool_calls", []))
        assert not any(m["content"] in text for m in messages if m["role"] != "assistant")
    return samples


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(REAL) - NEED_PARTS))
def test_real_templates_train_what_is_served(tmp_path, name):
    tokenizer = load_tokenizer(real_folder(tmp_path, name))
    if name.startswith("phi4_mini"):  # only the checkpoint's template takes `tools`
        tokenizer.save(tmp_path)
    oracle = AutoTokenizer.from_pretrained(tmp_path)
    accepted = set()
    for kind, (messages, tools) in CHATS.items():
        try:
            assert_served(tokenizer, oracle, messages, tools)
            accepted.add(kind)
        except RowError as error:
            assert "`chat_template" in error.cause
    assert accepted >= MUST_ACCEPT.get(name, {"single", "turns"})


def test_chatml_holds_everything_in_one_sample_and_works_in_transformers(tmp_path):
    tokenizer = load_tokenizer(write_tokenizer(tmp_path / "model"), "chatml")
    tokenizer.save(tmp_path / "saved")
    oracle = AutoTokenizer.from_pretrained(tmp_path / "saved")
    named = [SYSTEM | {"name": "Boss"}, user("Hi?") | {"name": "Ann"}, reply("Yes.") | {"name": "Bot"}], TOOLS
    for kind, (messages, tools) in (CHATS | {"named": named}).items():
        samples = assert_served(tokenizer, oracle, messages, tools)
        if kind != "padded":
            (sample,) = samples  # all but the template's last newline
            assert list(sample.tokens) == oracle.apply_chat_template(messages, tools)["input_ids"][:-1]
    assert replies_of(tokenizer, encode(tokenizer, *CHATS["tools"]))[0] == (
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call><|im_end|>'
    )


def test_a_reply_that_would_fuse_with_its_header_gets_its_own_sample(tmp_path):
    tokenizer = load_tokenizer(write_tokenizer(tmp_path))
    messages = [user("First?"), reply("\n\n\nLate."), user("Second?"), reply("Soon.")]
    samples = assert_served(tokenizer, AutoTokenizer.from_pretrained(tmp_path), messages, [])
    assert len(samples) == 2
    assert replies_of(tokenizer, samples) == ["\n\n\nLate.<|im_end|>", "Soon.<|im_end|>"]


def test_a_template_that_only_appends_is_rendered_three_times_however_long(tmp_path, monkeypatch):
    tokenizer = load_tokenizer(real_folder(tmp_path, "qwen2_5"))
    messages = [user("Again?"), reply("Again.")] * 600
    encode(tokenizer, messages)
    renders, render = [], ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda *args, **kw: renders.append(1) or render(*args, **kw))
    assert replies_of(tokenizer, encode(tokenizer, messages)) == ["Again.<|im_end|>"] * 600
    assert len(renders) == 3


def test_a_rewrite_that_no_probe_shows_is_still_split(tmp_path):
    template = "{% if messages | length > 8 %}Long.{% endif %}" + TEMPLATE
    tokenizer = load_tokenizer(write_tokenizer(tmp_path, chat_template=template))
    messages = [message for i in range(6) for message in (user(f"Ask {i}"), reply(f"Tell {i}"))]
    assert len(assert_served(tokenizer, AutoTokenizer.from_pretrained(tmp_path), messages, [])) == 2


def test_a_system_prompt_that_only_the_serving_prompt_has(tmp_path):
    template = (
        "{% for m in messages[1:] %}{% if m.role == 'assistant' %}{{ m.content + eos_token }}{% else %}"
        "[Q]{% if loop.last %}{{ messages[0].content }}{% endif %}{{ m.content }}[/Q]{% endif %}{% endfor %}"
    )
    tokenizer = load_tokenizer(write_tokenizer(tmp_path, chat_template=template))
    assert len(assert_served(tokenizer, AutoTokenizer.from_pretrained(tmp_path), *CHATS["system"])) == 2


def test_splitting_is_counted_limited_and_can_be_switched_off(tmp_path):
    folder, notes = real_folder(tmp_path, "qwen3"), set()
    assert len(encode(load_tokenizer(folder), *CHATS["tools"], notes)) == 4
    assert notes == {SPLIT}

    unsplit, notes = load_tokenizer(folder, dynamic_chunk_fn_call=False), set()
    (last,) = replies_of(unsplit, encode(unsplit, *CHATS["tools"], notes))
    assert "Low." in last and notes == {LAST_PART_ONLY}
    assert len(encode(unsplit, *CHATS["turns"])) == 2
    with pytest.raises(RowError, match="shorter conversations"):
        encode(unsplit, [user("Again?"), reply("Again.")] * 501)


@pytest.mark.parametrize(
    "name, chat, field",
    [
        ("smollm2", CHATS["tools"], "`tools`"),
        ("smollm2", (CHATS["tools"][0], []), "`tool_calls`"),
        ("smollm2", CHATS["reasoning"], "`reasoning_content`"),
        ("smollm2", ([user("Hi?") | {"name": "Ann"}, reply("Yes.")], []), "a message's `name`"),
        ("llama3_1", ([user("Hi?"), calls("a", text="Wait.")], TOOLS), "the text beside `tool_calls`"),
        (
            "deepseek_r1_distill",
            ([user("Hi?"), reply("Say </think>.")], []),
            "the reasoning before `</think>`",
        ),
        ("phi3", ([user("Hi?"), reply("Oh."), result("a", "4"), reply("4")], []), "a `tool` result"),
        ("smolvlm", CHATS["single"], "a `user` message"),
    ],
)
def test_a_dropped_field_is_an_error_with_its_fix(tmp_path, name, chat, field):
    tokenizer = load_tokenizer(real_folder(tmp_path, name))
    for _ in range(2):  # a refusal is not remembered as a pass
        with pytest.raises(RowError) as error:
            encode(tokenizer, *chat)
        assert f"drops {field}" in error.value.cause and "`chat_template` to `chatml`" in error.value.cause
        assert error.value.cause.code == "needs_other_template"


def test_replies_that_the_template_joins_are_trained_as_one(tmp_path):
    tokenizer, notes = load_tokenizer(real_folder(tmp_path, "mistral_medium_3_5")), set()
    assert replies_of(tokenizer, encode(tokenizer, *CHATS["in_a_row"], notes))[0] == "One.\n\nTwo.</s>"
    assert notes == {JOINED}


def test_a_thought_that_the_prompt_opens_is_closed(tmp_path):
    tokenizer = load_tokenizer(real_folder(tmp_path, "deepseek_r1_distill"))
    (answer,) = replies_of(tokenizer, encode(tokenizer, *CHATS["single"]))
    assert answer.startswith("\n</think>\n\nParis.")


def test_call_ids_are_renumbered_for_a_template_that_demands_it(tmp_path):
    check = (
        "{% for m in messages if m.role == 'tool' and m.tool_call_id | length != 9 %}{{ 1 / 0 }}{% endfor %}"
    )
    source = check + (TRL / "qwen2_5.jinja").read_text()
    tokenizer, notes = load_tokenizer(write_tokenizer(tmp_path, chat_template=source)), set()
    assert len(trained_turns(encode(tokenizer, *CHATS["tools"], notes))) == 4
    assert notes == {RENUMBERED}


def test_kwargs_reach_the_template_and_the_checkpoint(tmp_path):
    folder = real_folder(tmp_path / "model", "qwen3")
    tokenizer = load_tokenizer(folder, chat_template_kwargs={"enable_thinking": False})
    assert_served(tokenizer, AutoTokenizer.from_pretrained(folder), *CHATS["turns"], enable_thinking=False)
    assert replies_of(tokenizer, encode(tokenizer, *CHATS["single"])) == ["Paris.<|im_end|>"]
    with pytest.raises(RowError, match="chat_template_kwargs"):
        encode(tokenizer, *CHATS["reasoning"])

    tokenizer.save(tmp_path / "saved")
    assert_served(tokenizer, AutoTokenizer.from_pretrained(tmp_path / "saved"), *CHATS["turns"])
    with pytest.raises(UserError, match="Did you mean `enable_thinking`"):
        load_tokenizer(folder, chat_template_kwargs={"enable_thinkin": False})


@pytest.mark.parametrize(
    "controls, template, end",
    [
        (["<s>", "</s>"], "chatml", "</s>"),  # the vocabulary lacks the template's end token
        (["<s>", "</s>", "<|im_start|>", "<|im_end|>"], "chatml", "<|im_end|>"),
        (["<s>", "</s>", "<|im_start|>", "<|im_end|>"], "{{ eos_token }}" + TEMPLATE, "<|im_end|>"),
        (["<s>", "</s>"], TEMPLATE.replace("<|im_end|>", ""), "</s>"),  # the template has none
    ],
)
def test_a_base_model_learns_to_stop_and_its_checkpoint_agrees(tmp_path, controls, template, end):
    config = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True, "chat_template": None}
    folder = write_tokenizer(tmp_path / "model", controls, **config)
    if template != "chatml":
        (tmp_path / "mine.jinja").write_text(template)
    tokenizer = load_tokenizer(folder, template if template == "chatml" else str(tmp_path / "mine.jinja"))
    assert tokenizer.stop_ids[0] == tokenizer.token_id(end)
    assert bool(tokenizer.notices) == (end == "</s>")
    (sample,) = encode(tokenizer, *CHATS["single"])
    assert replies_of(tokenizer, [sample]) == ["Paris." + end]
    assert list(sample.tokens).count(tokenizer.token_id("<s>")) == (template == "chatml")

    tokenizer.save(tmp_path / "once")
    load_tokenizer(tmp_path / "once").save(saved := tmp_path / "twice")
    oracle = AutoTokenizer.from_pretrained(saved)
    assert oracle.eos_token == end
    assert GenerationConfig.from_pretrained(saved).eos_token_id == tokenizer.stop_ids
    for twin in (tokenizer, load_tokenizer(saved), pickle.loads(pickle.dumps(tokenizer))):
        assert_served(twin, oracle, *CHATS["system"])
        assert twin.stop_ids == tokenizer.stop_ids
        assert twin.decode(twin.encode_text("Text.", set()).tokens) == "<s>Text.</s>"


def test_a_model_without_a_template_trains_on_text_only(tmp_path):
    tokenizer = load_tokenizer(write_tokenizer(tmp_path, chat_template=None))
    sample = tokenizer.encode_text("abc", set())
    assert tokenizer.decode(sample.tokens) == "abc<|im_end|>"
    assert list(sample.trained) == [False, True, True, True]
    with pytest.raises(RowError, match="no chat template"):
        encode(tokenizer, *CHATS["single"])
    with pytest.raises(UserError, match="no chat template"):
        tokenizer.encode_prompt([user("Hi?")], [])


def test_named_templates_and_the_template_file(tmp_path):
    with_tools = (TRL / "qwen2_5.jinja").read_text()
    named = [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": with_tools}]
    write_tokenizer(tmp_path, chat_template=named)
    for kind in ("turns", "tools"):
        assert_served(load_tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path), *CHATS[kind])
    (tmp_path / "chat_template.jinja").write_text("File." + TEMPLATE)
    assert_served(load_tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path), *CHATS["turns"])


def test_the_fingerprint_follows_everything_that_the_tokens_depend_on(tmp_path):
    plain = write_tokenizer(tmp_path / "plain")
    dated = write_tokenizer(tmp_path / "dated", chat_template="{{ strftime_now('%Y') }}{{ mood }}" + TEMPLATE)
    stops = write_tokenizer(tmp_path / "stops")
    (stops / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 0]}))
    variants = [
        load_tokenizer(plain),
        load_tokenizer(plain, "chatml"),
        load_tokenizer(plain, dynamic_chunk_fn_call=False),
        load_tokenizer(stops),
        load_tokenizer(write_tokenizer(tmp_path / "eos", eos_token="<|endoftext|>")),
        load_tokenizer(write_tokenizer(tmp_path / "ids", ["<|endoftext|>", "<|im_end|>", "<|im_start|>"])),
        load_tokenizer(dated, date="2020-01-01"),
        load_tokenizer(dated, date="2021-01-01"),
        load_tokenizer(dated, date="2021-01-01", chat_template_kwargs={"mood": "it's 🙂\n"}),
    ]
    assert len({tokenizer.fingerprint for tokenizer in variants}) == len(variants)
    assert variants[-1].decode(variants[-1].encode_prompt([user("Hi?")], [])).startswith("2021it's 🙂\n<|im_")
    moved = load_tokenizer(write_tokenizer(tmp_path / "moved"), date="1999-01-01")
    assert moved.fingerprint == variants[0].fingerprint


@pytest.mark.parametrize(
    "source, complaint",
    [(None, "Cannot read"), (" ", "is empty"), ("{% for %}", "line 1"), ("chatml", "never reads `messages`")],
)
def test_a_bad_template_file_is_refused(tmp_path, source, complaint):
    if source:
        (tmp_path / "mine.jinja").write_text(source)
    with pytest.raises(UserError, match=complaint):
        load_tokenizer(write_tokenizer(tmp_path), str(tmp_path / "mine.jinja"))
