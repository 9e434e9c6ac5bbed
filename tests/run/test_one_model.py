"""A run's folder means one checkpoint, to every command."""

import json

import pytest

from finetune.inference.saved import open_saved
from tests.run.test_pick import eval_losses
from tests.run.test_resume import steps_saved, stop_at
from tests.test_utils import read_metrics, run_training, tiny_args, write_chats


def judged(tmp_path, rows):
    pairs = [(f"Say {number}.", str(number)) for number in range(rows)]
    eval_data = write_chats(tmp_path / "eval.jsonl", pairs)
    return {"data.eval_instruct_data": eval_data, "eval_freq": 1, "num_ckpt_keep": 1}


@pytest.mark.parametrize(("rows", "kept", "loss"), [(10, [1, 3], "2.0000"), (9, [3], "4.0000")])
def test_ten_eval_rows_choose_the_checkpoint(tmp_path, caplog, rows, kept, loss):
    args = tiny_args(tmp_path / "run", judged(tmp_path, rows))
    chosen = tmp_path / f"run/checkpoints/checkpoint_00000{kept[0]}"
    for _ in ("trains", "has finished"):
        caplog.clear()
        with eval_losses(5, 2, 3, 4):
            run = run_training(args)
        assert f"{chosen}, with eval loss {loss}" in caplog.messages[-1]
    assert steps_saved(run) == kept and open_saved(str(run)).origin.checkpoint == chosen


def test_another_run_takes_the_best_weights_or_goes_on_from_the_newest_step(tmp_path):
    settings = judged(tmp_path, 10)
    store = f"file://{tmp_path}/store"
    with eval_losses(5, 2, 3, 4):
        run = run_training(tiny_args(tmp_path / "run", settings, ckpt_store=store))

    def first_loss(name, path):
        start = {"resume.path": path, "resume.load": "weights", "no_eval": True}
        return read_metrics(run_training(tiny_args(tmp_path / name, start, max_steps=1)), "loss")

    of_the_best = first_loss("best", run / "checkpoints/checkpoint_000001")
    assert first_loss("folder", run) == first_loss("url", store) == of_the_best
    assert first_loss("newest", f"{store}/checkpoints/checkpoint_000003") != of_the_best
    longer = run_training(tiny_args(tmp_path / "longer", settings | {"resume.path": run}, max_steps=4))
    assert read_metrics(longer, "wps")[:3] == read_metrics(run, "wps")


def test_resuming_keeps_the_stored_number_of_checkpoints(tmp_path):
    run, store = tmp_path / "run", tmp_path / "store"
    settings = {"ckpt_freq": 1, "no_eval": True, "ckpt_store": f"file://{store}"}
    stop_at(4, tiny_args(run, settings, max_steps=5, num_ckpt_keep="null"))
    run_training(tiny_args(run, settings, max_steps=5))
    assert steps_saved(run) == steps_saved(store) == [1, 2, 3, 4, 5]
    assert json.loads((run / "run.json").read_text())["settings"]["num_ckpt_keep"] is None

    run_training(tiny_args(run, settings, max_steps=6, num_ckpt_keep=3))  # the default, but given
    assert steps_saved(run) == steps_saved(store) == [4, 5, 6]
