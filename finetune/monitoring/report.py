"""Runs' curves, scores, data and settings on one page that needs no network."""

import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePath
from statistics import fmean
from typing import Any

from jinja2 import Environment
from markupsafe import Markup

from finetune.console import printable
from finetune.errors import UserError
from finetune.monitoring import scores
from finetune.monitoring.scores import INTERVAL, Table
from finetune.run.folder import SCORES_FILE, SUMMARY_FILE, read_scores
from finetune.run.record import MALFORMED, Record, chosen_checkpoint, first_comparable_step, read_record
from finetune.run_dir import read_metrics

Curve = list[tuple[float, float]]  # (step, value), in the order of the steps

MAX_POINTS = 500
WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 480, 260, 62, 460, 12, 220
CHARTS = {
    "Loss": ("train", "loss"),
    "Eval loss": ("eval", "eval_loss"),
    "Learning rate": ("train", "lr"),
    "Gradient norm": ("train", "grad_norm"),
    "Tokens per second": ("train", "wps"),
}
PAIR_CHARTS = {  # preference metrics, drawn only if a run logged them
    "Ranked rightly": ("train", "rewards/accuracies"),
    "Eval: ranked rightly": ("eval", "eval_rewards/accuracies"),
    "Margin": ("train", "rewards/margins"),
    "Eval: margin": ("eval", "eval_rewards/margins"),
    "Chosen reward": ("train", "rewards/chosen"),
    "Rejected reward": ("train", "rewards/rejected"),
}
REWARD_CHARTS = {  # likewise, for a run that samples its own answers
    "Reward": ("train", "reward"),
    "Eval reward": ("eval", "eval_reward"),
    "KL to the teacher": ("train", "teacher_kl"),
    "Eval: KL to the teacher": ("eval", "eval_teacher_kl"),
    "Tokens in an answer": ("train", "answer_tokens"),
    "Entropy": ("train", "entropy"),
    "Share of flat groups": ("train", "flat_groups"),
    "Share of cut-off answers": ("train", "cut_off"),
    "KL to the base": ("train", "kl"),
}
SHOWN_STEPS = 3  # sampled answers are shown from so many of the first logged steps, and of the last
THRESHOLD_CHARTS = {"rows": "Rows that reach a confidence, %", "right": "Right among those rows, %"}
# A file that starts with this text is an earlier report, and may be overwritten.
HEAD = """<!doctype html><html lang="en"><meta charset="utf-8"><title>lean-finetune report</title>
"""
THUMBNAIL = re.compile(r"data:image/jpeg;base64,[\w+/=]+")
BODY = """<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<meta name="viewport" content="width=device-width">
<style>
body { font: 15px/1.4 system-ui, sans-serif; color: #222; max-width: 1300px; margin: auto; padding: 1em }
main { display: grid; grid-template-columns: repeat(auto-fill, minmax(340px, 1fr)); gap: 0 2em }
h2 { font-size: 1.1em; margin: 1.4em 0 .4em } table { border-collapse: collapse }
td, th { text-align: left; padding: .2em 1.5em .2em 0; border-bottom: 1px solid #ddd }
td, pre { overflow-wrap: anywhere } pre { white-space: pre-wrap; background: #f5f5f5; padding: .7em }
text { font-size: 13px; fill: #555; text-anchor: middle } .up { text-anchor: end } path { stroke: #e3e3e3 }
polyline { fill: none; stroke: currentColor; stroke-width: 1.6 } circle { fill: currentColor }
p { margin: .4em 0 } .note, .interval, .interval td { color: #6b6b6b } summary { cursor: pointer }
.cards { display: flex; flex-wrap: wrap; gap: .9em; margin: .9em 0; font-size: 14px }
.card { flex: auto; min-width: 0; border: 1px solid #ddd; border-radius: 8px; overflow: hidden }
.card summary { font: bold 1em system-ui; padding: .6em .9em; background: #f3f5f8 }
.card table { width: 100% } .card td, .card th { padding: .25em .9em; border-color: #eee }
.card td { vertical-align: top; white-space: pre-wrap; overflow-wrap: break-word; max-width: 32em }
.card th { position: sticky; top: 0; background: #fff } .scroll { max-height: 25em; overflow: auto }
.card .figure, .card .interval { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
{% for run in runs %}.run{{ loop.index0 }} { color: hsl({{ 215 + 137.5 * loop.index0 }} 70% 40%) }{% endfor %}
</style>
{% macro card(table, is_open) %}
<details class="card" {{ "open" if is_open }}><summary>{{ table.title }}</summary>
<div class="scroll">{{ table | html }}</div></details>
{% endmacro %}
{% macro grid(charts) %}
<main>{% for title, svg in charts.items() %}<div><h2>{{ title }}</h2>{{ svg | safe }}</div>{% endfor %}</main>
{% endmacro %}
<h1>Training report</h1>
{{ overview | html }}
{{ grid(charts) }}
{% for run in runs if run.answers %}
  <h2>Sampled answers</h2><p>{{ run.name }} <span class="note">Each step's best and worst.</span></p>
  <div class="cards">{% for table in run.answers %}{{ card(table, runs | length == 1) }}{% endfor %}</div>
{% endfor %}
<h2>Scores</h2>
{{ grid(threshold_charts) }}
{% for run in runs %}
  {% if run.problem %}
    <p>{{ run.name }} <span class="note">{{ run.problem }}. Run <code>finetune eval</code> on it.</span></p>
  {% else %}
    <p>{{ run.name }} <span class="note">{{ run.caption }}</span></p>
    {% for remark in run.remarks %}<p>{{ remark }}</p>{% endfor %}
    <div class="cards">{% for table in run.tables %}{{ card(table, true) }}{% endfor %}</div>
    {% if run.mistakes.rows %}<div class="cards">{{ card(run.mistakes, runs | length == 1) }}</div>{% endif %}
  {% endif %}
{% endfor %}
<h2>Data and set-up</h2>
{% for run in runs %}{{ run.name }}<pre>{{ run.summary }}</pre>{% endfor %}
{% for table in settings %}<h2>{{ table.title }}</h2>{{ table | html }}{% endfor %}
"""


def page(folders: list[Path]) -> str:
    """The HTML report on these runs. All text is escaped, unless it is `Markup`."""
    records = [read_record(folder / "run.json") for folder in folders]
    metrics = [{kind: read_metrics(folder, kind) for kind in ("train", "eval")} for folder in folders]
    logged = dict.fromkeys(
        key for each in metrics for row in each["train"] if isinstance(row, dict) for key in row
    )
    parts = {f"Reward: {key[7:]}": ("train", key) for key in logged if key.startswith("reward_")}
    charts = REWARD_CHARTS | (parts if len(parts) > 1 else {}) | CHARTS | PAIR_CHARTS
    curves = {
        title: [_curve(folder, each[kind], key) for folder, each in zip(folders, metrics, strict=True)]
        for title, (kind, key) in charts.items()
    }
    losses, evals = curves["Loss"], curves["Eval loss"]
    header, best = ["Run", "Steps", "First eval loss", "Lowest", "Last"], min
    if all(curves["Reward"]):  # such a run's loss is only minus its reward
        del curves["Loss"], curves["Eval loss"]
        header[2:4], evals, best = ["First eval reward", "Highest"], curves["Eval reward"], max
    runs = [_run_section(index, folder) for index, folder in enumerate(folders)]
    names = [run["name"] for run in runs]
    rows = list(map(partial(_overview_row, best), names, records, losses, evals))
    if any(run.get("accuracy") for run in runs):
        header.append("Right answers")
        rows = [[*row, run.get("accuracy", "")] for row, run in zip(rows, runs, strict=True)]

    environment = Environment(autoescape=True, finalize=_printable, trim_blocks=True, lstrip_blocks=True)
    environment.filters["html"] = _html_table
    return HEAD + environment.from_string(BODY).render(
        runs=runs,
        overview=Table("", header, rows, text_columns=len(header)),
        charts={title: chart(each) for title, each in curves.items() if title in CHARTS or any(each)},
        threshold_charts={
            title: chart([run.get(key, []) for run in runs], "confidence, %")
            for key, title in THRESHOLD_CHARTS.items()
            if any(run.get(key) for run in runs)
        },
        settings=_settings_tables(names, records),
    )


def _printable(value: object) -> str:
    return value if isinstance(value, Markup) else printable(str(value))


def _html_table(table: Table) -> Markup:
    def line(tag: str, cells: list[str]) -> Markup:
        html = Markup('<tr class="interval">' if cells[:1] == [INTERVAL] else "<tr>")
        for index, cell in enumerate(cells):
            style = "" if index < table.text_columns else ' class="figure"'
            if table.header and table.header[index] == INTERVAL:
                style = ' class="interval"'
            html += Markup(f"<{tag}{style}>%s</{tag}>") % _printable(cell)
        return html + Markup("</tr>")

    lines = [line("th", table.header), *(line("td", row) for row in table.rows)]
    return Markup("<table>%s</table>") % Markup().join(lines)


def _run_section(index: int, folder: Path) -> dict[str, Any]:
    """The template's values for one run: its scores, or else a `problem` that says why there are none."""
    file = folder / SUMMARY_FILE
    run = {
        "name": Markup('<b class="run%d">&#9632; %s</b>') % (index, _printable(folder)),
        "summary": file.read_text(encoding="utf-8", errors="replace") if file.exists() else "Not recorded.",
        "answers": _answer_tables(folder),
    }
    try:
        is_scored = (folder / SCORES_FILE).exists()  # an unscored run may have no checkpoint to look up
        stored = read_scores(folder, chosen_checkpoint(folder / "checkpoints")) if is_scored else None
        if not stored:
            return run | {"problem": "Not scored yet"}
        details = scores.detail_tables(stored)
        counted = [table._replace(title=f"{table.title} ({len(table.rows)})") for table in details]
        return run | {
            "accuracy": scores.headline(stored),
            "caption": scores.caption(stored),
            "remarks": scores.remarks(stored),
            "tables": [scores.summary_table(stored), *counted],
            "mistakes": _mistakes_table(stored),
            **{key: _threshold_curve(stored, key) for key in THRESHOLD_CHARTS},
        }
    except UserError as error:
        return run | {"problem": str(error)}
    except (*MALFORMED, ArithmeticError):
        return run | {"problem": "The stored scores cannot be read"}


def _threshold_curve(stored: dict[str, Any], key: str) -> Curve:
    reached = [each for each in stored["tuned"].get("thresholds", []) if each[key]["of"]]
    return [(100 * float(each["confidence"]), 100 * each[key]["count"] / each[key]["of"]) for each in reached]


def _mistakes_table(stored: dict[str, Any]) -> Table:
    rows = []
    for row in stored["mistakes"]:
        place = f"{PurePath(row['source']).name}:{row['line']}"
        rows.append([row["prompt"], row["expected"], row["answer"], row["mistake"], place])
    part = f"the first {len(rows)} of " if len(rows) < stored["wrong"] else ""
    header = ["Prompt", "Expected", "Answered", "Mistake", "Line"]
    if "pictures" in stored:
        header.insert(0, "Images")
        for cells, urls in zip(rows, stored["pictures"], strict=True):
            images = (Markup('<img alt="" src="%s">') % url for url in urls if THUMBNAIL.fullmatch(url))
            cells.insert(0, Markup(" ").join(images))
    return Table(f"Mistakes ({part}{stored['wrong']:,})", header, rows, text_columns=len(header) - 1)


def _overview_row(best: Callable, name: str, record: Record, losses: Curve, evals: Curve) -> list[str]:
    cells = ["none"] * 3
    comparable = [point for point in evals if point[0] >= first_comparable_step(record.extra)]
    if comparable:
        chosen = best(comparable, key=lambda point: point[1])
        cells = [f"{value:.4f} at step {step}" for step, value in (comparable[0], chosen, comparable[-1])]
    reached = max((step for step, _ in losses + evals), default=0)
    return [name, f"{reached} of {record.total_steps}", *cells]


def _settings_tables(names: list[str], records: list[Record]) -> list[Table]:
    def text(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    keys = dict.fromkeys(key for record in records for key in record.settings)
    rows = [[key, *(text(record.settings.get(key)) for record in records)] for key in keys]
    differing = [row for row in rows if len(set(row[1:])) > 1]
    shared = [row[:2] for row in rows if row not in differing]
    tables = [
        Table("Settings that differ", ["Key", *names], differing, text_columns=1 + len(names)),
        Table("Shared settings" if differing else "Settings", ["Key", "Value"], shared, text_columns=2),
    ]
    return [table for table in tables if table.rows]


def _curve(run: Path, rows: list[dict[str, Any]], key: str) -> Curve:
    with _reading_metrics(run):
        points = [(row["step"], row[key]) for row in rows if row.get(key) is not None]
        return [point for point in points if all(map(math.isfinite, point))]


@contextmanager
def _reading_metrics(run: Path) -> Iterator[None]:
    try:
        yield
    except (*MALFORMED, OverflowError) as error:
        raise UserError(f"A metrics file in {run} is damaged. Leave that run out") from error


def _answer_tables(run: Path) -> list[Table]:
    """The answers that a run sampled early and late in its training."""
    logged = read_metrics(run, "answers")
    tables = []
    with _reading_metrics(run):
        steps = sorted({row["step"] for row in logged})
        count = min(SHOWN_STEPS, math.ceil(len(steps) / 2))
        for title, shown in (("Early", steps[:count]), ("Late", steps[count:][-count:])):
            rows = [_answer_row(row) for row in logged if row["step"] in shown]
            tables.append(Table(title, ["Prompt", "Answer", "Reward", "Step"], rows, text_columns=2))
    return [table for table in tables if table.rows]


def _answer_row(row: dict[str, Any]) -> list[str]:
    answer = row["answer"] + ("" if row["finish"] == "stop" else " [cut off]")
    return [row["prompt"], answer, "" if row["reward"] is None else f"{row['reward']:g}", str(row["step"])]


def chart(curves: list[Curve], x_title: str = "step") -> str:
    """A line chart as inline SVG. Curve i gets the CSS class `run{i}`."""
    curves = [_thinned(curve) for curve in curves]
    if not any(curves):
        return "<p>Nothing was logged.</p>"
    steps, values = zip(*(point for curve in curves for point in curve), strict=True)
    x_ticks = _ticks(0, max(steps), least_gap=1)
    y_ticks = _ticks(min(values), max(values))

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / x_ticks[-1], 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]), 1)

    parts = [f'<text x="{(LEFT + RIGHT) / 2}" y="{HEIGHT - 4}">{x_title}</text>']
    parts += [f'<text x="{x(tick)}" y="{BOTTOM + 18}">{tick:,.0f}</text>' for tick in x_ticks]
    for tick in y_ticks:
        parts.append(f'<path d="M{LEFT} {y(tick)}H{RIGHT}"/>')
        parts.append(f'<text class="up" x="{LEFT - 6}" y="{y(tick) + 4}">{tick:,.6g}</text>')
    for index, curve in enumerate(curves):
        line = " ".join(f"{x(step)},{y(value)}" for step, value in curve)
        dotted = curve if len(curve) < 30 else []
        dots = "".join(f'<circle cx="{x(step)}" cy="{y(value)}" r="2.5"/>' for step, value in dotted)
        parts.append(f'<g class="run{index}"><polyline points="{line}"/>{dots}</g>')
    return f'<svg viewBox="0 0 {WIDTH} {HEIGHT}">{"".join(parts)}</svg>'


def _thinned(curve: Curve) -> Curve:
    size = max(math.ceil(len(curve) / MAX_POINTS), 1)
    groups = (curve[start : start + size] for start in range(0, len(curve), size))
    return [(fmean(step for step, _ in group), fmean(value for _, value in group)) for group in groups]


def _ticks(low: float, high: float, least_gap: float = 0) -> list[float]:
    """About five round numbers, which enclose `low` and `high`."""
    span = max(high - low, 1e-4 * abs(high)) if high > low else abs(high) or 1
    rough = max(span / 5, least_gap, 1e-300)
    unit = 10.0 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= rough)
    first = math.floor(low / gap)
    return [gap * index for index in range(first, max(math.ceil(high / gap), first + 1) + 1)]
