"""From prompts' tokens to answers' tokens, in batches."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from torch import Tensor
from tqdm import tqdm

from finetune.args import require, require_at_least
from finetune.errors import SharedError
from finetune.inference.cache import KeyValueCache
from finetune.inference.runner import Job, Runner, in_groups
from finetune.ranks.distributed import get_rank
from model.table import Table, logits_of

NOT_FINITE = -1  # stands for the token where the logits hold NaN or infinity


@dataclass
class Sampling:
    max_tokens: int = 256
    temperature: float = 0.0  # 0 takes the likeliest token
    top_p: float = 1.0
    seed: int = 0
    batch_size: int = 32

    def __post_init__(self) -> None:
        require_at_least(self, 1, "max_tokens", "batch_size", prefix="--")
        require_at_least(self, 0, "temperature", "seed", prefix="--")
        require(0 < self.top_p <= 1, "--top_p", "must be above 0 and at most 1")


@dataclass
class Answer:
    number: int  # of its prompt
    tokens: list[int] = field(default_factory=list)  # without the stop token
    finish: str = ""  # "stop", or "length" if it was cut off


def choose(logits: Tensor, sampling: Sampling, draws: list[float]) -> Tensor:
    """A token for each row of logits, given a uniform draw from [0, 1) for each."""
    logits = logits.float()
    if sampling.temperature == 0:
        tokens = logits.argmax(-1)
    else:
        below_best = (logits - logits.amax(-1, keepdim=True)).double()
        chances, order = (below_best / sampling.temperature).softmax(-1).sort(descending=True, stable=True)
        totals = (chances * (chances.cumsum(-1) - chances < sampling.top_p)).cumsum(-1)
        places = (totals < totals.new_tensor(draws)[:, None] * totals[:, -1:]).sum(-1, keepdim=True)
        tokens = order.gather(-1, places)[:, 0]
    return tokens.where(logits.isfinite().all(-1), NOT_FINITE)


def _head(sampling: Sampling, answers: list[Answer], states: Tensor, table: Table) -> Tensor:
    # A draw depends on its place alone, so neither batches nor ranks change an answer.
    draws = [np.random.default_rng([sampling.seed, a.number, len(a.tokens)]).random() for a in answers]
    return choose(logits_of(states, table), sampling, draws)


def _jobs(
    runner: Runner, prompts: list[list[int]], answers: list[Answer], sampling: Sampling
) -> Iterator[tuple[Job, list[Answer]]]:
    """Each pass of one batch, with the answers that it extends. Finished answers leave the batch."""
    cache = KeyValueCache(runner.args.windows, runner.device, runner.dtype)
    inputs = cache.start([prompts[answer.number] for answer in answers])
    while True:
        yield Job(*inputs, partial(_head, sampling, answers)), answers
        if not (going := [index for index, answer in enumerate(answers) if not answer.finish]):
            return
        cache.keep(going)
        answers = [answers[index] for index in going]
        inputs = cache.extend([answer.tokens[-1] for answer in answers])


def answer_all(
    runner: Runner,
    prompts: list[list[int]],
    stop_ids: Collection[int],
    sampling: Sampling,
    on_token: Callable[[Answer], None] | None = None,
) -> list[Answer]:
    """Call it on every rank. Each gets all the answers, in the prompts' order."""
    own = [Answer(number) for number in runner.own_share(range(len(prompts)))]
    hidden = True if get_rank() or on_token else None  # None shows it on a terminal only
    with tqdm(total=len(own), unit="answer", leave=False, disable=hidden) as bar:
        for group in in_groups(own, sampling.batch_size):
            lanes = [
                _jobs(runner, prompts, group[i :: runner.stages], sampling) for i in range(runner.stages)
            ]
            while passes := [step for lane in lanes[: len(group)] if (step := next(lane, None))]:
                for (_, answers), tokens in zip(passes, runner.run([job for job, _ in passes]), strict=True):
                    for answer, token in zip(answers, tokens, strict=True):
                        if token == NOT_FINITE or token in stop_ids:
                            answer.finish = "failed" if token == NOT_FINITE else "stop"
                        else:
                            answer.tokens.append(token)
                            answer.finish = "length" if len(answer.tokens) == sampling.max_tokens else ""
                        bar.update(bool(answer.finish))
                        if on_token:
                            on_token(answer)
    answers = runner.gather(own)
    if any(answer.finish == "failed" for answer in answers):
        raise SharedError(
            "The model's output is not finite. Try --param_dtype float32, or another checkpoint"
        )
    return answers
