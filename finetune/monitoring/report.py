"""Runs' curves, scores, data and settings on one page that needs no network."""

import json
import math
from collections.abc import Iterable
from html import escape
from pathlib import Path, PurePath
from statistics import fmean
from typing import Any

from finetune.data.findings import printable
from finetune.errors import UserError
from finetune.monitoring.scores import (
    INTERVAL,
    Table,
    caption,
    detail_tables,
    headline,
    remarks,
    summary_table,
)
from finetune.run.folder import SCORES_FILE, SUMMARY_FILE, read_scores
from finetune.run.record import MALFORMED, Record, chosen_checkpoint, first_comparable_step, read_record
from finetune.run_dir import read_metrics

# --- A line chart as inline SVG.

Curve = list[tuple[float, float]]  # (step, value), in the order of the steps

MAX_POINTS = 500
WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 480, 260, 62, 460, 12, 220


def _ticks(low: float, high: float, least_gap: float = 0) -> list[float]:
    """About five round numbers, which enclose `low` and `high`."""
    if high > low:
        span = max(high - low, 1e-4 * abs(high))
    elif high != 0:
        span = abs(high)
    else:
        span = 1
    rough = max(span / 5, least_gap, 1e-300)
    unit = 10.0 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= rough)
    first = math.floor(low / gap)
    return [gap * index for index in range(first, max(math.ceil(high / gap), first + 1) + 1)]


def _thinned(curve: Curve) -> Curve:
    size = max(math.ceil(len(curve) / MAX_POINTS), 1)
    groups = (curve[start : start + size] for start in range(0, len(curve), size))
    return [(fmean(step for step, _ in group), fmean(value for _, value in group)) for group in groups]


def chart(curves: list[Curve]) -> str:
    """Curve i gets the CSS class `run{i}`."""
    curves = [_thinned(curve) for curve in curves]
    if not any(curves):
        return "<p>Nothing was logged.</p>"
    steps, values = zip(*(point for curve in curves for point in curve), strict=True)
    across = _ticks(0, max(steps), least_gap=1)
    up = _ticks(min(values), max(values))

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / across[-1], 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - up[0]) / (up[-1] - up[0]), 1)

    parts = [f'<text x="{(LEFT + RIGHT) / 2}" y="{HEIGHT - 4}">step</text>']
    parts += [f'<text x="{x(tick)}" y="{BOTTOM + 18}">{tick:,.0f}</text>' for tick in across]
    for tick in up:
        parts.append(f'<path d="M{LEFT} {y(tick)}H{RIGHT}"/>')
        parts.append(f'<text class="up" x="{LEFT - 6}" y="{y(tick) + 4}">{tick:,.6g}</text>')
    for index, curve in enumerate(curves):
        line = " ".join(f"{x(step)},{y(value)}" for step, value in curve)
        dots = (
            f'<circle cx="{x(step)}" cy="{y(value)}" r="2.5"/>' for step, value in curve if len(curve) < 30
        )
        parts.append(f'<g class="run{index}"><polyline points="{line}"/>{"".join(dots)}</g>')
    return f'<svg viewBox="0 0 {WIDTH} {HEIGHT}">{"".join(parts)}</svg>'


# --- A run's part of the report: its latest scores, and the answers that it got wrong.

SCORE_STYLE = """
section { margin-bottom: 2em } p { margin: .4em 0 } .note, .interval, .interval td { color: #6b6b6b }
.cards { display: flex; flex-wrap: wrap; gap: .9em; margin: .9em 0; font-size: 14px }
.card { flex: auto; min-width: 0; border: 1px solid #ddd; border-radius: 8px; overflow: hidden }
.card h3, .card summary { font: bold 1em system-ui; margin: 0; padding: .6em .9em; background: #f3f5f8 }
.card table { width: 100% } .card td, .card th { padding: .25em .9em; border-color: #eee }
.card td { vertical-align: top; white-space: pre-wrap; overflow-wrap: break-word; max-width: 32em }
.card th { position: sticky; top: 0; background: #fff } .scroll { max-height: 25em; overflow: auto }
.card .figure, .card .interval { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
summary { cursor: pointer }
"""


def score_section(run: Path, name: str, is_open: bool) -> tuple[str, str]:
    """Its accuracy for the overview, or "", and its HTML. `name` is HTML already.

    Unless `is_open`, the mistakes start folded away.
    """
    problem = "Not scored yet"
    try:
        if (run / SCORES_FILE).exists():  # else it may have no checkpoint yet
            stored = read_scores(run, chosen_checkpoint(run / "checkpoints"))
            if stored:
                return _score_text(headline(stored)), f"<section>{_scores(stored, name, is_open)}</section>"
    except UserError as error:
        problem = str(error)
    except (*MALFORMED, ArithmeticError):
        problem = "The stored scores cannot be read"
    advice = f"{_score_text(problem)}. Run <code>finetune eval</code> on it."
    return "", f'<p>{name} <span class="note">{advice}</span></p>'


def _scores(stored: dict[str, Any], name: str, is_open: bool) -> str:
    parts = [f'<p>{name} <span class="note">{_score_text(caption(stored))}</span></p>']
    parts += [f"<p>{_score_text(remark)}</p>" for remark in remarks(stored)]
    parts.append(
        f'<div class="cards"><div class="card"><h3>Overall</h3>{_score_table(summary_table(stored))}</div>'
    )
    for table in detail_tables(stored):
        parts.append(
            f'<div class="card"><h3>{table.title} ({len(table.rows)})</h3>{_score_table(table)}</div>'
        )
    parts.append("</div>")
    if stored["mistakes"]:
        table = _mistakes(stored)
        folding = f"<details{' open' if is_open else ''}><summary>{table.title}</summary>"
        parts.append(
            f'<div class="cards"><div class="card">{folding}{_score_table(table)}</details></div></div>'
        )
    return "\n".join(parts)


def _mistakes(stored: dict[str, Any]) -> Table:
    rows = []
    for row in stored["mistakes"]:
        place = f"{PurePath(row['source']).name}:{row['line']}"
        rows.append([row["prompt"], row["expected"], row["answer"], row["mistake"], place])
    part = f"the first {len(rows)} of " if len(rows) < stored["wrong"] else ""
    header = ["Prompt", "Expected", "Answered", "Mistake", "Line"]
    return Table(f"Mistakes ({part}{stored['wrong']:,})", header, rows, text_columns=4)


def _score_table(table: Table) -> str:
    def line(tag: str, cells: list[str]) -> str:
        html = '<tr class="interval">' if cells[:1] == [INTERVAL] else "<tr>"
        for index, cell in enumerate(cells):
            kind = "text" if index < table.text_columns else "figure"
            if table.header and table.header[index] == INTERVAL:
                kind = "interval"
            html += f'<{tag} class="{kind}">{_score_text(cell)}</{tag}>'
        return html + "</tr>"

    body = "".join(line("td", row) for row in table.rows)
    return f'<div class="scroll"><table>{line("th", table.header)}{body}</table></div>'


def _score_text(text: str) -> str:
    return escape(printable(text))


# --- Runs' curves, scores, data and settings on one page that needs no network.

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
