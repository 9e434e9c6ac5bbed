"""From the `data` settings to the sources that a run trains and is scored on."""

from dataclasses import replace

import numpy as np

from finetune.args import TrainArgs
from finetune.data.cache import load_tokens
from finetune.data.columns import evident_columns, evident_images, new_spellings, require_clear_columns
from finetune.data.findings import count_of
from finetune.data.read.folders import describe_commits, pin_commits
from finetune.data.read.records import ReadOptions
from finetune.data.read.sources import SourceSpec, hub_names, parse_sources, with_one_split
from finetune.data.reports import DataError, Datasets, SourceReport, why_unusable
from finetune.data.source import (
    NO_PROMPTS,
    Source,
    fit_source,
    is_seen,
    prompts_of,
    seq_len_to_fit,
    split_keys,
    telling_images,
    whole_source,
)
from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.errors import UserError, require


def with_hub_commits(args: TrainArgs) -> TrainArgs:
    """Pins the commit of each data set on the Hub, so that all who read these settings get the same rows."""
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
    """Fills in what `args` leaves to the data: columns, spellings, the system prompt and sizes.

    `context` is the model's context length. `known` hashes the prompts that it was already trained on.
    """
    data = args.data
    specs = parse_sources(data.data, "data", data.hub_commits)
    specs += parse_sources(data.instruct_data, "instruct_data", data.hub_commits)
    if not specs:
        raise UserError("There is no training data. Set `data.instruct_data`, or `data.data` for plain text.")
    weighted = any(spec.weight is not None for spec in specs)
    if not args.no_eval:
        specs += parse_sources(data.eval_instruct_data, "eval_instruct_data", data.hub_commits)

    reports = _load_and_infer_settings(specs, args, tokenizer)
    args.seq_len = args.seq_len or seq_len_to_fit([each.source for each in reports], context=context)
    reports = [fitted(report, args, context) for report in reports]
    datasets = Datasets(reports=reports, skips_bad_rows=data.on_error == "skip")
    for spec, source, _ in reports:
        (datasets.eval if spec.is_eval else datasets.train).append(source)
        if spec.is_eval and spec.weight is not None:
            datasets.remarks.append(
                f"The weight of {spec.name} has no effect: evaluation uses each row once."
            )
        elif weighted and not spec.is_eval:
            source.weight = spec.weight or 1.0
    if data.hub_commits:
        datasets.remarks += describe_commits(hub_names([spec.name for spec in specs]), data.hub_commits)
    if datasets.pictures:
        data.image_size = tokenizer.vision.sizing.size  # so a stored 0 means that a run had no images
    else:
        unused = [key for key in ("image_size", "image_folder") if getattr(data, key)]
        datasets.remarks += [f"`data.{key}` has no effect: no row has an image." for key in unused]
    if refusal := why_unusable(datasets, data, complete=False):
        raise DataError(refusal, datasets)

    if data.eval_fraction:
        _hold_out(datasets, args)
    images = [telling_images(source)[1] for source in datasets.train]
    datasets.trained_prompts = np.unique(np.concatenate([known, *map(prompts_of, datasets.train), *images]))
    if datasets.eval and data.version > 1:
        leave_out_seen(datasets, datasets.trained_prompts)
        if not datasets.eval:
            problem = "has no score to go by: every eval prompt is trained on. Give unseen rows, or remove it"
            require(not args.early_stopping.patience, "early_stopping.patience", problem)
            datasets.remarks.append("So the run has only its training loss, which picks no checkpoint.")
    return datasets


def _load_and_infer_settings(
    specs: list[SourceSpec], args: TrainArgs, tokenizer: Tokenizer
) -> list[SourceReport]:
    """Loads the sources, and reloads them whenever a setting in `args.data` is inferred from their rows."""

    def load_all() -> list[SourceReport]:
        return [load_source(spec, args, tokenizer) for spec in specs]

    data = args.data
    reports = load_all()
    if data.version == 1:
        return reports

    can_see = tokenizer.vision.can_see and data.version > 2
    guesses = [evident_images] if can_see else []
    for guess in guesses if args.preference.loss else [*guesses, evident_columns]:
        surveys = [source.cached.survey for spec, source, _ in reports if spec.setting == "instruct_data"]
        if evident := next(filter(None, (guess(survey, data.known_columns) for survey in surveys)), None):
            data.columns = {**evident, **data.columns}
            reports = load_all()
    for report in reports:
        require_clear_columns(report, data, can_see)

    if spellings := new_spellings(reports, data):
        data.spellings = data.spellings + spellings
        reports = load_all()

    # A system prompt that all training rows share becomes `data.system`, which eval rows get too.
    surveys = [source.cached.survey for spec, source, _ in reports if not spec.is_eval]
    systems = {system for survey in surveys for system in survey.systems}
    is_given = data.system and "system" not in data.inherited
    if is_given or len(systems) != 1 or systems <= {"", data.system}:
        return reports
    data.system = systems.pop()
    data.inherited = sorted({*data.inherited, "system"})
    return [load_source(each.spec, args, tokenizer) if each.spec.is_eval else each for each in reports]


def load_source(spec: SourceSpec, args: TrainArgs, tokenizer: Tokenizer) -> SourceReport:
    """Tokenises a source, or reads it from the cache. Rows are not yet fitted to `seq_len`."""
    data = args.data
    if data.version > 1:
        spec = with_one_split(spec)
    options = ReadOptions.for_run(args, spec.setting)
    spec = spec._replace(has_pairs=options.has_pairs, needs_answer=options.needs_answer)
    cached = load_tokens(spec, tokenizer, options, args.cache_folder)
    tokenizer.vision.add(cached.pictures.values())
    shuffles = {"data": data.shuffle, "instruct_data": data.instruct.shuffle, "eval_instruct_data": False}
    files = [str(path) for path in spec.files]
    source = whole_source(spec.name, shuffles[spec.setting], files, cached, args.reinforcement.max_tokens)
    return SourceReport(spec, source, cached.findings)


def fitted(report: SourceReport, args: TrainArgs, context: int | None = None) -> SourceReport:
    """The report with its rows fitted to `seq_len`, plus findings on those that were too long."""
    source, long_rows = fit_source(report.source, args, context)
    return SourceReport(report.spec, source, report.findings + long_rows)


def select_rows(source: Source, keep: np.ndarray) -> Source:
    return source.select(source.per_group(keep))


def fold_of(digests: np.ndarray, eval_fold: int, folds: int) -> np.ndarray:
    """The hashes in cross-validation fold `eval_fold` (from 1). Dealt round-robin, so folds are equal."""
    distinct = np.unique(digests)
    if len(distinct) < folds:
        raise UserError(f"{count_of(len(distinct), 'distinct prompt')} cannot fill {folds} folds. Use fewer.")
    return distinct[eval_fold - 1 :: folds]


def _hold_out(datasets: Datasets, args: TrainArgs) -> None:
    """Holds out `data.eval_fraction` of the training rows. The rows of one prompt or image stay together.

    Without folds, a threshold on the prompt's hash decides, so adding rows does not reshuffle the split.
    """
    hashes = (
        split_keys(datasets.train)
        if args.data.version > 1
        else [each.rows["content"] for each in datasets.train]
    )
    digests = np.concatenate(hashes)
    if args.eval_fold:
        chosen = fold_of(digests, args.eval_fold, args.folds)
    else:
        limit = max(int(args.data.eval_fraction * 2**64), int(digests.min()))  # at least one row
        chosen = digests[digests <= np.uint64(limit)]

    for index, source in enumerate(datasets.train):
        name, held = source.name, np.isin(hashes[index], chosen)
        if held.all():
            raise UserError(f"`data.eval_fraction` holds out every row of {name}. Lower it, or add rows.")
        datasets.train[index] = select_rows(source, ~held)
        datasets.held_out.append(source.rows[held])
        if args.no_eval:
            rows = count_of(int(held.sum()), "row")
            datasets.remarks.append(f"`data.eval_fraction` holds out {rows} of {name}, despite `no_eval`.")
        elif held.any():
            part = select_rows(source, held)
            datasets.eval.append(replace(part, name=f"{name} (held out)", weight=None, shuffle=False))


def leave_out_seen(datasets: Datasets, trained: np.ndarray) -> None:
    """Drops the eval rows whose prompt's hash is in `trained`. That may leave no eval data."""
    unseen = []
    for source in datasets.eval:
        seen = is_seen(source, trained)
        if seen.any():
            file, line = select_rows(source, seen).place(0)
            what = "prompts or images" if source.rows["images"].any() else "prompts"
            datasets.remarks.append(
                f"Not scored, as the model is trained on their {what}: {seen.sum():,} of the "
                f"{count_of(len(seen), 'row')} of {source.name} (first: {file}, line {line})."
            )
        if not seen.all():
            unseen.append(select_rows(source, ~seen))
    datasets.eval = unseen
