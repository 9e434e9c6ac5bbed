"""From the `data` settings to the sources of a run."""

from dataclasses import replace

import numpy as np

from finetune.args import TrainArgs, require
from finetune.data.accounts import Account, Datasets
from finetune.data.cache.load import load_tokens
from finetune.data.columns import evident_columns, require_clear_columns, spellings_for
from finetune.data.hold_out import hold_out, leave_out_seen
from finetune.data.labels import label_key
from finetune.data.prompts import NO_PROMPTS, all_prompts
from finetune.data.read.paths import SourceSpec, hub_names, parse_sources, with_one_split
from finetune.data.source import whole_source
from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.data.too_long import fit_source, seq_len_to_fit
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
        from finetune.data.read.hub import describe_commits

        datasets.remarks += describe_commits(hub_names([spec.name for spec in specs]), data.hub_commits)

    if data.columns or any(data.wording) or not all(account.is_whole for account in accounts):
        from finetune.data.refusals import DataError, why_unusable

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


def _load_settled(specs: list[SourceSpec], args: TrainArgs, tokenizer: Tokenizer) -> list[Account]:
    """The sources are read again whenever the survey of their rows settles how to read them."""

    def load_all() -> list[Account]:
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


def _with_shared_system(accounts: list[Account], args: TrainArgs, tokenizer: Tokenizer) -> list[Account]:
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


def load_source(spec: SourceSpec, args: TrainArgs, tokenizer: Tokenizer) -> Account:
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
    return Account(spec, whole_source(spec.name, shuffles[spec.setting], files, cached), cached.findings)


def fitted(account: Account, args: TrainArgs) -> Account:
    """With samples that fit `seq_len`, and with what happened to the rows that did not."""
    spec, whole, findings = account
    if args.preference.loss:
        from finetune.data.pair_source import as_pairs

        source, long_rows = as_pairs(whole, args)
    elif whole.longest > args.seq_len:
        source, long_rows = fit_source(whole, args.seq_len, args.data.too_long)
    else:
        return account
    return Account(spec, source, findings + long_rows)
