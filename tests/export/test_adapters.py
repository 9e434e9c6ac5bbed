"""Adapters of models with experts, in an older PEFT too."""

import importlib
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from finetune.build.adapters import read_adapter_file
from finetune.inference.saved import open_saved
from finetune.model.fallback.files import peft_targets
from finetune.model.formats.adapters import write_peft
from tests.export.test_export import assert_same
from tests.fallback.models import fallback_folder
from tests.inference.test_generate import finetune
from tests.tiny_models import family_folder, their_logits, their_model

OLDER_PEFT = Path(__file__).parents[2] / ".venv/older-peft"
PLAIN = "wq w1 w2 w3"
FUSED = "q_proj gate_up_proj down_proj"


@pytest.fixture(scope="module", params=["pinned", "older"])
def peft(request):
    if request.param == "pinned":
        yield importlib.import_module("peft")
        return
    if not OLDER_PEFT.is_dir() and not os.environ.get("CI"):
        pytest.skip("needs `make .venv/older-peft`")

    def unload():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "peft"}

    pinned = unload()
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(OLDER_PEFT)
        older = importlib.import_module("peft")
    assert older.__version__ == "0.20.0"
    yield older
    unload()
    sys.modules.update(pinned)


def write_adapter(folder, family, targets, rank=2, token_ids=()):
    """As a checkpoint's peft/ is written. Returns the random tensors."""
    source = fallback_folder(family) if family == "glm4_moe" else family_folder(family)
    base = open_saved(str(source)).tuned_weights().stored
    torch.manual_seed(0)
    tensors = {}
    for name, shape in base.shapes.items():
        module = name.removesuffix(".weight")
        if name.endswith(".weight") and module.rpartition(".")[2] in targets.split():
            tensors[f"{module}.lora_A.weight"] = torch.randn(*shape[:-2], rank, shape[-1]) / 10
            tensors[f"{module}.lora_B.weight"] = torch.randn(*shape[:-1], rank) / 10
    if token_ids:
        tensors["tok_embeddings.trained_rows"] = torch.randn(len(token_ids), base.args.dim)
    trained = SimpleNamespace(shapes={name: part.shape for name, part in tensors.items()}, read=tensors.get)
    more = peft_targets(tensors, base) if base.args.is_fallback else {}
    folder.mkdir()
    write_peft(folder, trained, base.args, rank, 3.0, 0.1, list(token_ids), str(source), **more)
    return tensors


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("mixtral", "w1 w3"),
        ("qwen3_moe", PLAIN),  # with a dense layer
        ("qwen3_moe", "w1 w3"),
        ("qwen3_5_moe_text", f"{FUSED} gate_proj up_proj"),
        ("gemma4_moe", FUSED),
        ("gpt_oss", FUSED),
        ("glm4_moe", "q_proj gate_proj up_proj down_proj"),  # run by transformers; a shared expert
    ],
)
def test_peft_reads_an_adapter_as_we_merge_it(tmp_path, peft, family, targets):
    tensors = write_adapter(tmp_path / "adapter", family, targets)
    saved = open_saved(str(tmp_path / "adapter"))
    finetune("export", saved.adapter, tmp_path / "merged")
    theirs = peft.PeftModel.from_pretrained(their_model(saved.base.folder), saved.adapter)
    assert_same(their_logits(theirs), their_logits(their_model(tmp_path / "merged")))
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    torch.testing.assert_close(read_adapter_file(saved.adapter, shapes, saved.base.args, 3.0, []), tensors)


def test_an_earlier_releases_adapter_is_read_and_is_fixed_on_export(tmp_path, monkeypatch):
    tensors = write_adapter(tmp_path / "new", "qwen3_moe", "w1 w3")
    with monkeypatch.context() as patch:
        patch.setattr("finetune.model.formats.adapters.make_portable", lambda folder, model: None)
        write_adapter(tmp_path / "old", "qwen3_moe", "w1 w3")
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    args = open_saved(str(tmp_path / "old")).base.args
    torch.testing.assert_close(read_adapter_file(tmp_path / "old", shapes, args, 3.0, []), tensors)

    def content(folder):
        config = json.loads((folder / "adapter_config.json").read_text())
        return config, {key: t.tolist() for key, t in load_file(folder / "adapter_model.safetensors").items()}

    assert content(tmp_path / "old") != content(tmp_path / "new")
    for age in ("old", "new"):
        finetune("export", tmp_path / age, tmp_path / f"{age}-out", "--format", "peft")
        assert content(tmp_path / f"{age}-out") == content(tmp_path / "new")
