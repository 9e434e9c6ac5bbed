import ast
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from finetune.data import cache as writer
from finetune.data import workers
from finetune.data.cache import code_files
from finetune.data.tokenize.tokenizer import load_tokenizer
from finetune.errors import UserError
from tests.data.test_support import as_lists, chat, jsonl, load, load_file, trained_texts, write
from tests.tiny_tokenizer import TEMPLATE, write_tokenizer

REPO = Path(__file__).parents[2]
ROWS = [chat(f"Question {number}", f"Answer {number}") for number in range(300)]
# It has no __main__ guard, and marks itself as multiprocessing marks a daemonic rank.
SCRIPT = """
import multiprocessing, pathlib, sys, time
from finetune.data import cache as writer, workers
from tests.data.test_support import load

multiprocessing.current_process().daemon = True
folder, pause = pathlib.Path(sys.argv[1]), float(sys.argv[2])
writer.CHUNK_CHARS, workers._count_cores, write = 1000, lambda: 2, writer._write

def slow_write(*arguments):
    write(*arguments)
    with open(folder / "builds", "a") as log:
        log.write("x")
    time.sleep(pause)

writer._write = slow_write
print(load(folder, instruct_data=str(folder / "rows.jsonl")).fingerprint, "torch" in sys.modules)
"""


def entries(folder):
    return [path for path in (folder / ".cache" / "tokens").iterdir() if path.is_dir()]


def start(folder, pause):
    environment = os.environ | {"PYTHONPATH": str(REPO)}
    command = [sys.executable, str(folder / "script.py"), str(folder), str(pause)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)


def test_settings_that_do_not_change_tokens_reuse_the_entry(tmp_path, monkeypatch):
    load_file(tmp_path, ROWS)
    monkeypatch.setattr(writer, "_build_once", None)
    options = {"seq_len": 25, "too_long": "truncate", "eval_fraction": 0.1, "on_error": "skip"}
    assert load_file(tmp_path, ROWS, "moved.jsonl", **options).train[0].sizes.max() == 25


def test_everything_that_changes_tokens_changes_the_entry(tmp_path):
    rows = [{"prompt": "Q", "completion": "yes", "other": "no", "text": "Once"}]
    model = write_tokenizer(tmp_path / "model")
    template = write(tmp_path / "t.jinja", "{{ mood }}" + TEMPLATE)

    def tokens(*arguments, **options):
        return str(as_lists(load_file(tmp_path, rows, using=load_tokenizer(model, *arguments), **options)))

    seen = [tokens(), tokens(columns={"completion": "other"}), tokens(setting="data")]
    seen += [tokens(template, {"mood": mood}) for mood in ("calm", "wild")]
    write(tmp_path / "t.jinja", "{{ mood }}!" + TEMPLATE)
    seen.append(tokens(template, {"mood": "calm"}))
    write_tokenizer(model, ["<|endoftext|>", "<|im_end|>", "<|im_start|>"])
    seen.append(tokens())
    assert len(set(seen)) == len(seen)


def imported_files(path):
    """The project's files that `path` imports, inside functions too."""
    modules = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import, which this test cannot follow"
            modules += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    files = [REPO / f"{module.replace('.', '/')}.py" for module in modules]
    return {file for file in files if file.is_file()}


def test_the_key_covers_every_file_that_making_an_entry_can_import():
    reached = set()
    pending = {Path(writer.__file__)}
    while pending:
        reached |= pending
        pending = set().union(*map(imported_files, pending)) - reached
    names = {path.name for path in reached}
    assert {"field_names.py", "types.py", "tables.py", "tools.py", "mistral.py"} <= names
    assert reached - set(code_files()) == set()


def test_an_edit_to_any_of_that_code_changes_the_entry(tmp_path, monkeypatch):
    stage = tmp_path / "stage.py"
    monkeypatch.setattr("finetune.data.cache.code_files", lambda: [*code_files(), stage])
    for text in ("before", "after"):
        write(stage, text)
        load_file(tmp_path, ROWS[:1])
    assert len(entries(tmp_path)) == 2


def test_an_edit_that_keeps_size_and_time_is_seen(tmp_path):
    for answer in ("cat", "dog"):
        os.utime(path := write(tmp_path / "rows.jsonl", [chat("Q", answer)]), (1000, 1000))
        assert trained_texts(load(tmp_path, instruct_data=path)) == [answer + "<|im_end|>"]


def test_a_file_that_changes_while_it_is_read_is_not_cached(tmp_path, monkeypatch):
    plain_write = writer._write
    monkeypatch.setattr(
        writer, "_write", lambda *a: (write(tmp_path / "rows.jsonl", ROWS[:2]), plain_write(*a))
    )
    with pytest.raises(UserError, match="changed while"):
        load_file(tmp_path, ROWS)
    assert entries(tmp_path) == []


@pytest.mark.parametrize("name", ["tokens", "index.json"])
def test_a_damaged_entry_is_built_again(tmp_path, name):
    expected = as_lists(load_file(tmp_path, ROWS[:9]))
    os.truncate(entries(tmp_path)[0] / name, 16)
    assert as_lists(load_file(tmp_path, ROWS[:9])) == expected


def test_an_unusable_cache_folder_names_the_setting(tmp_path):
    write(tmp_path / ".cache", "a file")
    with pytest.raises(UserError, match="cache_dir"):
        load_file(tmp_path, ROWS[:1])


def test_workers_agree_with_one_process_and_small_inputs_start_none(tmp_path, monkeypatch):
    content = jsonl(ROWS[:150]) + "{broken\n" + jsonl(ROWS[150:])
    started, start_worker = [], workers._start_worker
    monkeypatch.setattr(workers, "_count_cores", lambda: 2)
    monkeypatch.setattr(workers, "_start_worker", lambda: started.append(start_worker()) or started[-1])
    alone = load_file(tmp_path / "a", content, on_error="skip")
    assert not started
    monkeypatch.setattr(writer, "CHUNK_CHARS", 1000)
    together = load_file(tmp_path / "b", content, on_error="skip")
    assert len(started) == 2 and all(worker.poll() is not None for worker in started)
    assert as_lists(together) == as_lists(alone) and "1 row skipped (line 151)" in together.summary()


def test_a_failing_worker_is_an_error_and_not_a_hang(monkeypatch):
    monkeypatch.setattr(workers, "_count_cores", lambda: 2)
    with pytest.raises(RuntimeError, match="ended with code 1"):
        list(workers.parallel_map(int, ["1"] * 20 + ["x"] + ["1"] * 20))


@pytest.mark.slow
def test_racing_ranks_build_once_after_a_builder_is_killed(tmp_path):
    write(tmp_path / "rows.jsonl", ROWS)
    write(tmp_path / "script.py", SCRIPT)
    with start(tmp_path, 60) as victim:
        while not (tmp_path / "builds").exists() and victim.poll() is None:
            time.sleep(0.02)
        ranks = [start(tmp_path, 0.5) for _ in range(2)]
        assert [path.suffix for path in entries(tmp_path)] == [".partial"]
        victim.kill()
    outputs = {rank.communicate(timeout=60)[0] for rank in ranks}
    assert outputs == {load_file(tmp_path / "alone", ROWS).fingerprint + " False\n"}
    assert (tmp_path / "builds").read_text() == "xx" and len(entries(tmp_path)) == 1
