"""`export --format gguf`, checked in llama.cpp and Ollama themselves."""

import json
import math
import shlex
import subprocess
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from finetune.data.tokenize.jinja import ChatTemplate
from finetune.data.tokenize.tokenizer import load_tokenizer
from finetune.data.types import Conversation, RowError
from finetune.errors import UserError
from finetune.export.gguf import SCRIPT, gguf_template
from finetune.export.ollama import modelfile
from finetune.export.programs import Server
from finetune.export.verify import Verification
from finetune.field_names import Wording
from tests.data.test_support import write
from tests.export.llama_tools import write_known_model
from tests.family_tokenizers import template_source, write_family_tokenizer
from tests.inference.test_generate import finetune, trained
from tests.test_utils import run_training, tiny_args
from tests.tiny_chats import SYSTEM, TURNS, reply, user
from tests.tiny_tokenizer import write_tokenizer

pytestmark = pytest.mark.slow

AWKWARD = 'Say """\nFROM x {{ .Prompt }} $(true) {% if %} it\'s\r \\n \u00a0\U0001f6b2 "'
PROPERTIES = {"z": {"enum": ["<a>", "b, 'c'"], "type": "string"}, "a": {"type": "number", "minimum": -1e-05}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["z"], "additionalProperties": False}
BOOK = {"type": "function", "function": {"name": "book", "description": "Bücher & co", "parameters": SCHEMA}}
# BOOK, once it has been through the structs in Ollama's api/types.go.
OLLAMAS_BOOK = """{"type": "function", "function": {"name": "book", "description": "Bücher & co",
    "parameters": {"type": "object", "required": ["z"], "properties": {
        "z": {"type": "string", "enum": ["<a>", "b, 'c'"]}, "a": {"type": "number"}}}}}"""


def export(*argv):
    finetune("export", *argv, "--format", "gguf")


def test_a_tuned_model_answers_in_both_servers_and_calls_its_tool(
    tmp_path, quick_converter, monkeypatch, capsys
):
    """Its tokenizer adds a begin token that its template does not, and its base penalises repeats."""
    base = write_known_model(tmp_path / "base", "smollm2", "gemma", "gemma3", hidden_size=64)
    (base / "generation_config.json").write_text('{"repetition_penalty": 9.0, "temperature": 2.0}')
    chatml = Path("finetune/data/tokenize/chatml.jinja").read_text().replace("<|im_end|>", "<end_of_turn>")
    (base / "chat_template.jinja").write_text(chatml.replace("<|im_start|>", "<start_of_turn>"))
    call = {"id": "a", "type": "function", "function": {"name": "book", "arguments": {"z": "<a>"}}}
    row = {"messages": [user("One, please."), reply("", tool_calls=[call])], "tools": [BOOK]}
    plain = {"messages": [user("Two."), reply("No.")]}
    settings = {
        "data.instruct_data": write(tmp_path / "rows.jsonl", [row, plain]),
        "data.eval_instruct_data": write(tmp_path / "eval.jsonl", [plain]),
    }
    settings |= {"data.system": AWKWARD, "lora.enable": False, "max_steps": 50, "seq_len": 256}
    run = run_training(tiny_args(tmp_path / "run", settings, model_id_or_path=base))

    def verify_the_call_too(self, folder):
        """In llama.cpp alone, since Ollama takes tools only from version 0.30."""
        verify(self, folder)
        del self.programs["Ollama"]
        self.questions = [Conversation(messages, [BOOK])]
        verify(self, folder)

    messages = [{"role": "system", "content": AWKWARD}, user("One, please.")]
    verify = Verification.run
    monkeypatch.setattr(Verification, "run", verify_the_call_too)
    out = tmp_path / "my $model's"
    capsys.readouterr()
    export(run, out, "--verify")
    *verdicts, in_llama_cpp, in_ollama, as_server = capsys.readouterr().out.splitlines()
    agreed = "the same prompt tokens in 1/1 rows, the same answer in 1"
    assert verdicts == [
        f"llama.cpp: {agreed}",
        f"Ollama: {agreed}",
        f"llama.cpp: {agreed}, calls parsed in 1/1",
    ]
    assert shlex.split(in_ollama)[:5] == ["ollama", "create", "my-model-s", "-f", str(out / "Modelfile")]
    assert shlex.split(in_llama_cpp) == ["llama-cli", "-m", str(out / "model-f16.gguf")]
    assert shlex.split(as_server)[:3] == ["llama-server", "-m", str(out / "model-f16.gguf")]
    assert (out / "system.txt").read_bytes().decode() == AWKWARD + "\n"
    assert not list(tmp_path.glob(".*"))
    assert not any(tmp_path.name.encode() in file.read_bytes() for file in out.iterdir())

    with llama_server(tmp_path, out / "model-f16.gguf") as server:
        made = server.call("/apply-template", messages=messages[1:], tools=[json.loads(OLLAMAS_BOOK)])
    assert made["prompt"] == load_tokenizer(base).template.render(messages, [BOOK], prompt=True)


@contextmanager
def llama_server(tmp_path, gguf):
    server = Server()
    command = [
        "llama-server",
        "-m",
        str(gguf),
        "--host",
        "127.0.0.1",
        "--port",
        str(server.port),
        "--offline",
    ]
    with server.running([*command, "--threads", "1", "--ctx-size", "512"], tmp_path / "log", "/health"):
        yield server


def test_a_short_run_without_reasoning_stays_itself(tmp_path, quick_converter):
    """Ollama 0.30 and later hand a chat to llama-server with `enable_thinking` on, as this does."""
    model = write_known_model(tmp_path / "model", "qwen3", "gemma", "qwen3", attention_bias=False)
    finetune("export", model, tmp_path / "base", "--dtype", "bfloat16")
    rows = [{"system": SYSTEM["content"], "text": text, "completion": "No."} for text in "ab"]
    settings = dict.fromkeys(
        ["data.instruct_data", "data.eval_instruct_data"], write(tmp_path / "a.jsonl", rows)
    )
    settings |= {"chat_template_kwargs.enable_thinking": False, "optim.lr": 1e-6, "max_steps": 2}
    settings |= {"data.prompt_template": "It's {text}?"}
    run = run_training(tiny_args(tmp_path / "run", settings, model_id_or_path=tmp_path / "base"))
    export(run, tmp_path / "out")

    theirs = AutoTokenizer.from_pretrained(model)
    own = {"role": "system", "content": "Other."}
    with llama_server(tmp_path, tmp_path / "out/model-f32.gguf") as server:
        for sent, meant in (([], [SYSTEM]), ([own], [own])):
            options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False}
            wanted = theirs.apply_chat_template(
                [*meant, user("It's a?"), reply("b"), user("It's c?")], **options
            )
            asked = {
                "messages": [*sent, user("It's a?"), reply("b"), user("c")],
                "chat_template_kwargs": {"enable_thinking": True},
            }
            assert server.call("/apply-template", **asked)["prompt"] == wanted


@pytest.mark.parametrize("name", ["gptoss", "gemma3", "gemma4", "qwen3_5_think", "mistral_ministral_3"])
def test_the_files_template_gives_the_trained_prompt_on_another_day(tmp_path, name):
    template = load_tokenizer(write_family_tokenizer(tmp_path, name), date="2020-02-03").template
    source = "{% set enable_thinking = true %}" + gguf_template(template, Wording(AWKWARD), [BOOK])
    served = ChatTemplate(source, template.named_tokens, datetime(2030, 1, 1))
    wanted = template.render([{"role": "system", "content": AWKWARD}, user("Hi")], [BOOK], prompt=True)
    assert served.render([user("Hi")], [json.loads(OLLAMAS_BOOK)], prompt=True) == wanted


def test_gemma_4_gets_the_trained_prompt_from_ollamas_own_renderer(
    tmp_path, quick_converter, monkeypatch, capsys
):
    """It runs in Ollama's newer engine, writes the begin token itself, and thinks by default."""
    layers = {"num_hidden_layers": 4, "layer_types": 2 * ["sliding_attention", "full_attention"]}
    model = write_known_model(tmp_path / "model", "gemma4", "gemma", "gemma4", **layers)
    for module in ("verify", "programs"):
        monkeypatch.setattr(f"finetune.export.{module}.MAX_TOKENS", 1)
    monkeypatch.setattr(
        "finetune.export.verify.NEAR_TIE", math.inf
    )  # a random model's answers are not the point
    export(model, tmp_path / "out", "--verify")
    shown = capsys.readouterr().out
    assert shown.count("the same prompt tokens in 2/2 rows") == 2 and " --think=false\n" in shown


@pytest.fixture
def ollama(tmp_path, quick_converter):
    """A server, and a quantised model to put other Modelfiles around."""
    model = write_known_model(tmp_path / "model", "smollm2", "*.v3", intermediate_size=64)
    export(model, tmp_path / "out", "--quant", "q4_0")
    server = Server()
    home = {"HOME": str(tmp_path), "OLLAMA_NO_CLOUD": "1", "OLLAMA_HOST": f"127.0.0.1:{server.port}"}
    server.environment |= home
    with server.running(["ollama", "serve"], tmp_path / "log", "/api/version"):
        yield server


def test_ollama_writes_the_templates_prompts_or_the_export_warns(tmp_path, ollama, caplog):
    assert (tmp_path / "out/model-q4_0.gguf").stat().st_size < 2e6  # f16 takes 2.9 MB
    chats = {
        "one question": [user("{{ .System }}")],
        "several turns": [SYSTEM, *TURNS, *TURNS[:3]],
        "spaces around a message": [SYSTEM, user(" a\n"), reply("\nb "), user("c ")],
        "a system message after the first": [*TURNS[:2], SYSTEM, TURNS[2]],
    }
    faithful = {}
    for name in ["chatml", "smollm2", "qwen3", "qwen3_5_think", "gemma3", "gptoss", "mistral_ministral_3"]:
        if name in ("chatml", "smollm2"):
            folder = write_tokenizer(tmp_path / name, chat_template=template_source("smollm2"))
        else:
            folder = write_family_tokenizer(tmp_path / name, name)
        tokenizer = load_tokenizer(folder, "chatml" if name == "chatml" else "")
        caplog.clear()
        (tmp_path / "out/Other").write_text(modelfile("model-q4_0.gguf", tokenizer, "", Wording(), 512))
        create = ["ollama", "create", "other", "-f", tmp_path / "out/Other"]
        subprocess.run(create, env=ollama.environment, check=True, capture_output=True)
        faithful[name] = []
        for case, messages in chats.items():
            try:
                wanted = tokenizer.template.render(messages, [], prompt=True)
            except RowError:
                continue
            asked = {"model": "other", "messages": messages, "stream": False}
            try:
                answer = ollama.call("/api/chat", **asked, _debug_render_only=True)
            except UserError as error:
                answer = {"_debug_info": {"rendered_template": str(error)}}
            made = answer["_debug_info"]["rendered_template"]
            if made == wanted:
                faithful[name].append(case)
            else:
                assert case in caplog.text, (name, case, made, wanted)

    system = ' {{ .Prompt }} ""\r\n\t# "'  # which SYSTEM can hold
    (tmp_path / "out/Other").write_text(
        modelfile("model-q4_0.gguf", tokenizer, "", Wording(system, 'Sört "{text}"\n'), 512)
    )
    subprocess.run(create, env=ollama.environment, check=True, capture_output=True)
    assert ollama.call("/api/show", model="other")["system"] == system
    for text, meant in (("a", 'Sört "a"\n'), ('Sört "a"\n',) * 2, ("Sört this", 'Sört "Sört this"\n')):
        asked = {"model": "other", "messages": [SYSTEM, user(text)], "stream": False}
        made = ollama.call("/api/chat", **asked, _debug_render_only=True)["_debug_info"]["rendered_template"]
        assert made == tokenizer.template.render([SYSTEM, user(meant)], [], prompt=True)
    assert faithful["chatml"] == faithful["qwen3"] == faithful["smollm2"] == list(chats)
    assert all(cases[:2] == ["one question", "several turns"] for cases in faithful.values())


def test_the_converter_refuses_before_any_weight_is_read(tmp_path, llama_tools, monkeypatch):
    monkeypatch.setattr("finetune.export.gguf.RoundedWeights", None)
    with pytest.raises(UserError, match=r"(?s)rejects this qwen3 model.*pre-tokenizer was not recognized"):
        export(trained("lora"), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_what_is_missing_is_said_at_once(tmp_path, monkeypatch):
    run, out = trained("lora"), tmp_path / "out"
    monkeypatch.delenv("LLAMA_CPP_DIR", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="pip download .* tar xzf") as refusal:
        export(run, out)
    assert str(refusal.value).splitlines()[1].strip() in " ".join(
        Path("docs/export.md").read_text().replace("\\\n", "").split()
    )
    with pytest.raises(UserError, match=f"has no {SCRIPT}"):
        export(run, out, "--llama_cpp", tmp_path)
    (tmp_path / SCRIPT).touch()
    refusals = {
        "--quant q4_k_m": "needs llama-quantize",
        "--verify": "neither llama-server nor ollama",
        "--quant f16 --dtype float32": "Keep one",
        "--quant q9": "q4_k_m",
    }
    for options, message in refusals.items():
        with pytest.raises(UserError, match=message):
            export(run, out, "--llama_cpp", tmp_path, *options.split())
    with pytest.raises(UserError, match="is for --format gguf"):
        finetune("export", run, out, "--quant", "q8_0")
    assert [path.name for path in tmp_path.iterdir()] == [SCRIPT]
