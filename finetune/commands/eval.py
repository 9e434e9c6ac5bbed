"""`finetune eval`: loss, perplexity and right answers on held-out data, base beside tuned."""

import json
from typing import Any, Literal

from finetune.config import MODEL_SETTINGS, READING_SETTINGS, require_known
from finetune.console import console_logging, format_table, printable, say
from finetune.engine.sampler import Sampling
from finetune.errors import require
from finetune.evaluate.evaluation import evaluate
from finetune.evaluate.held_out import PLACES
from finetune.inference.output import (
    Cells,
    require_new_file,
    require_room,
    say_labelled,
    wants_sheet,
    write_new_file,
    write_sheet,
)
from finetune.inference.session import IMAGE_SETTINGS, Session
from finetune.monitoring.scores import Table, detail_tables, remarks, summary_table
from finetune.ranks.group import fail_on_all_ranks
from finetune.tasks.graders import Kind
from finetune.tasks.replies import without_empty_thoughts

DATA_SETTINGS = (
    "seq_len",
    *IMAGE_SETTINGS,
    *READING_SETTINGS,
    "data.on_error",
    "data.too_long",
    "preference",
)
SHOWN_CHARS = 160
CELL_CHARS = 50
SHOWN_ROWS = 15


@console_logging(to_stderr=True)
def eval(
    path: str,
    *,
    data: str = "",
    generate: bool | None = False,  # the command line passes None if the flag is not typed
    show: int | Literal["wrong"] = 0,
    limit: int | None = None,
    out: str = "",
    compare: bool | None = None,
    base: str = "",
    base_dtype: str = "",
    max_tokens: int | None = None,
    batch_size: int = Sampling.batch_size,
    pp_degree: int = 1,
    kind: Kind = "auto",
    rewards: str = "",
    **settings: str,
) -> None:
    """Score a model on --data FILE, or on its run's eval data. docs/inference.md explains every option.

    PATH is a run folder, a checkpoint, a model folder or a Hub id.

    Args:
        data: the rows to score on.
        generate: also answer each prompt, and mark the answer.
        show: print so many answers, or the wrong ones.
        limit: answer only the first so many.
        out: a new file for the scores and the answers in JSON, or the answers in .csv or .xlsx.
        compare: run the base model too.
        base: the base model, if it has moved.
        base_dtype: float8 or nf4, to fit a smaller card.
        max_tokens: the longest answer.
        batch_size: the most answers at once; 0 is as many as fit.
        pp_degree: ranks that the layers are split over.
        kind: how answers are marked.
        rewards: score the answers with these, between commas: built-in names, or FILE.py:NAME.

    Example:
        finetune eval runs/tickets --show wrong --out answers.csv
    """
    require_known(settings, MODEL_SETTINGS + DATA_SETTINGS + PLACES, eval.__annotations__)
    require(show == "wrong" or show >= 0, "--show", "must be at least 0, or `wrong`")
    is_sheet = wants_sheet(out)

    session = Session(path, base, compare, pp_degree, base_dtype, settings)
    if out:
        with fail_on_all_ranks():
            require_new_file(out)
    result = evaluate(
        session,
        data,
        generate=True if show or is_sheet else generate,
        kind=kind,
        limit=limit,
        max_tokens=max_tokens,
        batch_size=batch_size,
        rewards=[name.strip() for name in rewards.split(",") if name.strip()],
        settings=settings,
        with_input=is_sheet,
    )

    replies = result["replies"]
    for row in [row for row in replies if row["tuned"]["mistake"]] if show == "wrong" else replies[:show]:
        texts = {"prompt": row["prompt"], "expected": without_empty_thoughts(row["expected"])}
        texts |= {name: without_empty_thoughts(row[name]["answer"]) for name in session.names}
        if show == "wrong":
            texts["mistake"] = f"{row['tuned']['mistake']} ({row['source']}, line {row['line']})"
        say_labelled({label: _one_line(text, SHOWN_CHARS) for label, text in texts.items()})
    for table in detail_tables(result):
        say(table.title)
        _show_table(table)
        say()
    _show_table(summary_table(result))  # last, so that it stays on the screen
    for remark in remarks(result):
        say(remark)
    if is_sheet:
        require_room(out, len(replies))
        inputs, columns = [row["input"] for row in replies], session.saved.settings.data.known_columns
        write_sheet(out, inputs, list(map(_cells, replies)), columns, "eval")
    elif out:
        write_new_file(out, lambda file: print(json.dumps(result, ensure_ascii=False), file=file))


def _cells(reply: dict[str, Any]) -> Cells:
    cells = {"prompt": reply["prompt"], "expected": without_empty_thoughts(reply["expected"])}
    for model, prefix in (("tuned", ""), ("base", "base_")):
        if model in reply:
            cells[f"{prefix}answer"] = without_empty_thoughts(reply[model]["answer"])
            cells |= {
                prefix + key: each
                for key, each in reply[model].items()
                if key.startswith(("confidence", "reward"))
            }
            if "right" in reply[model]:  # else only rewards judged it
                cells[f"{prefix}right"] = "false" if reply[model]["mistake"] else "true"
            cells[f"{prefix}mistake"] = reply[model]["mistake"]
    return cells | {"source": reply["source"], "line": reply["line"]}


def _one_line(text: str, most: int) -> str:
    line = printable(" ".join(text.split()))
    return f"{line[:most]} ..." if len(line) > most else line


def _show_table(table: Table) -> None:
    rows = [[_one_line(cell, CELL_CHARS) for cell in row] for row in table.rows[:SHOWN_ROWS]]
    say(format_table([table.header, *rows] if table.header else rows, table.text_columns))
    if len(table.rows) > SHOWN_ROWS:
        say(f"... and {len(table.rows) - SHOWN_ROWS} more, which `finetune report` and --out FILE.json list")
