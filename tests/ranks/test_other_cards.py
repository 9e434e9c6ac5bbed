"""What `auto` and the kernels choose on cards that are only described, and on Apple's GPU and Windows."""

import logging
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from finetune.build.base_model import find_model
from finetune.engine.own import OwnEngine
from finetune.errors import UserError
from finetune.model.kernels.attention import has_cudnn_kernel
from finetune.model.moe import has_grouped_kernel
from finetune.model.quantised import has_float8_kernel
from finetune.optimizer import Optimizer
from finetune.ranks import hardware
from finetune.ranks.group import get_device
from finetune.ranks.hardware import resolve_dtype
from tests.fallback.models import fallback_folder
from tests.preference.common import pair_args
from tests.test_utils import REPO, assert_same_run, run_training, saved_weights, tiny_args
from tests.tiny_models import family_folder

GPU, BF16, FP16, FP32 = torch.device("cuda"), torch.bfloat16, torch.float16, torch.float32


def describe_card(monkeypatch, capability, amd_name=None):
    monkeypatch.setattr(torch.version, "hip", amd_name and "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda device: SimpleNamespace(gcnArchName=amd_name)
    )


@pytest.mark.parametrize(
    ("card", "dtype", "kernels"),
    [
        ([(7, 5)], FP16, ""),  # T4
        ([(8, 0)], BF16, ""),  # A100
        ([(8, 9)], BF16, "float8"),  # RTX 4090
        ([(9, 0)], BF16, "float8 grouped cudnn"),  # H100
        ([(12, 0)], BF16, "float8"),  # RTX 5090
        ([(9, 0), "gfx906:sramecc+"], FP16, ""),  # MI50
        ([(9, 4), "gfx942:sramecc+"], BF16, ""),  # MI300
        ([(10, 3), "gfx1030"], FP16, ""),  # RX 6800
        ([(11, 0), "gfx1100"], BF16, ""),  # RX 7900
    ],
)
def test_a_card_gets_only_what_it_has(monkeypatch, card, dtype, kernels):
    describe_card(monkeypatch, *card)
    assert resolve_dtype("auto", GPU, fits_float16=True) == dtype
    has = {
        "float8": has_float8_kernel(GPU, BF16),
        "grouped": has_grouped_kernel(GPU, BF16, 64),
        "cudnn": has_cudnn_kernel(GPU, BF16, 64),
    }
    assert [name for name in has if has[name]] == kernels.split()


def test_without_bfloat16_auto_avoids_overflow_and_bfloat16_is_refused(monkeypatch):
    folders = [*map(family_folder, ("llama", "gemma3", "gemma4", "gpt_oss")), fallback_folder("phi")]
    describe_card(monkeypatch, (7, 5))
    chosen = [
        resolve_dtype("auto", GPU, find_model(folder, backend="auto").args.fits_float16) for folder in folders
    ]
    assert chosen == [FP16, FP32, FP32, FP32, FP32]
    with pytest.raises(UserError, match="`param_dtype` is bfloat16, which this GPU lacks"):
        resolve_dtype("bfloat16", GPU)


@pytest.mark.parametrize("entry", ["runpy.run_module('finetune', run_name='__main__')", "import train"])
def test_windows_is_told_of_wsl2(entry):
    code = f"import runpy, signal, sys; sys.platform = 'win32'; del signal.SIGUSR1; {entry}"
    done = subprocess.run([sys.executable, "-c", code, "--help"], cwd=REPO, capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and "WSL2" in line


STAND_IN = torch.device("cpu", 1)


@pytest.fixture
def on_a_mac(monkeypatch, caplog):
    """Another name for the CPU stands in for the GPU."""
    caplog.set_level(logging.INFO, "finetune")
    monkeypatch.setattr(hardware, "has_apple_gpu", lambda: True)
    monkeypatch.setattr(hardware, "APPLE_GPU", STAND_IN)


@pytest.mark.parametrize(
    ("args_of", "settings"),
    [
        (tiny_args, {"param_dtype": "bfloat16", "lora.train_tokens": [2, 5], "lora.dropout": 0.1}),
        (tiny_args, {"lora.enable": False, "checkpoint": True, "optim.name": "schedule_free"}),
        (pair_args, {}),
    ],
)
def test_apples_gpu_is_checked_without_a_trace(tmp_path, monkeypatch, caplog, on_a_mac, args_of, settings):
    checked = run_training(args_of(tmp_path / "checked", settings))
    assert "Apple's GPU agrees with the CPU" in caplog.text and get_device() != STAND_IN
    monkeypatch.setattr(hardware, "has_apple_gpu", lambda: False)
    plain = run_training(args_of(tmp_path / "plain", settings))
    torch.testing.assert_close(saved_weights(checked), saved_weights(plain), atol=0, rtol=0)


def wrong_loss(patch):
    right = OwnEngine.loss
    patch.setattr(
        OwnEngine, "loss", lambda on, batch: right(on, batch) * (1.2 if on.device == STAND_IN else 1)
    )


def missing_operation(patch):
    def loss(on, batch):
        if on.device == STAND_IN:
            raise NotImplementedError("aten::index_copy is not implemented")
        return right(on, batch)

    right = OwnEngine.loss
    patch.setattr(OwnEngine, "loss", loss)


def in_the_first_three_updates(change):
    def plant(patch):
        def update(optimizer, divisor, is_bad):
            calls.append(None)
            right(optimizer, *(change(divisor, is_bad) if len(calls) <= 3 else (divisor, is_bad)))

        calls, right = [], Optimizer._update
        patch.setattr(Optimizer, "_update", update)

    return plant


@pytest.mark.parametrize(
    ("plant", "cause"),
    [
        (wrong_loss, "its eval loss is 20.0% from that of the CPU"),
        (missing_operation, "NotImplementedError: aten::index_copy"),
        (in_the_first_three_updates(lambda divisor, is_bad: (divisor**0, is_bad)), "after a clipped"),
        (in_the_first_three_updates(lambda divisor, is_bad: (divisor, is_bad & False)), "after a clipped"),
    ],
)
def test_a_faulty_apple_gpu_gives_way_to_the_cpu(tmp_path, monkeypatch, caplog, on_a_mac, plant, cause):
    plant(monkeypatch)
    run = run_training(tiny_args(tmp_path / "faulty"))
    (line,) = (line for line in caplog.messages if "Apple's GPU" in line)
    assert cause in line and line.endswith("Going on with the CPU")
    monkeypatch.undo()
    assert_same_run(run, run_training(tiny_args(tmp_path / "plain")), tolerance=0)


def test_what_apples_gpu_cannot_do_runs_on_the_cpu(tmp_path, caplog, on_a_mac):
    run_training(tiny_args(tmp_path, base_dtype="float8", max_steps=1))
    assert "Using the CPU, as Apple's GPU is not supported with `base_dtype: float8`" in caplog.text
