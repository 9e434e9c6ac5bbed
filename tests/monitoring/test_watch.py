"""Trackers, read back offline with their own libraries; the report; the profiler."""

import json
import os
import re
import struct
import sys
import threading
from html.parser import HTMLParser

import pytest

from finetune.errors import UserError
from finetune.monitoring.report import MAX_POINTS, chart
from finetune.monitoring.trackers import NO_TELEMETRY
from tests.run.test_pick import finetune
from tests.run.test_resume import after_step, snapshot
from tests.test_utils import read_metrics, run_training, tiny_args

SECRET = "5ec4e7" * 6 + "abcd"


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    folders = {f"WANDB_{kind}_DIR": str(tmp_path / "home") for kind in ("CACHE", "CONFIG", "DATA")}
    for name, value in (NO_TELEMETRY | folders | {"WANDB_MODE": "offline", "WANDB_API_KEY": SECRET}).items():
        monkeypatch.setenv(name, value)


def wandb_records(path):
    """The file is a LevelDB log after a 7-byte header: blocks of 32 KiB, with records cut at their ends."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, whole = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        _, size, kind = struct.unpack_from("<IHB", content, at)
        whole, at = whole + content[at + 7 : at + 7 + size], at + 7 + size
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):  # whole, or a last part
            yield Record.FromString(whole)
            whole = b""


def test_a_resumed_run_has_each_step_once_in_every_tracker(tmp_path, caplog):
    import wandb
    from mlflow import MlflowClient
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run, store = tmp_path / "run", (tmp_path / "mlruns").as_uri()
    settings = {"tensorboard": True, "wandb.project": "tests", "mlflow.tracking_uri": store}
    args = tiny_args(run, settings, max_steps=4, ckpt_freq=2, eval_freq=2)
    with after_step(3, lambda: 1 / 0), pytest.raises(ZeroDivisionError):  # step 3 is logged, and lost
        run_training(args)
    run_training(args)
    wandb.teardown()
    assert "Logging to" not in caplog.text

    board, client = EventAccumulator(str(run / "tensorboard")).Reload(), MlflowClient(store)
    (tracked,) = client.search_runs([client.get_experiment_by_name("lean-finetune").experiment_id])
    assert (tracked.info.status, tracked.data.params["optim.lr"]) == ("FINISHED", "0.01")
    files = sorted(run.glob("wandb/offline-run-*/*.wandb"), key=os.path.getmtime)
    assert len({file.name for file in files}) == 1  # one id
    records = list(wandb_records(files[-1]))
    assert not any(record.HasField("stats") or record.HasField("output_raw") for record in records)
    items = ({i.key or i.nested_key[0]: json.loads(i.value_json) for i in r.history.item} for r in records)
    history = [row for row in items if row]

    for kind, key in (("train", "loss"), ("train", "lr"), ("eval", "eval_loss")):
        name = f"{kind}/{key}"
        for curve in (
            [(event.step, event.value) for event in board.Scalars(name)],
            [(metric.step, metric.value) for metric in client.get_metric_history(tracked.info.run_id, name)],
            [(row["_step"], row[name]) for row in history if name in row],
        ):
            assert [step for step, _ in curve] == read_metrics(run, "step", kind)
            assert [value for _, value in curve] == pytest.approx(read_metrics(run, key, kind))
    assert not [path for path, content in snapshot(tmp_path).items() if SECRET.encode() in content]


def test_a_tracker_that_fails_or_hangs_ends_no_run(tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(f"no answer from http://me:{SECRET}@localhost/api?token={SECRET}")

    released = threading.Event()
    monkeypatch.setattr("mlflow.MlflowClient.log_batch", refuse)
    monkeypatch.setattr("finetune.monitoring.trackers._to_tensorboard", lambda *_: released.wait())
    monkeypatch.setattr("finetune.monitoring.trackers.CLOSE_SECONDS", 1)
    run = run_training(tiny_args(tmp_path / "run", {"mlflow.tracking_uri": tmp_path / "m"}, tensorboard=True))
    released.set()
    for thread in threading.enumerate():
        if thread.name == "mlflow":
            thread.join()
    assert read_metrics(run, "step") == [1, 2, 3] and SECRET not in caplog.text
    assert "mlflow failed" in caplog.text and "tensorboard did not finish" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tensorboard": True}, r'pip install ".\[tensorboard\]"'),
        ({"optim.name": "schedule_free"}, r'pip install ".\[schedulefree\]"'),
        ({"mlflow.tracking_uri": f"http://me:{SECRET}@localhost"}, "Set MLFLOW_TRACKING_URI"),
        ({"mlflow.experiment_name": "x"}, "tracking_uri` is missing"),
        ({"wandb.offline": True}, "needs `wandb.project`"),
        ({"profile.steps": [4]}, "past step 3"),
    ],
)
def test_refusals_come_before_anything_is_written(tmp_path, monkeypatch, settings, message):
    for module in ("tensorboard", "schedulefree"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=message) as refusal:
        run_training(tiny_args(tmp_path, settings))
    assert SECRET not in str(refusal.value) and not (tmp_path / "args.yaml").exists()


def test_the_report_and_the_profile(tmp_path, caplog):
    plain = run_training(tiny_args(tmp_path / "<script>&", no_eval=True))
    traced = run_training(tiny_args(tmp_path / "traced", {"profile.steps": [2], "optim.lr": 0.02}))
    (trace,) = traced.glob("profile/*")
    names = {event["name"] for event in json.loads(trace.read_text())["traceEvents"]}
    assert "aten::_fused_adamw_" in names and "step_000002" in trace.name and "Self CPU" in caplog.text
    assert read_metrics(traced, "loss")[0] == read_metrics(plain, "loss")[0]

    for _ in range(2):  # its own page may be replaced
        finetune("report", plain, traced)
    page, tags, parser = (plain / "report.html").read_text(), [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(page)
    assert not any(tag == "script" or {"src", "href"} & given.keys() for tag, given in tags)
    lines = [given["points"].split() for tag, given in tags if tag == "polyline"]
    assert [len(line) for line in lines] == [3, 3, 0, 2, 3, 3, 3, 3, 3, 3]
    heights, losses = [float(point.split(",")[1]) for point in lines[1]], read_metrics(traced, "loss")
    assert sorted(range(3), key=heights.__getitem__) == sorted(range(3), key=lambda i: -losses[i])
    assert "train.jsonl: 48 rows" in page and "<td>optim.lr</td><td>0.01</td><td>0.02</td>" in page

    for words, message in (
        ([tmp_path], "holds no run"),
        ([plain, "--out", plain / "run.json"], "not a report"),
    ):
        with pytest.raises(SystemExit, match=message):
            finetune("report", *words)


@pytest.mark.parametrize("values", [[0], [3, 3], [1e-9, 2e-9], [1, 1 + 1e-15], [-1, 1e30], range(5000)])
def test_every_curve_stays_inside_its_chart(values):
    points = re.search('points="(.*?)"', chart([list(enumerate(values))]))[1].split()
    assert 0 < len(points) <= MAX_POINTS
    assert all(0 <= x <= 480 and 0 <= y <= 260 for x, y in (map(float, p.split(",")) for p in points))
