"""The data that `finetune eval` scores on, and the questions that its conversations hold."""

import logging
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from finetune.args import require
from finetune.data.accounts import Datasets
from finetune.data.columns import require_clear_columns
from finetune.data.dataset import fitted
from finetune.data.findings import printable
from finetune.data.hold_out import leave_out_seen
from finetune.data.prompts import is_seen
from finetune.data.refusals import why_unusable
from finetune.data.source import Source
from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.data.too_long import seq_len_to_fit
from finetune.errors import UserError
from finetune.inference.own_rows import PLACES, OwnRows, read_accounts, trained_prompts
from finetune.inference.saved import SavedModel

logger = logging.getLogger(__name__)


def load_held_out(
    saved: SavedModel, tokenizer: Tokenizer, data: str, given: Collection[str]
) -> tuple[list[Source], Path]:
    """The files that `data` names, or else what the run evaluated on, and the folder that their paths
    start from. `given` are the options' keys.
    """
    args = saved.settings
    if saved.origin.settings:
        args = replace(args, data=replace(args.data, version=saved.origin.settings.get("data.version", 1)))
    for key in PLACES:
        has_use = saved.origin.run_dir and not data and (key == PLACES[-1] or args.data.eval_fraction)
        require(bool(has_use) or key not in given, f"--{key}", "is for a run's moved eval rows. Use --data")
    accounts = []
    folder = Path.cwd()
    if data:
        accounts = read_accounts(args, tokenizer, data, "eval_instruct_data")
        for account in accounts:
            require_clear_columns(account, args.data)
        if "seq_len" not in given:
            args = replace(args, seq_len=seq_len_to_fit([each.source for each in accounts], args.seq_len))
        accounts = [fitted(account, args) for account in accounts]
    elif saved.origin.run_dir:
        had_pairs = bool(saved.origin.settings.get("preference.loss"))
        kind = "are pairs" if had_pairs else "are not pairs"
        problem = f"does not fit the run's own eval rows, which {kind}. Name others with --data"
        require(bool(args.preference.loss) == had_pairs, "--preference.loss", problem)
        accounts, folder = OwnRows(saved, tokenizer, given).find()
    if not accounts:
        raise UserError("PATH comes with no eval data. Name a file with --data")
    datasets = Datasets(eval=[account.source for account in accounts], accounts=accounts)
    # The run's columns and wording may be for other files, so they need not be used.
    columns_given = any(key.startswith("data.columns") for key in given)
    columns = args.data.columns if columns_given and (data or not args.data.eval_fraction) else {}
    system = args.data.system if data and "data.system" in given else ""
    template = args.data.prompt_template if data and "data.prompt_template" in given else ""
    to_be_used = replace(args.data, columns=columns, system=system, prompt_template=template, inherited=[])
    problem = why_unusable(datasets, to_be_used, complete=False)
    if problem:
        raise UserError(problem)
    logger.info(datasets.summary())
    return datasets.eval, folder


def unseen_part(
    sources: list[Source], saved: SavedModel, is_own_data: bool
) -> tuple[list[Source], dict[str, int]]:
    """The rows to score, with counts of the trained ones among them and of those that are left out.

    Trained rows stay if there are no others, or if a run of an earlier release evaluated on them.
    """
    trained = trained_prompts(saved)
    seen = np.concatenate([is_seen(source, trained) for source in sources])
    if seen.all() or (is_own_data and saved.origin.settings.get("data.version", 1) == 1):
        return sources, {"trained_on": int(seen.sum()), "left_out": 0}
    datasets = Datasets(eval=sources)
    leave_out_seen(datasets, trained)
    for remark in datasets.remarks:
        logger.info(printable(remark))
    return datasets.eval, {"trained_on": 0, "left_out": int(seen.sum())}


class Question(NamedTuple):
    source: str
    line: int
    prompt: list[int]
    reply: list[int]  # without its stop token


class Reply(NamedTuple):
    """Where a trained reply lies, without its stop token."""

    source: Source
    sample: int
    prompt: np.ndarray
    tokens: list[int]

    def question(self) -> Question:
        return Question(*self.source.place(self.sample), self.prompt.tolist(), self.tokens)


def replies_of(sources: Sequence[Source], stop_ids: Sequence[int]) -> Iterator[Reply]:
    for source in sources:
        is_text = np.repeat(source.rows["is_text"], np.diff(source.row_starts))
        for index in np.flatnonzero(~is_text).tolist():
            for tokens, trained in source.answered(index):
                edges = np.flatnonzero(np.diff(trained, prepend=False, append=False))
                for start, end in edges.reshape(-1, 2):
                    if tokens[end - 1] in stop_ids:  # else `data.too_long` cut it short
                        yield Reply(source, index, tokens[:start], tokens[start : end - 1].tolist())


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
