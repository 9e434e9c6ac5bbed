"""`finetune check`: what a run would train on, shown without weights or a GPU."""

import json
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from finetune.args import MAX_RANKS, TrainArgs
from finetune.build.adapters import read_adapter_file
from finetune.build.base_model import revision_to_use, trains_diffusion
from finetune.build.memory import GIB
from finetune.console import console_logging, printable, show_sections, titled
from finetune.data.batches import steps_of
from finetune.data.findings import count_of
from finetune.data.forms.preferences import SIDES
from finetune.data.packing import Packer, length_warnings, plan_steps, train_packer
from finetune.data.read.sources import parse_sources
from finetune.data.reports import TRAINING_DATA, DataError, Datasets, why_unusable
from finetune.data.source import Source, has_conflicting_answer, repeats, whole_source
from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.data.types import Sample
from finetune.errors import UserError, require
from finetune.files import whole_text_file
from finetune.model.args import ModelArgs, ModelError
from finetune.model.formats.reader import weight_file_names
from finetune.monitoring.trackers import require_trackers
from finetune.optimizer import optimizer_class
from finetune.ranks.group import fail_on_all_ranks
from finetune.ranks.hardware import warn_of_unusable_gpu
from finetune.ranks.mesh import Degrees, fit_degrees
from finetune.records import RunPlan
from finetune.run import resume
from finetune.run.folder import open_run_dir, require_sound_places
from finetune.run.record import Record
from finetune.run.start import check_start, pinned_inputs
from finetune.tasks.inputs import Inputs, fingerprints_of, open_inputs
from finetune.tuning.machine import (
    fewest_ranks,
    image_costs,
    memory_on,
    require_gpu_size,
    require_memory,
    teacher_bytes,
)
from finetune.vision.markers import FIRST_IMAGE_ID
from finetune.wrapped_model import trainable_model

SHOWN_CHARS = 1_200  # the most characters printed of each trained or untrained span of a sample
SHOWN_STRETCHES = 12
SHOWN_LINES = 5
SIMULATED_PACKS = 20_000
SIMULATED_PACK_TOKENS = 2**26  # limits the simulation when `seq_len` is huge
SIMULATED_SHARING_TOKENS = 2**21
DUMP_START = b'{"source": '


class Checked(NamedTuple):
    args: TrainArgs  # with the settings that depend on the data filled in
    hub_commit: str | None
    eval_fingerprint: str  # empty if there is no eval data
    earlier: Record | None  # the record of a run already in `run_dir` or `ckpt_store`


def check(config: str, dump: str = "", gpu_gib: float = 0, gpus: int | None = None, **overrides: str) -> None:
    """Read and tokenise the data as training would, and report on it.

    It fails if training would refuse the settings or the data, or if by its estimate no memory plan fits.

    Args:
        config: the YAML file. Any key can be overridden, as in `--seq_len 4096`.
        dump: a file to write every training sample to.
        gpu_gib: estimate memory for a bf16 GPU of this size, and not for this machine.
        gpus: how many ranks the run will have; by default, the fewest that `parallel` allows.

    Example:
        finetune check config.yaml --gpu_gib 24
    """
    require_gpu_size(gpu_gib)
    require(gpus is None or 0 < gpus <= MAX_RANKS, "--gpus", f"must be above 0 and at most {MAX_RANKS:,}")
    warn_of_unusable_gpu()
    args = TrainArgs.load(config, overrides)
    with console_logging():
        dry_run(args, gpus or fewest_ranks(args.parallel), shows=True, dump=dump, gpu_gib=gpu_gib)
    print("Ready to train.")


def dry_run(args: TrainArgs, ranks: int, shows: bool = False, dump: str = "", gpu_gib: float = 0) -> Checked:
    """Makes a run's start-up checks for `ranks` ranks, without creating the run. Call it on every rank."""
    require_sound_places(args)  # first, since reading the data writes a cache under these paths
    plan, refusal = resume.ResumePlan(), None
    try:
        require_trackers(args)
        optimizer_class(args.optim)
        with ExitStack() as stack:
            plan = resume.plan_run(args, open_run_dir(args, stack, is_dry=True))
    except UserError as error:
        refusal = error  # raised at the end, so that the data report is still shown
    args, commit, date = pinned_inputs(args, plan)

    with fail_on_all_ranks():
        degrees = fit_degrees(args.parallel, ranks)
        commit = revision_to_use(args, commit)
        is_diffusion = trains_diffusion(args.model_id_or_path, args.data, commit)
    if is_diffusion:
        from finetune.commands.check_diffusion import check_diffusion

        require(not (dump or gpu_gib), "--dump", "and `--gpu_gib` are for language models. Leave them out")
        total_steps, eval_fingerprint, for_resuming = check_diffusion(args, commit, degrees.data_ranks, shows)
    else:
        if dump:
            _refuse_to_overwrite(dump, args)
        with fail_on_all_ranks():
            try:
                inputs = open_inputs(args, commit, date, plan)
                teacher = teacher_bytes(args, inputs)
            except DataError as error:
                if not (shows and error.datasets):
                    raise
                found = error.datasets
                show_sections(titled("Data", found.summary(complete=True)), _lengths(found, args))
                raise UserError(why_unusable(found, args.data, complete=True)) from None
        commit, eval_fingerprint = inputs.model_source.commit, inputs.datasets.eval_fingerprint
        steps = plan_steps(args, inputs.datasets.train, degrees.data_ranks)
        total_steps, for_resuming = steps.total_steps, _for_resuming(args, inputs)
        if shows:
            show_sections(*_report(args, inputs, steps, degrees, gpu_gib, teacher))
            if dump:
                _write_dump(dump, inputs.datasets.train)
            require_memory(gpu_gib, args, inputs.model_source.args, degrees, teacher)

    if refusal:
        raise refusal
    check_start(args, plan, total_steps, bool(eval_fingerprint), ranks, *for_resuming)
    return Checked(args, commit, eval_fingerprint, plan.previous)


def _for_resuming(args: TrainArgs, inputs: Inputs) -> tuple[Callable[..., Any], ...]:
    """The functions by which `check_start` compares this run with an earlier one."""
    source, token_ids = inputs.model_source, inputs.trained_token_ids

    def fingerprints() -> dict[str, str]:
        """Includes the weights' fingerprints only if they are on disk, since `check` fetches none."""
        with suppress(ModelError):  # a folder without weights
            names = weight_file_names(source.folder, source.native)
            if all((source.folder / name).exists() for name in names):
                return fingerprints_of(source.open_weights(), inputs.datasets.fingerprint)
        return {TRAINING_DATA: inputs.datasets.fingerprint}

    def read_adapter(path: Path, shapes: dict[str, torch.Size]) -> None:
        read_adapter_file(path, shapes, source.args, args.lora.scaling, token_ids)

    return (
        fingerprints,
        partial(trainable_model, source.args, args.lora, torch.float32, token_ids),
        read_adapter,
    )


# --- The report.


def _report(
    args: TrainArgs, inputs: Inputs, steps: RunPlan, degrees: Degrees, gpu_gib: float, teacher: float
) -> Iterator[str]:
    datasets, shape = inputs.datasets, inputs.model_source.args
    yield titled("Data", datasets.summary(complete=True))
    yield titled("Rows that are not trained", datasets.problems(("bad", "dropped", "rejected"), True))
    yield titled("Notices", "\n".join(inputs.notices))
    yield _lengths(datasets, args)
    yield titled("Images", "\n".join(image_costs(args, inputs, gpu_gib)))
    yield titled("Run", _run(args, datasets.train, steps, degrees.data_ranks))
    if shape.is_fallback:
        from finetune.engine.fallback import LACKS

        yield titled(
            "Backend", f"transformers will run this model, without {LACKS}. Memory is not estimated."
        )
    else:
        packs = math.ceil(steps.packs_per_step / degrees.data_ranks)
        if not args.reinforcement.is_on:
            yield titled("Shared prefixes", _sharing(args, datasets.train, packs))
        yield titled("Memory", _memory(args, shape, degrees, gpu_gib, teacher))
    yield titled("Duplicates", _duplicates(datasets.train))
    show_first = _first_prompt if args.reinforcement.is_on else _first_sample
    yield show_first(datasets.train[0], inputs.tokenizer)


def _lengths(datasets: Datasets, args: TrainArgs) -> str:
    """A histogram of training sample lengths, before any sample is truncated, split or dropped."""
    sources = [report.source for report in datasets.reports if not report.spec.is_eval]
    room = args.reinforcement.max_tokens
    sizes = np.concatenate([whole_source("", False, [], each.cached, room).sizes for each in sources])
    if not len(sizes):
        return ""
    tops = sorted({max(args.seq_len >> halvings, 1) for halvings in range(6)})
    labels = [f"up to {top:,}" for top in tops] + [f"over {args.seq_len:,}"]
    counts = np.bincount(np.searchsorted(tops, sizes), minlength=len(labels))
    lines = [
        f"{label:>14} {count:>10,} {'#' * math.ceil(40 * count / counts.max())}".rstrip()
        for label, count in zip(labels, counts, strict=True)
    ]
    lines.append(f"shortest {sizes.min():,}, median {int(np.median(sizes)):,}, longest {sizes.max():,}")
    title = "Sample lengths in tokens"
    if args.preference.loss:
        title = "Pair lengths in tokens (the prompt once, and both answers)"
    elif args.reinforcement.is_on:
        title = "Lengths in tokens of each prompt with its longest answer"
    return titled(f"{title}, against seq_len {args.seq_len:,}", "\n".join(lines))


def _run(args: TrainArgs, sources: list[Source], plan: RunPlan, data_ranks: int) -> str:
    if args.reinforcement.is_on:
        prompts, samples = args.reinforcement.prompts, args.reinforcement.samples
        passes = args.epochs or plan.total_steps * prompts / sum(len(source.rows) for source in sources)
        step = f"{count_of(samples, 'answer')} to each of {count_of(prompts, 'prompt')}"
        return f"{count_of(plan.total_steps, 'step')} of {step}\n{passes:.2f} epochs"
    planned = plan.total_steps * plan.packs_per_step
    drawn = np.zeros(len(sources))  # how many samples were packed from each source
    fills = []  # the number of tokens in each pack
    simulated = min(planned, SIMULATED_PACKS, SIMULATED_PACK_TOKENS // args.seq_len)
    for pack in islice(train_packer(args, sources), simulated):
        fills.append(sum(int(sources[source].sizes[index]) for source, index in pack))
        drawn += np.bincount([source for source, _ in pack], minlength=len(sources))
    epochs = drawn / [len(source.sizes) for source in sources]
    estimated = planned > simulated and len(fills) == simulated
    if estimated:
        pace = np.array([(source.weight or len(source.rows)) / len(source.rows) for source in sources])
        epochs = pace * planned * np.mean(fills) / (pace @ [source.sizes.sum() for source in sources])

    lines = [
        f"{count_of(plan.total_steps, 'step')} of {count_of(plan.packs_per_step, 'pack')}",
        f"packing efficiency {np.mean(fills) / args.seq_len:.1%}: the share of a pack that holds tokens",
        *(f"{count:.2f} epochs of {source.name}" for source, count in zip(sources, epochs, strict=True)),
    ]
    if estimated:
        lines.append(f"(estimated from the first {simulated:,} packs)")
    if args.packs_per_step is None and data_ranks == 1:
        effect = "fewer steps" if args.epochs else "more epochs"
        lines.append(f"This is for one GPU (see `--gpus`). More GPUs make larger steps, and so {effect}.")
    lines += [f"Warning: {warning}" for warning in length_warnings(args, sources, plan)]
    return printable("\n".join(lines))


def _sharing(args: TrainArgs, sources: list[Source], packs_per_rank: int) -> str:
    sharing = replace(args, data=replace(args.data, share_prefixes=True))
    tokens = min(sum(int(source.sizes.sum()) for source in sources), SIMULATED_SHARING_TOKENS)
    # One epoch at most: a row packed with its own copy from the next epoch would count as a saving.
    all_steps = steps_of(Packer(sources, args.seq_len, args.seed, 1), sharing, packs_per_rank)
    steps = list(islice(all_steps, max(tokens // (packs_per_rank * args.seq_len), 1)))
    computed = sum(len(batch.x) for step in steps for batch in step.batches)
    saving = sum(step.tokens for step in steps) / computed
    line = f"{saving:.2f} times fewer tokens are computed, within one epoch"
    return line if args.data.share_prefixes else f"Off. With `data.share_prefixes: true`, {line}"


def _memory(args: TrainArgs, shape: ModelArgs, degrees: Degrees, gpu_gib: float, teacher: float) -> str:
    memory, available = memory_on(gpu_gib, args, shape, degrees, teacher)
    device = "CPU" if memory.device_type == "cpu" else "GPU"
    where = (
        f"a GPU of {gpu_gib:g} GiB"
        if gpu_gib
        else f"this machine's {device} (`--gpu_gib 24` asks about a GPU)"
    )
    where += f", beside a teacher of {teacher / GIB:.1f} GiB" if teacher else ""
    _, explanation = memory.choose(available)
    return f"On {where}, in {str(memory.dtype).removeprefix('torch.')}:\n{explanation}"


def _duplicates(sources: list[Source]) -> str:
    masks = {
        "duplicate an earlier one": repeats(np.concatenate([source.rows["content"] for source in sources])),
        "answer an earlier prompt differently": has_conflicting_answer(sources),
    }
    starts = np.cumsum([len(source.rows) for source in sources])[:-1]
    lines = []
    for what, mask in masks.items():
        lines.append(f"training rows that {what}: {mask.sum():,}")
        for source, own_mask in zip(sources, np.split(mask, starts), strict=True):
            rows = source.rows[own_mask]
            lines += [f"  {source.files[row['file']]}, line {row['line']}" for row in rows[:SHOWN_LINES]]
            if len(rows) > SHOWN_LINES:
                lines.append(f"  and {len(rows) - SHOWN_LINES:,} more in {source.name}")
    return printable("\n".join(lines))


def _first_sample(source: Source, tokenizer: Tokenizer) -> str:
    is_coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    before, after = ("\x1b[30;42m", "\x1b[0m") if is_coloured else ("[[", "]]")
    file, line = source.place(0)
    what = "pair" if source.is_grouped else "sample"
    lines = [f"The first {what} ({printable(file)}, line {line}), with {before}trained tokens{after} marked"]
    for side, samples in zip(SIDES, source.group(0).answers, strict=False):
        if source.is_grouped:
            lines.append(f"{side.title()}:")
        lines += [_marked(sample, tokenizer, before, after) for sample in samples]
    return "\n".join(lines)


def _first_prompt(source: Source, tokenizer: Tokenizer) -> str:
    row, (file, line) = source.prompt(0), source.place(0)
    lines = [f"The first prompt ({file}, line {line})", _shortened(_decoded(row.tokens, tokenizer))]
    if row.expected is not None:
        lines.append(f"Expected reply: {_shortened(row.expected)}")
    lines.append(f"Columns for the rewards: {', '.join(row.columns) or 'none'}")
    return printable("\n".join(lines))


def _decoded(tokens: list[int], tokenizer: Tokenizer) -> str:
    """The tokens' text, with a count in place of each run of an image's tokens."""
    runs = groupby(tokens, key=lambda token: token >= FIRST_IMAGE_ID)
    return "".join(
        f"({len(list(run))} image tokens)" if is_image else tokenizer.decode(list(run))
        for is_image, run in runs
    )


def _shortened(text: str) -> str:
    if len(text) <= SHOWN_CHARS:
        return text
    half = SHOWN_CHARS // 2
    return f"{text[:half]} (... {len(text) - 2 * half:,} more characters ...) {text[-half:]}"


def _marked(sample: Sample, tokenizer: Tokenizer, before: str, after: str) -> str:
    stretches = []
    for trained, run in groupby(zip(*sample, strict=True), key=lambda pair: pair[1]):
        text = _shortened(printable(_decoded([int(token) for token, _ in run], tokenizer)))
        stretches.append(before + text + after if trained else text)
    if len(stretches) > SHOWN_STRETCHES:
        stretches[SHOWN_STRETCHES - 2 : -2] = ["\n(... more turns ...)\n"]
    return "".join(stretches)


# --- `--dump`: every training sample in a file.


def _refuse_to_overwrite(dump: str, args: TrainArgs) -> None:
    """Lets `--dump` replace only an earlier dump or an empty file, and never write into the data."""
    path, flag = Path(dump).expanduser(), f"--dump {dump}"
    for key in ("data", "instruct_data") if args.no_eval else ("data", "instruct_data", "eval_instruct_data"):
        for spec in parse_sources(getattr(args.data, key), key, args.data.hub_commits):
            is_inside = path.resolve().is_relative_to(Path(spec.name).expanduser().resolve())
            is_link = path.exists() and any(file.exists() and path.samefile(file) for file in spec.files)
            require(
                not (is_inside or is_link),
                flag,
                f"would write into the input {spec.name}. Choose another path",
            )
    require(path.parent.is_dir() and not path.is_dir(), flag, "must name a file in a folder that exists")
    if path.is_file() and os.access(path, os.R_OK):
        with path.open("rb") as file:
            start = file.read(4096)
        is_dump = start.startswith(DUMP_START) and b', "tokens": [' in start
        require(is_dump or not start, flag, "would overwrite a file that is not a dump. Choose another path")


def _write_dump(dump: str, sources: list[Source]) -> None:
    try:
        with whole_text_file(Path(dump).expanduser(), may_replace=True) as output:
            for source in sources:
                output.writelines(json.dumps(record) + "\n" for record in _records_of(source))
    except OSError as error:
        raise UserError(f"Cannot write the dump {dump}: {error.strerror}.") from error
    print(f"Wrote every training sample to {dump}.")


def _records_of(source: Source) -> Iterator[dict[str, Any]]:
    for index in range(len(source.sizes)):
        file, line = source.place(index)
        if source.has_prompts:
            row = source.prompt(index)
            yield {"source": file, "line": line, "tokens": row.tokens, "expected": row.expected}
            continue
        for side, samples in zip(SIDES, source.group(index).answers, strict=False):
            place = {"source": file, "line": line} | ({"side": side} if source.is_grouped else {})
            for tokens, trained in samples:
                yield place | {"tokens": tokens.tolist(), "trained": trained.astype(int).tolist()}
