"""No text of a row is lost unseen, no header is trained, and no template runs without end."""

import pytest
from transformers import AutoTokenizer

from finetune.data import workers
from finetune.data.encoder import Encoder
from finetune.data.read.records import ReadOptions, Record
from finetune.data.tokenize import sandbox
from finetune.data.tokenize.checks import EARLIER_REASONING, TOOL_DETAILS
from finetune.data.tokenize.mistral import EARLIER_CALLS
from finetune.data.tokenize.reasoning import MOVED, TAGS_IN_ANSWER
from finetune.data.tokenize.tokenizer import load_tokenizer
from finetune.data.types import RowError
from finetune.errors import UserError
from tests.data.test_tokenize_mistral import load
from tests.data.test_tokenize_templates import assert_served, encode, real_folder, replies_of
from tests.tiny_chats import CHATS, RAIN, SYSTEM, TOOLS, TURNS, calls, reply, result, trained_turns, user
from tests.tiny_tokenizer import SPECIAL_TOKENS, TEMPLATE, write_tokenizer

INLINE = reply("<think>\nRecall.\n</think>\n\nParis.")
APART = reply("Paris.", reasoning_content="Recall.")
AWKWARD = ' Say "é" \\n <b>&amp; it\'s\r\n\n\tdone\x07 '


def own(folder, template, special=SPECIAL_TOKENS):
    return load_tokenizer(write_tokenizer(folder, special, chat_template=template))


def writing(content):
    return TEMPLATE.replace("m.content", content)


def trained(tokenizer, *messages, tools=(), notes=None):
    return replies_of(tokenizer, encode(tokenizer, list(messages), tools, notes))


def test_text_that_qwen3_cuts_at_its_tags_is_refused_in_any_row(tmp_path):
    tokenizer = load_tokenizer(real_folder(tmp_path, "qwen3"))
    for text, lost in [
        ("<think>Hm.</think>Type </think> last.", "Type"),
        ("Wait. <think>Hm.</think>Here.", "Wait."),
    ]:
        for weight in (1, 0):
            encode(tokenizer, [user("Type?"), INLINE | {"weight": weight}, *TURNS])  # the same shape passes
            with pytest.raises(RowError, match="drops a part of a message. Use `<think>`") as error:
                encode(tokenizer, [user("How?"), reply(text, weight), *TURNS])
            assert error.value.detail == f"message 2: {lost!r}"


def test_a_cut_is_found_in_every_role_even_if_the_end_survives(tmp_path):
    tokenizer = own(tmp_path, writing("m.content.split('##')[-1]"))
    messages = [SYSTEM, *TURNS]
    assert len(trained(tokenizer, *messages)) == 2
    for index, message in enumerate(messages):
        cut = [*messages[:index], message | {"content": "Title ## Body"}, *messages[index + 1 :]]
        with pytest.raises(RowError, match=f"message {index + 1}: 'Title"):
            encode(tokenizer, cut)


def test_a_reply_must_be_whole_in_its_own_trained_text(tmp_path):
    tokenizer = own(tmp_path, writing("m.content if m.role == 'user' else m.content.replace('very ', '')"))
    with pytest.raises(RowError, match="message 2"):
        encode(tokenizer, [user("Say: very cold"), reply("very cold")])


def test_a_cut_argument_is_refused_and_a_cut_tool_is_counted(tmp_path):
    arguments = "m.content ~ (m.tool_calls or '') | string | replace('Brest', '')"
    tokenizer = own(tmp_path, "{{ tools | map(attribute='function.name') | join }}" + writing(arguments))
    notes = set()
    encode(tokenizer, RAIN, TOOLS, notes)
    assert notes == {TOOL_DETAILS}
    with pytest.raises(RowError, match="Brest"):
        encode(tokenizer, *CHATS["parallel"])


@pytest.mark.parametrize(
    "content",
    [
        "m.content | trim",
        "m.content | tojson",
        "m.content | tojson(ensure_ascii=true)",
        "m.content | e",
        "[m.content]",
        "m.content | replace('\\r\\n', '\\n') | indent",
    ],
)
def test_trimming_and_escaping_lose_nothing(tmp_path, content):
    tokenizer = own(tmp_path, writing(content))
    assert "done" in trained(tokenizer, user(AWKWARD), reply(AWKWARD))[0]


def test_reasoning_that_no_sample_has_is_counted(tmp_path):
    cuts = load_tokenizer(real_folder(tmp_path, "qwen3"))
    keeps = load_tokenizer(write_tokenizer(tmp_path), "chatml")
    for first in (INLINE, APART, reply("Recall.</think>Paris.")):
        for tokenizer, weight, counted in [(cuts, 0, True), (cuts, 1, False), (keeps, 0, False)]:
            notes = set()
            encode(tokenizer, [user("Capital?"), first | {"weight": weight}, *TURNS[2:]], [], notes)
            assert (EARLIER_REASONING in notes) == counted


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "deepseek_r1_distill_v2"])
def test_r1_distill_trains_reasoning_as_trls_training_template_does(tmp_path, name):
    tokenizer = load_tokenizer(real_folder(tmp_path / "model", name))
    oracle = AutoTokenizer.from_pretrained(real_folder(tmp_path / "oracle", name + "_training"))
    question = user("Capital?")
    wanted = oracle.apply_chat_template([question, INLINE], return_assistant_tokens_mask=True)
    for answer in (INLINE, APART, INLINE | {"reasoning_content": "Recall."}):
        (sample,) = encode(tokenizer, [question, answer])
        assert sample.tokens.tolist() == wanted["input_ids"]
        assert sample.trained.tolist() == list(map(bool, wanted["assistant_masks"]))
    assert_served(tokenizer, AutoTokenizer.from_pretrained(tmp_path / "model"), *CHATS["reasoning"])


@pytest.mark.parametrize("special", [SPECIAL_TOKENS, [*SPECIAL_TOKENS, "<think>", "</think>"]])
def test_reasoning_fills_the_empty_thought_that_a_template_gives_every_reply(tmp_path, special):
    tokenizer = own(tmp_path, writing("'<think></think>' * (m.role == 'assistant') + m.content"), special)
    for answer in (INLINE, APART, reply("Recall.\n</think>\n\nParis.")):
        assert trained(tokenizer, user("Capital?"), answer) == ["<think>Recall.</think>Paris.<|im_end|>"]


def test_tags_that_a_template_only_mentions_are_no_thought_of_its_own(tmp_path):
    tokenizer = own(tmp_path, "Reason in <think> and </think>." + TEMPLATE)
    assert trained(tokenizer, user("Capital?"), INLINE) == [INLINE["content"] + "<|im_end|>"]


def test_a_second_thought_is_never_trained_unseen(tmp_path):
    folder = real_folder(tmp_path, "qwen3_8")
    notes = set()
    trained(load_tokenizer(folder), user("Capital?"), reply("Wait. " + INLINE["content"]), notes=notes)
    assert notes == {TAGS_IN_ANSWER}

    notes = set()
    in_both = INLINE | {"reasoning_content": "Recall."}
    (answer,) = trained(
        load_tokenizer(real_folder(tmp_path, "qwen3")), user("Capital?"), in_both, notes=notes
    )
    assert answer == INLINE["content"] + "<|im_end|>" and notes == {MOVED}

    folder = real_folder(tmp_path, "deepseekv4_1_flash")
    with pytest.raises(RowError, match="Switch reasoning on"):
        trained(load_tokenizer(folder, chat_template_kwargs={"enable_thinking": False}), user("Hi?"), INLINE)


RESULT = "(m.content or m.tool_calls[0].function) ~ ('\\n' if m.role == 'tool' and not loop.last else '')"
CLOSING = "<|im_start|>system\nChoose a tool.<|im_end|>{% if add_generation_prompt %}"


@pytest.mark.parametrize(
    "template",
    [
        TEMPLATE.replace("{{ m.role }}", "{{ ' ' * (m.role == 'assistant') + m.role }}"),
        TEMPLATE.replace("{% if add_generation_prompt %}", "{% if add_generation_prompt %}{{ '\\n  ' }}"),
        TEMPLATE.replace("{% if add_generation_prompt %}", CLOSING),
    ],
)
def test_a_header_that_differs_from_the_prompts_is_not_trained(tmp_path, template):
    tokenizer = own(tmp_path, template)
    samples = assert_served(tokenizer, AutoTokenizer.from_pretrained(tmp_path), TURNS, [])
    assert replies_of(tokenizer, samples) == ["Paris.<|im_end|>", "The Seine.<|im_end|>"]


def test_headers_that_end_differently_are_refused(tmp_path):
    with pytest.raises(RowError, match="one header in its prompt and another"):
        encode(own(tmp_path, TEMPLATE.replace("<|im_start|>assistant", "<|im_start|>bot")), TURNS)


def test_a_result_that_changes_once_it_is_answered_is_not_taken_for_the_reply(tmp_path):
    """Like Hermes's template, this one also fails without tools."""
    tokenizer = own(tmp_path, "{% for tool in tools %}{{ tool }}{% endfor %}" + writing(RESULT))
    samples = assert_served(tokenizer, AutoTokenizer.from_pretrained(tmp_path), RAIN, TOOLS)
    assert replies_of(tokenizer, samples)[1] == "Take a coat.<|im_end|>"
    assert not tokenizer.notices


def test_a_closing_instruction_is_not_trained_after_a_call_that_has_no_stop_token(tmp_path):
    ending = "{{ m.tool_calls[0].function if m.tool_calls else '<|im_end|>' }}"
    template = TEMPLATE.replace("<|im_end|>", ending).replace("{% if add_generation_prompt %}", CLOSING)
    (answer,) = trained(own(tmp_path, template), *RAIN[:2])
    assert answer == f"{RAIN[1]['tool_calls'][0]['function']}<|im_end|>"


@pytest.mark.parametrize("thinks, start", [(False, ""), (True, "<channel|>")])
def test_diffusion_gemma_trains_no_header_after_a_result(tmp_path, thinks, start):
    folder = real_folder(tmp_path, "diffusion_gemma")
    tokenizer = load_tokenizer(folder, chat_template_kwargs={"enable_thinking": thinks})
    assert trained(tokenizer, *RAIN, tools=TOOLS)[1] == start + "Take a coat.<turn|>"


def test_what_mistrals_early_formats_lose_is_counted_or_refused(tmp_path):
    tokenizer = load(tmp_path, "*.v2")
    for weight in (0, 1):
        notes = set()
        samples = encode(tokenizer, [*RAIN[:3], RAIN[3] | {"weight": weight}, *TURNS], TOOLS, notes)
        is_seen = any("wet outside" in tokenizer.decode(before) for before, _ in trained_turns(samples))
        assert is_seen == bool(weight) == (EARLIER_CALLS not in notes)
    with pytest.raises(RowError, match="repeats a JSON key"):
        encode(tokenizer, [*RAIN[:2], result("a", '{"sky": "wet", "sky": "dry"}'), RAIN[3]], TOOLS)
    with pytest.raises(RowError, match="text beside `tool_calls`"):
        encode(tokenizer, [RAIN[0], reply("Wait.", 0), calls("a", weight=0), *RAIN[2:]], TOOLS)


def repeating(step, start="'ab'"):
    loop = "{% for i in range(200) %}{% set ns.x = " + step + " %}{% endfor %}"
    return "{% set ns = namespace(x=" + start + ") %}" + loop


LOOPS = "{% for i in range(99999) %}{% for j in range(99999) BODY{% endfor %}{% endfor %}"
RUNAWAYS = [
    (LOOPS.replace("BODY", "%}"), "seconds"),
    (LOOPS.replace("BODY", "if false %}"), "seconds"),
    (LOOPS.replace("BODY", "%}" + "text" * 100), "seconds|characters"),
    ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}", "seconds"),
    ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "calls"),
    ("{% for i in [1] recursive %}{{ loop([1]) }}{% endfor %}", "calls"),
    (repeating("ns.x + ns.x"), "characters"),
    (repeating("ns.x ~ ns.x"), "characters"),
    (repeating("ns.x + ns.x", "[1]"), "bytes"),
    (repeating("[ns.x, ns.x]") + "{{ ns.x }}", "seconds|characters"),
    (repeating("ns.x | replace('a', ns.x)", "'aa'"), "characters"),
    (repeating("ns.x.join(ns.x)"), "characters"),
    (repeating("ns.x * ns.x", "3"), "digits"),
    ("{% set x = 'ab' %}" + "{% set x %}{{ x }}{{ x }}{% endset %}" * 60, "characters"),
    ("{{ 9 ** (9 ** 99) }}", "digits"),
    ("{% set x = 'a' * 10 ** 12 %}", "characters"),
    ("{% set x = 10 ** 12 * [0] %}", "characters"),
    ("{{ 'a' | center(999999999999) }}", "characters"),
    ("{{ 'a'.ljust(999999999999) }}", "characters"),
    ("{{ '%999999999999s' % 'a' }}", "characters"),
    ("{{ '{:>999999999999}'.format('a') }}", "characters"),
    ("{{ messages | tojson(indent=999999999999) }}", "characters"),
]


def test_a_template_that_loops_or_grows_is_stopped_as_it_loads(tmp_path, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0)
    monkeypatch.setattr(sandbox, "MAX_LENGTH", 1_000_000)
    monkeypatch.setattr(sandbox, "MAX_BYTES", 20_000_000)
    for source, limit in RUNAWAYS:
        with pytest.raises(UserError, match=rf"The chat template .* the limit of [\d,]+ ({limit})"):
            own(tmp_path, source + TEMPLATE)


def test_a_row_that_sets_a_template_off_stops_the_workers_too(tmp_path, monkeypatch):
    tokenizer = own(tmp_path, "{{ 'a' * 10 ** 12 if messages[0].content == 'Grow' }}" + TEMPLATE)
    chunks = [[(0, Record(1, {"messages": [user(text), reply("Yes.")]}, 1))] for text in ("Hi", "Grow")]
    monkeypatch.setattr(workers, "_count_cores", lambda: 2)
    with pytest.raises(UserError, match="100,000,000 characters, on a conversation that ends with 'Grow'"):
        list(workers.parallel_map(Encoder(tokenizer, ReadOptions(), [], tmp_path), chunks))


def test_the_limits_leave_jinja_as_it_is_in_transformers(tmp_path):
    source = (
        "{% macro box() %}[{{ caller() }}]{% endmacro %}{% call box() %}{{ 2 ** 5 * 3 % 7 }}{% endcall %}"
        "{% filter upper | center(9) %}ab{% endfilter %}{% set x | trim %} c {% endset %}"
        "{% set a, b = x, x %}"
        "{{ '-'.join([a, b] | map('upper')) ~ '%03d' % 4 ~ '{:>3}'.format(a) ~ [a, b] | join('+') }}"
        "{% for m in messages if m.role %}{{ loop.length }}{{ m.absent }}{{ m.keys() | list }}{% endfor %}"
    )
    tokenizer = own(tmp_path, source + TEMPLATE)
    wanted = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        TURNS[:1], add_generation_prompt=True
    )
    assert tokenizer.encode_prompt(TURNS[:1]) == wanted["input_ids"]
