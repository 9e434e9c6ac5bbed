"""The real templates of Qwen3.5, Gemma, gpt-oss, Phi-4 and Mistral, with each family's own tokens."""

import json
from itertools import product
from unittest.mock import patch

import pytest
from transformers import AutoTokenizer

from finetune.data.tokenize.mistral import TAGS_AS_TEXT
from finetune.data.tokenize.reasoning import MOVED
from finetune.data.tokenize.template import NO_THOUGHT
from finetune.data.tokenize.tokenizer import TOKENIZER_FILES, load_tokenizer
from finetune.data.types import RowError
from finetune.errors import UserError
from tests.data.test_tokenize_mistral import load, with_valid_ids
from tests.data.test_tokenize_templates import assert_served, encode, replies_of
from tests.family_tokenizers import write_family_model, write_family_tokenizer
from tests.run.test_resume import stop_at
from tests.test_utils import assert_same_run, run_training, tiny_args
from tests.tiny_chats import CHATS, RAIN, SEA, SYSTEM, TOOLS, calls, reply, result, user
from tests.tiny_tokenizer import TEMPLATE, write_tokenizer

THOUGHT = {"reasoning_content": "Recall."}
PLAIN = {"single", "turns", "system", "padded", "weights"}
CALLS = {"tools", "chain", "remark"}
PARALLEL = {"parallel", "beside"}
REASONING = {"reasoning", "reasoned_tools"}
KINDS = {kind: CHATS[kind] for kind in PLAIN | PARALLEL | {"tools", "reasoning"}} | {
    "chain": ([*RAIN[:3], calls("b"), result("b", "dry outside"), reply("Mixed.")], TOOLS),
    "remark": ([RAIN[0], calls("a", text="Let me look"), *RAIN[2:]], TOOLS),
    "reasoned_tools": ([m | THOUGHT if "weight" in m else m for m in [*RAIN, *SEA]], TOOLS),
}
THINKS = {"enable_thinking": True}
GEMMA_CALL = '<|tool_call>call:weather{city:<|"|>Zürich<|"|>}<tool_call|><|tool_response>'
HARMONY_CALL = ' to=functions.weather<|channel|>commentary json<|message|>{"city": "Zürich"}<|call|>'


def family(folder, name, **kwargs):
    return load_tokenizer(write_family_tokenizer(folder, name), chat_template_kwargs=kwargs)


@pytest.mark.parametrize(
    "name, kwargs, refused",
    [
        ("qwen3_5_think", {}, set()),
        ("qwen3_5_nothink", {}, REASONING),
        ("qwen3_6", {"preserve_thinking": True}, set()),
        ("qwen3_8", {"reasoning_effort": "low"}, set()),
        ("gemma3", {}, CALLS | PARALLEL | REASONING),
        ("gemma4_v5", THINKS, set()),
        ("gemma4_v10", {}, REASONING),
        ("gemma4_v10", THINKS, set()),
        ("gptoss", {"reasoning_effort": "high"}, PARALLEL),
        ("phi4", {}, CALLS | PARALLEL | REASONING),
        ("mistral_small_3_2", {}, REASONING),
        ("mistral_ministral_3", {}, set()),
    ],
)
def test_each_chat_is_trained_as_it_is_served_or_is_refused(tmp_path, name, kwargs, refused):
    tokenizer = family(tmp_path, name, **kwargs)
    oracle = AutoTokenizer.from_pretrained(tmp_path)
    for kind, (messages, tools) in KINDS.items():
        messages = [
            ours | renumbered for ours, renumbered in zip(messages, with_valid_ids(messages), strict=True)
        ]
        if kind in refused:
            with pytest.raises(RowError, match="`chat_template"):
                encode(tokenizer, messages, tools)
        else:
            assert_served(tokenizer, oracle, messages, tools, **kwargs)


@pytest.mark.parametrize("lists_stops", [True, False])
@pytest.mark.parametrize(
    "name, wanted",
    [
        ("gemma4_v10", [GEMMA_CALL, "Take a coat.<turn|>"]),
        ("gptoss", [HARMONY_CALL, "<|channel|>final<|message|>Take a coat.<|return|>"]),
    ],
)
def test_a_call_ends_with_its_own_stop_token_which_the_checkpoint_lists(tmp_path, name, wanted, lists_stops):
    tokenizer = load_tokenizer(write_family_tokenizer(tmp_path, name, lists_stops))
    samples = encode(tokenizer, RAIN, TOOLS)
    assert replies_of(tokenizer, samples) == wanted
    tokenizer.save(tmp_path / "saved")
    listed = json.loads((tmp_path / "saved/generation_config.json").read_text())["eos_token_id"]
    assert sum(token in listed for sample in samples for token in sample.tokens[sample.trained]) == 2


def test_gemma_closes_the_thought_that_a_tool_result_opens(tmp_path):
    tokenizer = family(tmp_path, "gemma4_v10", **THINKS)
    for remark, (fields, thought) in product(["", "Let me look"], [({}, ""), (THOUGHT, "Recall.\n")]):
        messages = [RAIN[0], calls("a", text=remark, weight=0), RAIN[2], RAIN[3] | fields]
        (answer,) = replies_of(tokenizer, encode(tokenizer, messages, TOOLS))
        assert answer == thought + "<channel|>Take a coat.<turn|>"


def test_text_that_gemma_writes_after_the_results_is_not_trained_again(tmp_path):
    tokenizer = family(tmp_path, "gemma4_v5")
    assert replies_of(tokenizer, encode(tokenizer, *KINDS["remark"]))[1] == "Take a coat.<turn|>"


@pytest.mark.parametrize(
    "name, wanted",
    [
        ("qwen3_8", "Recall.\n</think>\n\nParis.<|im_end|>"),
        ("gemma4_v5", "<|channel>thought\nRecall.\n<channel|>Paris.<turn|>"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Recall.<|end|>"
            "<|start|>assistant<|channel|>final<|message|>Paris.<|return|>",
        ),
    ],
)
def test_reasoning_in_think_tags_goes_where_the_template_wants_it(tmp_path, name, wanted):
    tokenizer = family(tmp_path, name)
    notes = set()
    assert replies_of(tokenizer, encode(tokenizer, CHATS["inline"][0][:2], [], notes)) == [wanted]
    assert MOVED in notes
    mentions = reply("Close it with </think>.")
    assert mentions["content"] in replies_of(tokenizer, encode(tokenizer, [user("How?"), mentions]))[0]


def test_think_tags_stay_where_the_format_reads_them_or_has_no_other_place(tmp_path):
    messages = CHATS["inline"][0][:2]
    for tokenizer, wanted_notes in [
        (family(tmp_path / "qwen", "qwen3_5_think"), set()),
        (family(tmp_path / "gemma", "gemma3"), set()),
        (load_tokenizer(write_tokenizer(tmp_path / "base"), "chatml"), set()),
        (load(tmp_path / "mistral", "v13"), {TAGS_AS_TEXT}),
    ]:
        notes = set()
        (answer,) = replies_of(tokenizer, encode(tokenizer, messages, [], notes))
        assert "Recall.\n</think>\n\nParis." in answer and notes == wanted_notes


@pytest.mark.parametrize(
    "name, switch",
    [("gemma4_v5", {"enable_thinking": True}), ("mistral_medium_3_5", {"reasoning_effort": "high"})],
)
def test_reasoning_after_a_prompt_that_asks_for_none_is_counted_with_its_fix(tmp_path, name, switch):
    ((key, value),) = switch.items()
    fix = f"`chat_template_kwargs: {{{key}: {json.dumps(value)}}}`"
    off, on = family(tmp_path, name), family(tmp_path, name, **switch)
    for tokenizer, fields, is_counted in ((off, THOUGHT, True), (off, {}, False), (on, THOUGHT, False)):
        notes = set()
        encode(tokenizer, [user("Hi"), reply("Hello", **fields)], notes=notes)
        assert any(fix in note for note in notes) == is_counted


def test_only_a_reply_without_reasoning_is_said_to_close_its_thought(tmp_path):
    tokenizer = family(tmp_path, "qwen3_8")
    for fields, wanted in ((THOUGHT, set()), ({}, {NO_THOUGHT})):
        notes = set()
        encode(tokenizer, [user("Hi"), reply("Hello", **fields)], notes=notes)
        assert notes == wanted


def test_gpt_oss_refuses_parallel_calls_with_the_fix(tmp_path):
    with pytest.raises(RowError, match="all but the first .* Give each call a reply of its own"):
        encode(family(tmp_path, "gptoss"), *CHATS["parallel"])


def test_a_prompt_that_loses_a_field_is_warned_of_once(tmp_path, caplog):
    gemma = family(tmp_path / "gemma", "gemma3")
    gpt_oss = family(tmp_path / "gpt_oss", "gptoss")
    for _ in range(2):
        gemma.encode_prompt([SYSTEM, user("Rain?")], TOOLS)
        gpt_oss.encode_prompt(KINDS["reasoned_tools"][0][:-1], TOOLS)  # dropping old reasoning is deliberate
        gpt_oss.encode_prompt(CHATS["parallel"][0][:-1], TOOLS)
    first, second = caplog.messages
    assert "drops `tools`" in first and "drops all but the first" in second


def test_phi_4_mini_gets_tools_and_calls_as_the_text_that_its_template_takes(tmp_path):
    tokenizer = family(tmp_path / "model", "phi4_mini")
    original = AutoTokenizer.from_pretrained(tmp_path / "model")
    for kind in PLAIN:
        assert_served(tokenizer, original, *CHATS[kind])

    system = {"role": "system", "content": "", "tools": json.dumps([tool["function"] for tool in TOOLS])}
    call = reply('<|tool_call|>[{"name": "weather", "arguments": {"city": "Zürich"}}]<|/tool_call|>')
    (sample,) = encode(tokenizer, RAIN, TOOLS)
    by_hand = original.apply_chat_template([system, RAIN[0], call, *RAIN[2:]])["input_ids"]
    assert sample.tokens.tolist() == by_hand[:-1]  # all but the template's last `eos_token`

    tokenizer.save(tmp_path / "saved")
    served = AutoTokenizer.from_pretrained(tmp_path / "saved")
    for kind in CALLS | PARALLEL:
        assert_served(load_tokenizer(tmp_path / "saved"), served, *KINDS[kind])


def test_a_processors_template_serves_where_the_tokenizer_has_none(tmp_path):
    assert "chat_template.json" in TOKENIZER_FILES
    for own, start in [(None, "Processor."), (TEMPLATE, "<|im_start|>")]:
        write_tokenizer(tmp_path, chat_template=own)
        (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "Processor." + TEMPLATE}))
        tokenizer = load_tokenizer(tmp_path)
        assert tokenizer.decode(tokenizer.encode_prompt([user("Hi?")])).startswith(start)
    write_tokenizer(tmp_path, chat_template=None)
    (tmp_path / "chat_template.json").write_text('{"chat_template": 1}')
    with pytest.raises(UserError, match="chat_template.json is not a text"):
        load_tokenizer(tmp_path)


def test_a_gpt_oss_run_resumes_on_another_day_from_the_same_cached_tokens(tmp_path):
    model = write_family_model(tmp_path / "model", "gptoss")

    def args(name):
        return tiny_args(tmp_path / name, model_id_or_path=model, seq_len=384, cache_dir=tmp_path / "cache")

    def entries():
        return {entry.name for entry in (tmp_path / "cache/tokens").iterdir() if entry.is_dir()}

    with patch("finetune.run.start.date") as calendar:
        calendar.today().isoformat.return_value = "2030-01-01"
        whole = run_training(args("whole"))
        stop_at(1, args("resumed"))
        first_day = entries()
        calendar.today().isoformat.return_value = "2030-01-02"
        assert_same_run(run_training(args("resumed")), whole, tolerance=0)
        assert entries() == first_day
        stop_at(1, args("new"))
        assert entries() > first_day  # a new run has the new date, and so other tokens
