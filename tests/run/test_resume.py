"""Stopping and carrying on, against runs that were never stopped."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import safetensors.torch
import torch

from finetune.errors import UserError
from finetune.monitoring.monitor import Monitor
from finetune.ranks.group import get_rank, get_world_size
from finetune.run.record import Record, dotted_settings
from finetune.run.settings import changed_settings
from tests.test_utils import (
    DATA_PATH,
    MODEL_PATH,
    assert_same_run,
    last_checkpoint,
    read_metrics,
    run_training,
    saved_weights,
    setup_mp_test_dist,
    spawn_for_all_world_sizes,
    tiny_args,
    write_chats,
)

CASES = {
    f"{kind}-{dtype}": settings | {"param_dtype": dtype, "packs_per_step": 2, "max_steps": 5}
    for kind, settings in (("lora", {"lora.dropout": 0.2}), ("full", {"lora.enable": False}))
    for dtype in ("float32", "bfloat16")
}


@contextmanager
def after_step(number, action):
    plain = Monitor.record

    def record(monitor, step, *args, **kwargs):
        plain(monitor, step, *args, **kwargs)
        if step == number:
            action()

    with patch.object(Monitor, "record", record):
        yield


def stop_at(step, args, number=signal.SIGTERM):
    """Only the last rank gets the signal."""
    handler, is_last = signal.getsignal(number), get_rank() == get_world_size() - 1
    with (
        after_step(step, lambda: is_last and signal.raise_signal(number)),
        pytest.raises(KeyboardInterrupt, match=number.name),
    ):
        run_training(args)
    assert signal.getsignal(number) == handler


def steps_saved(run_dir):
    return sorted(int(path.name[-6:]) for path in run_dir.glob("checkpoints/checkpoint_*"))


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_identical(run_dir, reference):
    assert_same_run(run_dir, reference, tolerance=0)
    for key in ("step", "lr", "epoch", "loss_scale"):
        assert read_metrics(run_dir, key) == read_metrics(reference, key)
    ours, theirs = (
        [path.read_bytes() for path in sorted(last_checkpoint(run).glob("state/*.distcp"))]
        for run in (run_dir, reference)
    )
    assert ours and ours == theirs  # the masters and the moments


def _break_and_compare(folder, settings, stops):
    """Each row fills a pack, so the first epoch ends in step 3."""
    folder.mkdir(exist_ok=True)
    rows = [(f"Say {n}.", f"{n}{n * n}" * 25) for n in range(4, 9)]
    settings = settings | {
        "data.instruct_data": write_chats(folder / f"train-{get_rank()}.jsonl", rows),
        "data.eval_instruct_data": write_chats(folder / f"eval-{get_rank()}.jsonl", [("Say 3.", "39")]),
    }
    unbroken = run_training(tiny_args(folder / "unbroken", settings))
    args = tiny_args(folder / "broken", settings)
    for step, number in stops.items():
        stop_at(step, args, number)
    broken = run_training(args)
    epochs = read_metrics(broken, "epoch")
    assert steps_saved(broken) == [*stops, 5] and epochs[1] < 1 < epochs[3]
    assert_identical(broken, unbroken)


@pytest.mark.parametrize("settings", [*CASES.values(), CASES["lora-float32"] | {"param_dtype": "float16"}])
def test_resumed_equals_unbroken(tmp_path, settings):
    _break_and_compare(tmp_path, settings, {2: signal.SIGUSR1, 4: signal.SIGINT})


def _moving(tmp_path, lora, name):
    """The step's size is left to the first start."""
    return tiny_args(tmp_path / f"{name}-{lora}", {"lora.enable": lora, "optim.eps": 1e-4}, max_steps=4)


def _first_on_two_ranks(rank, world_size, filename, _, tmp_path):
    setup_mp_test_dist(rank, world_size, filename)
    for name, settings in CASES.items():
        _break_and_compare(tmp_path / name, settings, {2: signal.SIGTERM})
    for lora in (True, False):
        run_training(_moving(tmp_path, lora, "stays"))
        stop_at(1, _moving(tmp_path, lora, "moves"))


def _back_on_two_ranks(rank, world_size, filename, _, tmp_path):
    setup_mp_test_dist(rank, world_size, filename)
    for lora in (True, False):
        run_training(_moving(tmp_path, lora, "moves"))


@pytest.mark.slow
def test_on_two_ranks_and_from_two_to_one_and_back(tmp_path):
    spawn_for_all_world_sizes(_first_on_two_ranks, [2], [tmp_path])
    for lora in (True, False):
        stop_at(3, _moving(tmp_path, lora, "moves"))
    spawn_for_all_world_sizes(_back_on_two_ranks, [2], [tmp_path])
    for lora in (True, False):
        assert_same_run(tmp_path / f"moves-{lora}", tmp_path / f"stays-{lora}")
    sizes = [path.stat().st_size for path in last_checkpoint(tmp_path / "stays-False").glob("state/*.distcp")]
    assert len(sizes) == 2 and min(sizes) > 0.7 * max(sizes)


def test_a_finished_run_says_so_and_can_be_extended(tmp_path, caplog):
    settings = {"optim.schedule": "constant", "no_eval": True}
    run = run_training(tiny_args(tmp_path / "run", settings))
    before = snapshot(run)
    with ThreadPoolExecutor() as thread:  # where there are no signals
        thread.submit(run_training, tiny_args(run, settings)).result()
        assert "finished at step 3" in caplog.text and snapshot(run) == before
        thread.submit(run_training, tiny_args(run, settings, max_steps=5)).result()
    assert "from 3 to 5 steps. The learning rate stays at 0.01" in caplog.text
    whole = run_training(tiny_args(tmp_path / "whole", settings, max_steps=5))
    assert read_metrics(run, "loss") == read_metrics(whole, "loss")

    unsaved = run_training(tiny_args(tmp_path / "unsaved", no_ckpt=True))
    before = snapshot(unsaved)
    assert snapshot(run_training(tiny_args(unsaved, no_ckpt=True))) == before


def test_saving_by_epoch_and_by_the_clock(tmp_path):
    settings = {"packs_per_step": 8, "ckpt_freq": "epoch", "num_ckpt_keep": None, "no_eval": True}
    run = run_training(tiny_args(tmp_path / "run", settings, epochs=1))
    once = sum(read_metrics(run, "tokens"))
    stop_at(4, tiny_args(run, settings, epochs=3))
    epochs = [0, *read_metrics(run_training(tiny_args(run, settings, epochs=3)), "epoch")]
    for length in (3, 2.5, 1):  # finished, however little is asked for
        assert sum(read_metrics(run_training(tiny_args(run, settings, epochs=length)), "tokens")) == 3 * once
    ends = {step for step in range(1, len(epochs)) if int(epochs[step]) > int(epochs[step - 1])}
    assert len(ends) == 3 and steps_saved(run) == sorted(ends | {4})
    assert steps_saved(run_training(tiny_args(tmp_path / "clock", ckpt_minutes=1e-9)))[0] == 1
    assert steps_saved(run_training(tiny_args(tmp_path / "never", ckpt_minutes=0))) == [3]


def test_changes_are_named_and_refused(tmp_path, caplog):
    run = tmp_path / "run"
    stop_at(1, tiny_args(run))
    before = snapshot(run)
    moved, edited = (shutil.copytree(MODEL_PATH, tmp_path / name) for name in ("moved", "edited"))
    weights = safetensors.torch.load_file(moved / "consolidated.safetensors")
    weights["layers.1.feed_forward.w2.weight"][3, 5] += 1e-3
    safetensors.torch.save_file(weights, edited / "consolidated.safetensors")
    other_data = {"data.instruct_data": write_chats(tmp_path / "other.jsonl", [("a", "b")])}
    for change, named in (
        ({"optim.lr": 0.5}, "`optim.lr` was 0.01 and is now 0.5"),
        ({"packs_per_step": 2}, "`packs_per_step` was 1"),
        ({"model_id_or_path": edited}, "base weights changed"),
        (other_data, "training data"),
        ({"resume.path": tmp_path}, "asks for another start"),
    ):
        with pytest.raises(UserError, match=f"{named}"):
            run_training(tiny_args(run, change))
        assert snapshot(run) == before

    harmless = {"model_id_or_path": moved, "data.instruct_data": shutil.copy(DATA_PATH, tmp_path)}
    stop_at(2, tiny_args(run, harmless, batch_size=2, checkpoint=True, param_dtype="auto", ckpt_freq=7))
    assert read_metrics(run, "loss") == read_metrics(run_training(tiny_args(tmp_path / "same")), "loss")[:2]
    run_training(tiny_args(run, other_data | {"resume.strict": False}))
    assert "Carrying on although the training data" in caplog.text and read_metrics(run, "step") == [1, 2, 3]


def test_a_setting_that_is_newer_than_the_run_had_its_default():
    stored = dotted_settings(tiny_args("run", packs_per_step=1))
    del stored["max_norm"]
    record = Record("id", stored, "", None, {}, 3)
    assert not changed_settings(tiny_args("run"), record)
    assert list(changed_settings(tiny_args("run", max_norm=2), record)) == ["max_norm"]


def test_two_live_runs_cannot_share_a_folder(tmp_path):
    def start_another():
        with pytest.raises(UserError, match="run_dir.*live run"):
            run_training(tiny_args(tmp_path))

    with after_step(1, start_another):
        run_training(tiny_args(tmp_path))
    assert read_metrics(tmp_path, "step") == [1, 2, 3]


def test_starting_from_another_run(tmp_path):
    source = run_training(tiny_args(tmp_path / "source", {"lora.scaling": 4}, ckpt_freq=2))
    second, before = source / "checkpoints/checkpoint_000002", snapshot(source)

    def start(name, path, load, **more):
        settings = {"resume.path": path, "resume.load": load, "lora.scaling": 4} | more
        return run_training(tiny_args(tmp_path / name, settings))

    assert_identical(start("all", second, "all"), source)
    scheduled = start("scheduled", second, "weights_and_schedule")
    assert read_metrics(scheduled, "step") == [3]
    assert read_metrics(scheduled, "lr") == read_metrics(source, "lr")[2:]
    assert read_metrics(scheduled, "tokens") == read_metrics(source, "tokens")[:1]

    last, tuned = last_checkpoint(source), read_metrics(source, "eval_loss", "eval")[-1]
    plain = shutil.copytree(last / "consolidated", tmp_path / "plain")  # as mistral-finetune writes one
    safetensors.torch.save_file(saved_weights(source), plain / "lora.safetensors")
    for index, path in enumerate((source, last / "peft", last / "consolidated/lora.safetensors", plain)):
        run = start(f"weights-{index}", path, "weights", **({"lora.scaling": 1} if index else {}))
        assert read_metrics(run, "eval_loss", "eval")[0] == pytest.approx(tuned, abs=1e-5)
        assert read_metrics(run, "step") == [1, 2, 3]
    start("weights-0", source, "weights", max_steps=4)  # its own checkpoint now comes first
    assert steps_saved(tmp_path / "weights-0") == [3, 4]

    for path, load, more, said in (
        (source, "all", {}, "no step is left"),
        (second, "all", {"seed": 5}, "`seed` was 0"),
        (source, "weights", {"lora.scaling": 1}, "`lora.scaling: 4.0`"),
        (source, "weights", {"lora.rank": 2}, "Set `lora.rank: 4`"),
        (last / "peft", "weights", {"lora.rank": 2}, "`lora.rank: 4`"),
        (plain, "weights", {"lora.rank": 2}, "`lora.rank: 4`"),
        (last / "peft", "weights", {"lora.target_modules": "wq"}, "also holds"),
        (last / "peft", "all", {}, "resume.load: weights"),
        (tmp_path / "absent", "all", {}, "does not exist"),
    ):
        with pytest.raises(UserError, match=said):
            start("refused", path, load, **more)
    assert snapshot(source) == before


def test_an_adapter_that_peft_wrote_is_a_start(tmp_path):
    from peft import LoraConfig, get_peft_model

    from finetune.tasks.inputs import open_inputs
    from tests.test_training import their_loss
    from tests.tiny_models import family_folder, their_model

    torch.manual_seed(0)
    folder = family_folder("smollm2")
    config = LoraConfig(r=4, lora_alpha=12, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = get_peft_model(their_model(folder), config)
    model.save_pretrained(tmp_path / "adapter")
    settings = {"resume.path": tmp_path / "adapter", "resume.load": "weights", "lora.target_modules": "wq,wv"}
    args = tiny_args(tmp_path / "run", settings, model_id_or_path=folder, max_steps=1)
    (held_out,) = open_inputs(args).datasets.eval
    wanted = their_loss(model, [held_out.sample(i) for i in range(len(held_out.sizes))]).item()
    assert read_metrics(run_training(args), "eval_loss", "eval")[0] == pytest.approx(wanted, abs=1e-4)


def test_the_date_of_the_first_start_is_kept(tmp_path):
    stop_at(1, tiny_args(tmp_path))
    first = json.loads((tmp_path / "run.json").read_text())["date"]
    with patch("finetune.run.start.date") as calendar:
        calendar.today().isoformat.return_value = "2099-01-01"
        run_training(tiny_args(tmp_path))
    assert json.loads((last_checkpoint(tmp_path) / "state/run.json").read_text())["date"] == first
