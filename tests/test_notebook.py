"""Executes example/quickstart.ipynb on the tiny model."""

import json

from tests.test_utils import MODEL_PATH, REPO, read_metrics


def test_the_notebook_trains_plots_and_generates(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.syspath_prepend(REPO / "example")  # where a kernel starts
    names = {}
    for cell in json.loads((REPO / "example/quickstart.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
        if "parameters" in cell["metadata"].get("tags", ()):
            names.update(MODEL=MODEL_PATH, STEPS=3, FOLDER=tmp_path)

    train, held_out = (list(line.get_ydata()) for line in names["axes"].lines)
    assert len(train) == 3 and train == read_metrics(tmp_path / "run", "loss")
    assert held_out[1] < held_out[0]
    assert "Tuned:" in capsys.readouterr().out
