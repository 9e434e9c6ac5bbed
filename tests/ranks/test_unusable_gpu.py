"""A card that PyTorch cannot use is reported. The machine is a folder, and CUDA is a mock."""

import io
import platform
import warnings

import pytest
import torch

from finetune.commands.chat import chat
from finetune.commands.check import check
from finetune.commands.eval import eval
from finetune.commands.generate import generate
from finetune.ranks import hardware as unusable_gpu
from finetune.ranks.group import get_device, join_ranks
from tests.test_utils import EVAL_DATA_PATH, MODEL_PATH, TINY_CONFIG
from train import train

WARNING = "Warning: This machine has an NVIDIA GPU that PyTorch cannot use"
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 11040)"
NODE = {"dev/nvidia3": ""}
MODULES = {f"lib/modules/{platform.release()}/modules.dep": ""}


def on_the_bus(vendor, kind):
    return {"sys/bus/pci/devices/0/vendor": f"{vendor}\n", "sys/bus/pci/devices/0/class": f"{kind}\n"}


CARD = on_the_bus("0x10de", "0x030200")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Writes the machine's files. Its torch is a build for the CPU until a test says otherwise."""

    def write(files):
        for name, text in files.items():
            path = unusable_gpu.ROOT / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)

    for name in ("CUDA_VISIBLE_DEVICES", "LOCAL_RANK", "SLURM_JOB_ID"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(unusable_gpu, "ROOT", tmp_path / "machine")
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    unusable_gpu.warn_of_unusable_gpu.cache_clear()
    return write


def mock_card(monkeypatch, capability, targets):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    answers = {"is_available": True, "init": None, "device_count": 1, "current_device": 0}
    answers |= {"get_device_capability": capability, "get_arch_list": targets, "get_device_name": "Tesla X"}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)


def said_on_joining(capsys):
    join_ranks()
    return capsys.readouterr().err


@pytest.mark.parametrize("name", ["train", "check", "eval", "generate", "chat"])
def test_each_command_warns_once(name, machine, tmp_path, monkeypatch, capsys):
    machine(NODE)
    monkeypatch.setattr("sys.stdin", io.StringIO())
    run_dir = str(tmp_path / "run")
    commands = {
        "train": lambda: train(str(TINY_CONFIG), run_dir=run_dir, max_steps=1),
        "check": lambda: check(str(TINY_CONFIG), run_dir=run_dir),
        "eval": lambda: eval(MODEL_PATH, data=EVAL_DATA_PATH),
        "generate": lambda: generate(MODEL_PATH, prompt="Hello", max_tokens=1),
        "chat": lambda: chat(MODEL_PATH),
    }
    commands[name]()
    shown = capsys.readouterr()
    assert shown.err.count(WARNING) == 1 and WARNING not in shown.out
    assert "built without CUDA. Install a CUDA build" in shown.err


def test_an_old_driver_is_named_in_torchs_words_and_only_once(machine, monkeypatch, capsys, recwarn):
    def is_available():
        warnings.warn(f"CUDA initialization: {OLD_DRIVER}", stacklevel=1)
        return False

    def init():
        raise RuntimeError(OLD_DRIVER)

    machine(NODE)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.cuda, "init", init)
    said = said_on_joining(capsys)
    assert OLD_DRIVER in said and "Install a driver for CUDA 13.0" in said
    assert not recwarn.list and said_on_joining(capsys) == ""


@pytest.mark.parametrize(
    ("capability", "targets", "device"),
    [
        ((7, 0), ["sm_75", "sm_80", "compute_120"], "cpu"),
        ((12, 0), ["sm_80", "sm_90"], "cpu"),
        ((8, 0), ["sm_86"], "cpu"),
        ((8, 9), ["sm_75", "sm_86"], "cuda"),
        ((9, 0), ["sm_90a"], "cuda"),
        ((12, 0), ["sm_90", "compute_90"], "cuda"),
        ((9, 0), [], "cuda"),
    ],
)
def test_a_card_is_used_if_the_build_has_kernels(capability, targets, device, machine, monkeypatch, capsys):
    machine(NODE)
    mock_card(monkeypatch, capability, targets)
    said = said_on_joining(capsys)
    assert get_device().type == device
    assert "no kernels for the Tesla X" in said if device == "cpu" else said == ""


@pytest.mark.parametrize(
    ("files", "environment", "warns"),
    [
        pytest.param(NODE, {"CUDA_VISIBLE_DEVICES": "0"}, True, id="chosen"),
        pytest.param(CARD | MODULES, {}, True, id="no driver"),
        pytest.param(NODE, {"CUDA_VISIBLE_DEVICES": ""}, False, id="hidden"),
        pytest.param(NODE, {"CUDA_VISIBLE_DEVICES": "-1"}, False, id="hidden by -1"),
        pytest.param(NODE, {"LOCAL_RANK": "1"}, False, id="second rank"),
        pytest.param(CARD | {"dev/nvidiactl": ""}, {}, False, id="container given no card"),
        pytest.param(CARD | MODULES, {"SLURM_JOB_ID": "1"}, False, id="job given no card"),
        pytest.param(on_the_bus("0x8086", "0x030000") | MODULES, {}, False, id="another maker"),
        pytest.param(on_the_bus("0x10de", "0x060400") | MODULES, {}, False, id="a bridge"),
        pytest.param({}, {}, False, id="no card"),
    ],
)
def test_only_a_card_that_was_meant_to_be_used_is_reported(
    files, environment, warns, machine, monkeypatch, capsys
):
    machine(files)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert (WARNING in said_on_joining(capsys)) == warns


@pytest.mark.parametrize("tool", ["/usr/lib/wsl/lib/nvidia-smi", None])
def test_under_wsl_the_drivers_tool_shows_the_card(tool, machine, monkeypatch, capsys):
    machine({"dev/dxg": ""})
    monkeypatch.setattr("shutil.which", lambda _: tool)
    assert (WARNING in said_on_joining(capsys)) == bool(tool)
