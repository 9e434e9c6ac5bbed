"""`export --verify` passes a faithful export, and fails one that is another model."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from finetune.errors import UserError
from finetune.export import programs
from finetune.export.verify import Verification
from tests.inference.test_generate import finetune, trained


@pytest.fixture(autouse=True)
def short(monkeypatch):
    monkeypatch.setattr("finetune.export.verify.ROWS", 3)
    for module in ("verify", "programs"):
        monkeypatch.setattr(f"finetune.export.{module}.MAX_TOKENS", 8)


@pytest.mark.parametrize(("format", "consumer"), [("hf", "transformers"), ("peft", "PEFT")])
def test_a_faithful_export(tmp_path, capsys, format, consumer):
    run = trained("lora")
    capsys.readouterr()
    finetune("export", run, tmp_path / "out", "--format", format, "--verify")
    assert (
        capsys.readouterr().out == f"{consumer}: the same prompt tokens in 3/3 rows, the same answer in 3\n"
    )


def test_an_export_is_loaded_in_its_own_dtype(tmp_path, monkeypatch):
    monkeypatch.setattr("finetune.ranks.hardware.has_bfloat16", lambda device: True)
    load, dtypes = programs._load, []
    monkeypatch.setattr(programs, "_load", lambda *args: dtypes.append(load(*args).dtype) or load(*args))
    finetune("export", trained("lora"), tmp_path / "out", "--dtype", "float16", "--verify")
    assert dtypes == [torch.float16]


def other_template(out):
    (out / "chat_template.jinja").write_text("{{ messages[-1].content }}")


def other_weights(out):
    weights = load_file(out / "model.safetensors")
    save_file(weights | {"model.norm.weight": -weights["model.norm.weight"]}, out / "model.safetensors")


@pytest.mark.parametrize(("damage", "kind"), [(other_template, "prompts"), (other_weights, "answers")])
def test_another_model_fails_and_is_kept(tmp_path, monkeypatch, caplog, damage, kind):
    run = Verification.run

    def damaged_run(self, folder):
        damage(folder)
        run(self, folder)

    monkeypatch.setattr(Verification, "run", damaged_run)
    with pytest.raises(UserError, match="fails --verify in transformers"):
        finetune("export", trained("lora"), tmp_path / "out", "--verify")
    assert f"The {kind} differ" in caplog.text and (tmp_path / "out/config.json").is_file()
    assert ("Rounding may be the cause" in caplog.text) == (kind == "answers")


def test_no_consumer_is_said_before_the_work(tmp_path, monkeypatch):
    monkeypatch.setattr("finetune.export.targets.find_spec", lambda name: name != "peft")
    for format, message in {"peft": "pip install peft$", "mistral": "cannot run mistral-inference"}.items():
        with pytest.raises(UserError, match=message):
            finetune("export", trained("lora"), tmp_path / "out", "--format", format, "--verify")
    assert not list(tmp_path.iterdir())
