"""`finetune eval`: loss, perplexity and right answers on held-out data, base beside tuned."""

import json
from itertools import islice
from typing import Any

from finetune.args import MAX_COUNT, require
from finetune.inference.evaluation import score_models
from finetune.inference.held_out import last_user_turn, load_held_out, questions_of
from finetune.inference.options import MODEL_SETTINGS, READING_SETTINGS, require_known
from finetune.inference.out_file import require_new_file, write_new_file
from finetune.inference.own_rows import PLACES
from finetune.inference.sampling import Sampling
from finetune.inference.session import Session
from finetune.inference.terminal import say, say_labelled
from finetune.ranks.distributed import together

DATA_SETTINGS = ("seq_len", "cache_dir", *READING_SETTINGS, "data.on_error", "data.too_long")
COUNTS = {
    "exact_answers": "Exact answers",
    "right_calls": "Right tool calls",
    "exact_calls": "Exact tool calls",
    "cut_off": "Cut off",
}
SHOWN_CHARS = 160


def eval(
    path: str,
    *,
    data: str = "",
    generate: bool = False,
    show: int = 0,
    limit: int | None = None,
    out: str = "",
    compare: bool | None = None,
    base: str = "",
    base_dtype: str = "",
    max_tokens: int | None = None,
    batch_size: int = Sampling.batch_size,
    pp_degree: int = 1,
    **settings: str,
) -> None:
    """Score a model on --data FILE, or on its run's eval data. docs/inference.md explains every option.

    PATH is a run folder, a checkpoint, a model folder or a Hub id.
    """
    require_known(settings, MODEL_SETTINGS + DATA_SETTINGS + PLACES, eval.__annotations__)
    require(show >= 0, "--show", "must be at least 0")
    require(
        limit is None or 0 < limit <= MAX_COUNT, "--limit", f"must be at least 1 and at most {MAX_COUNT:,}"
    )
    sampling = Sampling(Sampling.max_tokens if max_tokens is None else max_tokens, batch_size=batch_size)
    generate = generate or show > 0
    require(generate or not (limit or max_tokens), "--generate", "is needed for --limit and --max_tokens")

    session = Session(path, base, compare, pp_degree, base_dtype, settings)
    tokenizer = session.tokenizer
    questions = []
    with together():
        if out:
            require_new_file(out)
        sources = load_held_out(session.saved, tokenizer, data, settings)
        if generate:
            questions = list(islice(questions_of(sources, tokenizer.stop_ids), limit))
            require(bool(questions), "--generate", "needs conversations; the data is plain text")
    if generate and max_tokens is None:
        sampling.max_tokens = 2 * max(len(question.reply) for question in questions) + 32

    scores, rows = score_models(session, sources, questions, sampling)
    for question, row in zip(questions[:show], rows, strict=False):
        texts = {"prompt": last_user_turn(question.prompt, tokenizer), "expected": row["expected"]}
        texts |= {name: row[name]["answer"] for name in session.names}
        say_labelled({label: _one_line(text) for label, text in texts.items()})
    _show_scores(scores)
    if out:
        write_new_file(out, json.dumps({"version": 1, **scores, "replies": rows}, ensure_ascii=False) + "\n")


def _one_line(text: str) -> str:
    """`--out` has it whole."""
    line = " ".join(text.split())
    return f"{line[:SHOWN_CHARS]} ..." if len(line) > SHOWN_CHARS else line


def _show_scores(scores: dict[str, dict[str, Any]]) -> None:
    if len(scores) > 1:
        _show_row("", list(scores))
    for key in ("loss", "perplexity"):
        _show_row(key.capitalize(), [f"{score[key]:.4f}" for score in scores.values()])
    for key, label in COUNTS.items():
        counts = [(score[key]["count"], score[key]["of"]) for score in scores.values() if key in score]
        if key == "cut_off" and not any(count for count, _ in counts):
            continue
        if counts:
            _show_row(label, [f"{count}/{total} ({count / total:.0%})" for count, total in counts])


def _show_row(label: str, cells: list[str]) -> None:
    say(f"{label:18}" + "".join(f"{cell:>18}" for cell in cells))
