"""Each model's loss on held-out data, and its graded answers."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune.args import MAX_COUNT, require
from finetune.build.adapters import QUANTISED
from finetune.data.batches import build_batch, steps_of
from finetune.data.packing import Packer, room_for
from finetune.data.source import Source
from finetune.engine.passes import DeviceBatch
from finetune.errors import SharedError
from finetune.evaluate.graders import GenerationEval, Kind
from finetune.evaluate.held_out import PLACES, load_held_out, unseen_part
from finetune.inference.runner import Runner, in_groups
from finetune.inference.sampler import Sampling
from finetune.inference.session import Session
from finetune.model.attention import lay_out
from finetune.monitoring.scores import share
from finetune.ranks.group import fail_on_all_ranks, get_rank, require_same_inputs
from finetune.records import Batch, Job
from finetune.run.folder import score_provenance, write_scores
from finetune.tasks.preference import FOLDER, read_reference
from finetune.tasks.preference_losses import (
    needs_reference,
    row_log_probs,
    sum_answers,
    summed_metrics,
    target_log_probs,
)

# --- `eval` on pairs: training's own metrics for each model, with rewards measured from the run's reference.


class PairScores:
    """Make it on every rank. It loads the reference for a while, unless the base is scored anyway."""

    def __init__(self, session: Session, sources: list[Source]) -> None:
        self.session = session
        settings = session.saved.settings
        self.args = replace(settings, batch_size=1, seq_len=room_for(sources, settings.seq_len))
        packer = Packer(sources, self.args.seq_len, seed=None, epochs=1)
        steps = list(steps_of(packer, self.args, 1, can_share=not session.args.is_fallback))
        self.batches = [batch for step in steps for batch in step.batches]
        self.chosen_tokens = sum(step.chosen_tokens for step in steps)
        pairs = [batch.pairs for batch in self.batches if batch.pairs]
        self.ids = np.concatenate([each.ids for each in pairs])
        self.lengths = torch.from_numpy(np.concatenate([each.lengths for each in pairs]))
        self.reference: Tensor | None = None
        self.origin = ""  # of the reference, if the loss has one
        if needs_reference(self.args.preference):
            self._find_reference()

    def _find_reference(self) -> None:
        session, saved = self.session, self.session.saved
        checkpoint = saved.origin.checkpoint
        with fail_on_all_ranks():
            stored = read_reference(checkpoint) if checkpoint else None
        self.origin = stored.origin if stored else "base"
        if self.origin == "full weights" and saved.is_base_given:
            self.origin = "base"

        if stored and self.origin == "full weights":
            if not np.isin(self.ids, stored.ids).all():
                raise SharedError(
                    "The run's reference did not score these pairs, and its weights are not kept. "
                    "Name the checkpoint that the run started from: --base CHECKPOINT/consolidated"
                )
            self.reference = torch.from_numpy(stored.of(self.ids))
        elif checkpoint and self.origin == "adapter":
            self.reference, _ = self._measure(session.load("base", adapter=checkpoint / FOLDER))
        elif "base" not in session.names:
            self.reference, _ = self._measure(session.load("base"))

    def of(self, runner: Runner) -> dict[str, Any]:
        log_probs, nll = self._measure(runner)
        if self.reference is None:
            self.reference = log_probs
        pairs = len(log_probs)
        nll = nll * pairs / self.chosen_tokens
        sums = summed_metrics(self.args.preference, log_probs, self.reference, self.lengths, nll)
        return {
            name: share(int(total), pairs) if name.endswith("accuracies") else total.item() / pairs
            for name, total in sums.items()
        }

    def _measure(self, runner: Runner) -> tuple[Tensor, Tensor]:
        """Each answer's log-probability, and the chosen answers' summed loss."""
        own: list[tuple[list[list[float]], float]] = []
        with self.session.explain_out_of_memory("lower --seq_len"):
            for group in in_groups(runner.own_share(self.batches), runner.stages):
                for batch, of_rows in zip(group, _row_log_probs(runner, group), strict=True):
                    answers, nll = sum_answers(torch.tensor(of_rows), batch)
                    own.append((answers.tolist(), nll.item()))
        gathered = runner.gather(own)
        log_probs = torch.tensor([pair for answers, _ in gathered for pair in answers], dtype=torch.float64)
        if not log_probs.isfinite().all():
            raise SharedError("The loss is not finite. Try --param_dtype float32, or another checkpoint")
        return log_probs, log_probs.new_tensor(sum(nll for _, nll in gathered))


@torch.no_grad()
def _row_log_probs(runner: Any, batches: list[Batch]) -> list[list[float]]:
    if runner.args.is_fallback:
        return [row_log_probs(runner.passes, batch).tolist() for batch in batches]
    jobs = []
    for batch in batches:
        layout = lay_out(batch.positions, runner.args.windows, runner.device, runner.dtype)
        on_device = DeviceBatch.of(batch, layout, runner.device)
        jobs.append(
            Job(on_device.x, layout, on_device.rows, partial(target_log_probs, targets=on_device.targets))
        )
    return runner.run(jobs)


# --- Each model's loss on held-out data, and its marked answers. The results are what `eval --out` holds.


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
    with fail_on_all_ranks():
        sources, folder = load_held_out(session.saved, session.tokenizer, data, settings)
        sources, overlap = unseen_part(sources, session.saved, is_own_data=not data)
        exam = GenerationEval(session, sources, settings, generate, kind, limit, max_tokens)
        facts = exam.describe() | overlap
        if with_input and exam.rows:
            exam.add_input(folder)
        if origin.run_dir and origin.checkpoint and get_rank() == 0:
            files = [folder / file for source in sources for file in source.files]
            ties = score_provenance(origin.checkpoint, origin.record.get("run_id"), files)
    require_same_inputs(len(exam.rows))
    _require_fit(session, sources)

    result: dict[str, Any] = {"version": 1}
    pairs = None
    if session.saved.settings.preference.loss:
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
        write_scores(origin.run_dir, result, ties | {"is_as_trained": is_as_trained, "is_own_data": not data})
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
        from finetune.engine.fallback import require_positions

        with fail_on_all_ranks():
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
