"""The installed package, used from outside the checkout."""

import inspect
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib import import_module
from typing import Literal, get_args, get_origin

import pytest

from finetune.__main__ import COMMANDS, main
from finetune.args import TrainArgs
from finetune.commands.cli import parse, run_command
from finetune.config import setting_types
from finetune.data.args import DataArgs
from finetune.inference.prompts import PromptEncoder, read_tools
from tests.test_utils import MODEL_PATH, REPO, TINY_CONFIG, last_checkpoint, read_metrics
from train import train

USERS_SCRIPT = """
import sys
import finetune
import model
from finetune.__main__ import main
from finetune.data import cache, workers

print("the script starts")  # it has no __main__ guard, so a worker that ran it would print this again
main()
workers._count_cores = lambda: 2
cache.INLINE_TASKS = 0
rows = [{{"prompt": f"Is {{number}} in the script?", "completion": "yes"}} for number in range(20)]
tuned = finetune.fit(rows, model={model!r}, max_steps=1, seq_len=64)
assert len(tuned.generate("Is 1?", max_tokens=1)) == 1 and model.OWNER == "user"
assert "/site/" in sys.modules["finetune.model.transformer"].__file__
assert not {{"transformers", "peft", "diffusers", "pandas", "datasets"}} & set(sys.modules)
"""


@pytest.mark.slow
def test_the_wheel_trains_beside_a_user_s_own_files_and_without_the_oracles(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("finetune", "model"):
        shutil.copytree(REPO / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("train.py", "pyproject.toml", "README.md"):
        shutil.copy(REPO / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    zipfile.ZipFile(next(source.glob("dist/*.whl"))).extractall(site)

    (tmp_path / "train.py").write_text(USERS_SCRIPT.format(model=MODEL_PATH))
    (tmp_path / "model.py").write_text("OWNER = 'user'")
    arguments = ["train", TINY_CONFIG, "--run_dir", "run", "--chat_template", "chatml", "--optim.lr=3e-4"]
    environment = os.environ | {"PYTHONPATH": str(site)}
    command = [sys.executable, "train.py", *arguments]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (done.stdout + done.stderr).count("the script starts") == 1
    assert read_metrics(tmp_path / "run", "lr")[0] == 3e-4
    assert "tool_call" in (last_checkpoint(tmp_path / "run") / "peft/chat_template.jinja").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--optim.lrr", "1"], "Did you mean `optim.lr`"),
        (["stray"], "too many positional arguments"),
        (["--model_id_or_path", "./absent"], "neither a folder nor a Hub id"),
    ],
)
def test_a_mistake_is_a_message_and_trains_nothing(tmp_path, capsys, words, message):
    with pytest.raises(SystemExit) as stop:
        run_command(train, "train", [str(TINY_CONFIG), "--run_dir", str(tmp_path), *words])
    assert stop.value.code and message in f"{stop.value.code}{capsys.readouterr().err}"
    assert not (tmp_path / "args.yaml").exists()


def help_of(name, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["finetune", name, "--help"])
    main()
    return capsys.readouterr().out


def test_the_help_lists_every_setting_with_a_default_that_can_be_typed(monkeypatch, capsys):
    text = help_of("train", monkeypatch, capsys)
    assert "Usage: finetune train CONFIG" in text
    assert re.findall(r"^  --([\w.]+)", text, re.MULTILINE) == list(setting_types(TrainArgs))
    defaults = dict(re.findall(r"^  --([\w.]+) .*\(default: (.*)\)$", text, re.MULTILINE))
    assert len(defaults) > 40 and TrainArgs.load(None, defaults) == TrainArgs()


@pytest.mark.parametrize("name", COMMANDS)
def test_the_help_has_a_command_s_real_options_and_an_example_that_it_takes(monkeypatch, capsys, name):
    text = help_of(name, monkeypatch, capsys)
    signature = inspect.signature(
        train if name == "train" else getattr(import_module(f"finetune.commands.{name}"), name)
    )
    assert ("--optim.lr X" in text) == ("overrides" in signature.parameters)
    for option in signature.parameters.values():
        if option.default is not option.empty:
            line = re.search(rf"^  --{option.name}\b.*", text, re.MULTILINE)[0]
            assert not option.default or f"(default: {json.dumps(option.default).strip(chr(34))})" in line
            if get_origin(option.annotation) is Literal:
                assert "|".join(get_args(option.annotation)) in line
    for example in text.split("Example:\n")[1].splitlines():
        program, command, *words = shlex.split(example)
        assert (program, command) == ("finetune", name)
        assert parse(signature, words).arguments.get("overrides", {}).keys() <= set(setting_types(TrainArgs))


def test_help_and_version_load_no_pytorch():
    program = (
        "import sys; from finetune.__main__ import COMMANDS, main\n"
        "for words in [['--version'], ['--help'], *([name, '--help'] for name in COMMANDS)]:\n"
        "    sys.argv[1:] = words\n"
        "    main()\n"
        "assert 'torch' not in sys.modules"
    )
    shown = subprocess.check_output([sys.executable, "-c", program], cwd=REPO, text=True)
    version = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]["version"]
    assert shown.startswith(f"lean-finetune {version}\n") and shown.count("Example:") == len(COMMANDS)


def test_generate_reminds_of_the_training_prompt_and_takes_tools_from_data(tmp_path, caplog):
    tools = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}]
    turns = {"system": "Be brief.", "user": "Hi", "assistant": "Yo"}
    row = {"messages": [{"role": role, "content": text} for role, text in turns.items()], "tools": tools}
    data = tmp_path / "tools.jsonl"
    data.write_text(f"{json.dumps(row)}\n" * 2)
    assert read_tools(str(data)) == tools
    trained, gone = (DataArgs(instruct_data=str(path)) for path in (data, tmp_path / "gone.jsonl"))
    with caplog.at_level("INFO", "finetune"):
        PromptEncoder(None, "Be brief.", tools, data=trained).remind_of_context()
        PromptEncoder(None, "", [], data=gone).remind_of_context()
        assert not caplog.text
        PromptEncoder(None, "", [], data=trained).remind_of_context()
    assert "--tools" in caplog.text and "--system" in caplog.text
