"""Settings that fit the data, the model and the machine, for `finetune init` and `fit`."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np

from finetune.args import TrainArgs, require
from finetune.build.hub import ModelSource, find_model, revision_to_use, trains_diffusion
from finetune.build.quantise import check_base_dtype
from finetune.data.accounts import Datasets
from finetune.data.findings import count_of
from finetune.data.forms.preferences import is_pair
from finetune.data.forms.rows import normalise
from finetune.data.loader import plan_run
from finetune.data.prompts import prompts_of
from finetune.data.read.files import read_records
from finetune.data.read.json_values import parse_json
from finetune.data.read.paths import open_input, parse_sources, source_names
from finetune.data.read.records import suffix_of
from finetune.data.refusals import DataError, why_unusable
from finetune.data.run_length import epochs_for, usual_epochs
from finetune.data.source import Source
from finetune.data.tokenize.jinja import USE_CHATML
from finetune.data.tokenize.reasoning_switch import ASKS_FOR_NONE, switch_off
from finetune.data.tokenize.template import TemplateTokenizer
from finetune.data.types import RowError
from finetune.errors import SettingError, UserError
from finetune.field_names import Columns, with_dotted_names
from finetune.language.inputs import Inputs, context_of, open_inputs
from finetune.run.early_stopping import FEWEST_ROWS_TO_JUDGE
from finetune.run.places import require_sound_places
from finetune.tuning import rules
from finetune.tuning.draft import Draft
from finetune.tuning.earlier import follow_earlier_run
from finetune.tuning.machine import memory_on, planned_degrees
from finetune.tuning.outlook import outlook

UNSTATED_CONTEXT = 32_768
FIRST_RECORDS = 1000  # tell what kind of data a file holds


@dataclass
class Choice:
    args: TrainArgs
    yaml: str  # the commented file
    reasons: list[str]  # to show: the data, the file with its comments, the memory and the time


def choose(data: str, model: str, overrides: Mapping[str, object], gpu_gib: float = 0) -> Choice:
    """`overrides` have dotted keys. `gpu_gib` plans for a card of that size, and not for this machine."""
    for key in ("model_id_or_path", "data.instruct_data"):
        require(key not in overrides, key, "is given twice: the data and the model come first. Remove it")
    require(bool(source_names(data)), "data", "is missing. Name a file or a folder of examples")
    draft = Draft(overrides)
    try:
        return _fill_in(draft, data, model, gpu_gib)
    except DataError as error:
        if not error.datasets:
            raise
        # In full, as there is no file yet to give to `finetune check`.
        raise UserError(why_unusable(error.datasets, draft.args.data, complete=True)) from None


def _fill_in(draft: Draft, data: str, model: str, gpu_gib: float) -> Choice:
    draft.set("model_id_or_path", model)
    draft.set("run_dir", _free_run_dir(data))
    names_pairs = re.search(r"\bchosen['\"]?\s*:", str(draft.given.get("data.columns")))
    if names_pairs or any(key.startswith(("preference", "data.columns.chosen")) for key in draft.given):
        draft.set("preference.loss", "dpo")  # the others need it
    args = draft.args
    revision = revision_to_use(args)
    if trains_diffusion(model, args.data, revision):
        raise UserError("Settings are chosen only for language models. Start from example/diffusion.yaml")
    source = find_model(model, revision, args.backend)

    _choose_kind(draft, data)
    follow_earlier_run(draft)
    require_sound_places(draft.args)
    context = context_of(source.args) or UNSTATED_CONTEXT
    if not draft.args.seq_len:
        draft.given.pop("seq_len", None)  # 0 leaves it open too
        draft.set("seq_len", context)  # so that each row is seen at its full length
        draft.set("data.too_long", "drop")  # until it is known how many are outliers
    inputs = _open_with_a_template(draft)
    _choose_reasoning(draft, inputs)
    _choose_hold_out(draft, inputs.datasets)
    _choose_length(draft, open_inputs(draft.args).datasets, context)
    _choose_rate(draft, source.args.dim)

    inputs = open_inputs(draft.args)
    _choose_evaluation(draft, inputs.datasets)
    _choose_base_dtype(draft, source, gpu_gib)
    text = draft.as_yaml()
    reasons = [inputs.datasets.summary(complete=True), "", text, *outlook(draft.args, inputs, gpu_gib)]
    return Choice(draft.args, text, reasons)


def _free_run_dir(data: str) -> str:
    name = re.sub(r"\W+", "-", Path(source_names(data)[0]).name.partition(".")[0]).strip("-") or "run"
    folders = (f"runs/{name}" + (f"-{number}" if number > 1 else "") for number in count(1))
    return next(folder for folder in folders if not Path(folder).exists())


def _choose_kind(draft: Draft, data: str) -> None:
    """Pairs, plain text, or conversations. Faults are left for the reading of the whole file."""
    given = draft.args.data
    path = parse_sources(data, "instruct_data", given.hub_commits)[0].files[0]
    known = given.known_columns
    rows = []
    with open_input(path) as file:
        records = read_records(file, suffix_of(path), known, "instruct_data", given.encoding, given.sheet)
        for _, value, _ in islice(records, FIRST_RECORDS):
            with suppress(RowError):
                rows.append(with_dotted_names(parse_json(value) if isinstance(value, str) else value, known))
    rows = [row for row in rows if isinstance(row, dict)]

    has_pairs = "completion" not in given.columns and any(is_pair(row, known) for row in rows)
    is_document = not rows and suffix_of(path) in (".txt", ".md")
    is_text = is_document or sum(_is_text(row, known) for row in rows) > len(rows) / 2
    if has_pairs or draft.args.preference.loss:
        _choose_preference(draft, data)
    elif is_text and not draft.is_given("data.data"):
        draft.set("data.data", data, "plain text, so every token is trained")
        draft.set("data.shuffle", True)
    else:
        draft.set("data.instruct_data", data)


def _is_text(row: dict[str, Any], columns: Columns) -> bool:
    with suppress(RowError):
        return isinstance(normalise(row, columns, "instruct_data", set()), str)
    return False


def _choose_preference(draft: Draft, data: str) -> None:
    draft.set("data.instruct_data", data)
    draft.set("preference.loss", "dpo", "each row has a better and a worse answer")
    if draft.args.preference.loss not in ("", "orpo"):  # which has such a term of its own
        draft.set("preference.sft_weight", 1.0, "also learns the better answers, so that they stay answers")


def _open_with_a_template(draft: Draft) -> Inputs:
    try:
        inputs = _open_and_note_columns(draft)
        datasets = inputs.datasets
    except DataError as error:
        if draft.args.chat_template or not (error.datasets and _has_finding(error.datasets, USE_CHATML)):
            raise
    else:
        if draft.args.chat_template or not _has_finding(datasets, USE_CHATML):
            return inputs
    draft.set("chat_template", "chatml", "the model has no template that can hold these rows")
    return _open_and_note_columns(draft)


def _open_and_note_columns(draft: Draft) -> Inputs:
    args = draft.args
    inputs = open_inputs(args)
    reasons = {"prompt": "what the model is asked", "completion": "what it learns to answer"}
    for ours, reason in reasons.items():
        if ours in args.data.columns and ours not in draft.args.data.columns:
            draft.set(f"data.columns.{ours}", args.data.columns[ours], reason)
    return inputs


def _has_finding(datasets: Datasets, words: str) -> bool:
    return any(words in finding.cause for account in datasets.accounts for finding in account.findings)


def _choose_reasoning(draft: Draft, inputs: Inputs) -> None:
    """Off, if no row has any. Every answer would otherwise open with an empty thought."""
    tokenizer = inputs.tokenizer
    switch = switch_off(tokenizer.template) if isinstance(tokenizer, TemplateTokenizer) else None
    if not switch or draft.args.chat_template_kwargs or not draft.args.data.instruct_data:
        return
    name, value = switch
    key = f"chat_template_kwargs.{name}"
    draft.set(key, value, "no row has reasoning, so the model answers at once")
    try:
        datasets = open_inputs(draft.args).datasets
        loses_rows = datasets.size["rows"] < inputs.datasets.size["rows"]
        fits = not (loses_rows or _has_finding(datasets, ASKS_FOR_NONE))
    except DataError:
        fits = False
    if not fits:
        draft.unset(key)


def _choose_hold_out(draft: Draft, datasets: Datasets) -> None:
    if draft.args.data.eval_instruct_data or draft.args.no_eval:
        return
    sizes = [len(np.unique(prompts_of(source))) for source in datasets.train]
    share = rules.held_out_share(sum(sizes))
    if share:
        draft.set("data.eval_fraction", share, "held out, to score the model on")
    else:
        draft.set(
            "data.eval_fraction", 0.0, f"{count_of(sum(sizes), 'distinct prompt')}: too few to hold any out"
        )


def _choose_length(draft: Draft, datasets: Datasets, context: int) -> None:
    """The epochs, `seq_len` and the step's size."""
    chats = np.concatenate([source.chat_sizes for source in [*datasets.train, *datasets.eval]])
    epochs = draft.args.epochs or usual_epochs(datasets.train)
    updates = draft.args.max_steps if draft.is_given("max_steps") else None
    usual = rules.longest_but_outliers(chats, step_tokens=0)  # outliers have no say in the step's size
    tokens = sum(_tokens_of(source, longest_chat=usual) for source in datasets.train)
    step = rules.step_tokens(chats[chats <= usual], tokens * epochs / (updates or rules.UPDATES))
    packs = draft.args.packs_per_step or draft.args.batch_size * draft.args.num_microbatches
    seq_len = rules.seq_len_for(chats, step, packs)
    if draft.args.data.too_long == "stop":  # no outlier may be dropped
        seq_len = max(seq_len, int(chats.max(initial=0)))
    seq_len = min(seq_len, context)
    longest = f"; the longest row has {chats[chats <= seq_len].max(initial=0):,}" if len(chats) else ""
    draft.set("seq_len", seq_len, f"tokens in a pack of rows{longest}")
    if not draft.is_given("packs_per_step", "batch_size"):
        packs = max(round(step / draft.args.seq_len), 1)
        draft.set("num_microbatches", packs, "packs in an update, on each GPU")

    _choose_too_long(draft)
    if updates:
        return
    fitting = open_inputs(draft.args).datasets.train
    epochs = draft.args.epochs or epochs_for(draft.args, fitting)
    draft.set("epochs", epochs)
    targets = sum(source.targets.sum() for source in fitting)
    updates = plan_run(draft.args, fitting).total_steps
    draft.set("epochs", epochs, f"over {targets:,} trained tokens, in {count_of(updates, 'update')}")


def _choose_too_long(draft: Draft) -> None:
    """A few outliers are dropped. Any more, which the model's context cannot hold, stop the run."""
    sources = [account.source for account in open_inputs(draft.args).datasets.accounts]
    rows = sum(len(source.cached.rows) for source in sources)
    dropped = rows - sum(len(source.rows) for source in sources)
    if 0 < dropped <= rules.most_outliers(rows):
        draft.set("data.too_long", "drop", f"{count_of(dropped, 'outlier')}, far longer than the other rows")
    else:
        draft.unset("data.too_long")


def _tokens_of(source: Source, longest_chat: int) -> int:
    chats = source.chat_sizes
    return int(source.sizes.sum() - chats[chats > longest_chat].sum())


def _choose_evaluation(draft: Draft, datasets: Datasets) -> None:
    args = draft.args
    draft.unset("eval_freq")
    if not datasets.eval:
        require(not args.early_stopping.patience, "early_stopping.patience", "needs eval data. Remove it")
        return
    rows = sum(len(source.rows) for source in datasets.eval)
    updates = plan_run(args, datasets.train).total_steps
    draft.set(
        "eval_freq", rules.eval_freq_for(updates, rows), f"updates between scores of {count_of(rows, 'row')}"
    )
    if rows >= FEWEST_ROWS_TO_JUDGE and draft.args.eval_freq and not args.no_ckpt:
        draft.set("early_stopping.patience", 3, "scores without a gain, after which the run stops")


def _choose_rate(draft: Draft, width: int) -> None:
    args = draft.args
    how = "LoRA" if args.lora.enable else "full tuning"
    what = " on pairs" if args.preference.loss else ""
    rate = rules.learning_rate(width, args.lora, on_pairs=bool(args.preference.loss))
    draft.set("optim.lr", rate, f"for {how}{what}, in a model {width:,} wide")


def _choose_base_dtype(draft: Draft, source: ModelSource, gpu_gib: float) -> None:
    args = draft.args
    if source.args.is_fallback or not args.lora.enable:
        return
    for base_dtype in ("", "float8", "nf4"):
        try:
            check_base_dtype(base_dtype, source.args)
        except SettingError:
            continue
        memory, available = memory_on(
            gpu_gib, replace(args, base_dtype=base_dtype), source.args, planned_degrees(args)
        )
        if base_dtype:
            extra = ' (needs the extra: pip install ".[nf4]")' if base_dtype == "nf4" else ""
            draft.set("base_dtype", base_dtype, f"the unquantised model would not fit{extra}")
        plan, _ = memory.choose(available)
        if memory.fits(plan, available):
            return
