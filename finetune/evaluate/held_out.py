"""The data that `finetune eval` scores on: a file, or the rows that the run evaluated on."""

import logging
from collections import Counter
from collections.abc import Collection
from contextlib import chdir, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from finetune.args import TEXT_SETTINGS, ReinforcementArgs, TrainArgs
from finetune.console import printable
from finetune.data.columns import require_clear_columns
from finetune.data.dataset import fitted, leave_out_seen, load_source, select_rows
from finetune.data.findings import count_of
from finetune.data.read.sources import parse_sources
from finetune.data.reports import Datasets, SourceReport, why_unusable
from finetune.data.source import Source, is_seen, seq_len_to_fit
from finetune.data.survey import could_be_label, label_key
from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.errors import UserError, require
from finetune.inference.saved import SavedModel
from finetune.inference.session import Session
from finetune.tasks.inputs import (
    EVAL_ROWS,
    datasets_of,
    eval_rows_of,
    hashes_of,
    prompts_known_to,
    read_hashes,
)
from finetune.tasks.trained_replies import TrainedReplies, describe_replies

logger = logging.getLogger(__name__)

EVAL_FILES = "data.eval_instruct_data"
PLACES = ("data.data", "data.instruct_data", EVAL_FILES)  # the settings that name data files


def trained_prompts(saved: SavedModel) -> np.ndarray:
    folder = saved.adapter or (saved.whole or saved.base).folder
    return prompts_known_to(folder, saved.settings.cache_folder, logger.warning, *saved.origin.folders)


class RunData:
    """Reads data as a saved model's run did. `given` are the keys of the settings that the user changed."""

    def __init__(
        self, saved: SavedModel, tokenizer: Tokenizer, given: Collection[str] = (), context: int | None = None
    ) -> None:
        self.saved, self.origin, self.tokenizer, self.given = saved, saved.origin, tokenizer, given
        # Prefer the checkpoint's data paths: args.yaml is from the latest restart, which may have others.
        stored, data = self.origin.settings, saved.settings.data
        own_keys = [key for key in PLACES if key in stored and key not in given]
        places = {key.removeprefix("data."): self.origin.follow_move(stored[key]) for key in own_keys}
        data = replace(data, **places, version=stored.get("data.version", 1) if stored else data.version)
        self.args = replace(saved.settings, data=data, cache_dir=str(saved.settings.cache_folder.absolute()))
        self.places = {key: getattr(data, key.removeprefix("data.")) for key in PLACES}
        self.context = context  # the longest sample that the model takes
        first = [Path.cwd()] if any(key in given for key in PLACES) else []
        # The folders that relative data paths are tried from, in order.
        self.folders = list(dict.fromkeys([*first, *self.origin.folders, Path.cwd()]))

    def read_for(self, rewards: list[str]) -> None:
        """Makes the eval rows prompts for these rewards, with their other columns. It imports nothing."""
        args, data = self.args, self.args.data
        too_long = "drop" if data.too_long == "truncate" else data.too_long
        self.args = TrainArgs(
            data=replace(data, data="", too_long=too_long),
            seq_len=args.seq_len,
            cache_dir=args.cache_dir,
            reinforcement=ReinforcementArgs(rewards=rewards, max_tokens=args.reinforcement.max_tokens),
        )

    @cached_property
    def training(self) -> Datasets | None:
        """The run's training data, rebuilt. None if there was no run, or its files have gone or changed."""
        for folder in self.folders if self.origin.settings else []:
            with suppress(UserError, OSError), chdir(folder):
                return self._rebuild_training()
        return None

    @cached_property
    def replies(self) -> TrainedReplies | None:
        """What the training replies were like. For an earlier release's run, that needs its data."""
        if self.saved.replies or not self.training:
            return self.saved.replies
        return describe_replies(self.training.train, self.tokenizer)

    @cached_property
    def trained_prompts(self) -> np.ndarray:
        return trained_prompts(self.saved)

    def eval_sources(self, files: str = "", image_folder: str = "") -> tuple[list[Source], Path]:
        """The eval sources from `files`, or else the run's own, and the base folder of their paths.

        For `files`, `image_folder` replaces the run's, where a new image's name could find a training image.
        """
        if files and "data.image_folder" not in self.given:
            self.args = replace(self.args, data=replace(self.args.data, image_folder=image_folder))
        data, is_own = self.args.data, bool(self.origin.run_dir) and not files
        for key in PLACES:
            has_use = is_own and (key == EVAL_FILES or data.eval_fraction > 0)
            require(
                has_use or key not in self.given, f"--{key}", "is for a run's moved eval rows. Use --data"
            )
        reports, folder = self._find_own_rows() if is_own else (self._read_new(files), Path.cwd())
        if not reports:
            raise UserError("PATH comes with no eval data. Name a file with --data")

        # Complain of unused settings only if the user gave them: the run's may be meant for other files.
        has_columns = any(key.startswith("data.columns") for key in self.given)
        to_be_used = replace(
            data,
            columns=data.columns if has_columns and (files or not data.eval_fraction) else {},
            system=data.system if files and "data.system" in self.given else "",
            prompt_template=data.prompt_template if files and "data.prompt_template" in self.given else "",
            inherited=[],
        )
        datasets = Datasets(eval=[report.source for report in reports], reports=reports)
        if problem := why_unusable(datasets, to_be_used, complete=False):
            raise UserError(problem)
        logger.info(datasets.summary())
        return datasets.eval, folder

    def unseen_part(self, sources: list[Source], is_own: bool) -> tuple[list[Source], dict[str, int]]:
        """Drops rows whose prompts were trained on. Also returns how many such rows stay and are dropped.

        They stay if there are no other rows, or if they are the eval rows of a `data.version: 1` run.
        """
        seen = np.concatenate([is_seen(source, self.trained_prompts) for source in sources])
        if seen.all() or (is_own and self.args.data.version == 1):
            return sources, {"trained_on": int(seen.sum()), "left_out": 0}
        datasets = Datasets(eval=sources)
        leave_out_seen(datasets, self.trained_prompts)
        for remark in datasets.remarks:
            logger.info(printable(remark))
        return datasets.eval, {"trained_on": 0, "left_out": int(seen.sum())}

    def _read(self, setting: str, files: str = "") -> list[SourceReport]:
        """Loads `files`, or else the files that `setting` names, with each row at its full length."""
        specs = parse_sources(files or getattr(self.args.data, setting), setting, self.args.data.hub_commits)
        return [load_source(spec, self.args, self.tokenizer) for spec in specs]

    def _read_new(self, files: str) -> list[SourceReport]:
        reports = self._read("eval_instruct_data", files) if files else []
        for report in reports:
            require_clear_columns(
                report, self.args.data, self.tokenizer.vision.can_see and self.args.data.version > 2
            )
        reports, args = self._in_trained_spelling(reports), self.args
        if "seq_len" not in self.given:
            args = replace(args, seq_len=seq_len_to_fit([report.source for report in reports], args.seq_len))
        return [fitted(report, args, self.context) for report in reports]

    def _in_trained_spelling(self, reports: list[SourceReport]) -> list[SourceReport]:
        """Reloads eval files whose labels are spelt differently from the training data's, to match it.

        `data.spellings` is not enough: it lists only the labels that the run itself met in several spellings.
        """
        data = self.args.data
        surveys = [report.source.cached.survey for report in reports]
        answers = [text for survey in surveys for values in survey.answers.values() for text in values]
        if data.version == 1 or "" in data.spellings or not any(map(could_be_label, answers)):
            return reports
        if not self.replies:
            if all(map(could_be_label, answers)) and len(self.trained_prompts):
                logger.warning(
                    "The training data was not found, so the spelling of its labels is not known. "
                    "The loss is of the answers as they are written"
                )
            return reports
        trained = [*self.replies.labels, *self.replies.spellings]
        usual = {label_key(label): label for label in reversed(trained)}
        respelt = set(map(label_key, set(answers).difference(trained))) - set(map(label_key, data.spellings))
        found = sorted(usual[key] for key in respelt & usual.keys())
        args = replace(self.args, data=replace(data, spellings=data.spellings + found))
        return [load_source(report.spec, args, self.tokenizer) for report in reports] if found else reports

    def _rebuild_training(self) -> Datasets:
        """Reloads the training data, relative to the current folder. Raises if the data has changed."""
        changed = self.places | {"cache_dir": self.args.cache_dir, "no_eval": True}
        return datasets_of(self.origin.checkpoint, changed)

    # --- The run's own rows are found by their hashes, in files that may have changed or moved since.

    def _find_own_rows(self) -> tuple[list[SourceReport], Path]:
        had_pairs = bool(self.origin.settings.get("preference.loss"))
        kind = "are pairs" if had_pairs else "are not pairs"
        problem = f"does not fit the run's own eval rows, which {kind}. Name others with --data"
        require(bool(self.args.preference.loss) == had_pairs, "--preference.loss", problem)
        stored = read_hashes(self.origin.checkpoint / EVAL_ROWS) or {}
        problems = []
        for folder in self.folders:
            try:
                with chdir(folder):
                    reports = self._own_rows_here(stored)
                return [fitted(report, self.args, self.context) for report in reports], folder
            except UserError as error:
                problems.append(str(error).removesuffix("."))
        options = ", ".join(f"--{key}" for key in PLACES if self.places[key])
        raise UserError(
            f"Cannot find the run's eval data. {problems[0]}. Name a file to score with --data, "
            f"or say where the run's files are now ({options})"
        )

    def _own_rows_here(self, stored: dict[str, np.ndarray]) -> list[SourceReport]:
        reports = self._read("eval_instruct_data")
        if len(stored.get("listed", ())):
            reports = self._select(reports, stored["listed"])
        else:  # the run stored no row hashes: it is from an earlier release, or had `no_eval`
            if reports and EVAL_FILES not in self.given:
                self._warn_of_unchecked([path for report in reports for path in report.spec.files])
            reports = self._in_trained_spelling(reports)
        if self.args.data.eval_fraction or len(stored.get("held_out", ())):
            hashes = stored or eval_rows_of(self._rebuild_training())
            reports += self._select(self._read("data") + self._read("instruct_data"), hashes["held_out"])
        return reports

    def _warn_of_unchecked(self, files: list[Path]) -> None:
        if Path.cwd() not in self.origin.folders and not all(path.is_absolute() for path in files):
            self._rebuild_training()  # raises unless this folder holds the run's training data
        names = ", ".join(str(path.absolute()) for path in files)
        logger.warning(f"The run did not store what its eval data held, so {names} cannot be checked")

    def _select(self, reports: list[SourceReport], hashes: np.ndarray) -> list[SourceReport]:
        """Keeps the run's eval rows, duplicates included. `hashes` is [rows, 2]: content and token hashes."""
        wanted = Counter(hashes[:, 0].tolist())
        pairs = [(report, _take(report.source.rows["content"], wanted)) for report in reports]
        names = ", ".join(report.spec.name for report in reports)
        if wanted.total():
            raise UserError(
                f"As seen from {Path.cwd()}, {names} has lost or changed {wanted.total():,} of the "
                f"{count_of(len(hashes), 'row')} that the run evaluated on"
            )
        if added := sum(int((~keep).sum()) for report, keep in pairs if report.spec.is_eval):
            logger.warning(f"Leaving out {count_of(added, 'row')} added to {names}. --data scores them too")
        found = hashes_of([report.source.rows[keep] for report, keep in pairs])
        has_own_template = not any(key.startswith(("chat_template", *TEXT_SETTINGS)) for key in self.given)
        if has_own_template and not np.array_equal(np.sort(found[:, 1]), np.sort(hashes[:, 1])):
            logger.warning(f"Rows of {names} give other tokens or weights than they did in the run")
        return [_narrowed(report, keep) for report, keep in pairs if keep.any()]


def _take(contents: np.ndarray, wanted: Counter[int]) -> np.ndarray:
    """A mask of the rows whose content hash is in `wanted`. Each match decrements its count there."""
    keep = np.isin(contents, np.fromiter(wanted, np.uint64))
    for index in np.flatnonzero(keep):
        content = int(contents[index])
        keep[index] = wanted[content] > 0
        wanted[content] -= int(keep[index])
    return keep


def _narrowed(report: SourceReport, keep: np.ndarray) -> SourceReport:
    spec, source, _ = report
    if spec.is_eval and keep.all():
        return report
    name = spec.name if spec.is_eval else f"{spec.name} (held out)"
    source = replace(select_rows(source, keep), name=name, shuffle=False)
    notes = [found for found in source.cached.findings if found.kind == "note" and spec.is_eval]
    return SourceReport(spec._replace(name=name, setting="eval_instruct_data", left_out=[]), source, notes)


def recall_replies(session: Session) -> None:
    """For an earlier release's run, reads its labels, lengths and turns from its data, if that is there."""
    session.saved.replies = RunData(session.saved, session.tokenizer).replies
