"""A run's part of the report: its latest scores, and the answers that it got wrong."""

from html import escape
from pathlib import Path, PurePath
from typing import Any

from finetune.data.findings import printable
from finetune.errors import UserError
from finetune.monitoring.score_tables import Table, caption, detail_tables, remarks, summary_table
from finetune.run.read_back import MALFORMED, chosen_checkpoint
from finetune.run.scores import SCORES_FILE, read_scores

SCORE_STYLE = """
.scores { display: flex; flex-wrap: wrap; gap: 0 3em; align-items: start } .scores > div { max-width: 100% }
h3 { font-size: 1em; margin: 1.1em 0 .3em } p { margin: .4em 0 } .note { color: #666 }
.scroll { max-height: 26em; overflow: auto } .scroll th { position: sticky; top: 0; background: #fff }
.scroll td { vertical-align: top; white-space: pre-wrap; unicode-bidi: plaintext; max-width: 38em }
.scroll .figure { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
summary { cursor: pointer; margin: 1.1em 0 .3em; font-weight: bold }
"""


def score_section(run: Path, name: str, is_open: bool) -> str:
    """`name` is HTML already. Unless `is_open`, the mistakes start folded away."""
    problem = "Not scored yet"
    try:
        if (run / SCORES_FILE).exists():  # else it may have no checkpoint yet
            stored = read_scores(run, chosen_checkpoint(run / "checkpoints"))
            if stored:
                return f"<section>{_scores(stored, name, is_open)}</section>"
    except UserError as error:
        problem = str(error)
    except (*MALFORMED, ArithmeticError):
        problem = "The stored scores cannot be read"
    return f'<p>{name} <span class="note">{_text(problem)}. Run <code>finetune eval</code> on it.</span></p>'


def _scores(stored: dict[str, Any], name: str, is_open: bool) -> str:
    parts = [f'<p>{name} <span class="note">{_text(caption(stored))}</span></p>']
    parts += [f"<p>{_text(remark)}</p>" for remark in remarks(stored)]
    tables = [summary_table(stored)._replace(title="Overall"), *detail_tables(stored)]
    boxes = "".join(f"<div><h3>{table.title}</h3>{_table(table)}</div>" for table in tables)
    parts.append(f'<div class="scores">{boxes}</div>')

    rows = []
    for row in stored["mistakes"]:
        place = f"{PurePath(row['source']).name}:{row['line']}"
        rows.append([row["prompt"], row["expected"], row["answer"], row["mistake"], place])
    if rows:
        wrong = stored["wrong"]
        title = (
            f"Mistakes ({wrong:,})"
            if wrong == len(rows)
            else f"Mistakes (the first {len(rows)} of {wrong:,})"
        )
        table = Table(title, ["Prompt", "Expected", "Answered", "Mistake", "Line"], rows, text_columns=4)
        parts.append(
            f"<details{' open' if is_open else ''}><summary>{title}</summary>{_table(table)}</details>"
        )
    return "\n".join(parts)


def _table(table: Table) -> str:
    def line(tag: str, cells: list[str]) -> str:
        kinds = ["text"] * table.text_columns + ["figure"] * len(cells)
        tagged = (
            f'<{tag} class="{kind}">{_text(cell)}</{tag}>' for kind, cell in zip(kinds, cells, strict=False)
        )
        return f"<tr>{''.join(tagged)}</tr>"

    body = "".join(line("td", row) for row in table.rows)
    return f'<div class="scroll"><table>{line("th", table.header)}{body}</table></div>'


def _text(text: str) -> str:
    return escape(printable(text))
