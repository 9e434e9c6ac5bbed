"""The data that `finetune eval` scores on."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import chdir, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from finetune.args import TEXT_SETTINGS, TrainArgs, require
from finetune.data.accounts import Datasets, SourceReport, why_unusable
from finetune.data.columns import require_clear_columns, spellings_for
from finetune.data.dataset import fitted, leave_out_seen, load_source, select_rows
from finetune.data.findings import count_of, printable
from finetune.data.read.sources import parse_sources
from finetune.data.source import Source, is_seen, seq_len_to_fit, whole_source
from finetune.data.survey import could_be_label, label_key
from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.errors import UserError
from finetune.inference.saved import SavedModel
from finetune.tasks.inputs import (
    EVAL_ROWS,
    Hashes,
    datasets_of,
    eval_rows_of,
    hashes_of,
    prompts_known_to,
    read_hashes,
)

logger = logging.getLogger(__name__)

# --- Finds the rows that a run evaluated on, by their hashes, in files that may have changed or moved since.

PLACES = ("data.data", "data.instruct_data", "data.eval_instruct_data")


def read_accounts(
    args: TrainArgs, tokenizer: Tokenizer, listed: str | list[str], setting: str
) -> list[SourceReport]:
    """With each row at its full length."""
    specs = parse_sources(listed, setting, args.data.hub_commits)
    return [load_source(spec, args, tokenizer) for spec in specs]


def trained_prompts(saved: SavedModel) -> np.ndarray:
    folder = saved.adapter or (saved.whole or saved.base).folder
    return prompts_known_to(folder, saved.settings.cache_folder, logger.warning, *saved.origin.folders)


class OwnRows:
    """`given` are the keys of the settings that the command line changed."""

    def __init__(self, saved: SavedModel, tokenizer: Tokenizer, given: Collection[str]) -> None:
        self.saved = saved
        self.tokenizer = tokenizer
        self.given = given
        # args.yaml is the newest start's, which may have had other files than this checkpoint.
        stored = saved.origin.settings
        own_keys = [key for key in PLACES if key in stored.keys() - given]
        places = {key.removeprefix("data."): saved.origin.moved_along(stored[key]) for key in own_keys}
        cache_dir = str(saved.settings.cache_folder.absolute())
        data = replace(saved.settings.data, **places, version=stored.get("data.version", 1))
        self.args = replace(saved.settings, data=data, cache_dir=cache_dir)

    def find(self) -> tuple[list[SourceReport], Path]:
        """Also gives the folder that their relative paths start from. Their content decides which it is."""
        stored = (
            read_hashes(self.saved.origin.checkpoint / EVAL_ROWS) if self.saved.origin.checkpoint else None
        )
        problems = []
        for folder in self._folders():
            try:
                with chdir(folder):
                    return [fitted(account, self.args) for account in self._find_here(stored)], folder
            except UserError as error:
                problems.append(str(error).removesuffix("."))
        moved = ", ".join(f"--{key}" for key in PLACES if self._place(key))
        raise UserError(
            f"Cannot find the run's eval data. {problems[0]}. Name a file to score with --data, "
            f"or say where the run's files are now ({moved})"
        )

    def find_training(self) -> Datasets | None:
        """None if the run's files have gone or changed."""
        for folder in self._folders() if self.saved.origin.settings else []:
            with suppress(UserError, OSError), chdir(folder):
                return self._rebuilt()
        return None

    def in_trained_spelling(self, accounts: list[SourceReport], args: TrainArgs) -> list[SourceReport]:
        """Reads eval files again if they spell a label otherwise than the training data does."""
        surveys = [account.source.cached.survey for account in accounts]
        answers = [text for survey in surveys for values in survey.answers.values() for text in values]
        if args.data.version == 1 or not any(map(could_be_label, answers)):
            return accounts
        training = self.find_training()
        if not training:
            if all(map(could_be_label, answers)) and len(trained_prompts(self.saved)):
                logger.warning(
                    "The training data was not found, so the spelling of its labels is not known. "
                    "The loss is of the answers as they are written"
                )
            return accounts
        listed = set(map(label_key, args.data.spellings))
        found = [
            each for each in spellings_for(training.accounts + accounts) if label_key(each) not in listed
        ]
        args = replace(args, data=replace(args.data, spellings=args.data.spellings + found))
        return [load_source(each.spec, args, self.tokenizer) for each in accounts] if found else accounts

    def _folders(self) -> list[Path]:
        folders = [*self.saved.origin.folders, Path.cwd()]
        if any(key in self.given for key in PLACES):
            folders.insert(0, Path.cwd())
        return list(dict.fromkeys(folders))

    def _place(self, key: str) -> Any:
        return getattr(self.args.data, key.removeprefix("data."))

    def _find_here(self, stored: Hashes | None) -> list[SourceReport]:
        accounts = self._read("eval_instruct_data")
        if stored and len(stored["listed"]):
            accounts = self._select(accounts, stored["listed"])
        elif accounts:
            self._vouch_for(accounts)
            accounts = self.in_trained_spelling(accounts, self.args)
        if self.args.data.eval_fraction or (stored and len(stored["held_out"])):
            hashes = stored or eval_rows_of(self._rebuilt())
            accounts += self._select(self._read("data") + self._read("instruct_data"), hashes["held_out"])
        return accounts

    def _read(self, setting: str) -> list[SourceReport]:
        return read_accounts(self.args, self.tokenizer, getattr(self.args.data, setting), setting)

    def _vouch_for(self, accounts: list[SourceReport]) -> None:
        """For eval files of which the run has no hashes: it is older than those, or had `no_eval`."""
        if "data.eval_instruct_data" in self.given:
            return
        files = [path for account in accounts for path in account.spec.files]
        if Path.cwd() not in self.saved.origin.folders and not all(path.is_absolute() for path in files):
            self._rebuilt()  # only the training data can show that this is the run's folder
        names = ", ".join(str(path.absolute()) for path in files)
        logger.warning(f"The run did not store what its eval data held, so {names} cannot be checked")

    def _rebuilt(self) -> Datasets:
        assert self.saved.origin.checkpoint
        changed = {key: self._place(key) for key in PLACES} | {
            "cache_dir": self.args.cache_dir,
            "no_eval": True,
        }
        return datasets_of(self.saved.origin.checkpoint, changed)

    def _select(self, accounts: list[SourceReport], hashes: np.ndarray) -> list[SourceReport]:
        """Each row as often as the run had it. `seq_len` is applied afterwards, so it moves no row."""
        wanted = Counter(hashes[:, 0].tolist())
        masks = [_take(account.source.cached.rows["content"], wanted) for account in accounts]
        names = ", ".join(account.spec.name for account in accounts)
        if wanted.total():
            raise UserError(
                f"As seen from {Path.cwd()}, {names} has lost or changed {wanted.total():,} of the "
                f"{count_of(len(hashes), 'row')} that the run evaluated on"
            )
        pairs = list(zip(accounts, masks, strict=True))
        added = sum(int((~mask).sum()) for account, mask in pairs if account.spec.is_eval)
        if added:
            logger.warning(f"Leaving out {count_of(added, 'row')} added to {names}. --data scores them too")
        found = hashes_of([account.source.cached.rows[mask] for account, mask in pairs])
        has_own_template = not any(key.startswith(("chat_template", *TEXT_SETTINGS)) for key in self.given)
        if has_own_template and not np.array_equal(np.sort(found[:, 1]), np.sort(hashes[:, 1])):
            logger.warning(f"Rows of {names} give other tokens or weights than they did in the run")
        return [self._narrowed(account, mask) for account, mask in pairs if mask.any()]

    def _narrowed(self, account: SourceReport, keep: np.ndarray) -> SourceReport:
        spec, source, _ = account
        if spec.is_eval and keep.all():
            return account
        name = spec.name if spec.is_eval else f"{spec.name} (held out)"
        source = select_rows(whole_source(name, False, source.files, source.cached), keep)
        notes = [found for found in source.cached.findings if found.kind == "note" and spec.is_eval]
        spec = spec._replace(name=name, setting="eval_instruct_data", left_out=[])
        return SourceReport(spec, source, notes)


def _take(contents: np.ndarray, wanted: Counter[int]) -> np.ndarray:
    """Whether each row is wanted. Those that are taken are counted off."""
    keep = np.isin(contents, np.fromiter(wanted, np.uint64))
    for index in np.flatnonzero(keep):
        content = int(contents[index])
        if wanted[content]:
            wanted[content] -= 1
        else:
            keep[index] = False
    return keep


# --- The data that `finetune eval` scores on, and the questions that its conversations hold.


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
        accounts = OwnRows(saved, tokenizer, given).in_trained_spelling(accounts, args)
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
