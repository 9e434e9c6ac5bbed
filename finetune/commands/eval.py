"""`finetune eval`: loss, perplexity and right answers on held-out data, base beside tuned."""

import json
import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from finetune.args import require
from finetune.data.dataset import Datasets, load_datasets, load_source, why_unusable
from finetune.data.order import Packer
from finetune.data.read.paths import parse_sources
from finetune.data.source import Source
from finetune.data.tree import build_batch
from finetune.errors import SharedError, UserError
from finetune.inference.runner import Job, Runner, in_groups
from finetune.inference.sampling import Answer, Sampling
from finetune.inference.scoring import Question, is_right, last_user_turn, parse_calls, questions_of
from finetune.inference.session import (
    MODEL_SETTINGS,
    Session,
    require_known,
    require_new_file,
    say,
    say_labelled,
    write_new_file,
)
from finetune.loss import summed_loss
from finetune.ranks.distributed import together
from model.attention import lay_out, to_device

logger = logging.getLogger(__name__)

DATA_SETTINGS = ("seq_len", "cache_dir", "data.columns", "data.on_error", "data.too_long")
COUNTS = {"exact_answers": "Exact answers", "right_calls": "Right tool calls", "cut_off": "Cut off"}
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
    require_known(settings, MODEL_SETTINGS + DATA_SETTINGS, eval.__annotations__)
    require(show >= 0, "--show", "must be at least 0")
    require(limit is None or limit > 0, "--limit", "must be at least 1")
    sampling = Sampling(Sampling.max_tokens if max_tokens is None else max_tokens, batch_size=batch_size)
    generate = generate or show > 0
    require(generate or not (limit or max_tokens), "--generate", "is needed for --limit and --max_tokens")
    session = Session(path, base, compare, pp_degree, base_dtype, settings)
    with together():
        if out:
            require_new_file(out)
        sources = _held_out(session, data, settings)
        questions = list(islice(questions_of(sources, session.tokenizer.stop_ids), limit if generate else 0))
        require(bool(questions) or not generate, "--generate", "needs conversations; the data is plain text")
    if generate and max_tokens is None:
        sampling.max_tokens = 2 * max(len(question.reply) for question in questions) + 32

    decode = session.tokenizer.decode
    rows: list[dict[str, Any]] = [
        {"source": question.source, "line": question.line, "expected": decode(question.reply)}
        for question in questions
    ]
    scores: dict[str, dict[str, Any]] = {}
    for name in session.names:
        runner = session.load(name)
        with session.explain_out_of_memory("lower --seq_len"):
            loss = _mean_loss(runner, sources, session.saved.settings.seq_len)
        scores[name] = {"loss": loss, "perplexity": math.exp(min(loss, 700))}
        if generate:
            answers = session.answer(runner, [question.prompt for question in questions], sampling)
            scores[name] |= _mark(rows, name, answers, session)
        del runner  # one model is in memory at a time

    for question, row in zip(questions[:show], rows, strict=False):
        _show(session, question, row)
    _show_scores(scores)
    if out:
        write_new_file(out, json.dumps({"version": 1, **scores, "replies": rows}, ensure_ascii=False) + "\n")


def _held_out(session: Session, data: str, given: Mapping[str, str]) -> list[Source]:
    args = replace(session.saved.settings, no_eval=False)
    listed = data or ("" if args.data.eval_fraction else args.data.eval_instruct_data)
    if specs := parse_sources(listed, "eval_instruct_data"):
        accounts = [load_source(spec, args, session.tokenizer) for spec in specs]
        datasets = Datasets(eval=[account.source for account in accounts], accounts=accounts)
        # The run's `data.columns` may be for other files, so they need not be used.
        columns = args.data.columns if any(key.startswith("data.columns") for key in given) else {}
        if problem := why_unusable(datasets, replace(args.data, columns=columns), complete=False):
            raise UserError(problem)
    elif args.data.eval_fraction:
        datasets = load_datasets(args, session.tokenizer)
    else:
        raise UserError("PATH comes with no eval data. Name a file with --data")
    logger.info(datasets.summary())
    return datasets.eval


def _mean_loss(runner: Runner, sources: list[Source], seq_len: int) -> float:
    def job(pack: list[tuple[int, int]]) -> Job:
        batch = build_batch([sources[source].sample(index) for source, index in pack], share_prefixes=True)
        x, rows, targets, counts = (
            to_device(array, runner.device) for array in (batch.x, batch.rows, batch.targets, batch.counts)
        )
        layout = lay_out(batch.positions, runner.args.windows, runner.device, runner.dtype)
        return Job(x, layout, rows, partial(summed_loss, targets=targets, counts=counts))

    jobs = map(job, runner.own_share(Packer(sources, seq_len, seed=None, epochs=1)))
    losses = runner.gather([loss for group in in_groups(jobs, runner.stages) for loss in runner.run(group)])
    if not all(map(math.isfinite, losses)):
        raise SharedError("The loss is not finite. Try --param_dtype float32, or another checkpoint")
    return sum(losses) / sum(int(source.targets.sum()) for source in sources)


def _mark(rows: list[dict[str, Any]], name: str, answers: list[Answer], session: Session) -> dict[str, Any]:
    """Adds one model's answers to `rows`, and gives its counts."""
    marks: dict[str, list[bool]] = {key: [] for key in COUNTS}
    for row, answer in zip(rows, answers, strict=True):
        text = session.tokenizer.decode(answer.tokens)
        right = answer.finish == "stop" and is_right(text, row["expected"])
        row[name] = {"answer": text, "finish": answer.finish, "right": right}
        marks["right_calls" if parse_calls(row["expected"]) else "exact_answers"].append(right)
        marks["cut_off"].append(answer.finish != "stop")
    return {key: {"count": sum(flags), "of": len(flags)} for key, flags in marks.items() if flags}


def _show(session: Session, question: Question, row: dict[str, Any]) -> None:
    texts = {"prompt": last_user_turn(question.prompt, session.tokenizer), "expected": row["expected"]}
    texts |= {name: row[name]["answer"] for name in session.names}
    lines = {key: " ".join(text.split()) for key, text in texts.items()}  # `--out` has them whole
    say_labelled(
        {key: line[:SHOWN_CHARS] + " ..." * (len(line) > SHOWN_CHARS) for key, line in lines.items()}
    )


def _show_scores(scores: dict[str, dict[str, Any]]) -> None:
    table = {"": list(scores)} if len(scores) > 1 else {}
    table |= {key.capitalize(): [f"{s[key]:.4f}" for s in scores.values()] for key in ("loss", "perplexity")}
    for key, label in COUNTS.items():
        counts = [score[key] for score in scores.values() if key in score]
        if counts and (key != "cut_off" or any(count["count"] for count in counts)):
            table[label] = [f"{c['count']}/{c['of']} ({c['count'] / c['of']:.0%})" for c in counts]
    for label, cells in table.items():
        say(f"{label:18}" + "".join(f"{cell:>18}" for cell in cells))
