"""From the `data` settings to the sources of a run."""

from dataclasses import replace

from finetune.args import TrainArgs
from finetune.data.accounts import Account, Datasets
from finetune.data.cache.load import load_tokens
from finetune.data.findings import Finding
from finetune.data.read.paths import SourceSpec, hub_names, parse_sources
from finetune.data.source import Source, whole_source
from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.errors import UserError


def with_hub_commits(args: TrainArgs) -> TrainArgs:
    """Fixes the commit of each data set on the Hub, so that all who read these settings get the same rows."""
    data = args.data
    names = hub_names(data.data) + hub_names(data.instruct_data)
    if not args.no_eval:
        names += hub_names(data.eval_instruct_data)
    if not names:
        return args
    from finetune.data.read.hub import pin_commits

    return replace(args, data=replace(data, hub_commits=pin_commits(names, data.hub_commits)))


def load_datasets(args: TrainArgs, tokenizer: Tokenizer) -> Datasets:
    data = args.data
    specs = parse_sources(data.data, "data", data.hub_commits)
    specs += parse_sources(data.instruct_data, "instruct_data", data.hub_commits)
    if not specs:
        raise UserError("There is no training data. Set `data.instruct_data`, or `data.data` for plain text.")
    weighted = any(spec.weight is not None for spec in specs)
    if not args.no_eval:
        specs += parse_sources(data.eval_instruct_data, "eval_instruct_data", data.hub_commits)

    accounts = [load_source(spec, args, tokenizer) for spec in specs]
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
        from finetune.data.read.hub import describe_commits

        datasets.remarks += describe_commits(hub_names([spec.name for spec in specs]), data.hub_commits)

    if data.columns or any(data.wording) or not all(account.is_whole for account in accounts):
        from finetune.data.refusals import DataError, why_unusable

        refusal = why_unusable(datasets, data, complete=False)
        if refusal:
            raise DataError(refusal, datasets)
    if data.eval_fraction:
        from finetune.data.hold_out import hold_out

        hold_out(datasets, data.eval_fraction, args.eval_fold, args.folds, args.no_eval)
    return datasets


def load_source(spec: SourceSpec, args: TrainArgs, tokenizer: Tokenizer) -> Account:
    data = args.data
    has_pairs = bool(args.preference.loss)
    spec = spec._replace(encoding=data.encoding, sheet=data.sheet, wording=data.wording, has_pairs=has_pairs)
    cached = load_tokens(spec, tokenizer, data.column_names, args.cache_folder)
    shuffles = {"data": data.shuffle, "instruct_data": data.instruct.shuffle, "eval_instruct_data": False}
    files = [str(path) for path in spec.files]
    source, long_rows = fitted(whole_source(spec.name, shuffles[spec.setting], files, cached), args)
    return Account(spec, source, cached.findings + long_rows)


def fitted(whole: Source, args: TrainArgs) -> tuple[Source, list[Finding]]:
    """With samples that fit `seq_len`, and what befell the rows that did not."""
    if args.preference.loss:
        from finetune.data.pair_source import as_pairs

        return as_pairs(whole, args)
    if whole.longest <= args.seq_len:
        return whole, []
    from finetune.data.too_long import fit_source

    return fit_source(whole, args.seq_len, args.data.too_long)
