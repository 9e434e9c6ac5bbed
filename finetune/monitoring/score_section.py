"""A run's part of the report: its latest scores, and the answers that it got wrong."""

from html import escape
from pathlib import Path, PurePath
from typing import Any

from finetune.data.findings import printable
from finetune.errors import UserError
from finetune.monitoring.score_tables import (
    INTERVAL,
    Table,
    caption,
    detail_tables,
    headline,
    remarks,
    summary_table,
)
from finetune.run.read_back import MALFORMED, chosen_checkpoint
from finetune.run.scores import SCORES_FILE, read_scores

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
                return _text(headline(stored)), f"<section>{_scores(stored, name, is_open)}</section>"
    except UserError as error:
        problem = str(error)
    except (*MALFORMED, ArithmeticError):
        problem = "The stored scores cannot be read"
    advice = f"{_text(problem)}. Run <code>finetune eval</code> on it."
    return "", f'<p>{name} <span class="note">{advice}</span></p>'


def _scores(stored: dict[str, Any], name: str, is_open: bool) -> str:
    parts = [f'<p>{name} <span class="note">{_text(caption(stored))}</span></p>']
    parts += [f"<p>{_text(remark)}</p>" for remark in remarks(stored)]
    parts.append(
        f'<div class="cards"><div class="card"><h3>Overall</h3>{_table(summary_table(stored))}</div>'
    )
    for table in detail_tables(stored):
        parts.append(f'<div class="card"><h3>{table.title} ({len(table.rows)})</h3>{_table(table)}</div>')
    parts.append("</div>")
    if stored["mistakes"]:
        table = _mistakes(stored)
        folding = f"<details{' open' if is_open else ''}><summary>{table.title}</summary>"
        parts.append(f'<div class="cards"><div class="card">{folding}{_table(table)}</details></div></div>')
    return "\n".join(parts)


def _mistakes(stored: dict[str, Any]) -> Table:
    rows = []
    for row in stored["mistakes"]:
        place = f"{PurePath(row['source']).name}:{row['line']}"
        rows.append([row["prompt"], row["expected"], row["answer"], row["mistake"], place])
    part = f"the first {len(rows)} of " if len(rows) < stored["wrong"] else ""
    header = ["Prompt", "Expected", "Answered", "Mistake", "Line"]
    return Table(f"Mistakes ({part}{stored['wrong']:,})", header, rows, text_columns=4)


def _table(table: Table) -> str:
    def line(tag: str, cells: list[str]) -> str:
        html = '<tr class="interval">' if cells[:1] == [INTERVAL] else "<tr>"
        for index, cell in enumerate(cells):
            kind = "text" if index < table.text_columns else "figure"
            if table.header and table.header[index] == INTERVAL:
                kind = "interval"
            html += f'<{tag} class="{kind}">{_text(cell)}</{tag}>'
        return html + "</tr>"

    body = "".join(line("td", row) for row in table.rows)
    return f'<div class="scroll"><table>{line("th", table.header)}{body}</table></div>'


def _text(text: str) -> str:
    return escape(printable(text))
