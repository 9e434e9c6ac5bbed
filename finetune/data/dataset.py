"""From the `data` settings to the sources of a run, with an account of every row."""

import hashlib
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from finetune.data.cache import load_tokens
from finetune.data.encode import Encoder
from finetune.data.findings import Finding, count_of, describe_problems, printable
from finetune.data.read.paths import SourceSpec, parse_sources
from finetune.data.source import Source, fit_source
from finetune.data_args import DataArgs
from finetune.errors import UserError
from finetune.field_names import mapping_note

if TYPE_CHECKING:
    from finetune.args import TrainArgs
    from finetune.data.tokenize.tokenizer import Tokenizer

__all__ = ["DataError", "Datasets", "Source", "load_datasets"]

FEW_ROWS = 3  # in a file of a handful of rows, losing this many is not "most of the data"
SUMMARY_FINDINGS = 12
OUTCOMES = {"dropped": "dropped", "rejected": "left out", "fatal": "refused"}


class Account(NamedTuple):
    """A listed path, with its usable rows before any are held out, and what befell the others."""

    spec: SourceSpec
    source: Source
    findings: list[Finding]


@dataclass
class Datasets:
    train: list[Source] = field(default_factory=list)
    eval: list[Source] = field(default_factory=list)
    accounts: list[Account] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    skips_bad_rows: bool = False

    @property
    def fingerprint(self) -> str:
        """Of what is trained on, wherever its files lie."""
        digest = hashlib.sha256()
        for source in self.train:
            digest.update(repr((source.weight, source.shuffle, len(source.rows))).encode())
            for array in (source.rows["digest"], source.row_starts, source.sizes):
                digest.update(array.tobytes())
        return digest.hexdigest()

    def shared_rows(self, source: Source) -> np.ndarray:
        """Whether each row of an eval source is also trained on."""
        trained = [other.rows["content"] for other in self.train]
        return np.isin(source.rows["content"], np.concatenate([np.empty(0, np.uint64), *trained]))

    def summary(self, complete: bool = False) -> str:
        lines = []
        for use, sources in (("Train", self.train), ("Eval", self.eval)):
            for source in sources:
                weight = "" if source.weight is None else f", weight {source.weight:g}"
                split = len(source.sizes) > len(source.rows)
                samples = f" in {len(source.sizes):,} samples" if split else ""
                lines.append(
                    f"{use} {source.name}: {count_of(len(source.rows), 'row')}{samples}, "
                    f"{source.sizes.sum():,} tokens, {source.targets.sum():,} trained{weight}"
                )
                # A held-out source has no account: its rows are counted with the source that they came from.
                for account in self.accounts:
                    if account.source.name == source.name and _is_eval(account.spec) == (use == "Eval"):
                        lines += _describe_account(account, complete, self.skips_bad_rows)
                if use == "Eval" and (shared := int(self.shared_rows(source).sum())):
                    lines.append(f"  {count_of(shared, 'row')} also in the training data")
        return printable("\n".join(lines + self.remarks))

    def problems(self, kinds: tuple[str, ...], complete: bool) -> str:
        chosen = [(f, a.source.files) for a in self.accounts for f in a.findings if f.kind in kinds]
        return describe_problems(chosen, complete)


class DataError(UserError):
    """It carries all that was read, for `check` to show."""

    def __init__(self, message: str, datasets: Datasets | None = None) -> None:
        super().__init__(message)
        self.datasets = datasets

    def __reduce__(self) -> tuple:
        return type(self), self.args  # a pickled memory map would be a copy of all the tokens


def load_datasets(args: "TrainArgs", tokenizer: "Tokenizer") -> Datasets:
    data = args.data
    specs = parse_sources(data.data, "data") + parse_sources(data.instruct_data, "instruct_data")
    if not specs:
        raise UserError("There is no training data. Set `data.instruct_data`, or `data.data` for plain text.")
    weighted = any(spec.weight is not None for spec in specs)
    if not args.no_eval:
        specs += parse_sources(data.eval_instruct_data, "eval_instruct_data")

    datasets = Datasets(accounts=[load_source(spec, args, tokenizer) for spec in specs])
    datasets.skips_bad_rows = data.on_error == "skip"
    for spec, source, _ in datasets.accounts:
        if not _is_eval(spec):
            source.weight = (spec.weight or 1.0) if weighted else None
        elif spec.weight is not None:
            datasets.remarks.append(
                f"The weight of {spec.name} has no effect: evaluation uses each row once."
            )
        (datasets.eval if _is_eval(spec) else datasets.train).append(source)
    if message := why_unusable(datasets, data, complete=False):
        raise DataError(message, datasets)
    if data.eval_fraction:
        _hold_out(datasets, args)
    return datasets


def load_source(spec: SourceSpec, args: "TrainArgs", tokenizer: "Tokenizer") -> Account:
    data = args.data
    cached = load_tokens(spec, Encoder(tokenizer, data.columns, spec.setting), args.cache_folder)
    shuffle = data.shuffle if spec.setting == "data" else data.instruct.shuffle and not _is_eval(spec)
    files = [str(path) for path in spec.files]
    source, findings = fit_source(spec.name, shuffle, files, cached, args.seq_len, data.too_long)
    return Account(spec, source, cached.findings + findings)


def _is_eval(spec: SourceSpec) -> bool:
    return spec.setting == "eval_instruct_data"


def why_unusable(datasets: Datasets, data: DataArgs, complete: bool) -> str:
    """Nothing, if training can start."""
    findings = [finding for account in datasets.accounts for finding in account.findings]
    stopping = ("fatal", "bad") if data.on_error == "stop" else ("fatal",)
    if kinds := {finding.kind for finding in findings if finding.kind in stopping}:
        can_skip = kinds == {"bad"} and all(len(account.source.rows) for account in datasets.accounts)
        hint = ", or leave them out with `data.on_error: skip`" if can_skip else ""
        return f"The data has bad rows. Mend them{hint}.\n{datasets.problems(stopping, complete)}"

    for _, source, own in datasets.accounts:
        lost = sum(finding.count for finding in own if finding.kind in ("bad", "dropped"))
        kept = len(source.rows)
        if not kept or lost > max(kept, FEW_ROWS):
            headline = f"Most of {source.name} would be dropped: {lost:,} of {lost + kept:,} rows."
            why = describe_problems([(f, source.files) for f in own if f.kind != "note"], complete)
            return f"{headline if kept else f'{source.name} has no usable rows.'}\n{why}".strip()

    causes = {finding.cause for finding in findings}
    read_all = bool(datasets.eval) or not data.eval_instruct_data
    for ours, theirs in data.columns.items():
        if theirs and read_all and mapping_note(ours, theirs) not in causes:
            return f"`data.columns` has `{ours}: {theirs}`, which no row uses. Mend the name, or remove it."
    return ""


def fold_of(digests: np.ndarray, args: "TrainArgs") -> np.ndarray:
    """The digests that `eval_fold` holds out. They are dealt like cards, so the folds are of one size."""
    distinct = np.unique(digests)
    if len(distinct) < args.folds:
        raise UserError(
            f"{count_of(len(distinct), 'distinct row')} cannot fill {args.folds} folds. Use fewer."
        )
    return distinct[args.eval_fold - 1 :: args.folds]


def _hold_out(datasets: Datasets, args: "TrainArgs") -> None:
    """Duplicates stay together. Without folds, a row's content alone decides, so new rows move no old one."""
    digests = np.concatenate([source.rows["content"] for source in datasets.train])
    limit = np.uint64(max(int(args.data.eval_fraction * 2**64), int(digests.min())))  # at least one row
    chosen = fold_of(digests, args) if args.eval_fold else digests[digests <= limit]
    for index, source in enumerate(datasets.train):
        held = np.isin(source.rows["content"], chosen)
        if held.all():
            raise UserError(
                f"`data.eval_fraction` holds out every row of {source.name}. Lower it, or add rows."
            )
        datasets.train[index] = source.select(~held)
        if args.no_eval:
            rows = count_of(int(held.sum()), "row")
            datasets.remarks.append(
                f"`data.eval_fraction` holds out {rows} of {source.name}, despite `no_eval`."
            )
        elif held.any():
            part = source.select(held)
            part.name, part.weight, part.shuffle = f"{source.name} (held out)", None, False
            datasets.eval.append(part)


def _describe_account(account: Account, complete: bool, skips_bad_rows: bool) -> list[str]:
    spec, source, findings = account
    outcomes = OUTCOMES | {"bad": "skipped" if skips_bad_rows else "refused"}
    lines = []
    ordered = sorted(findings, key=lambda finding: (finding.kind == "note", -finding.count))
    for finding in ordered[: None if complete else SUMMARY_FINDINGS]:
        file, line = finding.places[0]
        where = f"{source.files[file]}, line {line}" if len(source.files) > 1 else f"line {line}"
        rows = f"{count_of(finding.count, 'row')} {outcomes.get(finding.kind, '')}".strip()
        lines.append(f"{rows} ({'first: ' * (finding.count > 1)}{where}): {finding.cause}")
    if len(lines) < len(ordered):
        lines.append(f"and {len(ordered) - len(lines):,} more causes, which `finetune check` lists")
    if spec.left_out:
        names = ", ".join(path.name for path in spec.left_out[:5]) + ", ..." * (len(spec.left_out) > 5)
        lines.append(f"{count_of(len(spec.left_out), 'other file')} in the folder not read: {names}")
    return [f"  {line}" for line in lines]
