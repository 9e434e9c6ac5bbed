"""`finetune report`: runs' curves, data and settings on one page that needs no network."""

import json
import math
from collections.abc import Iterable
from html import escape
from pathlib import Path
from typing import Any

from finetune.args import require
from finetune.errors import UserError
from finetune.monitoring.chart import Curve, chart
from finetune.run.find import read_record
from finetune.run.folder import SUMMARY_FILE, read_metrics

MAX_RUNS = 100
CHARTS = {
    "Loss": ("train", "loss"),
    "Eval loss": ("eval", "eval_loss"),
    "Learning rate": ("train", "lr"),
    "Gradient norm": ("train", "grad_norm"),
    "Tokens per second": ("train", "wps"),
}
HEAD = """<!doctype html><html lang="en"><meta charset="utf-8"><title>lean-finetune report</title>
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width">"""
STYLE = """
body { font: 15px/1.4 system-ui, sans-serif; color: #222; max-width: 1300px; margin: auto; padding: 1em }
main { display: grid; grid-template-columns: repeat(auto-fill, minmax(340px, 1fr)); gap: 0 2em }
h2 { font-size: 1.1em; margin: 1.4em 0 .4em } table { border-collapse: collapse }
td, th { text-align: left; padding: .2em 1.5em .2em 0; border-bottom: 1px solid #ddd }
td, pre { overflow-wrap: anywhere } pre { white-space: pre-wrap; background: #f5f5f5; padding: .7em }
text { font-size: 13px; fill: #555; text-anchor: middle } .up { text-anchor: end } path { stroke: #e3e3e3 }
polyline { fill: none; stroke: currentColor; stroke-width: 1.6 } circle { fill: currentColor }
"""


def report(*run_dirs: str, out: str = "") -> None:
    """Draw one or more runs on a page: report.html in the first folder, or --out FILE."""
    runs = [run for given in run_dirs for run in _runs_in(Path(given).expanduser())]
    require(0 < len(runs) <= MAX_RUNS, "finetune report", f"takes from 1 to {MAX_RUNS} runs")
    path = (Path(out) if out else Path(run_dirs[0], "report.html")).expanduser()
    try:
        if path.exists():
            with path.open("rb") as file:
                is_report = file.read(len(HEAD)) == HEAD.encode()
            require(is_report, str(path), "exists and is not a report. Name another file with --out")
        path.write_text(_page(runs), encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise UserError(f"Cannot make {path}: {error}. Mend that, or name another file with --out") from error
    print(f"Wrote {path}")


def _runs_in(folder: Path) -> list[Path]:
    if (folder / "run.json").is_file():
        return [folder]
    folds = [record.parent for record in folder.glob("fold_*/run.json")]
    require(bool(folds), str(folder), "holds no run. Name the `run_dir` of `train` or `cv`")
    return sorted(folds, key=lambda fold: (len(fold.name), fold.name))


def _curve(run: Path, kind: str, key: str) -> Curve:
    try:
        points = [(row["step"], row[key]) for row in read_metrics(run, kind) if row.get(key) is not None]
        return [point for point in points if all(map(math.isfinite, point))]
    except (KeyError, TypeError, AttributeError, OverflowError) as error:
        raise UserError(
            f"{run}/metrics.{kind}.jsonl is not as a run writes it. Leave that run out"
        ) from error


def _table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    body = "".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    return "<table><tr>" + "".join(f"<th>{cell}</th>" for cell in header) + f"</tr>{body}</table>"


def _text(value: Any) -> str:
    return escape(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def _page(runs: list[Path]) -> str:
    names = [f'<b class="run{i}">&#9632; {escape(str(run))}</b>' for i, run in enumerate(runs)]
    colours = "".join(f".run{i} {{ color: hsl({215 + 137.5 * i} 70% 40%) }}" for i in range(len(runs)))
    records = [read_record(run / "run.json") for run in runs]
    curves = {title: [_curve(run, *source) for run in runs] for title, source in CHARTS.items()}

    overview = []
    for name, record, losses, evals in zip(names, records, curves["Loss"], curves["Eval loss"], strict=True):
        marks = [evals[0], min(evals, key=lambda point: point[1]), evals[-1]] if evals else []
        cells = [f"{value:.4f} at step {step}" for step, value in marks] or ["none"] * 3
        reached = max((step for step, _ in losses + evals), default=0)
        overview.append([name, f"{reached} of {_text(record.total_steps)}", *cells])
    parts = [HEAD, f"<style>{STYLE}{colours}</style><h1>Training report</h1>"]
    parts.append(_table(("Run", "Steps", "First eval loss", "Lowest", "Last"), overview))
    parts += [
        "<main>",
        *(f"<div><h2>{title}</h2>{chart(of)}</div>" for title, of in curves.items()),
        "</main>",
    ]

    parts.append("<h2>Data and set-up</h2>")
    for name, run in zip(names, runs, strict=True):
        file = run / SUMMARY_FILE
        summary = file.read_text(encoding="utf-8", errors="replace") if file.exists() else "Not recorded."
        parts.append(f"{name}<pre>{escape(summary)}</pre>")

    keys = dict.fromkeys(key for record in records for key in record.settings)
    rows = [[escape(key), *(_text(record.settings.get(key)) for record in records)] for key in keys]
    if differing := [row for row in rows if len(set(row[1:])) > 1]:
        parts += ["<h2>Settings that differ</h2>", _table(["Key", *names], differing)]
    shared = [row[:2] for row in rows if row not in differing]
    parts += [f"<h2>{'Shared settings' if differing else 'Settings'}</h2>", _table(("Key", "Value"), shared)]
    return "\n".join(parts) + "\n"
