"""Runs' curves, scores, data and settings on one page that needs no network."""

import json
import math
from collections.abc import Iterable
from html import escape
from pathlib import Path
from typing import Any

from finetune.errors import UserError
from finetune.monitoring.chart import Curve, chart
from finetune.monitoring.score_section import SCORE_STYLE, score_section
from finetune.run.eval_history import first_comparable_step
from finetune.run.folder import SUMMARY_FILE, read_metrics
from finetune.run.read_back import read_record
from finetune.run.record import Record

CHARTS = {
    "Loss": ("train", "loss"),
    "Eval loss": ("eval", "eval_loss"),
    "Learning rate": ("train", "lr"),
    "Gradient norm": ("train", "grad_norm"),
    "Tokens per second": ("train", "wps"),
}
PAIR_CHARTS = {  # drawn if a run has them
    "Ranked rightly": ("train", "rewards/accuracies"),
    "Eval: ranked rightly": ("eval", "eval_rewards/accuracies"),
    "Margin": ("train", "rewards/margins"),
    "Eval: margin": ("eval", "eval_rewards/margins"),
    "Chosen reward": ("train", "rewards/chosen"),
    "Rejected reward": ("train", "rewards/rejected"),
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


def page(runs: list[Path]) -> str:
    names = [f'<b class="run{i}">&#9632; {escape(str(run))}</b>' for i, run in enumerate(runs)]
    colours = "".join(f".run{i} {{ color: hsl({215 + 137.5 * i} 70% 40%) }}" for i in range(len(runs)))
    records = [read_record(run / "run.json") for run in runs]
    curves = {
        title: [_curve(run, *source) for run in runs] for title, source in (CHARTS | PAIR_CHARTS).items()
    }
    curves = {title: of_runs for title, of_runs in curves.items() if title in CHARTS or any(of_runs)}

    parts = [HEAD, f"<style>{STYLE}{SCORE_STYLE}{colours}</style><h1>Training report</h1>"]
    scores = [score_section(run, name, is_open=len(runs) == 1) for name, run in zip(names, runs, strict=True)]
    header = ["Run", "Steps", "First eval loss", "Lowest", "Last"]
    overview = list(map(_overview_row, names, records, curves["Loss"], curves["Eval loss"]))
    if any(accuracy for accuracy, _ in scores):
        header.append("Right answers")
        for row, (accuracy, _) in zip(overview, scores, strict=True):
            row.append(f"<b>{accuracy}</b>")
    parts.append(_table(header, overview))
    parts.append("<main>")
    parts += [f"<div><h2>{title}</h2>{chart(of_runs)}</div>" for title, of_runs in curves.items()]
    parts.append("</main>")
    parts.append("<h2>Scores</h2>")
    parts += [section for _, section in scores]
    parts.append("<h2>Data and set-up</h2>")
    for name, run in zip(names, runs, strict=True):
        file = run / SUMMARY_FILE
        summary = file.read_text(encoding="utf-8", errors="replace") if file.exists() else "Not recorded."
        parts.append(f"{name}<pre>{escape(summary)}</pre>")
    parts += _settings(names, records)
    return "\n".join(parts) + "\n"


def _overview_row(name: str, record: Record, losses: Curve, evals: Curve) -> list[str]:
    cells = ["none"] * 3
    comparable = [point for point in evals if point[0] >= first_comparable_step(record.extra)]
    if comparable:
        lowest = min(comparable, key=lambda point: point[1])
        cells = [f"{value:.4f} at step {step}" for step, value in (comparable[0], lowest, comparable[-1])]
    reached = max((step for step, _ in losses + evals), default=0)
    return [name, f"{reached} of {_text(record.total_steps)}", *cells]


def _settings(names: list[str], records: list[Record]) -> list[str]:
    keys = dict.fromkeys(key for record in records for key in record.settings)
    rows = [[escape(key), *(_text(record.settings.get(key)) for record in records)] for key in keys]
    differing = [row for row in rows if len(set(row[1:])) > 1]
    shared = _table(("Key", "Value"), [row[:2] for row in rows if row not in differing])
    if not differing:
        return ["<h2>Settings</h2>", shared]
    differences = _table(["Key", *names], differing)
    return ["<h2>Settings that differ</h2>", differences, "<h2>Shared settings</h2>", shared]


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
