"""Executes example/quickstart.ipynb on the tiny model."""

import json

import finetune
from tests.test_utils import MODEL_PATH, REPO, read_metrics


def test_the_notebook_trains_plots_answers_scores_and_exports(tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.syspath_prepend(REPO / "example")  # where a kernel starts
    names = {}
    for cell in json.loads((REPO / "example/quickstart.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
        if "parameters" in cell["metadata"].get("tags", ()):
            names.update(
                MODEL=MODEL_PATH, ROWS=40, FOLDER=tmp_path, SETTINGS={"max_steps": 3, "seq_len": 256}
            )

    train, held_out = (list(line.get_ydata()) for line in names["axes"].lines)
    assert train == read_metrics(tmp_path / "run", "loss")
    assert held_out[-1] < held_out[0]
    assert list(names["scores"]["fields"]) == ["drink", "size", "count", "takeaway"]
    exported = finetune.load(tmp_path / "merged")
    ask = "Two big mochas to go, please."
    assert exported.generate(ask, system=names["orders"].SYSTEM, max_tokens=40) == names["answers"][:1]
