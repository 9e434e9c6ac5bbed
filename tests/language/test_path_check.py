"""The check before the first step, on the CPU: planted faults are caught, and sound paths pass."""

import logging
import re

import numpy as np
import pytest
import torch

import finetune.loss
from finetune.build.path_check import distances, result_of
from finetune.engine import graphs as replay
from finetune.engine import training
from finetune.engine.own import OwnEngine
from finetune.engine.training import TrainingEngine
from finetune.errors import UserError
from finetune.model.attention import lay_out
from finetune.tasks.supervised import LanguageTask
from tests.build.test_speedups import Tensors, emulates_float8
from tests.language.test_replay import Rerunner
from tests.preference.common import pair_args
from tests.test_utils import (
    assert_same_run,
    read_metrics,
    run_training,
    saved_weights,
    setup_mp_test_dist,
    spawn_for_all_world_sizes,
    tiny_args,
    write_chats,
    write_native_model,
)
from tests.tiny_models import FAMILIES, family_folder

pytest.importorskip("triton")

SETTINGS = {"optim.eps": 1e-4, "max_steps": 2}


def take_the_gpus_choices(patch):
    """Fused LoRA, padded batches and replays, with `auto` on. Nothing is compiled, which keeps this quick."""
    patch.setattr(torch, "compile", lambda function, **options: function)
    patch.setattr("finetune.loss._compiled_score", finetune.loss._compiled_score.__wrapped__)
    patch.setattr("finetune.build.speedups.has_flex_attention", lambda device: True)
    patch.setattr(training, "resolve_compile", lambda setting, *_: setting is not False)
    patch.setattr(replay, "Recorder", Rerunner)
    patch.setattr(training, "replays", lambda memory, *_: memory.args.cuda_graphs is True)


@pytest.fixture
def as_on_a_gpu(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "finetune")
    take_the_gpus_choices(monkeypatch)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return run_training(tiny_args(tmp_path_factory.mktemp("plain"), SETTINGS))


@pytest.fixture
def replaying(monkeypatch, as_on_a_gpu):
    """The plain attention kernel holds its forest on the host, so a replay is handed that too."""

    def replay_with_layout(recording, batch):
        recording.inputs.layout.attend = batch.layout.attend
        plain_replay(recording, batch)

    plain_replay = replay.Recording.replay
    monkeypatch.setattr(replay.Recording, "replay", replay_with_layout)


def halve_the_gradient_of_a(patch):
    from finetune.model.kernels import fused_lora

    def halving(*args):
        x_grad, a_grad = right(*args)
        return x_grad, a_grad / 2

    right = fused_lora._enter_backward
    patch.setattr(fused_lora, "_enter_backward", halving)


def let_documents_see_each_other(patch):
    def as_one_document(engine, tokens, positions, compiled=False):
        x, layout = right(engine, tokens, positions, compiled)
        if compiled:
            whole = lay_out(np.arange(len(tokens)), engine.args.windows, engine.device, engine.dtype)
            layout.attend = whole.attend
        return x, layout

    right = OwnEngine.inputs
    patch.setattr(OwnEngine, "inputs", as_one_document)


def make_a_nan(patch):
    def with_nan(*args):
        losses, grad = right(*args)
        grad[0, 0] = torch.nan
        return losses, grad

    right = finetune.loss._fusable_score
    patch.setattr(finetune.loss, "_fusable_score", with_nan)


def replay_stale_tokens(patch):
    all_tensors = replay._tensors_of
    patch.setattr(replay, "_tensors_of", lambda batch: all_tensors(batch)[1:])


def replay_stale_adapters(patch):
    def record(recorder, work):
        params = work.func.__self__.params
        recorded = [param.detach().clone() for param in params]

        def launch():
            live = [param.data for param in params]
            for param, stale in zip(params, recorded, strict=True):
                param.data = stale
            work()
            for param, data in zip(params, live, strict=True):
                param.data = data

        return launch

    patch.setattr(Rerunner, "record", record)


def verdicts(caplog):
    return [line for line in caplog.messages if line.startswith("The compiled path")]


@pytest.mark.parametrize(
    ("plant", "cause", "path"),
    [
        (halve_the_gradient_of_a, r"lora_A is 50.0% from that of the plain path", "without fused LoRA"),
        (let_documents_see_each_other, r"is [\d.]+% from that of the plain path", "by the plain path"),
        (make_a_nan, "is not finite", "by the plain path"),
        (replay_stale_tokens, r"% from that of a pass that is not replayed", "without CUDA graphs"),
        (replay_stale_adapters, r"% from that of the plain path", "without CUDA graphs"),
    ],
)
def test_a_planted_fault_is_caught(tmp_path, monkeypatch, caplog, plain, replaying, plant, cause, path):
    plant(monkeypatch)
    stepped_down = run_training(tiny_args(tmp_path / "auto", SETTINGS, compile="auto", cuda_graphs=True))
    (line,) = verdicts(caplog)
    assert re.search(cause, line) and f"Going on {path}" in line
    assert_same_run(stepped_down, plain)

    with pytest.raises(UserError, match=f"{cause}.*Set `compile: false`"):
        run_training(tiny_args(tmp_path / "true", SETTINGS, compile=True, cuda_graphs=True))
    assert not list((tmp_path / "true").glob("checkpoints/*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("args_of", "settings", "plant"),
    [
        (tiny_args, {"param_dtype": "bfloat16"}, halve_the_gradient_of_a),
        (tiny_args, {"param_dtype": "float16"}, let_documents_see_each_other),
        (tiny_args, {"lora.enable": False, "param_dtype": "bfloat16"}, let_documents_see_each_other),
        (tiny_args, {"model_id_or_path": "mixtral", "param_dtype": "bfloat16"}, let_documents_see_each_other),
        pytest.param(
            tiny_args,
            {"base_dtype": "float8", "param_dtype": "bfloat16"},
            halve_the_gradient_of_a,
            marks=emulates_float8,
        ),
        (pair_args, {"param_dtype": "bfloat16"}, halve_the_gradient_of_a),
    ],
)
def test_each_kind_of_run_is_checked(tmp_path, monkeypatch, caplog, as_on_a_gpu, args_of, settings, plant):
    monkeypatch.setattr("finetune.model.quantised.has_float8_kernel", lambda *args: True)
    if "model_id_or_path" in settings:
        settings = settings | {"model_id_or_path": family_folder(settings["model_id_or_path"])}
    run_training(args_of(tmp_path / "sound", settings, compile=True, max_steps=1))
    assert re.search(
        r"agrees with the plain path: the loss within .*%. The check took [\d.]+ s", *verdicts(caplog)
    )
    plant(monkeypatch)
    with pytest.raises(UserError, match="from that of the plain path"):
        run_training(args_of(tmp_path / "faulty", settings, compile=True, max_steps=1))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("family", FAMILIES)
def test_no_family_is_rejected(tmp_path, caplog, as_on_a_gpu, family, dtype):
    settings = {"param_dtype": dtype, "compile": True, "max_steps": 1, "no_ckpt": True, "no_eval": True}
    run_training(tiny_args(tmp_path, settings, model_id_or_path=family_folder(family)))
    assert "agrees" in verdicts(caplog)[0]


@pytest.mark.parametrize(
    "settings", [{"lora.dropout": 0.3}, {"param_dtype": "bfloat16"}, {"lora.enable": False}]
)
def test_the_check_leaves_no_trace_even_on_resuming(tmp_path, monkeypatch, caplog, replaying, settings):
    def train(name):
        for steps in (2, 4):
            args = tiny_args(tmp_path / name, settings, compile=True, cuda_graphs=True, max_steps=steps)
            run = run_training(args)
        return run

    def noting_the_random_state(task):
        before = torch.get_rng_state()
        warm_up(task)
        is_untouched.append(torch.equal(before, torch.get_rng_state()))

    is_untouched, warm_up = [], LanguageTask.warm_up
    monkeypatch.setattr(LanguageTask, "warm_up", noting_the_random_state)
    checked = train("checked")
    assert len(verdicts(caplog)) == 2 and is_untouched == [True, True]

    monkeypatch.setattr(training, "Reference", lambda *_: None)
    monkeypatch.setattr(training, "take_first_right_path", lambda paths, *_: paths[0].take())
    unchecked = train("unchecked")
    assert read_metrics(checked, "loss") == read_metrics(unchecked, "loss")
    torch.testing.assert_close(saved_weights(checked), saved_weights(unchecked), atol=0, rtol=0)


@pytest.mark.parametrize("settings", [{}, {"checkpoint": True}, {"checkpoint": True, "lora.enable": False}])
def test_the_check_takes_no_more_memory_than_the_run(tmp_path, monkeypatch, as_on_a_gpu, settings):
    def noting_the_peak(*args):
        warm_up(*args)
        peaks.append(seen.peak)
        seen.peak = 0

    peaks, warm_up = [], TrainingEngine.warm_up
    monkeypatch.setattr(TrainingEngine, "warm_up", noting_the_peak)
    monkeypatch.setattr(
        TrainingEngine, "_compile_ahead", lambda *_: None
    )  # a full micro-batch, as a step has
    model = write_native_model(tmp_path / "model", dim=64, hidden_dim=224, n_layers=3, vocab_size=2048)
    data = write_chats(tmp_path / "long.jsonl", [(str(i), "x" * 116) for i in range(8)])
    settings = settings | {"data.instruct_data": data, "data.share_prefixes": False, "no_eval": True}
    with Tensors() as seen:
        sizes = {"seq_len": 512, "max_steps": 2, "no_ckpt": True}
        run_training(tiny_args(tmp_path / "run", settings | sizes, model_id_or_path=model, compile=True))
    assert peaks[0] < seen.peak


def _train_with_a_fault_on_rank_1(rank, world_size, filename, _, runs):
    setup_mp_test_dist(rank, world_size, filename)
    with pytest.MonkeyPatch.context() as patch:
        take_the_gpus_choices(patch)
        if rank == 1:
            halve_the_gradient_of_a(patch)
        *stepping_down, stopping = runs
        for args in stepping_down:
            run_training(args)
        with pytest.raises(UserError, match="lora_A is 50.0%"):
            run_training(stopping)


@pytest.mark.slow
def test_ranks_step_down_or_stop_together(tmp_path):
    settings = SETTINGS | {"packs_per_step": 2}
    runs = [
        tiny_args(tmp_path / "shards", settings, compile="auto"),
        tiny_args(tmp_path / "replicas", settings | {"parallel.dp_degree": 2}, compile="auto"),
        tiny_args(tmp_path / "true", settings, compile=True),
    ]
    spawn_for_all_world_sizes(_train_with_a_fault_on_rank_1, [2], [runs])
    plain = run_training(tiny_args(tmp_path / "plain", settings))
    assert_same_run(tmp_path / "shards", plain)
    assert_same_run(tmp_path / "replicas", plain)


def test_folded_gradients_keep_their_distance():
    torch.manual_seed(0)
    gradient = torch.randn(700, 3) @ torch.randn(3, 512)  # of low rank, as real ones nearly are
    other = gradient + 0.2 * torch.randn(700, 1) * torch.randn(512)
    got, wanted = (result_of({}, [("layers.0.w.weight", x)]) for x in (other, gradient))
    exact = ((other - gradient).norm() / gradient.norm()).item()
    assert distances(got, wanted) == {"layers.*.w": pytest.approx(exact, rel=0.1)}
