"""Revisions and formats of a Hub model, with a folder in the Hub's place."""

import json
import shutil
from fnmatch import fnmatch

import pytest

from finetune.build.base_model import find_model
from finetune.commands.export import export
from finetune.errors import UserError
from finetune.inference.saved import open_saved
from tests.test_utils import MODEL_PATH, last_checkpoint, read_metrics, run_training, tiny_args
from tests.tiny_models import family_folder


class Hub:
    def __init__(self, folder, monkeypatch):
        self.commits = folder / "hub"
        self.cache = folder / "cache"
        self.branches = {}
        monkeypatch.setattr("huggingface_hub.snapshot_download", self.snapshot_download)
        monkeypatch.setattr("huggingface_hub.file_exists", self.file_exists)

    def publish(self, branch, commit, *folders):
        self.branches[branch] = commit
        for folder in folders:
            shutil.copytree(folder, self.commits / commit, dirs_exist_ok=True)

    def file_exists(self, repo_id, name, revision):
        return (self.commits / revision / name).exists()

    def snapshot_download(self, repo_id, revision, allow_patterns, **_):
        commit = self.branches.get(revision or "main", revision)
        (self.cache / commit).mkdir(parents=True, exist_ok=True)
        for file in (self.commits / commit).iterdir():
            if any(fnmatch(file.name, pattern) for pattern in allow_patterns):
                shutil.copy(file, self.cache / commit)
        return self.cache / commit


def revision_in(adapter):
    return json.loads((adapter / "adapter_config.json").read_text()).get("revision")


def test_a_revision_is_pinned_and_written_into_adapters(tmp_path, monkeypatch):
    hub = Hub(tmp_path, monkeypatch)
    hub.publish("main", "aaa", family_folder("qwen3"))
    hub.publish("next", "bbb", family_folder("llama"))
    settings = {"model_id_or_path": "team/model", "model_revision": "next", "no_eval": True}
    run = run_training(tiny_args(tmp_path / "run", settings, max_steps=1))

    hub.publish("next", "ccc", family_folder("mistral"))
    run_training(tiny_args(run, settings, max_steps=2))
    export(str(run), str(tmp_path / "adapter"), format="peft")
    assert revision_in(last_checkpoint(run) / "peft") == revision_in(tmp_path / "adapter") == "bbb"
    assert open_saved(str(tmp_path / "adapter")).base.args.family == "llama"
    assert open_saved("team/model", overrides={"model_revision": "next"}).whole.args.family == "mistral"

    export(str(run), str(tmp_path / "local"), format="peft", base=str(family_folder("llama")))
    assert revision_in(tmp_path / "local") is None
    with pytest.raises(UserError, match="the base weights changed"):
        run_training(tiny_args(run, settings | {"model_revision": "ccc"}, max_steps=3))
    with pytest.raises(UserError, match="`model_revision`"):
        run_training(tiny_args(tmp_path / "other", settings | {"model_revision": "absent"}))


def test_the_format_follows_the_repository_and_the_run_and_not_the_cache(tmp_path, monkeypatch):
    hub = Hub(tmp_path, monkeypatch)
    hub.publish("main", "aaa", MODEL_PATH, family_folder("mistral"))
    hub.snapshot_download("team/model", None, ["consolidated.safetensors"])  # as vLLM leaves it
    assert not find_model("team/model").native

    # A run that read Mistral's format goes on with it, even from an empty cache.
    settings = {"model_id_or_path": "team/model", "no_eval": True}
    (hub.commits / "aaa/model.safetensors").rename(tmp_path / "aside")
    assert find_model("team/model").native
    run = run_training(tiny_args(tmp_path / "run", settings, max_steps=1))
    (tmp_path / "aside").rename(hub.commits / "aaa/model.safetensors")
    shutil.rmtree(hub.cache)
    run_training(tiny_args(run, settings, max_steps=2))
    assert len(read_metrics(run, "loss")) == 2
    assert open_saved(str(run)).base.native
    assert not find_model("team/model").native
