"""Data sets on the Hub, through huggingface_hub's own client and a stand-in server on loopback."""

import hashlib
import json
import re
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, hf_api

import train
from finetune.args import TrainArgs
from finetune.data.read.sources import parse_sources
from finetune.errors import UserError
from finetune.evaluate.held_out import RunData
from finetune.inference.saved import open_saved
from tests.data.test_support import chat, jsonl, load, trained_texts
from tests.test_utils import TINY_CONFIG

REPO = "hf://datasets/harbour/ferries"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits = {}
        self.refs = {}
        self.sent = []

    def push(self, files):
        """A data file is given as its one answer."""
        files = {
            name: text if name == "README.md" else jsonl([chat("Say it.", text)])
            for name, text in files.items()
        }
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = {".gitattributes": "", **files}
        self.refs["main"] = commit
        return commit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        route = r"(?:/api)?/datasets/harbour/ferries(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        found = re.fullmatch(route, unquote(urlsplit(self.path).path))
        if not found:
            return self.reply(404, "", {"X-Error-Code": "RepoNotFound"})
        kind, revision, name = found.groups("main")
        commit = self.server.refs.get(revision, revision)
        files = self.server.commits[commit]
        digests = {name: hashlib.sha1(text.encode()).hexdigest() for name, text in files.items()}
        if kind == "resolve":
            self.server.sent.append(name)
            return self.reply(200, files[name], {"X-Repo-Commit": commit, "ETag": digests[name]})
        tree = [
            {"type": "file", "path": name, "size": len(files[name]), "oid": digests[name]} for name in files
        ]
        self.reply(200, json.dumps(tree if kind == "tree" else {"id": "harbour/ferries", "sha": commit}), {})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def answers(folder, source):
    return "".join(
        text.removesuffix("<|im_end|>") for text in trained_texts(load(folder, instruct_data=source))
    )


def test_files_folders_globs_and_revisions(hub, tmp_path, monkeypatch):
    hub.refs["v1"] = hub.push({"a.jsonl": "old"})
    hub.push({"a.jsonl": "a", "more/b.jsonl": "b", "more/c.jsonl": "c", "README.md": "# Ferries"})
    expected = {"": "abc", "/*.jsonl": "a", "/more/": "bc", "/**/[ac].jsonl:2": "ac", "@v1/a.jsonl": "old"}
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        assert {path: answers(tmp_path, REPO + path) for path in expected} == expected


CARD = """---
configs:
- config_name: default
  data_files:
  - {split: train, path: [a.jsonl, c.jsonl]}
  - {split: holdout, path: b.jsonl}
---
"""
SHARDS = [
    "data/train-00000-of-00002.jsonl",
    "data/test-00000-of-00001.jsonl",
    "data/train-00001-of-00002.jsonl",
]


@pytest.mark.parametrize(
    "names, card",
    [
        (SHARDS, ""),
        (["x_train.jsonl", "dev/x.jsonl", "y_train.jsonl"], ""),
        (["a.jsonl", "b.jsonl", "c.jsonl"], CARD),
    ],
)
def test_splits_are_listed_before_any_download(hub, names, card):
    hub.push(dict(zip(names, "abc", strict=True)) | {"README.md": card})
    for source in (REPO, f"{REPO}/**"):
        with pytest.raises(UserError, match="several splits") as refusal:
            parse_sources(source, "instruct_data")
    assert not set(hub.sent) & set(names)
    assert f"1 file, such as {names[1]}" in str(refusal.value) and "2 files" in str(refusal.value)


def test_mistakes_name_their_fix(hub):
    hub.push({"train.jsonl": "a"})
    fixes = {
        "harbour/ferries": "hf://datasets/OWNER/NAME",
        "https://huggingface.co/datasets/harbour/ferries/tree/main": "hf://datasets/OWNER/NAME",
        "hf://harbour/ferries": "hf://datasets/OWNER/NAME",
        f"{REPO}/trian.jsonl": "Did you mean `train.jsonl`",
        "hf://datasets/harbour/boats": "HF_TOKEN",
    }
    for source, fix in fixes.items():
        with pytest.raises(UserError, match=fix):
            parse_sources(source, "instruct_data")


def test_a_run_keeps_its_commit_for_resuming_and_scoring(hub, tmp_path):
    first = hub.push({"train.jsonl": "a", "test.jsonl": "b"})
    sources = {"data.instruct_data": f"{REPO}/train.jsonl", "data.eval_instruct_data": f"{REPO}/test.jsonl"}
    run = tmp_path / "run"
    for steps in (1, 2):  # other rows would be refused as another run
        args = TrainArgs.load(TINY_CONFIG)
        args.data.instruct_data, args.data.eval_instruct_data = sources.values()
        args.run_dir = str(run)
        args.max_steps = steps
        with ExitStack() as exit_stack:
            train._train(args, exit_stack)
        hub.push({"train.jsonl": "changed", "test.jsonl": "changed"})
    assert (run / "checkpoints/checkpoint_000002").is_dir()
    saved = open_saved(str(run))
    assert saved.settings.data.hub_commits == [f"harbour/ferries={first}"]
    assert first in RunData(saved, saved.tokenizer(), ()).eval_sources("")[0][0].files[0]
