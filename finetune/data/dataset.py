"""From the `data` settings to the sources that a run trains and is scored on."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from finetune.args import TrainArgs, require
from finetune.data.accounts import DataError, Datasets, SourceReport, why_unusable
from finetune.data.cache import load_tokens
from finetune.data.columns import evident_columns, require_clear_columns, spellings_for
from finetune.data.findings import Finding, Kind, count_of
from finetune.data.read.folders import describe_commits, pin_commits
from finetune.data.read.sources import SourceSpec, hub_names, parse_sources, with_one_split
from finetune.data.source import (
    NO_PROMPTS,
    Source,
    all_prompts,
    fit_source,
    is_seen,
    prompts_of,
    seq_len_to_fit,
    starts_of,
    whole_source,
    why_lost,
)
from finetune.data.survey import label_key
from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.data.types import Pair, Sample, unshared_size
from finetune.errors import UserError

# --- Which rows are scored: those that `data.eval_fraction` or a fold holds out, and none that is trained on.


def fold_of(digests: np.ndarray, eval_fold: int, folds: int) -> np.ndarray:
    """The digests that `eval_fold` holds out. They are dealt like cards, so the folds are of one size."""
    distinct = np.unique(digests)
    if len(distinct) < folds:
        raise UserError(f"{count_of(len(distinct), 'distinct prompt')} cannot fill {folds} folds. Use fewer.")
    return distinct[eval_fold - 1 :: folds]


def hold_out(datasets: Datasets, args: TrainArgs) -> None:
    """Rows with one prompt stay together. Without folds, its hash decides, so new rows move no old one."""
    by_source = [
        prompts_of(each) if args.data.version > 1 else each.rows["content"] for each in datasets.train
    ]
    digests = np.concatenate(by_source)
    if args.eval_fold:
        chosen = fold_of(digests, args.eval_fold, args.folds)
    else:
        limit = max(int(args.data.eval_fraction * 2**64), int(digests.min()))  # at least one row
        chosen = digests[digests <= np.uint64(limit)]

    for index, source in enumerate(datasets.train):
        held = np.isin(by_source[index], chosen)
        if held.all():
            raise UserError(
                f"`data.eval_fraction` holds out every row of {source.name}. Lower it, or add rows."
            )
        datasets.train[index] = select_rows(source, ~held)
        datasets.held_out.append(source.rows[held])
        if args.no_eval:
            rows = count_of(int(held.sum()), "row")
            remark = f"`data.eval_fraction` holds out {rows} of {source.name}, despite `no_eval`."
            datasets.remarks.append(remark)
        elif held.any():
            part = select_rows(source, held)
            datasets.eval.append(replace(part, name=f"{source.name} (held out)", weight=None, shuffle=False))


def leave_out_seen(datasets: Datasets, trained: np.ndarray) -> None:
    """Takes the rows whose prompts are `trained` out of the eval data, which may leave none."""
    unseen = []
    for source in datasets.eval:
        seen = is_seen(source, trained)
        if seen.any():
            file, line = select_rows(source, seen).place(0)
            datasets.remarks.append(
                f"Not scored, as the model is trained on their prompts: {seen.sum():,} of the "
                f"{count_of(len(seen), 'row')} of {source.name} (first: {file}, line {line})."
            )
        if not seen.all():
            unseen.append(select_rows(source, ~seen))
    datasets.eval = unseen


def select_rows(source: Source, keep: np.ndarray) -> Source:
    """The rows for which `keep` is true."""
    counts = np.diff(source.row_starts)
    samples = np.repeat(keep, counts)
    return replace(
        source,
        rows=source.rows[keep],
        row_starts=starts_of(counts[keep]),
        offsets=source.offsets[samples],
        sizes=source.sizes[samples],
        targets=source.targets[samples],
    )


# --- A source of pairs. Each counts as one sample, so that nothing after this can take it apart.

CUT = "cut at `seq_len`, which loses the end of an answer"
TIED = "The two answers are identical as far as `seq_len` lets them go. Raise it."
STILL_SHARED = "fits a micro-batch only with its prompt computed once, despite `data.share_prefixes: false`"


@dataclass(eq=False)
class PairSource(Source):
    """`offsets` are rows of `whole`. `sizes` count the prompt once, and `targets` are of both answers."""

    whole: Source  # with each side's own samples, at full length

    def pair(self, index: int) -> Pair:
        row = self.offsets[index]
        samples = [self.whole.sample(i) for i in range(*self.whole.row_starts[row : row + 2])]
        chosen = self.rows["chosen_samples"][index]
        pair = Pair(samples[:chosen], samples[chosen:])
        is_cut = self.sizes[index] < self.rows["pair_size"][index]
        return pair.cut_to_fit(self.sizes[index]) if is_cut else pair

    def sample(self, index: int) -> Sample:
        """The prompt with its chosen answer."""
        return self.pair(index).chosen[-1]

    def answered(self, index: int) -> list[Sample]:
        return self.pair(index).chosen

    def token_offset(self, index: int) -> int:
        return self.whole.token_offset(self.whole.row_starts[self.offsets[index]])

    @property
    def longest(self) -> int:
        longest_sides = np.maximum.reduceat(self.whole.sizes, self.whole.row_starts[:-1])[self.offsets]
        return int(np.minimum(longest_sides, self.sizes).max(initial=0))


def as_pairs(whole: Source, args: TrainArgs) -> tuple[Source, list[Finding]]:
    """Those that fit `seq_len`, or that `data.too_long` cuts to fit. The findings count the others."""
    rows = whole.rows
    if not len(rows):
        return whole, []
    own: dict[str, Any] = {
        "row_starts": np.arange(len(rows) + 1),
        "offsets": np.arange(len(rows)),
        "sizes": rows["pair_size"].astype(np.int64),
        "targets": np.add.reduceat(whole.targets, whole.row_starts[:-1]),
    }
    source = PairSource(**(vars(whole) | own), whole=whole)
    unshared_sizes = np.add.reduceat(whole.sizes, whole.row_starts[:-1])
    too_long = args.data.too_long
    is_long = source.sizes > args.seq_len
    is_lost = is_long.copy()
    is_tied = np.zeros(len(rows), bool)
    if too_long == "truncate":
        for index in np.flatnonzero(is_long).tolist():
            source.sizes[index] = args.seq_len
            pair = source.pair(index)
            is_lost[index] = not (pair.chosen and pair.rejected)
            is_tied[index] = pair.is_tied and not is_lost[index]
            source.targets[index] = sum(sample.trained.sum() for sample in pair.samples)
            unshared_sizes[index] = unshared_size(pair.samples)
    is_kept = ~is_lost & ~is_tied

    lost_cause = why_lost(args.seq_len, too_long, needed=rows["pair_size"].max())
    outcomes: list[tuple[Kind, str, np.ndarray]] = [
        ("fatal" if too_long == "stop" else "dropped", lost_cause, is_lost),
        ("dropped", TIED, is_tied),
        ("note", CUT, is_long & is_kept),
    ]
    if not args.data.share_prefixes:
        outcomes.append(("note", STILL_SHARED, is_kept & (unshared_sizes > args.batch_size * args.seq_len)))
    findings = []
    for kind, cause, applies in outcomes:
        finding = Finding(kind, cause)
        for row in rows[applies]:
            size = f"{row['pair_size']:,} tokens in the prompt and both answers"
            finding.add(int(row["file"]), int(row["line"]), size)
        if finding.count:
            findings.append(finding)
    return select_rows(source, is_kept), findings


# --- From the `data` settings to the sources of a run.


def with_hub_commits(args: TrainArgs) -> TrainArgs:
    """Fixes the commit of each data set on the Hub, so that all who read these settings get the same rows."""
    data = args.data
    names = hub_names(data.data) + hub_names(data.instruct_data)
    if not args.no_eval:
        names += hub_names(data.eval_instruct_data)
    if not names:
        return args

    return replace(args, data=replace(data, hub_commits=pin_commits(names, data.hub_commits)))


def load_datasets(
    args: TrainArgs, tokenizer: Tokenizer, context: int | None = None, known: np.ndarray = NO_PROMPTS
) -> Datasets:
    """Fills in what `args` leaves to the data: the columns, the spellings and, up to `context`, `seq_len`.

    `known` are the prompts that the starting model was trained on.
    """
    data = args.data
    specs = parse_sources(data.data, "data", data.hub_commits)
    specs += parse_sources(data.instruct_data, "instruct_data", data.hub_commits)
    if not specs:
        raise UserError("There is no training data. Set `data.instruct_data`, or `data.data` for plain text.")
    weighted = any(spec.weight is not None for spec in specs)
    if not args.no_eval:
        specs += parse_sources(data.eval_instruct_data, "eval_instruct_data", data.hub_commits)

    accounts = _with_shared_system(_load_settled(specs, args, tokenizer), args, tokenizer)
    args.seq_len = args.seq_len or seq_len_to_fit([each.source for each in accounts], context=context)
    accounts = [fitted(account, args) for account in accounts]
    datasets = Datasets(accounts=accounts, skips_bad_rows=data.on_error == "skip")
    for spec, source, _ in accounts:
        if spec.is_eval:
            datasets.eval.append(source)
            if spec.weight is not None:
                remark = f"The weight of {spec.name} has no effect: evaluation uses each row once."
                datasets.remarks.append(remark)
        else:
            datasets.train.append(source)
            if weighted:
                source.weight = spec.weight or 1.0

    if data.hub_commits:
        datasets.remarks += describe_commits(hub_names([spec.name for spec in specs]), data.hub_commits)

    if data.columns or any(data.wording) or not all(account.is_whole for account in accounts):
        refusal = why_unusable(datasets, data, complete=False)
        if refusal:
            raise DataError(refusal, datasets)
    if data.eval_fraction:
        hold_out(datasets, args)
    datasets.trained_prompts = np.union1d(known, all_prompts(datasets.train))
    if datasets.eval and data.version > 1:
        leave_out_seen(datasets, datasets.trained_prompts)
        if not datasets.eval:
            problem = "has no score to go by: every eval prompt is trained on. Give unseen rows, or remove it"
            require(not args.early_stopping.patience, "early_stopping.patience", problem)
            datasets.remarks.append("So the run has only its training loss, which picks no checkpoint.")
    return datasets


def _load_settled(specs: list[SourceSpec], args: TrainArgs, tokenizer: Tokenizer) -> list[SourceReport]:
    """The sources are read again whenever the survey of their rows settles how to read them."""

    def load_all() -> list[SourceReport]:
        return [load_source(spec, args, tokenizer) for spec in specs]

    data = args.data
    accounts = load_all()
    if data.version == 1:
        return accounts
    for spec, source, _ in accounts:
        evident = evident_columns(source.cached.survey, data.known_columns)
        if evident and spec.setting == "instruct_data" and not spec.has_pairs:
            data.columns = {**evident, **data.columns}
            accounts = load_all()
            break
    for account in accounts:
        require_clear_columns(account, data)
    listed = set(map(label_key, data.spellings))
    found = [spelling for spelling in spellings_for(accounts) if label_key(spelling) not in listed]
    data.spellings = data.spellings + found
    return load_all() if found else accounts


def _with_shared_system(
    accounts: list[SourceReport], args: TrainArgs, tokenizer: Tokenizer
) -> list[SourceReport]:
    """A system prompt that all training rows share becomes `data.system`, and so goes with the model."""
    data = args.data
    surveys = [source.cached.survey for spec, source, _ in accounts if not spec.is_eval]
    systems = {system for survey in surveys for system in survey.systems}
    is_open = data.version > 1 and (not data.system or "system" in data.inherited)
    if not is_open or len(systems) != 1 or systems <= {"", data.system}:
        return accounts
    data.system = systems.pop()
    data.inherited = sorted({*data.inherited, "system"})
    return [load_source(each.spec, args, tokenizer) if each.spec.is_eval else each for each in accounts]


def load_source(spec: SourceSpec, args: TrainArgs, tokenizer: Tokenizer) -> SourceReport:
    """With each row at its full length."""
    data = args.data
    if data.version > 1:
        spec = with_one_split(spec)
    spec = spec._replace(
        encoding=data.code_page,
        sheet=data.sheet,
        wording=data.wording,
        has_pairs=bool(args.preference.loss),
        spellings=tuple(data.spellings),
        version=data.version,
    )
    cached = load_tokens(spec, tokenizer, data.column_names, args.cache_folder)
    shuffles = {"data": data.shuffle, "instruct_data": data.instruct.shuffle, "eval_instruct_data": False}
    files = [str(path) for path in spec.files]
    return SourceReport(spec, whole_source(spec.name, shuffles[spec.setting], files, cached), cached.findings)


def fitted(account: SourceReport, args: TrainArgs) -> SourceReport:
    """With samples that fit `seq_len`, and with what happened to the rows that did not."""
    spec, whole, findings = account
    if args.preference.loss:
        source, long_rows = as_pairs(whole, args)
    elif whole.longest > args.seq_len:
        source, long_rows = fit_source(whole, args.seq_len, args.data.too_long)
    else:
        return account
    return SourceReport(spec, source, findings + long_rows)
