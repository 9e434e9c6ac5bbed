"""Settings that fit the data, the model and the machine, for `init` and `fit`."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from finetune.args import LoraArgs, TrainArgs, require
from finetune.build.adapters import check_base_dtype
from finetune.build.base_model import ModelSource, find_model, revision_to_use, trains_diffusion
from finetune.config import NULLS, Verbatim
from finetune.data.accounts import DataError, Datasets, why_unusable
from finetune.data.batches import plan_run
from finetune.data.findings import count_of
from finetune.data.forms.preferences import is_pair
from finetune.data.forms.rows import normalise
from finetune.data.packing import FEWEST_UPDATES, MOST_EPOCHS, epochs_for, length_warnings, usual_epochs
from finetune.data.read.json_rows import parse_json
from finetune.data.read.records import suffix_of
from finetune.data.read.sources import open_input, parse_sources, read_records, source_names
from finetune.data.source import MULTIPLE, Source, answers_otherwise, prompts_of
from finetune.data.tokenize.jinja import ASKS_FOR_NONE, USE_CHATML, switch_off
from finetune.data.tokenize.template import TemplateTokenizer
from finetune.data.types import RowError
from finetune.errors import SettingError, UserError
from finetune.field_names import Columns, with_dotted_names
from finetune.files import read_json
from finetune.run.find import find_other
from finetune.run.folder import require_sound_places
from finetune.run.record import dotted_settings
from finetune.run.settings import inherit
from finetune.run.stopping import FEWEST_ROWS_TO_JUDGE
from finetune.tasks.inputs import Inputs, context_of, open_inputs
from finetune.tuning.machine import describe_time, memory_on, planned_degrees, require_memory

# --- The numbers that `init` chooses. docs/first-run.md states these rules, and what they rest on.

UPDATES = 100  # a small file's steps are made small enough for this many
PACK_TOKENS = 2048  # keeps a card busy. A larger step is several packs
LARGEST_STEP = 16_384
FEWEST_ROWS_IN_A_STEP = 4  # fewer leave gaps in a pack, and have no prefix to share
MOST_ROWS_IN_A_STEP = 16  # unless they are too short to fill a pack
FEWEST_ROWS_FOR_AN_OUTLIER = 20
FEWEST_ROWS_TO_SPARE = 20
MOST_HELD_OUT = 500


def learning_rate(width: int, lora: LoraArgs, on_pairs: bool = False) -> float:
    narrowness = min(576 / width, 1)  # SmolLM2-135M's is 1
    rate = max(5e-4 * narrowness**2, 1e-5) if on_pairs else 1e-3 * narrowness**0.6
    if lora.enable:
        rate *= math.sqrt(32 / (lora.rank * lora.scaling))
    else:
        rate /= 10
    return float(f"{rate:.0e}")


def held_out_share(rows: int) -> float:
    if rows < FEWEST_ROWS_TO_SPARE:
        return 0.0
    return min(0.1, float(f"{MOST_HELD_OUT / rows:.0e}"))


def most_outliers(rows: int) -> int:
    return max(rows // 100, 1) if rows >= FEWEST_ROWS_FOR_AN_OUTLIER else 0


def longest_but_outliers(chat_sizes: np.ndarray, step_tokens: float) -> int:
    """An outlier would make every step over four times as large."""
    if not len(chat_sizes):
        return 0
    usual = np.sort(chat_sizes)[-1 - most_outliers(len(chat_sizes))]
    return int(chat_sizes[chat_sizes <= 4 * max(usual, step_tokens)].max())


def step_tokens(chat_sizes: np.ndarray, tokens_an_update: float) -> int:
    """Plain text has no `chat_sizes`, as it can be cut anywhere."""
    row = chat_sizes.mean() if len(chat_sizes) else 0
    fewest_rows = min(FEWEST_ROWS_IN_A_STEP, len(chat_sizes) * MOST_EPOCHS // FEWEST_UPDATES)
    smallest = min(fewest_rows * row, PACK_TOKENS)
    largest = np.clip(MOST_ROWS_IN_A_STEP * row, PACK_TOKENS, LARGEST_STEP)
    wanted = np.clip(tokens_an_update, smallest, largest)
    return MULTIPLE * max(round(wanted / MULTIPLE), math.ceil(smallest / MULTIPLE), 1)


def seq_len_for(chat_sizes: np.ndarray, step: int, packs: int) -> int:
    pack = min(MULTIPLE * math.ceil(step / packs / MULTIPLE), PACK_TOKENS)
    return max(pack, MULTIPLE * math.ceil(longest_but_outliers(chat_sizes, step) / MULTIPLE))


def eval_freq_for(updates: int, eval_rows: int) -> int:
    """Among many scores of a few rows, the best is mostly luck."""
    evaluations = 5 if eval_rows < 100 else 10
    return math.ceil(updates / evaluations)


# --- Settings as they are being chosen, each with its reason, and the commented file that they make.

COMMENT_COLUMN = 30
PLAIN = re.compile(r"[A-Za-z/][\w/.-]*")


class Draft:
    """What the user gave always wins."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.given = dict(given)
        self.chosen: dict[str, Any] = {"eval_freq": 1}  # for now, since a given `patience` needs one
        self.reasons: dict[str, str] = {}

    @property
    def args(self) -> TrainArgs:
        return TrainArgs.load(None, self.chosen | self.given)

    def is_given(self, *keys: str) -> bool:
        return any(key in self.given for key in keys)

    def set(self, key: str, value: Any, reason: str = "") -> None:
        if not self.is_given(key):
            self.chosen[key] = value
            self.reasons[key] = reason

    def unset(self, key: str) -> None:
        self.chosen.pop(key, None)

    def as_yaml(self) -> str:
        """In the order of the settings tree, after the two that name the model and the run."""
        tree = asdict(self.args)
        named = {key: tree.pop(key) for key in ("model_id_or_path", "run_dir")}
        lines = self._lines(named | tree, "", dotted_settings(TrainArgs()))
        return "\n".join(lines) + "\n"

    def _lines(self, tree: dict[str, Any], prefix: str, defaults: dict[str, Any]) -> list[str]:
        lines = []
        indent = "  " * prefix.count(".")
        for name, value in tree.items():
            key = prefix + name
            if isinstance(value, dict):
                inner = self._lines(value, f"{key}.", defaults)
                lines += [f"{indent}{_spelt(name)}:", *inner] if inner else []
            elif key in self.chosen or key in self.given or key not in defaults or value != defaults[key]:
                line = f"{indent}{_spelt(name)}: {_spelt(value)}"
                reason = self.reasons.get(key) if value == self.chosen.get(key) else ""
                lines.append(f"{line:{COMMENT_COLUMN}}  # {reason}" if reason else line)
        return lines


def _spelt(value: Any) -> str:
    """On one line. Text is quoted unless every reader of YAML would take it for text."""
    if isinstance(value, list):
        return "[" + ", ".join(map(_spelt, value)) + "]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_spelt(name)}: {_spelt(item)}" for name, item in value.items()) + "}"
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e6:
        value = int(value)
    is_plain = not isinstance(value, str) or (PLAIN.fullmatch(value) and value not in NULLS)
    style = None if is_plain else '"'
    spelt = yaml.safe_dump(value, default_style=style, allow_unicode=True, width=math.inf)
    return spelt.removesuffix("...\n").strip()


# --- What `init` takes over from the run, or the export, that a new run starts from.

ADAPTER_SHAPE = ("lora.rank", "lora.scaling", "lora.target_modules")


def follow_earlier_run(draft: Draft) -> None:
    """An adapter goes on only in its own shape. The rest is what training would take over unasked."""
    path = draft.args.resume.path
    if path:
        draft.set("resume.load", "weights", "a new run, which starts from that one's weights")
    args = draft.args
    is_here = path and Path(path).expanduser().is_dir()  # training itself follows a store
    other = find_other(args.resume, Path(), lambda _: None, is_dry=True) if is_here else None
    earlier = dotted_settings(inherit(args, other))
    if other and args.lora.enable and other.record.settings["lora.enable"]:
        earlier |= {key: other.record.settings[key] for key in ADAPTER_SHAPE}
    elif is_here and args.lora.enable:
        earlier["lora.rank"] = read_json(Path(path).expanduser() / "adapter_config.json").get("r")
    now = dotted_settings(args)
    for key, value in earlier.items():
        if value is not None and value != now.get(key):
            draft.set(key, Verbatim(value) if isinstance(value, str) else value, "as the model was trained")


# --- What `init` says of the run that it has planned: warnings, its memory and its time.


def outlook(args: TrainArgs, inputs: Inputs, gpu_gib: float) -> list[str]:
    datasets, shape = inputs.datasets, inputs.model_source.args
    plan = plan_run(args, datasets.train)
    degrees = planned_degrees(args)
    require_memory(gpu_gib, args, shape, degrees)
    memory, available = memory_on(gpu_gib, args, shape, degrees)
    lines = [*inputs.notices, *length_warnings(args, datasets.train, plan)]
    rows = int(answers_otherwise(datasets.train).sum())
    if rows and not args.preference.loss:  # pairs often share a prompt
        lines.append(
            f"{count_of(rows, 'row')} answer an earlier prompt otherwise. `finetune check` shows where."
        )
    passes = 1.0
    if not shape.is_fallback:
        memory_plan, explanation = memory.choose(available)
        lines.append(explanation)
        passes = 1.4 if memory_plan.recomputes else 1.0
    if args.preference.loss in ("dpo", "ipo"):
        passes += 0.5 / max(args.epochs or 1, 1)  # the reference's
    scores = 1 + (plan.total_steps / args.eval_freq if args.eval_freq else 1)
    scored_tokens = scores * sum(int(source.sizes.sum()) for source in datasets.eval)
    passes += scored_tokens / (plan.total_steps * plan.packs_per_step * args.seq_len) / 2  # forward only
    return [*lines, describe_time(gpu_gib, memory, datasets.train, plan, passes)]


# --- Settings that fit the data, the model and the machine, for `finetune init` and `fit`.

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
    share = held_out_share(sum(sizes))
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
    usual = longest_but_outliers(chats, step_tokens=0)  # outliers have no say in the step's size
    tokens = sum(_tokens_of(source, longest_chat=usual) for source in datasets.train)
    step = step_tokens(chats[chats <= usual], tokens * epochs / (updates or UPDATES))
    packs = draft.args.packs_per_step or draft.args.batch_size * draft.args.num_microbatches
    seq_len = seq_len_for(chats, step, packs)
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
    if 0 < dropped <= most_outliers(rows):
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
    draft.set("eval_freq", eval_freq_for(updates, rows), f"updates between scores of {count_of(rows, 'row')}")
    if rows >= FEWEST_ROWS_TO_JUDGE and draft.args.eval_freq and not args.no_ckpt:
        draft.set("early_stopping.patience", 3, "scores without a gain, after which the run stops")


def _choose_rate(draft: Draft, width: int) -> None:
    args = draft.args
    how = "LoRA" if args.lora.enable else "full tuning"
    what = " on pairs" if args.preference.loss else ""
    rate = learning_rate(width, args.lora, on_pairs=bool(args.preference.loss))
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
