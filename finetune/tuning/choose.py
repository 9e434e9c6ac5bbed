"""Settings that fit the data, the model and the machine, for `finetune init` and `fit`.

docs/first-run.md states the rules and the evidence for them.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np

from finetune.args import LoraArgs, TrainArgs
from finetune.build.adapters import check_base_dtype
from finetune.build.base_model import find_model, revision_to_use, trains_diffusion
from finetune.config import verbatim
from finetune.data.findings import count_of
from finetune.data.forms.examples import kind_of_rows
from finetune.data.packing import FEWEST_UPDATES, MOST_EPOCHS, epochs_for, plan_steps, usual_epochs
from finetune.data.read.sources import parse_sources, source_names
from finetune.data.reports import DataError, Datasets, why_unusable
from finetune.data.source import MULTIPLE, Source, split_keys
from finetune.data.tokenize.template import TemplateTokenizer
from finetune.errors import SettingError, UserError, require
from finetune.files import read_json
from finetune.model.args import ModelArgs
from finetune.ranks.group import get_device
from finetune.run.folder import require_sound_places
from finetune.run.record import dotted_settings
from finetune.run.resume import find_other
from finetune.run.settings import inherit
from finetune.run.stopping import FEWEST_ROWS_TO_JUDGE
from finetune.tasks.graders import WHOLE_REPLY_REWARDS
from finetune.tasks.inputs import Inputs, context_of, open_inputs
from finetune.tuning.draft import Draft
from finetune.tuning.machine import forecast, memory_on, planned_degrees, teacher_bytes
from finetune.vision.markers import Vision, open_vision

UPDATES = 100  # for a small data set, the tokens per step are cut to give about this many updates
PACK_TOKENS = 2048  # enough to keep a GPU busy. A larger step is split into several packs
LARGEST_STEP = 16_384
FEWEST_ROWS_IN_A_STEP = 4  # fewer rows would leave gaps in a pack, and have no prefix to share
MOST_ROWS_IN_A_STEP = 16  # exceeded only if so many rows are too short to fill a pack
FEWEST_ROWS_FOR_AN_OUTLIER = 20
FEWEST_ROWS_TO_HOLD_OUT = 20
MOST_HELD_OUT = 500
UNSTATED_CONTEXT = 32_768
ADAPTER_SHAPE = ("lora.rank", "lora.scaling", "lora.target_modules")
COLUMN_REASONS = {
    "images": "what the model is shown",
    "prompt": "what the model is asked",
    "completion": "what it learns to answer",
}
# With a reward or a teacher
FEWEST_SAMPLED_STEPS, MOST_SAMPLED_STEPS = 30, 300
PROMPTS_ON_A_GPU = 16


class Choice(NamedTuple):
    args: TrainArgs
    yaml: str  # the text of the config file, with comments
    report: str  # for the user: a data summary, the config file, and memory and time estimates


def choose(
    data: str, model: str, overrides: Mapping[str, object], gpu_gib: float = 0, image_folder: str = ""
) -> Choice:
    """Chooses a run's settings. `overrides` have dotted keys; `gpu_gib` plans for a GPU of that size.

    `image_folder` is the default of `data.image_folder`, if the data has images.
    """
    for key in ("model_id_or_path", "data.instruct_data"):
        require(key not in overrides, key, "is given twice: the data and the model come first. Remove it")
    require(bool(source_names(data)), "data", "is missing. Name a file or a folder of examples")
    draft = Draft(overrides)
    draft.set("model_id_or_path", model)
    draft.set("run_dir", _free_run_dir(data))
    names_pairs = re.search(r"\bchosen['\"]?\s*:", str(overrides.get("data.columns")))
    if names_pairs or any(key.startswith(("preference", "data.columns.chosen")) for key in overrides):
        draft.set("preference.loss", "dpo")  # set early, as those overrides are refused without a loss
    revision = revision_to_use(draft.args)
    if trains_diffusion(model, draft.args.data, revision):
        raise UserError("Settings are chosen only for language models. Start from example/diffusion.yaml")
    source = find_model(model, revision, draft.args.backend)
    shape, vision = source.args, open_vision(source.folder, source.args, source.name)

    if image_folder:
        draft.set("data.image_folder", image_folder)
    _choose_kind(draft, data)
    _follow_earlier_run(draft)
    require_sound_places(draft.args)
    if draft.args.reinforcement.is_on and (gpu_gib or get_device().type == "cuda"):
        draft.set("reinforcement.prompts", PROMPTS_ON_A_GPU, "in an update")
    try:
        inputs = _choose_from_data(draft, context_of(shape) or UNSTATED_CONTEXT, vision)
    except DataError as error:
        if not error.datasets:
            raise
        # Give the full report, since there is no config file yet to run `finetune check` on.
        raise UserError(why_unusable(error.datasets, draft.args.data, complete=True)) from None
    _choose_rate(draft, shape.dim)
    teacher = teacher_bytes(draft.args, inputs)
    _choose_base_dtype(draft, shape, gpu_gib, teacher)

    text = draft.as_yaml()
    report = [inputs.datasets.summary(complete=True), "", text, *inputs.notices]
    report += forecast(draft.args, inputs, gpu_gib, teacher)
    return Choice(draft.args, text, "\n".join(report))


def _free_run_dir(data: str) -> str:
    name = re.sub(r"\W+", "-", Path(source_names(data)[0]).name.partition(".")[0]).strip("-") or "run"
    folders = (f"runs/{name}" + (f"-{number}" if number > 1 else "") for number in count(1))
    return next(folder for folder in folders if not Path(folder).exists())


def _choose_kind(draft: Draft, data: str) -> None:
    if draft.args.reinforcement.is_on:
        draft.set("data.instruct_data", data)
        return
    given = draft.args.data
    kind = kind_of_rows(parse_sources(data, "instruct_data", given.hub_commits)[0].files[0], given)
    if kind == "pairs" or draft.args.preference.loss:
        draft.set("data.instruct_data", data)
        draft.set("preference.loss", "dpo", "each row has a better and a worse answer")
        if draft.args.preference.loss not in ("", "orpo"):  # ORPO has a supervised term of its own
            draft.set(
                "preference.sft_weight", 1.0, "also trains on the better answers, so that they stay likely"
            )
    elif kind == "text" and "data.data" not in draft.given:
        draft.set("data.data", data, "plain text, so every token is trained")
        draft.set("data.shuffle", True)
    else:
        draft.set("data.instruct_data", data)


def _follow_earlier_run(draft: Draft) -> None:
    """Adds to the draft the settings inherited from the starting model, and its adapter's shape."""
    if draft.args.resume.path:
        draft.set("resume.load", "weights", "a new run, which starts from that one's weights")
    args = draft.args
    folder = Path(args.resume.path).expanduser()
    is_here = bool(args.resume.path) and folder.is_dir()  # a URL is not read until training
    other = find_other(args.resume, Path(), lambda _: None, is_dry=True) if is_here else None
    earlier = dotted_settings(inherit(args, other))
    if other and args.lora.enable and other.record.settings["lora.enable"]:
        earlier |= {key: other.record.settings[key] for key in ADAPTER_SHAPE}
    elif is_here and args.lora.enable:
        earlier["lora.rank"] = read_json(folder / "adapter_config.json").get("r")
    now = dotted_settings(args)
    for key, value in verbatim(earlier).items():
        if value is not None and value != now.get(key):
            draft.set(key, value, "as the model was trained")


def _choose_from_data(draft: Draft, context: int, vision: Vision) -> Inputs:
    """Chooses the settings that depend on the data. Reopening the data is cheap, as tokens are cached."""
    if not draft.args.seq_len:
        draft.given.pop("seq_len", None)  # a given 0 also means "choose for me"
        draft.set("seq_len", context)  # so that each row is seen at its full length
        draft.set("data.too_long", "drop")  # provisional: `_choose_too_long` decides later
    rewards, teacher = draft.args.reinforcement.rewards, draft.args.reinforcement.teacher
    follows_replies = bool(rewards) and not teacher and WHOLE_REPLY_REWARDS.issuperset(rewards)
    if follows_replies:
        draft.set("reinforcement.max_tokens", 1)  # provisional, until the replies are read
    _choose_template_and_image_size(draft, vision)
    filled = draft.args
    inputs = open_inputs(filled)  # also writes the columns that it detects into `filled`
    for ours, reason in COLUMN_REASONS.items():
        if ours in filled.data.columns and ours not in draft.args.data.columns:
            draft.set(f"data.columns.{ours}", filled.data.columns[ours], reason)
    _choose_reasoning(draft, inputs)
    _choose_hold_out(draft, inputs.datasets.train)
    if draft.args.reinforcement.is_on:
        _choose_sampling(draft, context, follows_replies)
    else:
        _choose_step(draft, context)
    _choose_too_long(draft)
    inputs = open_inputs(draft.args)
    _choose_epochs(draft, inputs.datasets.train)
    _choose_evaluation(draft, inputs.datasets)
    return inputs


def _choose_template_and_image_size(draft: Draft, vision: Vision) -> None:
    """Chooses the two settings without which rows may be unusable."""
    try:
        datasets = open_inputs(draft.args).datasets
    except DataError as error:
        datasets = error.datasets or Datasets()
    pictures = {each for report in datasets.reports for each in report.source.cached.pictures.values()}
    if pictures and not draft.args.data.image_size:
        draft.set("data.image_size", *vision.choose_size(pictures))
    if not pictures:
        draft.unset("data.image_folder")
    # ChatML has no place for an image.
    if datasets.has_finding("needs_other_template") and not (draft.args.chat_template or pictures):
        draft.set("chat_template", "chatml", "the model has no template that can hold these rows")


def _choose_reasoning(draft: Draft, inputs: Inputs) -> None:
    """Turns reasoning off if no row has any. Left on, it opens every answer with an empty block."""
    tokenizer = inputs.tokenizer
    switch = isinstance(tokenizer, TemplateTokenizer) and tokenizer.template.reasoning_switch(turn_on=False)
    if not switch or draft.args.chat_template_kwargs or not draft.args.data.instruct_data:
        return
    name, value = switch
    key = f"chat_template_kwargs.{name}"
    draft.set(key, value, "no row has reasoning, so the model answers at once")
    try:
        datasets = open_inputs(draft.args).datasets
        loses_rows = datasets.size["rows"] < inputs.datasets.size["rows"]
        fits = not (loses_rows or datasets.has_finding("unasked_reasoning"))
    except DataError:
        fits = False
    if not fits:
        draft.unset(key)


def _choose_hold_out(draft: Draft, sources: list[Source]) -> None:
    if draft.args.data.eval_instruct_data or draft.args.no_eval:
        return
    prompts = sum(len(np.unique(keys)) for keys in split_keys(sources))
    if prompts < FEWEST_ROWS_TO_HOLD_OUT:
        noun = "distinct image" if any(source.pictures for source in sources) else "distinct prompt"
        draft.set("data.eval_fraction", 0.0, f"{count_of(prompts, noun)}: too few to hold any out")
    else:
        share = min(0.1, _one_digit(MOST_HELD_OUT / prompts))
        draft.set("data.eval_fraction", share, "held out, to score the model on")


def _choose_step(draft: Draft, context: int) -> None:
    """Chooses `seq_len` and the number of packs in a step."""
    args = draft.args
    datasets = open_inputs(draft.args).datasets
    # Only conversations' lengths count, since plain text can be cut anywhere.
    sizes = np.concatenate([source.chat_sizes for source in [*datasets.train, *datasets.eval]])
    usual = _longest_but_outliers(sizes, step=0)  # outliers do not affect the tokens per step
    tokens = sum(
        int(each.sizes.sum() - each.chat_sizes[each.chat_sizes > usual].sum()) for each in datasets.train
    )
    epochs = args.epochs or usual_epochs(datasets.train)
    step = _step_tokens(sizes[sizes <= usual], tokens * epochs / (args.max_steps or UPDATES))

    seq_len = seq_len_for(sizes, step, args.packs_per_step or args.batch_size * args.num_microbatches)
    if args.data.too_long == "stop":  # no outlier may be dropped
        seq_len = max(seq_len, int(sizes.max(initial=0)))
    seq_len = min(seq_len, context)
    longest = f"; the longest row has {sizes[sizes <= seq_len].max(initial=0):,}" if len(sizes) else ""
    draft.set("seq_len", seq_len, f"tokens in a pack of rows{longest}")
    if not draft.given.keys() & {"packs_per_step", "batch_size"}:
        packs = max(round(step / draft.args.seq_len), 1)
        draft.set("num_microbatches", packs, "packs in an update, on each GPU")


def _choose_sampling(draft: Draft, context: int, follows_replies: bool) -> None:
    """Chooses the answers' greatest length, the run's length, and a micro-batch's size."""
    datasets = open_inputs(draft.args).datasets
    if follows_replies:
        reply = _longest_but_outliers(np.concatenate([each.targets for each in datasets.train]), step=0)
        reason = f"in an answer; the longest expected reply has {reply:,}"
        draft.set("reinforcement.max_tokens", reply + max(reply // 2, 4), reason)
        datasets = open_inputs(draft.args).datasets
    settings = draft.args.reinforcement
    if not draft.args.epochs:
        steps = math.ceil(datasets.size["rows"] / settings.prompts)
        reason = f"updates, each on {settings.samples} answers to {count_of(settings.prompts, 'prompt')}"
        draft.set("max_steps", min(max(steps, FEWEST_SAMPLED_STEPS), MOST_SAMPLED_STEPS), reason)

    sizes = np.concatenate([source.sizes for source in [*datasets.train, *datasets.eval]])
    step = settings.prompts * (int(sizes.mean()) + (settings.samples - 1) * settings.max_tokens)
    seq_len = seq_len_for(sizes, min(step, PACK_TOKENS), packs=1)
    if draft.args.data.too_long == "stop":
        seq_len = max(seq_len, int(sizes.max()))
    draft.set("seq_len", min(seq_len, context), "tokens in a pass over prompts and their answers")


def _step_tokens(sizes: np.ndarray, tokens_per_update: float) -> int:
    row = sizes.mean() if len(sizes) else 0
    fewest_rows = min(FEWEST_ROWS_IN_A_STEP, len(sizes) * MOST_EPOCHS // FEWEST_UPDATES)
    smallest = min(fewest_rows * row, PACK_TOKENS)
    largest = np.clip(MOST_ROWS_IN_A_STEP * row, PACK_TOKENS, LARGEST_STEP)
    wanted = np.clip(tokens_per_update, smallest, largest)
    return MULTIPLE * max(round(wanted / MULTIPLE), math.ceil(smallest / MULTIPLE), 1)


def seq_len_for(sizes: np.ndarray, step: int, packs: int) -> int:
    tokens = max(min(step / packs, PACK_TOKENS), _longest_but_outliers(sizes, step))
    return MULTIPLE * math.ceil(tokens / MULTIPLE)


def _longest_but_outliers(sizes: np.ndarray, step: int) -> int:
    """The longest row's length, less outliers: rows over four times both `step` and the 99th percentile."""
    if not len(sizes):
        return 0
    usual = np.sort(sizes)[-1 - _most_outliers(len(sizes))]
    return int(sizes[sizes <= 4 * max(usual, step)].max())


def _most_outliers(rows: int) -> int:
    return max(rows // 100, 1) if rows >= FEWEST_ROWS_FOR_AN_OUTLIER else 0


def _choose_too_long(draft: Draft) -> None:
    """Drops over-long rows if they are a few outliers. Otherwise keeps the default, which stops the run."""
    sources = [report.source for report in open_inputs(draft.args).datasets.reports]
    rows = sum(len(source.cached.rows) for source in sources)
    dropped = rows - sum(len(source.rows) for source in sources)
    if 0 < dropped <= _most_outliers(rows):
        draft.set("data.too_long", "drop", f"{count_of(dropped, 'outlier')}, far longer than the other rows")
    else:
        draft.unset("data.too_long")


def _choose_epochs(draft: Draft, sources: list[Source]) -> None:
    if draft.args.max_steps or draft.args.reinforcement.is_on:
        return
    epochs = draft.args.epochs or epochs_for(draft.args, sources)
    targets = sum(source.targets.sum() for source in sources)
    updates = plan_steps(replace(draft.args, epochs=epochs), sources).total_steps
    draft.set("epochs", epochs, f"over {targets:,} trained tokens, in {count_of(updates, 'update')}")


def _choose_evaluation(draft: Draft, datasets: Datasets) -> None:
    args = draft.args
    draft.unset("eval_freq")
    if not datasets.eval:
        require(not args.early_stopping.patience, "early_stopping.patience", "needs eval data. Remove it")
        return
    rows = sum(len(source.rows) for source in datasets.eval)
    updates = plan_steps(args, datasets.train).total_steps
    evaluations = 5 if rows < 100 else 10  # on few rows, the best of many evaluations is mostly luck
    draft.set(
        "eval_freq", math.ceil(updates / evaluations), f"updates between scores of {count_of(rows, 'row')}"
    )
    # A model that learns from its own answers may explore for a long time before its score moves.
    may_stop = not (args.no_ckpt or args.reinforcement.is_on)
    if rows >= FEWEST_ROWS_TO_JUDGE and draft.args.eval_freq and may_stop:
        draft.set("early_stopping.patience", 3, "scores without a gain, after which the run stops")


def _choose_rate(draft: Draft, width: int) -> None:
    lora, on_pairs = draft.args.lora, bool(draft.args.preference.loss)
    on_samples = draft.args.reinforcement.is_on
    method = ("LoRA" if lora.enable else "full tuning") + (" on pairs" if on_pairs else "")
    if on_samples:
        method += " on its own answers"
        draft.set("optim.schedule", "constant")
        draft.set("optim.weight_decay", 0.0)
    rate = learning_rate(width, lora, on_pairs, on_samples)
    draft.set("optim.lr", rate, f"for {method}, in a model {width:,} wide")


def learning_rate(width: int, lora: LoraArgs, on_pairs: bool = False, on_samples: bool = False) -> float:
    narrowness = min(576 / width, 1)  # the rates were measured on SmolLM2-135M, which is 576 wide
    rate = (5e-4 if on_samples else 1e-3) * narrowness**0.6
    if on_pairs:
        rate = max(5e-4 * narrowness**2, 1e-5)
    return _one_digit(rate * math.sqrt(32 / (lora.rank * lora.scaling)) if lora.enable else rate / 10)


def _one_digit(number: float) -> float:
    return float(f"{number:.0e}")


def _choose_base_dtype(draft: Draft, shape: ModelArgs, gpu_gib: float, teacher: float) -> None:
    """Picks the most precise base weight format that fits in memory, or else the smallest one allowed."""
    args = draft.args
    if shape.is_fallback or not args.lora.enable:
        return
    for base_dtype in ("", "float8", "nf4"):
        try:
            check_base_dtype(base_dtype, shape)
        except SettingError:
            continue
        if base_dtype:
            extra = ' (needs the extra: pip install ".[nf4]")' if base_dtype == "nf4" else ""
            draft.set("base_dtype", base_dtype, f"the unquantised model would not fit{extra}")
        memory, available = memory_on(
            gpu_gib, replace(args, base_dtype=base_dtype), shape, planned_degrees(args), teacher
        )
        if memory.fits(memory.choose(available)[0], available):
            return
