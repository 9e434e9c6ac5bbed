"""Each model's loss on held-out data, and its marked answers. The results are what `eval --out` holds."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from finetune.args import MAX_COUNT, require
from finetune.build.quantise import QUANTISED
from finetune.data.order import Packer, room_for
from finetune.data.source import Source
from finetune.data.tree import build_batch
from finetune.errors import SharedError
from finetune.inference.exam import Exam, Kind
from finetune.inference.held_out import load_held_out, unseen_part
from finetune.inference.own_rows import PLACES
from finetune.inference.runner import Runner, in_groups
from finetune.inference.sampling import Sampling
from finetune.inference.session import Session
from finetune.ranks.distributed import get_rank, require_same_inputs, together
from finetune.run.scores import ties_of, write_scores


def evaluate(
    session: Session,
    data: str = "",
    *,
    tuned: Runner | None = None,
    generate: bool | None = None,
    kind: Kind = "auto",
    limit: int | None = None,
    max_tokens: int | None = None,
    batch_size: int = Sampling.batch_size,
    settings: Mapping[str, str] | None = None,
    with_input: bool = False,
) -> dict[str, Any]:
    """Scores the session's models on `data`, or on the run's own rows. Call it on every rank.

    `tuned` is that model, if it is loaded already. `settings` are those that the session was given.
    With `generate` as None, answers are asked for if they are labels or JSON, and few.
    `with_input` adds its row's cells to each reply. A run's folder keeps the result.
    """
    settings = settings or {}
    require(
        limit is None or 0 < limit <= MAX_COUNT, "--limit", f"must be at least 1 and at most {MAX_COUNT:,}"
    )
    Sampling(Sampling.max_tokens if max_tokens is None else max_tokens, batch_size=batch_size)  # checks both
    if limit or max_tokens or kind != "auto":
        require(generate is not False, "--generate", "is needed for --limit, --max_tokens and --kind")
        generate = True

    origin = session.saved.origin
    ties = None
    with together():
        sources, folder = load_held_out(session.saved, session.tokenizer, data, settings)
        sources, overlap = unseen_part(sources, session.saved, is_own_data=not data)
        exam = Exam(session, sources, settings, generate, kind, limit, max_tokens)
        facts = exam.describe() | overlap
        if with_input and exam.rows:
            exam.add_input(folder)
        if origin.run_dir and origin.checkpoint and get_rank() == 0:
            files = [folder / file for source in sources for file in source.files]
            ties = ties_of(origin.checkpoint, origin.record.get("run_id"), files)
    require_same_inputs(len(exam.rows))
    _require_fit(session, sources)

    result: dict[str, Any] = {"version": 1}
    pairs = None
    if session.saved.settings.preference.loss:
        from finetune.inference.pair_scores import PairScores

        pairs = PairScores(session, sources)
        facts["reference"] = pairs.origin
    for name in session.names:
        runner = tuned if tuned and name == "tuned" else session.load(name)
        result[name] = pairs.of(runner) if pairs else _token_scores(session, runner, sources)
        if exam.rows:
            sampling = Sampling(exam.max_tokens, batch_size=batch_size)
            result[name] |= exam.mark(name, session.answer(runner, exam.prompts, sampling))
        del runner  # one model is in memory at a time

    result |= {
        "step": origin.record.get("step"),
        "data": [{"name": source.name, "rows": len(source.rows)} for source in sources],
        "options": _telling_options(session, {**settings, "limit": limit, "max_tokens": max_tokens}),
        **facts,
        "replies": exam.rows,
    }
    if ties and origin.run_dir:
        is_as_trained = session.saved.is_as_trained and session.base_dtype not in QUANTISED
        write_scores(origin.run_dir, result, ties | {"is_as_trained": is_as_trained})
    return result


def _telling_options(session: Session, given: dict[str, Any]) -> dict[str, str]:
    """Those that change what the scores mean. They may go on a model card, so they name no folder."""
    options = {key: value for key, value in given.items() if key not in (*PLACES, "cache_dir")}
    options["base_dtype"] = session.base_dtype or None
    if session.saved.is_base_given:
        options["base"] = Path(session.saved.base_name).name
    if "chat_template" in options:
        options["chat_template"] = Path(options["chat_template"]).name
    return {key: str(value) for key, value in options.items() if value is not None}


def _require_fit(session: Session, sources: list[Source]) -> None:
    longest = max(source.longest for source in sources)
    too_long = session.args.why_too_long(longest)
    if too_long:
        raise SharedError(f"A sample has {longest} tokens, {too_long}. Lower --seq_len")
    if session.args.is_fallback:
        from finetune.fallback.settings import require_positions

        with together():
            require_positions(session.args, sources)


def _token_scores(session: Session, runner: Runner, sources: list[Source]) -> dict[str, Any]:
    with session.explain_out_of_memory("lower --seq_len"):
        loss = _mean_loss(runner, sources, session.saved.settings.seq_len)
    return {"loss": loss, "perplexity": math.exp(min(loss, 700))}


def _mean_loss(runner: Runner, sources: list[Source], seq_len: int) -> float:
    packs = runner.own_share(Packer(sources, room_for(sources, seq_len), seed=None, epochs=1))
    own_losses = []
    for group in in_groups(packs, runner.stages):
        samples = [[sources[source].sample(index) for source, index in pack] for pack in group]
        own_losses += runner.losses([build_batch(each, share_prefixes=True) for each in samples])
    losses = runner.gather(own_losses)
    if not all(math.isfinite(loss) for loss in losses):
        raise SharedError("The loss is not finite. Try --param_dtype float32, or another checkpoint")
    return sum(losses) / sum(int(source.targets.sum()) for source in sources)
