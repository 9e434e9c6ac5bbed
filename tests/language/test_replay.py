"""Fixed buffers, padded rows and checks, on the CPU. A recording here is just the pass, run again."""

import logging
from dataclasses import replace

import pytest
import torch

from finetune.build.memory import GIB, MemoryModel
from finetune.engine.graphs import Recording, replays
from finetune.model.args import MoeArgs
from finetune.ranks.mesh import Degrees
from finetune.tasks.supervised import LanguageTask
from finetune.tuning.machine import memory_on
from tests.build.test_speedups import MISTRAL_7B, compiled_path  # noqa: F401
from tests.test_utils import assert_same_run, read_metrics, run_training, tiny_args
from tests.tiny_models import family_folder


class Rerunner:
    def run(self, work):
        work()

    def record(self, work):
        return work


@pytest.fixture
def without_recording(monkeypatch, compiled_path):  # noqa: F811
    monkeypatch.setattr("finetune.engine.graphs.Recorder", Rerunner)
    monkeypatch.setattr(
        "finetune.engine.training.replays", lambda memory, *_: memory.args.cuda_graphs is True
    )


def settings_for(**settings):
    """Shared prefixes, two windows, and micro-batches of several sizes that add up."""
    sizes = {"seq_len": 500, "packs_per_step": 2, "epochs": 2.3, "max_steps": None, "eval_freq": 3}
    return sizes | {"model_id_or_path": family_folder("qwen2"), "optim.eps": 1e-4} | settings


@pytest.mark.slow
def test_fixed_buffers_and_padded_rows_train_as_the_plain_path(tmp_path, monkeypatch, without_recording):
    replayed, plain_replay = [], Recording.replay
    monkeypatch.setattr(
        Recording, "replay", lambda *given: (replayed.append(id(given[0])), plain_replay(*given))
    )
    run = run_training(tiny_args(tmp_path / "replayed", settings_for(compile=True, cuda_graphs=True)))
    assert_same_run(run, run_training(tiny_args(tmp_path / "plain", settings_for())))
    assert 2 < len(set(replayed)) < len(replayed) / 2

    # The first step records, and so has no speed. Later ones do.
    speeds = read_metrics(run, "wps")
    assert speeds[0] is None and read_metrics(run, "eta_in_seconds")[0] is None and any(speeds)


def fails(self, work):
    raise RuntimeError("no capture")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("patched", "fault", "message"),
    [
        ((Rerunner, "record"), fails, "it could not be recorded (RuntimeError: no capture)"),
        ((Rerunner, "record"), lambda self, work: lambda: None, "is not finite"),
        ((Recording, "replay"), lambda self, batch: self.launch(), "not replayed"),  # keeps its batch
    ],
)
def test_a_recording_that_fails_after_the_check_is_dropped(
    tmp_path, monkeypatch, caplog, without_recording, patched, fault, message
):
    def plant_after_warming_up(task):
        warm_up(task)
        monkeypatch.setattr(*patched, fault)

    warm_up = LanguageTask.warm_up
    monkeypatch.setattr(LanguageTask, "warm_up", plant_after_warming_up)
    settings = settings_for(epochs=0.8, no_eval=True, no_ckpt=True)
    run = run_training(tiny_args(tmp_path / "faulty", settings, compile=True, cuda_graphs=True))
    (warning,) = (line for line in caplog.messages if "CUDA graphs" in line)
    assert message in warning
    plain = run_training(tiny_args(tmp_path / "plain", settings))
    assert read_metrics(run, "grad_norm") == pytest.approx(read_metrics(plain, "grad_norm"), rel=1e-4)


def test_true_is_not_ignored_on_a_cpu(tmp_path, caplog):
    run_training(tiny_args(tmp_path, cuda_graphs=True, max_steps=1))
    assert "`cuda_graphs` is true, but this run is not on a GPU" in caplog.text


@pytest.mark.parametrize(
    ("settings", "changes", "gib", "reason"),
    [
        ({}, {}, 78, ""),
        ({"checkpoint": True}, {}, 78, ""),
        ({"checkpoint": True, "lora.dropout": 0.1, "cuda_graphs": True}, {}, 78, ""),
        ({"lora.dropout": 0.1}, {}, 78, "unmeasured with dropout"),
        ({"lora.enable": False}, {}, 200, "unmeasured with full tuning"),
        ({}, {"degrees": Degrees(replicas=2)}, 78, "unmeasured with several cards"),
        ({"batch_size": 8}, {}, 78, "keeps the card busy"),
        ({"batch_size": 8, "cuda_graphs": True}, {}, 78, ""),
        ({"checkpoint": "offload"}, {}, 78, "on the host"),
        ({"checkpoint": False}, {}, 21.9, "would not fit"),
        ({}, {"compiled": False}, 78, "not compiled"),
        ({}, {"degrees": Degrees(shards=2)}, 78, "exchange tensors"),
        ({}, {"experts": True}, 78, "unmeasured with experts"),
        ({"cuda_graphs": True}, {"experts": True}, 78, ""),
        ({"lora.rank": 4}, {"experts": True}, 78, "routing"),
    ],
)
def test_the_log_says_why_graphs_are_off(monkeypatch, caplog, settings, changes, gib, reason):
    caplog.set_level(logging.INFO, "finetune")
    monkeypatch.setattr("finetune.engine.graphs.peak_flops", lambda device: 989e12)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    shape = MISTRAL_7B
    if changes.pop("experts", False):
        shape = replace(shape, moe=MoeArgs(4, 2, 1024))
    args = tiny_args("run", {"lora.rank": 16, "seq_len": 2048} | settings)
    memory = replace(MemoryModel(args, shape, torch.bfloat16, "cuda", compiled=True), **changes)
    assert replays(memory, gib * GIB, torch.device("cuda")) == (not reason)
    assert reason in caplog.text and bool(caplog.text) == bool(reason)


@pytest.mark.parametrize(
    ("settings", "moe", "reason"),
    [
        ({}, None, ""),
        ({}, MoeArgs(4, 2, 1024), ""),
        ({"compile": False}, None, "not compiled"),
        ({"checkpoint": "offload"}, None, "on the host"),
    ],
)
def test_a_plan_for_an_absent_card_counts_the_graphs_or_says_why_not(caplog, settings, moe, reason):
    shape = replace(MISTRAL_7B, moe=moe)
    on_a_card = {"lora.rank": 16, "param_dtype": "auto", "compile": "auto", "cuda_graphs": True}
    args = tiny_args("run", on_a_card | settings)
    memory, _ = memory_on(80, args, shape, Degrees())
    assert memory.replayed == (not reason)
    assert reason in caplog.text and bool(caplog.text) == bool(reason)
