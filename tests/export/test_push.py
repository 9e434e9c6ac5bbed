"""`export --push`, through huggingface_hub's own client and a stand-in server on loopback."""

import base64
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import ModelCard, constants, hf_api

from finetune.errors import UserError
from finetune.inference.saved import open_saved
from tests.export.test_card import worded_run
from tests.inference.test_generate import finetune
from tests.test_utils import MODEL_PATH, run_training, tiny_args

TOKEN = "hf_" + "w" * 30
REPO = "harbour/tuned"
COMMIT = "c" * 40


class Hub(ThreadingHTTPServer):
    """It holds one repository, once `private` is set."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.role = "write"
        self.private = None
        self.files = {}
        self.is_failing = False


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        if path == "/api/whoami-v2" and self.headers["Authorization"] == f"Bearer {TOKEN}":
            return self.reply(
                200, {"name": "harbour", "orgs": [], "auth": {"accessToken": {"role": hub.role}}}
            )
        if path == "/api/whoami-v2":
            return self.reply(401, {"error": f"Invalid: {self.headers['Authorization']}"})
        if path.startswith("/api/models/") and hub.private is not None:
            files = [{"rfilename": name} for name in hub.files]
            return self.reply(200, {"id": REPO, "private": hub.private, "siblings": files})
        self.reply(404, {"error": "Not found"})

    def do_POST(self):
        hub, path = self.server, urlsplit(self.path).path
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if path == "/api/repos/create":
            asked = json.loads(body)
            if asked["organization"] != "harbour":
                return self.reply(403, {"error": "No rights under this namespace"})
            hub.private = asked.get("private") or asked.get("visibility") == "private"
            return self.reply(200, {"url": f"{hub.url}/{REPO}"})
        if "/preupload/" in path:
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply(200, {"files": [file | plain for file in json.loads(body)["files"]]})
        if "/commit/" in path and hub.is_failing:
            return self.reply(400, {"error": "Out of room"})
        if "/commit/" in path:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            hub.files |= {file["path"]: base64.b64decode(file["content"]) for file in files}
        self.reply(200, {"commitUrl": f"{hub.url}/{REPO}/commit/{COMMIT}", "commitOid": COMMIT})

    def reply(self, status, content):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as server:
        for name, value in {"HF_ENDPOINT": server.url, "HF_TOKEN": TOKEN, "NO_PROXY": "127.0.0.1"}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.suffix != ".hashes"}


@pytest.mark.parametrize("options", [[], ["--public"]])
def test_a_push_is_private_unless_asked(hub, tmp_path, options):
    finetune("export", worded_run(), tmp_path / "out", "--push", REPO, *options)
    assert hub.private == (not options) and hub.files == contents(tmp_path / "out")
    assert f'\nMODEL = "{REPO}"\n' in hub.files["README.md"].decode()
    assert not any(TOKEN.encode() in content for content in hub.files.values())


@pytest.mark.parametrize("format", ["hf", "peft", "mistral"])
def test_no_local_path_is_uploaded(hub, tmp_path, format):
    base = shutil.copytree(worded_run().with_name("base"), tmp_path / "base")
    config = json.loads((base / "tokenizer_config.json").read_text())
    config |= {"name_or_path": str(base), "tokenizer_file": "../private/tokenizer.json"}
    (base / "tokenizer_config.json").write_text(json.dumps(config))
    (base / "processor_config.json").write_text(json.dumps({"audio": {"_name_or_path": r"C:\private\a"}}))
    run = run_training(tiny_args(tmp_path / "run", model_id_or_path=base, max_steps=1))
    finetune("export", run, tmp_path / "out", "--format", format, "--push", REPO)
    assert hub.files.keys() == contents(tmp_path / "out").keys()
    for name, content in hub.files.items():
        assert tmp_path.name.encode() not in content and b"private" not in content, name

    if format == "peft":  # the folder still finds its base, and a download is told
        assert open_saved(str(tmp_path / "out")).base.folder == base
        (tmp_path / "download").mkdir()
        for name, content in hub.files.items():
            (tmp_path / "download" / name).write_bytes(content)
        with pytest.raises(UserError, match="give --base"):
            finetune("export", tmp_path / "download", tmp_path / "merged")
        finetune("export", tmp_path / "download", tmp_path / "merged", "--base", base)


def test_the_same_command_retries_and_sends_only_the_export(hub, tmp_path):
    out = tmp_path / "out"
    command = ["export", worded_run(), out, "--push", REPO]
    hub.is_failing = True
    with pytest.raises(UserError, match=r"Out of room.*is whole.*same command"):
        finetune(*command)
    whole = contents(out)
    hub.is_failing = False
    (out / "notes.txt").write_text("Mine")
    for other in ([*command, "--dtype", "float16"], ["export", MODEL_PATH, *command[2:]]):
        with pytest.raises(UserError, match="is not this export"):
            finetune(*other)
    with pytest.raises(UserError, match="has not passed --verify"):
        finetune(*command, "--verify")
    hub.files = {"adapter_config.json": b"{}"}
    with pytest.raises(UserError, match=r"another model's adapter_config.json"):
        finetune(*command)
    hub.files = {}
    finetune(*command)
    assert hub.files == whole


@pytest.mark.parametrize(
    ("token", "state", "options", "message"),
    [
        ("", {}, [REPO], "Set HF_TOKEN"),
        ("hf_mistyped", {}, [REPO], "did not accept the token"),
        (TOKEN, {"role": "read"}, [REPO], "only reads"),
        (TOKEN, {}, ["tuned"], "OWNER/NAME"),
        (TOKEN, {}, ["", "--public"], "is for --push"),
        (TOKEN, {}, ["other/tuned"], "No rights"),
        (TOKEN, {"private": False}, ["other/tuned", "--public"], "neither yours"),
        (TOKEN, {"private": False}, [REPO], "is public. Add --public"),
        (TOKEN, {"private": True}, [REPO, "--public"], "is private"),
    ],
)
def test_refusals_come_before_the_work(hub, tmp_path, monkeypatch, token, state, options, message):
    monkeypatch.setenv("HF_TOKEN", token)
    vars(hub).update(state)
    with pytest.raises(UserError, match=message) as refusal:
        finetune("export", MODEL_PATH, tmp_path / "out", "--push", *options)
    assert "hf_mistyped" not in str(refusal.value)
    assert not (tmp_path / "out").exists() and not hub.files and hub.private == state.get("private")


def test_a_base_on_the_hub_is_named_with_its_commit_and_licence(hub, tmp_path, monkeypatch):
    snapshot = tmp_path / "hub/models--harbour--base/snapshots" / COMMIT
    shutil.copytree(worded_run().with_name("base"), snapshot)
    (snapshot / "README.md").write_text("---\nlicense: other\nlicense_link: LICENSE\n---\n")
    monkeypatch.setattr("finetune.build.base_model.download", lambda *_: snapshot)
    finetune("export", worded_run(), tmp_path / "out", "--format", "peft", "--base", "harbour/base")
    card = ModelCard.load(tmp_path / "out/README.md")
    assert (card.data.base_model, card.data.base_model_relation) == ("harbour/base", "adapter")
    assert card.data.license_link.endswith(f"/harbour/base/blob/{COMMIT}/LICENSE") and COMMIT in card.text
