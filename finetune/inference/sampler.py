"""From prompts' tokens to answers' tokens, in batches, with a model that is already on its device."""

import logging
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor
from tqdm import tqdm

from finetune.args import MAX_COUNT
from finetune.config import bounded, check_bounds
from finetune.engine.base import Engine, in_groups
from finetune.engine.own import Job, OwnEngine
from finetune.errors import SharedError, require
from finetune.inference.kv_cache import KeyValueCache, RecurrentCache
from finetune.model.table import Table, logits_of
from finetune.ranks.group import get_rank

if TYPE_CHECKING:
    from finetune.engine.fallback import TransformersEngine

logger = logging.getLogger(__name__)

NOT_FINITE = -1  # a sentinel token id: the logits hold NaN or infinity
NO_ROOM = -2  # a sentinel token id: the model has run out of positions


@dataclass
class Sampling:
    max_tokens: int = bounded(256, least=1, most=MAX_COUNT)
    temperature: float = bounded(0.0, least=0)  # 0 takes the likeliest token
    top_p: float = 1.0
    seed: int = bounded(0, least=0)
    batch_size: int = bounded(32, least=1, most=MAX_COUNT)

    def __post_init__(self) -> None:
        check_bounds(self, "--")
        require(0 < self.top_p <= 1, "--top_p", "must be above 0 and at most 1")


@dataclass
class Answer:
    number: int  # the index of its prompt
    tokens: list[int] = field(default_factory=list)  # without the stop token
    finish: str = ""  # "stop", or "length" if it was cut off


AddToken = Callable[[Answer, int], None]  # extends an answer, or finishes it


def choose(logits: Tensor, sampling: Sampling, draws: list[float]) -> Tensor:
    """A token for each row of logits, given a uniform draw from [0, 1) for each."""
    logits = logits.float()
    if sampling.temperature == 0:
        tokens = logits.argmax(-1)
    else:
        below_best = (logits - logits.amax(-1, keepdim=True)).double()
        chances, order = (below_best / sampling.temperature).softmax(-1).sort(descending=True, stable=True)
        is_kept = chances.cumsum(-1) - chances < sampling.top_p
        totals = chances.where(is_kept, 0).cumsum(-1)
        thresholds = totals.new_tensor(draws)[:, None] * totals[:, -1:]
        places = (totals < thresholds).sum(-1, keepdim=True)
        tokens = order.gather(-1, places)[:, 0]
    return tokens.where(logits.isfinite().all(-1), NOT_FINITE)


def draws_for(answers: list[Answer], sampling: Sampling) -> list[float]:
    """A uniform draw per answer, set by the seed, prompt index and token index, not by batch or rank."""
    return [np.random.default_rng([sampling.seed, a.number, len(a.tokens)]).random() for a in answers]


def _head(
    sampling: Sampling, answers: list[Answer], states: Tensor, table: Table, softcap: float | None = None
) -> Tensor:
    return choose(logits_of(states, table, softcap), sampling, draws_for(answers, sampling))


def _jobs(
    engine: OwnEngine, prompts: list[list[int]], answers: list[Answer], sampling: Sampling
) -> Iterator[tuple[Job, list[Answer]]]:
    """Yields a batch's forward passes, each with the answers that it extends. Finished answers drop out."""
    cache = KeyValueCache(engine.args.windows, engine.device, engine.dtype)
    if engine.args.linear_layers:
        cache = RecurrentCache(engine.args, engine.device, engine.dtype)
    inputs = cache.start([prompts[answer.number] for answer in answers])
    while True:
        yield Job(*inputs, partial(_head, sampling, answers)), answers
        going = [index for index, answer in enumerate(answers) if not answer.finish]
        if not going:
            return
        cache.keep(going)
        answers = [answers[index] for index in going]
        inputs = cache.extend([answer.tokens[-1] for answer in answers])


def _decode_own(
    engine: OwnEngine, prompts: list[list[int]], batch: list[Answer], sampling: Sampling, add: AddToken
) -> None:
    """Decodes with our own engine, passing each new token to `add`, until every answer has finished."""
    # The batch is split into a lane for each pipeline stage, which keeps all stages busy.
    lane_count = min(engine.stages, len(batch))
    lanes = [_jobs(engine, prompts, batch[lane::lane_count], sampling) for lane in range(lane_count)]
    while True:
        passes = [next(lane, None) for lane in lanes]
        unfinished = [each for each in passes if each is not None]
        if not unfinished:
            return
        results = engine.run([job for job, _ in unfinished])
        for (_, answers), tokens in zip(unfinished, results, strict=True):
            for answer, token in zip(answers, tokens, strict=True):
                add(answer, token)


def _decode_in_transformers(
    engine: "TransformersEngine",
    prompts: list[list[int]],
    batch: list[Answer],
    sampling: Sampling,
    add: AddToken,
) -> None:
    def next_tokens(answers: list[Answer], logits: Tensor) -> list[int | None]:
        tokens = choose(logits, sampling, draws_for(answers, sampling)).tolist()
        for answer, token in zip(answers, tokens, strict=True):
            if not answer.finish:
                add(answer, token)
        return [None if answer.finish else answer.tokens[-1] for answer in answers]

    limit = engine.position_limit
    size = len(batch) if len(batch) == 1 or engine.decodes_batches else 1
    # When the longest text hits the model's position limit, it is cut off and the others are decoded on.
    while going := [answer for answer in batch if not answer.finish][:size]:
        texts = [prompts[answer.number] + answer.tokens for answer in going]
        longest = max(texts, key=len)
        room = limit + 1 - len(longest) if limit else sampling.max_tokens
        if room > 0:
            engine.decode(texts, min(room, sampling.max_tokens), partial(next_tokens, going))
        else:
            logger.warning(f"An answer was cut off, as the model has only {limit} positions")
            add(going[texts.index(longest)], NO_ROOM)


def _extend(answer: Answer, token: int, stop_ids: Collection[int], max_tokens: int) -> None:
    if token == NOT_FINITE:
        answer.finish = "failed"
    elif token == NO_ROOM:
        answer.finish = "length"
    elif token in stop_ids:
        answer.finish = "stop"
    else:
        answer.tokens.append(token)
        if len(answer.tokens) == max_tokens:
            answer.finish = "length"


def answer_all(
    engine: Engine,
    prompts: list[list[int]],
    stop_ids: Collection[int],
    sampling: Sampling,
    on_token: Callable[[Answer], None] | None = None,
) -> list[Answer]:
    """Answers every prompt. Call it on every rank: each gets all the answers, in the prompts' order."""
    decode: Callable = _decode_own if isinstance(engine, OwnEngine) else _decode_in_transformers
    own = [Answer(number) for number in engine.own_share(range(len(prompts)))]
    hidden = True if get_rank() or on_token else None  # None: tqdm shows the bar only on a terminal
    with tqdm(total=len(own), unit="answer", leave=False, disable=hidden) as bar:

        def add(answer: Answer, token: int) -> None:
            _extend(answer, token, stop_ids, sampling.max_tokens)
            if answer.finish:
                bar.update()
            if on_token:
                on_token(answer)

        for batch in in_groups(own, sampling.batch_size):
            decode(engine, prompts, batch, sampling, add)
    answers = engine.gather(own)
    if any(answer.finish == "failed" for answer in answers):
        raise SharedError(
            "The model's output is not finite. Try --param_dtype float32, or another checkpoint"
        )
    return answers
