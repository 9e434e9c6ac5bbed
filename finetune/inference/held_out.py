"""The data that `finetune eval` scores on, and the questions that its conversations hold."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from finetune.args import TrainArgs
from finetune.data.accounts import Datasets
from finetune.data.dataset import load_datasets, load_source
from finetune.data.read.paths import parse_sources
from finetune.data.refusals import why_unusable
from finetune.data.source import Source
from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.errors import UserError

logger = logging.getLogger(__name__)


def load_held_out(args: TrainArgs, tokenizer: Tokenizer, data: str, columns_given: bool) -> list[Source]:
    """The files that `data` names, or else what the run evaluated on."""
    args = replace(args, no_eval=False)
    listed: str | list[str] = data
    if not data and not args.data.eval_fraction:
        listed = args.data.eval_instruct_data
    specs = parse_sources(listed, "eval_instruct_data", args.data.hub_commits)
    if specs:
        accounts = [load_source(spec, args, tokenizer) for spec in specs]
        datasets = Datasets(eval=[account.source for account in accounts], accounts=accounts)
        # The run's `data.columns` may be for other files, so they need not be used.
        columns = args.data.columns if columns_given else {}
        problem = why_unusable(datasets, replace(args.data, columns=columns), complete=False)
        if problem:
            raise UserError(problem)
    elif args.data.eval_fraction:
        datasets = load_datasets(args, tokenizer)
    else:
        raise UserError("PATH comes with no eval data. Name a file with --data")
    logger.info(datasets.summary())
    return datasets.eval


class Question(NamedTuple):
    source: str
    line: int
    prompt: list[int]
    reply: list[int]  # without its stop token


def questions_of(sources: Sequence[Source], stop_ids: Sequence[int]) -> Iterator[Question]:
    """Each trained reply, after exactly the tokens that training would put before it."""
    for source in sources:
        is_text = np.repeat(source.rows["is_text"], np.diff(source.row_starts))
        for index in np.flatnonzero(~is_text).tolist():
            tokens, trained = source.sample(index)
            edges = np.flatnonzero(np.diff(trained, prepend=False, append=False))
            for start, end in edges.reshape(-1, 2):
                if tokens[end - 1] in stop_ids:  # else `data.too_long` cut it short
                    reply = tokens[start : end - 1].tolist()
                    yield Question(*source.place(index), tokens[:start].tolist(), reply)


def last_user_turn(prompt: list[int], tokenizer: Tokenizer) -> str:
    """For display. A probe shows what the chat format writes on either side of a user's words."""
    text = tokenizer.decode(prompt)
    with suppress(UserError):
        probe = tokenizer.decode(tokenizer.encode_prompt([{"role": "user", "content": "PROBE"}]))
        before, _, after = probe.partition("PROBE")
        header = re.search(r"[<\[][^<\[]*$", before)
        if header:
            return text.removesuffix(after).rpartition(header[0])[2]
    return text
