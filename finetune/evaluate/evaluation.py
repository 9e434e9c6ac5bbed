"""Each model's loss on held-out data, and its graded answers. The result is what `eval --out` holds."""

import logging
import math
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune.args import BUILT_IN_REWARDS, MAX_COUNT
from finetune.build.adapters import QUANTISED
from finetune.data.batches import build_batch
from finetune.data.packing import Packer, room_for
from finetune.data.source import Source
from finetune.engine.base import Engine
from finetune.engine.sampler import Sampling
from finetune.errors import SharedError, require
from finetune.evaluate.answers import GenerationEval
from finetune.evaluate.held_out import PLACES, RunData
from finetune.inference.output import input_cells
from finetune.inference.session import Session
from finetune.monitoring.scores import share
from finetune.ranks.group import fail_on_all_ranks, get_rank, require_same_inputs
from finetune.run.folder import score_provenance, write_scores
from finetune.tasks.graders import Kind
from finetune.tasks.inputs import context_of
from finetune.tasks.preference import pair_batches, summed_metrics
from finetune.tasks.reference import FOLDER, read_reference
from finetune.tasks.rewards import Rewards, short_name
from finetune.tasks.trained_replies import Reply, replies_of, room_for_replies

logger = logging.getLogger(__name__)

# If the replies are labels or JSON and within these totals, answers are generated even without --generate.
QUICK_REPLIES = 1_000
QUICK_TOKENS = 15_000
NOT_FINITE = "The loss is not finite. Try --param_dtype float32, or another checkpoint"


def evaluate(
    session: Session,
    data: str = "",
    *,
    tuned: Engine | None = None,
    generate: bool | None = None,
    kind: Kind = "auto",
    limit: int | None = None,
    max_tokens: int | None = None,
    batch_size: int = Sampling.batch_size,
    rewards: list[str] | None = None,
    settings: Mapping[str, str] | None = None,
    with_input: bool = False,
    image_folder: str = "",
) -> dict[str, Any]:
    """Scores the session's models on `data`, or on the run's own rows. Call it on every rank.

    `tuned` is the tuned model, if it is already loaded. `settings` are the overrides given to the session.
    If `generate` is None, answers are generated only for a small set of labels or JSON.
    `rewards` are imported and score the answers. Of those that a run stored, only built-in ones are used.
    `with_input` adds the input row's columns to each reply. For a run, the result is saved in its folder.
    """
    settings = settings or {}
    require(limit is None or 0 < limit <= MAX_COUNT, "--limit", f"must be from 1 to {MAX_COUNT:,}")
    sampling = Sampling(Sampling.max_tokens if max_tokens is None else max_tokens, batch_size=batch_size)
    was_reinforced = session.saved.settings.reinforcement.is_on
    has_prompts = was_reinforced or bool(rewards)  # such rows have no loss, only answers to score
    require(was_reinforced or bool(data) or not rewards, "--rewards", "needs --data for this model")
    if limit or max_tokens or kind != "auto" or has_prompts:
        problem = "is needed for rewards, --limit, --max_tokens and --kind"
        require(generate is not False, "--generate", problem)
        generate = True

    origin = session.saved.origin
    run_data = RunData(session.saved, session.tokenizer, settings, context_of(session.args))
    generation = provenance = None
    with fail_on_all_ranks():
        scorer = _rewards(session, rewards) if has_prompts else None
        if rewards:
            run_data.read_for(rewards)
        sources, folder = run_data.eval_sources(data, image_folder)
        sources, facts = run_data.unseen_part(sources, is_own=not data)
        vision = session.tokenizer.vision
        vision.pictures.clear()  # forgets those of the rows that are not scored, which need no encoding
        vision.add(picture for source in sources for picture in source.pictures)
        if generate is not False:
            most = limit if generate else QUICK_REPLIES + 1
            replies = list(islice(replies_of(sources, session.tokenizer.stop_ids, bool(scorer)), most))
            if replies:
                sampling.max_tokens = max_tokens or _room_for_answers(session, replies)
                is_tried = generate or _are_quick(session, replies, sampling)
                generation = GenerationEval(replies, kind, run_data, scorer) if is_tried else None
                generation = _worth_running(generation, is_asked_for=bool(generate))
        require(
            bool(generation) or not has_prompts, "--rewards", "is needed: the rows have no expected reply"
        )
        require(bool(generation) or not generate, "--generate", "needs conversations; the data is plain text")
        if generation and with_input:
            places = [(reply.source, reply.sample) for reply in generation.replies]
            for row, cells in zip(generation.rows, input_cells(places, folder, run_data.args), strict=True):
                row["input"] = cells
        if origin.run_dir and get_rank() == 0:
            files = [folder / file for source in sources for file in source.files]
            provenance = score_provenance(origin.checkpoint, origin.record.get("run_id"), files)
    rows = generation.rows if generation else []
    require_same_inputs(len(rows))
    session.check_length(max(source.longest for source in sources))

    result: dict[str, Any] = {"version": 1}
    pairs = PairScores(session, sources) if run_data.args.preference.loss else None
    seq_len = room_for(sources, run_data.args.seq_len)
    for name in session.names:
        engine = tuned if tuned and name == "tuned" else session.load(name)
        result[name] = {}
        if not has_prompts:
            with session.explain_out_of_memory("lower --seq_len"):
                result[name] = pairs.of(engine) if pairs else _token_scores(engine, sources, seq_len)
        if generation:
            prompts = [reply.prompt.tolist() for reply in generation.replies]
            result[name] |= generation.grade(name, session.answer(engine, prompts, sampling), session)
        del engine  # one model is in memory at a time

    result["step"] = origin.record.get("step")
    result["data"] = [{"name": source.name, "rows": len(source.rows)} for source in sources]
    result["options"] = _shown_options(session, {**settings, "limit": limit, "max_tokens": max_tokens})
    result["kind"] = generation.kind if generation else None
    if generation and generation.kind == "labels":
        result["majority_baseline"] = generation.majority_baseline()
    result |= facts | ({"reference": pairs.origin} if pairs else {}) | {"replies": rows}
    if provenance and origin.run_dir:
        provenance["is_as_trained"] = session.saved.is_as_trained and session.base_dtype not in QUANTISED
        provenance["is_own_data"] = not data
        shown = {"pictures": generation.wrong_pictures()} if generation and vision.pictures else {}
        write_scores(origin.run_dir, result | shown, provenance)
    return result


def _rewards(session: Session, given: list[str] | None) -> Rewards | None:
    """The given rewards, or else the run's if all are built in: a downloaded run must not execute code."""
    stored = session.saved.settings.reinforcement
    names = given or stored.rewards
    if not given and not all(name in BUILT_IN_REWARDS for name in names):
        logger.info("The run's rewards are code, which is not imported unasked. Name them with --rewards")
        return None
    is_same = list(map(short_name, names)) == list(map(short_name, stored.rewards))
    if stored.weights and not is_same:
        logger.warning("These are not the run's rewards in its order, so they are added without its weights")
    weights = stored.weights if is_same else []
    return Rewards(names, weights, stored.timeout) if names else None


def _room_for_answers(session: Session, replies: list[Reply]) -> int:
    """The longest answer to allow. Under a reward, it need not be like the expected reply."""
    if session.saved.settings.reinforcement.is_on:
        return session.saved.settings.reinforcement.max_tokens
    room = room_for_replies(max(len(reply.tokens) for reply in replies))
    return max(room, session.sampling().max_tokens) if replies[0].source.has_prompts else room


def _are_quick(session: Session, replies: list[Reply], sampling: Sampling) -> bool:
    tokens = sum(len(reply.tokens) for reply in replies)
    too_long = session.args.why_too_long(max(len(reply.prompt) for reply in replies) + sampling.max_tokens)
    return len(replies) <= QUICK_REPLIES and tokens <= QUICK_TOKENS and not too_long


def _worth_running(generation: GenerationEval | None, is_asked_for: bool) -> GenerationEval | None:
    """Unless the user asked for answers, they are generated only for labels and JSON."""
    if generation and (is_asked_for or generation.kind != "text"):
        generation.warn_of_unread_formats()
        return generation
    logger.info("To have the model answer too, and see how often it is right, add --generate")
    return None


def _shown_options(session: Session, given: dict[str, Any]) -> dict[str, str]:
    """The options that affect the scores. Paths are cut to names, as they may go on a model card."""
    paths = (*PLACES, "cache_dir", "data.image_folder")
    options = {key: value for key, value in given.items() if key not in paths}
    options["base_dtype"] = session.base_dtype or None
    if session.saved.is_base_given:
        options["base"] = Path(session.saved.base_name).name
    if "chat_template" in options:
        options["chat_template"] = Path(options["chat_template"]).name
    return {key: str(value) for key, value in options.items() if value is not None}


def _token_scores(engine: Engine, sources: list[Source], seq_len: int) -> dict[str, Any]:
    packs = Packer(sources, seq_len, seed=None, epochs=1)
    samples = ([sources[source].sample(index) for source, index in pack] for pack in packs)
    total = sum(engine.score(build_batch(each, share_prefixes=True) for each in samples))
    if not math.isfinite(total):
        raise SharedError(NOT_FINITE)
    loss = total / sum(int(source.targets.sum()) for source in sources)
    return {"loss": loss, "perplexity": math.exp(min(loss, 700))}


class PairScores:
    """Training's preference metrics, with rewards relative to the run's reference. Create on every rank."""

    def __init__(self, session: Session, sources: list[Source]) -> None:
        self.preference = session.saved.settings.preference
        self.batches = pair_batches(sources, session.saved.settings, session.shares_prefixes)
        self.reference: Tensor | None = None  # the reference's log-probs. If None, the first scored model's
        self.origin = self._find_reference(session) if self.preference.needs_reference else ""

    def _find_reference(self, session: Session) -> str:
        """Sets `reference`, unless that is the base and is scored anyway. Returns which model it is from."""
        checkpoint = session.saved.origin.checkpoint
        with fail_on_all_ranks():
            stored = read_reference(checkpoint)
        if stored and stored.origin == "full weights" and not session.saved.is_base_given:
            ids = np.concatenate([batch.ids for batch in self.batches])
            if not np.isin(ids, stored.ids).all():
                raise SharedError(
                    "The run's reference did not score these pairs, and its weights are not kept. "
                    "Name the checkpoint that the run started from: --base CHECKPOINT/consolidated"
                )
            self.reference = torch.from_numpy(stored.of(ids))
            return "full weights"
        adapter = checkpoint / FOLDER if stored and stored.origin == "adapter" else None
        if adapter or "base" not in session.names:
            engine = session.load("base", adapter)
            with session.explain_out_of_memory("lower --seq_len"):
                self.reference, _ = self._measure(engine)
        return "adapter" if adapter else "base"

    def of(self, engine: Engine) -> dict[str, Any]:
        log_probs, nll = self._measure(engine)
        if self.reference is None:
            self.reference = log_probs
        pairs = len(log_probs)
        lengths = torch.from_numpy(np.concatenate([batch.lengths for batch in self.batches]))
        nll = nll * pairs / sum(int(batch.loss_weights.sum()) for batch in self.batches)
        sums = summed_metrics(self.preference, log_probs, self.reference, lengths, nll)
        return {
            name: share(int(total), pairs) if name.endswith("accuracies") else total.item() / pairs
            for name, total in sums.items()
        }

    def _measure(self, engine: Engine) -> tuple[Tensor, Tensor]:
        """Each answer's log-probability, as [pairs, 2], and the chosen answers' summed loss."""
        scored = zip(self.batches, engine.score_tokens(self.batches), strict=True)
        answers, nlls = zip(*(batch.sum_answers(torch.tensor(each)) for batch, each in scored), strict=True)
        log_probs = torch.cat(answers)
        if not log_probs.isfinite().all():
            raise SharedError(NOT_FINITE)
        return log_probs, log_probs.new_tensor(sum(map(float, nlls)))
