"""The logged speed and time left, on a clock that the test moves."""

from types import SimpleNamespace

import pytest
import torch

from finetune.engine.own import OwnEngine
from finetune.monitoring.monitor import Monitor
from tests.test_utils import read_metrics, run_training, tiny_args


@pytest.mark.parametrize("lag", [0, 1])  # as on a CPU and on a GPU, where the last step is read at once
def test_compiling_and_evaluating_are_kept_out(tmp_path, monkeypatch, lag):
    now, passes, plain_loss = [0.0], [], OwnEngine.loss

    def loss(task, batch):
        if torch.is_grad_enabled():
            passes.append(batch)
            now[0] += 2
        else:
            now[0] += 500
        if len(passes) == 3 and torch.is_grad_enabled():
            torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
            now[0] += 60
        return plain_loss(task, batch)

    torch._dynamo.reset()
    monkeypatch.setattr(OwnEngine, "loss", loss)
    monkeypatch.setattr(Monitor, "lag", lag)
    monkeypatch.setattr("finetune.monitoring.monitor.time", SimpleNamespace(monotonic=lambda: now[0]))
    run = run_training(tiny_args(tmp_path, max_steps=5, eval_freq=2))
    speeds = [tokens / 2 for tokens in read_metrics(run, "tokens")]
    assert read_metrics(run, "wps") == [*speeds[:2], None, *speeds[3:]]
    assert read_metrics(run, "avg_wps")[-1] == (sum(speeds) - speeds[2]) / 4
    assert read_metrics(run, "eta_in_seconds") == [8, 6, 4, 2, 0]
