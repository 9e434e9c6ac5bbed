"""From prompts' tokens to answers' tokens, with a model on its device: saved, or in training."""

import logging
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from os.path import commonprefix
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from finetune.args import MAX_COUNT
from finetune.build.memory import token_bytes
from finetune.build.speedups import linear_for_few_rows
from finetune.config import bounded, check_bounds
from finetune.data.batches import grow_tree
from finetune.engine.base import Engine, in_groups
from finetune.engine.graphs import DecodingReplayer
from finetune.engine.kv_cache import PAGE, KeyValueCache, RecurrentCache, state_bytes
from finetune.engine.own import Job, OwnEngine
from finetune.errors import SharedError, require
from finetune.model.table import Table, logits_of
from finetune.ranks.group import from_all_ranks, get_rank
from finetune.ranks.memory import memory_free, tune_allocator

if TYPE_CHECKING:
    from finetune.engine.fallback import TransformersEngine

logger = logging.getLogger(__name__)

NOT_FINITE = "The model's output is not finite. Try --param_dtype float32, or another checkpoint"
MOST_SAMPLES = 1024
MOST_AT_ONCE = {"cuda": 512, "mps": 256, "cpu": 256}  # answers, by device. More would be no faster
AT_ONCE_IN_TRANSFORMERS = 32
CACHE_SHARE = 0.75  # of the free memory. The rest is for the passes
LOGIT_BYTES = 32  # the memory that choosing a token takes, for each token of the vocabulary
ATTENTION_BYTES = 32  # the same for each value of a query that a page reads. A CUDA graph holds half of it
GROWTH_TOKENS = 256  # an answer starts only if every answer then has room for so many more tokens
REFILL_SHARE = 1 / 8  # a prefill waits until it can add this share to the batch, as a tiny one wastes a pass
# Limits on a prefill, which its first prompt may pass: the tokens to compute, and its prompts' total length.
PREFILL_TOKENS = 4096
PREFILL_LENGTHS = 2**17


@dataclass
class Sampling:
    max_tokens: int = bounded(256, least=1, most=MAX_COUNT)
    temperature: float = bounded(0.0, least=0)  # 0 takes the likeliest token
    top_p: float = 1.0
    seed: int = bounded(0, least=0)
    batch_size: int = bounded(0, least=0, most=MAX_COUNT)  # the most answers at once. 0: as many as fit
    n: int = bounded(1, least=1, most=MOST_SAMPLES)  # answers for each prompt

    def __post_init__(self) -> None:
        check_bounds(self, "--")
        require(0 < self.top_p <= 1, "--top_p", "must be above 0 and at most 1")


@dataclass
class Answer:
    number: int  # the index of its prompt
    tokens: list[int] = field(default_factory=list)  # without the stop token
    finish: str = ""  # "stop", or "length" if it was cut off
    sample: int = 0  # its index among the answers to that prompt
    stop: int | None = None  # the stop token, if it ended with one
    log_probs: list[float] = field(default_factory=list)  # of `tokens`, then of `stop`, at temperature 1

    @property
    def ids(self) -> list[int]:
        """All that the model wrote, with its stop token."""
        return self.tokens if self.stop is None else [*self.tokens, self.stop]


def choose(logits: Tensor, sampling: Sampling, draws: list[float]) -> Tensor:
    """A token for each row of fp32 logits, given a uniform draw from [0, 1) for each."""
    if sampling.temperature == 0:
        return logits.max(-1).indices
    chances = (logits - logits.amax(-1, keepdim=True)).div_(max(sampling.temperature, 1e-20)).exp_()
    if sampling.top_p < 1:
        in_order, order = chances.sort(descending=True, stable=True)
        totals = in_order.cumsum(-1)
        is_left_out = totals - in_order >= sampling.top_p * totals[:, -1:]
        chances.scatter_(-1, order, in_order.masked_fill_(is_left_out, 0))
    totals = chances.cumsum_(-1)
    thresholds = (1 - totals.new_tensor(draws))[:, None].clamp(min=1e-30) * totals[:, -1:]
    return torch.searchsorted(totals, thresholds)[:, 0].clamp(
        max=logits.size(1) - 1
    )  # NaN would pass the end


@dataclass
class _Writer:
    """Chooses the answers' next tokens, and adds them."""

    sampling: Sampling
    stop_ids: Collection[int]
    on_token: Callable[[Answer], None] | None
    bar: tqdm
    # A generator for each unfinished answer, so that its draws depend on neither the batch nor the rank.
    generators: dict[tuple[int, int], np.random.Generator] = field(default_factory=dict)

    def pick(self, answers: list[Answer], logits: Tensor) -> Tensor:
        """(answers, 2): each answer's next token, and that token's log-probability."""
        logits = logits.float()
        draws = [self._draw(answer) for answer in answers] if self.sampling.temperature else []
        tokens = choose(logits, self.sampling, draws)[:, None]
        return torch.cat([tokens.float(), logits.log_softmax(-1).gather(-1, tokens)], -1)

    def head(
        self, answers: list[Answer], states: Tensor, table: Table, softcap: float | None = None
    ) -> Tensor:
        return self.pick(answers, logits_of(states, table, softcap, linear=linear_for_few_rows))

    def _draw(self, answer: Answer) -> float:
        key = (answer.number, answer.sample)
        if key not in self.generators:
            self.generators[key] = np.random.default_rng([self.sampling.seed, *key])
        return self.generators[key].random()

    def add(self, answers: list[Answer], picks: list[list[float]]) -> None:
        for answer, (token, log_prob) in zip(answers, picks, strict=True):
            answer.log_probs.append(log_prob)
            if not math.isfinite(log_prob):
                self.finish(answer, "failed")
            elif int(token) in self.stop_ids:
                answer.stop = int(token)
                self.finish(answer, "stop")
            else:
                answer.tokens.append(int(token))
                self.finish(answer, "length" if len(answer.tokens) == self.sampling.max_tokens else "")

    def finish(self, answer: Answer, reason: str) -> None:
        """With no `reason`, the answer goes on, unless `on_token` ends it."""
        answer.finish = reason
        if self.on_token and reason != "failed":
            self.on_token(answer)
        if answer.finish:
            self.generators.pop((answer.number, answer.sample), None)
            self.bar.update()


# --- Our own engine: a finished answer gives its place to a waiting one.


class _Lane:
    """Answers that are decoded together, and their cache. A pipeline has a lane for each of its stages."""

    def __init__(
        self, engine: OwnEngine, prompts: list[list[int]], answers: list[Answer], writer: _Writer, room: float
    ) -> None:
        """`answers` are sorted by their prompts, so that neighbours share most. `room` is in bytes."""
        args = engine.args
        self.engine = engine
        self.writer = writer
        self.answers = answers
        # An answer that was set aside for lack of memory goes on from its tokens so far.
        self.prompts = [
            prompts[each.number] + each.tokens if each.tokens else prompts[each.number] for each in answers
        ]
        self.lengths = np.array(list(map(len, self.prompts)))
        pairs = pairwise(self.prompts)
        self.common = np.array([0, *(len(a) if a is b else len(commonprefix([a, b])) for a, b in pairs)])
        self.shared = np.minimum(self.common, self.lengths - 1)  # a prefill needs its prompt's last token
        self.cache = (RecurrentCache if args.linear_layers else KeyValueCache)(args, engine.device)
        self.replayer = DecodingReplayer(engine, self.cache) if engine.replays_decoding else None
        self.most = writer.sampling.batch_size or MOST_AT_ONCE[engine.device.type]
        self.going: list[Answer] = []
        self.started = 0

        self.room = room
        self.token_bytes = self.cache.headroom * token_bytes(args, engine.dtype) / engine.ranks_per_model
        # What a step takes for each token that an answer reads, shared or not.
        self.read_bytes = ATTENTION_BYTES * args.n_heads * args.head_dim / PAGE
        # An answer also takes logits, recurrent states (twice, while they move) and a page's unused end.
        self.answer_bytes = LOGIT_BYTES * args.vocab_size + 2 * state_bytes(args) + PAGE * self.token_bytes

    def passes(self) -> Iterator[tuple[Job, list[Answer]]]:
        """Yields each pass to run, with the answers that it extends. It runs replayed passes itself."""
        while True:
            self._keep([index for index, answer in enumerate(self.going) if not answer.finish])
            while len(self.going) > 1 and self._bytes_taken() > self.room:
                self._keep(list(range(len(self.going) - 1)))  # sets the newest aside, for a later lane
            tokens = [answer.tokens[-1] for answer in self.going]
            if count := self._count_to_start():
                yield self._prefill(count)
            elif not tokens:
                return
            elif self.replayer:
                logits = self.replayer.logits(tokens)
                self.writer.add(self.going, self.writer.pick(self.going, logits).tolist())
            else:
                inputs = self.cache.inputs(self.cache.extend(tokens))
                yield Job(*inputs, partial(self.writer.head, self.going)), self.going

    def _keep(self, indices: list[int]) -> None:
        if len(indices) < len(self.going):
            self.cache.keep(indices)
            self.going = [self.going[index] for index in indices]

    def _bytes_taken(self) -> float:
        read = self.cache.lengths.sum() * self.read_bytes
        return self.cache.tokens_held * self.token_bytes + read + len(self.going) * self.answer_bytes

    def _count_to_start(self) -> int:
        """How many waiting answers to prefill now."""
        waiting = slice(self.started, self.started + self.most - len(self.going))
        lengths, shared = self.lengths[waiting], self.shared[waiting]
        share = REFILL_SHARE if self.cache.skips_held_tokens else 1  # else each prefill repeats the prefix
        worthwhile = min(math.ceil(share * len(self.going)), len(self.answers) - self.started)
        if not len(lengths) or len(lengths) < worthwhile:
            return 0
        growth = min(self.writer.sampling.max_tokens, GROWTH_TOKENS) * (self.token_bytes + self.read_bytes)
        free = self.room - self._bytes_taken() - len(self.going) * growth
        needs = (lengths - shared // PAGE * PAGE) * self.token_bytes + lengths * self.read_bytes
        fitting = np.count_nonzero((needs + growth + self.answer_bytes).cumsum() <= free)
        if fitting < worthwhile:
            return 0
        computed = (lengths - shared).cumsum() - (lengths - shared)[0]
        in_one_pass = np.count_nonzero((computed <= PREFILL_TOKENS) & (lengths.cumsum() <= PREFILL_LENGTHS))
        return max(min(int(fitting), int(in_one_pass)), 1)

    def _prefill(self, count: int) -> tuple[Job, list[Answer]]:
        """The prompts run as a prefix tree, so what they share is computed once."""
        first, self.started = self.started, self.started + count
        new = slice(first, self.started)
        tokens, positions, paths = grow_tree(
            list(map(np.array, self.prompts[new])), [0, *self.common[new][1:]]
        )
        inputs = self.cache.add(*self.engine.inputs(tokens, positions), paths, self.shared[first:], self.most)
        self.going = self.going + self.answers[new]
        return Job(*inputs, partial(self.writer.head, self.answers[new])), self.answers[new]


def _decode_own(engine: OwnEngine, prompts: list[list[int]], answers: list[Answer], writer: _Writer) -> None:
    tune_allocator(engine.device)
    # The ranks that hold one model must form the same batches, so all go by the least free memory.
    room = CACHE_SHARE * min(from_all_ranks(memory_free(engine.device))) / engine.stages
    waiting = sorted(answers, key=lambda answer: prompts[answer.number])
    while waiting := [answer for answer in waiting if not answer.finish]:
        parts = in_groups(waiting, math.ceil(len(waiting) / engine.stages))
        lanes = [_Lane(engine, prompts, part, writer, room).passes() for part in parts]
        while passes := [each for lane in lanes if (each := next(lane, None))]:
            results = engine.run([job for job, _ in passes])
            for (_, extended), picks in zip(passes, results, strict=True):
                writer.add(extended, picks)


# --- transformers: its own `generate`, a fixed batch at a time.


def _decode_in_transformers(
    engine: "TransformersEngine", prompts: list[list[int]], answers: list[Answer], writer: _Writer
) -> None:
    def next_tokens(batch: list[Answer], logits: Tensor) -> list[int | None]:
        rows = [row for row, answer in enumerate(batch) if not answer.finish]
        if going := [batch[row] for row in rows]:
            writer.add(going, writer.pick(going, logits[rows]).tolist())
        return [None if answer.finish else answer.tokens[-1] for answer in batch]

    limit, max_tokens = engine.position_limit, writer.sampling.max_tokens
    size = writer.sampling.batch_size or AT_ONCE_IN_TRANSFORMERS
    for batch in in_groups(answers, size if len(answers) > 1 and engine.decodes_batches else 1):
        # When the longest text hits the model's position limit, it is cut off and the others are decoded on.
        while going := [answer for answer in batch if not answer.finish]:
            texts = [prompts[answer.number] + answer.tokens for answer in going]
            longest = max(texts, key=len)
            room = limit + 1 - len(longest) if limit else max_tokens
            if room > 0:
                engine.decode(texts, min(room, max_tokens), partial(next_tokens, going))
            else:
                logger.warning(f"An answer was cut off, as the model has only {limit} positions")
                writer.finish(going[texts.index(longest)], "length")


def answer_all(
    engine: Engine,
    prompts: list[list[int]],
    stop_ids: Collection[int],
    sampling: Sampling,
    on_token: Callable[[Answer], None] | None = None,
) -> list[Answer]:
    """Gives `sampling.n` answers to each prompt, in the prompts' order. Call it on every rank: each gets all.

    `on_token` is called after each token, and may end the answer by setting its `finish`.
    """
    decode: Callable = _decode_own if isinstance(engine, OwnEngine) else _decode_in_transformers
    numbers = engine.own_share(range(len(prompts)))
    groups = [[Answer(number, sample=sample) for sample in range(sampling.n)] for number in numbers]
    own = [answer for group in groups for answer in group]
    is_hidden = get_rank() or len(own) == 1 or engine.model.training
    # With `disable=None`, tqdm shows the bar only on a terminal.
    bar = tqdm(total=len(own), unit="answer", leave=False, disable=bool(is_hidden) or None)
    with bar, engine.decoding():
        decode(engine, prompts, own, _Writer(sampling, stop_ids, on_token, bar))
    answers = [answer for group in engine.gather(groups) for answer in group]
    if any(answer.finish == "failed" for answer in answers):
        raise SharedError(NOT_FINITE)
    return answers
