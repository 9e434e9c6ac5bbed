"""`finetune check`: what a run would train on, shown without weights or a GPU."""

import json
import math
import os
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from finetune.args import MAX_RANKS, DataArgs, TrainArgs, require
from finetune.build.adapters import add_adapters, read_adapter_file
from finetune.build.base_model import revision_to_use, trains_diffusion
from finetune.console import console_logging, show_sections, titled
from finetune.data.accounts import TRAINING_DATA, DataError, Datasets, why_unusable
from finetune.data.batches import plan_run, steps_of
from finetune.data.dataset import PairSource
from finetune.data.findings import count_of, printable
from finetune.data.packing import Packer, length_warnings
from finetune.data.read.sources import SourceSpec, parse_sources
from finetune.data.source import Source, answers_otherwise, repeats
from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.data.types import Sample
from finetune.errors import UserError
from finetune.files import whole_text_file
from finetune.model.args import ModelArgs, ModelError
from finetune.model.families.known import new_network
from finetune.model.formats.reader import weight_file_names
from finetune.parts import DryRun
from finetune.ranks.hardware import warn_of_unusable_gpu
from finetune.ranks.mesh import Degrees, Parallel, fit_degrees
from finetune.tasks.inputs import Inputs, fingerprints_of, open_inputs
from finetune.tuning.machine import fewest_ranks, memory_on, require_memory

# --- What `finetune check` shows of the data: its lengths, its duplicates, and its first sample.

SHOWN_CHARS = 1_200  # of each trained or untrained stretch of the sample
SHOWN_STRETCHES = 12


def lengths_section(datasets: Datasets, seq_len: int) -> str:
    """Before anything is cut, split or dropped."""
    sources = [source for spec, source, _ in datasets.accounts if spec.setting != "eval_instruct_data"]
    sizes = np.concatenate([source.cached.samples["length"].astype(np.int64) - 1 for source in sources])
    what = "Sample lengths in tokens"
    if datasets.accounts[0].spec.has_pairs:
        sizes = np.concatenate([source.cached.rows["pair_size"] for source in sources])
        what = "Pair lengths in tokens (the prompt once, and both answers)"
    if not len(sizes):
        return ""
    tops = sorted({max(seq_len >> halvings, 1) for halvings in range(6)})
    labels = [f"up to {top:,}" for top in tops] + [f"over {seq_len:,}"]
    counts = np.bincount(np.searchsorted(tops, sizes), minlength=len(labels))
    lines = [
        f"{label:>14} {count:>10,} {'#' * int(np.ceil(40 * count / counts.max()))}".rstrip()
        for label, count in zip(labels, counts, strict=True)
    ]
    lines.append(f"shortest {sizes.min():,}, median {int(np.median(sizes)):,}, longest {sizes.max():,}")
    return titled(f"{what}, against seq_len {seq_len:,}", "\n".join(lines))


def duplicates_section(datasets: Datasets) -> str:
    contents = np.concatenate([source.rows["content"] for source in datasets.train])
    lines = _count_rows("training rows that duplicate an earlier one", datasets.train, repeats(contents))
    differs = answers_otherwise(datasets.train)
    lines += _count_rows("training rows that answer an earlier prompt otherwise", datasets.train, differs)
    return titled("Duplicates", printable("\n".join(lines)))


def _count_rows(what: str, sources: list[Source], chosen: np.ndarray) -> list[str]:
    lines = [f"{what}: {chosen.sum():,}"]
    masks = np.split(chosen, np.cumsum([len(source.rows) for source in sources])[:-1])
    for source, mask in zip(sources, masks, strict=True):
        rows = source.rows[mask]
        lines += [f"  {source.files[row['file']]}, line {row['line']}" for row in rows[:5]]
        if len(rows) > 5:
            lines.append(f"  and {len(rows) - 5:,} more in {source.name}")
    return lines


def sample_section(source: Source, tokenizer: Tokenizer) -> str:
    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    before, after = ("\x1b[30;42m", "\x1b[0m") if coloured else ("[[", "]]")
    what = "sample"
    lines = [_marked(source.sample(0), tokenizer, before, after)]
    if isinstance(source, PairSource):
        what = "pair"
        lines = []
        for side, samples in source.pair(0)._asdict().items():
            lines += [f"{side.title()}:", *(_marked(sample, tokenizer, before, after) for sample in samples)]
    file, line = source.place(0)
    title = f"The first {what} ({printable(file)}, line {line}), with {before}trained tokens{after} marked"
    return "\n".join([title, *lines])


def _marked(sample: Sample, tokenizer: Tokenizer, before: str, after: str) -> str:
    stretches = []
    for trained, run in groupby(zip(*sample, strict=True), key=lambda pair: pair[1]):
        text = printable(tokenizer.decode([int(token) for token, _ in run]))
        if len(text) > SHOWN_CHARS:
            half = SHOWN_CHARS // 2
            text = f"{text[:half]} (... {len(text) - 2 * half:,} more characters ...) {text[-half:]}"
        stretches.append(before + text + after if trained else text)
    if len(stretches) > SHOWN_STRETCHES:
        stretches[SHOWN_STRETCHES - 2 : -2] = ["\n(... more turns ...)\n"]
    return "".join(stretches)


# --- `finetune check --dump`: every training sample in a file, which never takes the place of an input.

DUMP_START = b'{"source": '


def refuse_to_overwrite(path: Path, data: DataArgs, no_eval: bool) -> None:
    """Only an earlier dump is replaced, which covers the settings, the template and the model too."""
    keys = ["data", "instruct_data"]
    if not no_eval:
        keys.append("eval_instruct_data")
    for key in keys:
        for spec in parse_sources(getattr(data, key), key, data.hub_commits):
            if _is_part_of(path, spec):
                raise UserError(
                    f"`--dump {path}` would write into the input {spec.name}. Choose another path."
                )
    if path.is_dir() or not path.parent.is_dir():
        raise UserError(f"`--dump {path}` must name a file in a folder that exists.")
    if path.is_file() and os.access(path, os.R_OK):
        with path.open("rb") as file:
            start = file.read(4096)
        if start and not (start.startswith(DUMP_START) and b', "tokens": [' in start):
            raise UserError(
                f"`--dump {path}` would overwrite a file that is not a dump. Choose another path."
            )


def _is_part_of(path: Path, spec: SourceSpec) -> bool:
    if path.resolve().is_relative_to(Path(spec.name).expanduser().resolve()):
        return True
    return path.exists() and any(file.exists() and path.samefile(file) for file in spec.files)


def write_dump(path: Path, sources: list[Source]) -> None:
    try:
        with whole_text_file(path, may_replace=True) as output:
            for source in sources:
                for index in range(len(source.sizes)):
                    file, line = source.place(index)
                    for record in _records_of(source, index):
                        print(json.dumps({"source": file, "line": line, **record}), file=output)
    except OSError as error:
        raise UserError(f"Cannot write the dump {path}: {error.strerror}.") from error


def _records_of(source: Source, index: int) -> list[dict[str, Any]]:
    if not isinstance(source, PairSource):
        return [_arrays_of(source.sample(index))]
    sides = source.pair(index)._asdict()
    return [{"side": side, **_arrays_of(sample)} for side, samples in sides.items() for sample in samples]


def _arrays_of(sample: Sample) -> dict[str, list[int]]:
    return {"tokens": sample.tokens.tolist(), "trained": sample.trained.astype(int).tolist()}


# --- What `finetune check` predicts about a run: its length, its memory, and the saving from shared prefixes.

SIMULATED_PACKS = 20_000
SIMULATED_PACK_TOKENS = 2**26  # so that huge packs are fewer
SIMULATED_TOKENS = 2**21


def describe_run(args: TrainArgs, sources: list[Source], gpus: int) -> str:
    plan = plan_run(args, sources, gpus)
    planned = plan.total_steps * plan.packs_per_step
    drawn = np.zeros(len(sources))  # samples of each source
    fills = []  # tokens of each pack
    simulated = min(planned, SIMULATED_PACKS, SIMULATED_PACK_TOKENS // args.seq_len)
    for pack in islice(Packer(sources, args.seq_len, args.seed, args.epochs), simulated):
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
    if args.packs_per_step is None and gpus == 1:
        effect = "fewer steps" if args.epochs else "more epochs"
        lines.append(f"This is for one GPU (see `--gpus`). More GPUs make larger steps, and so {effect}.")
    lines += [f"Warning: {warning}" for warning in length_warnings(args, sources, plan)]
    return printable("\n".join(lines))


def describe_memory(args: TrainArgs, model: ModelArgs, gpu_gib: float, degrees: Degrees) -> str:
    memory, available = memory_on(gpu_gib, args, model, degrees)
    if gpu_gib:
        where = f"On a GPU of {gpu_gib:g} GiB"
    else:
        device = "CPU" if memory.device_type == "cpu" else "GPU"
        where = f"On this machine's {device} (`--gpu_gib 24` asks about a card)"
    _, explanation = memory.choose(available)
    return f"{where}, in {str(memory.dtype).removeprefix('torch.')}:\n{explanation}"


def describe_sharing(args: TrainArgs, sources: list[Source], data_ranks: int) -> str:
    packs = math.ceil(plan_run(args, sources, data_ranks).packs_per_step / data_ranks)
    sharing = replace(args, data=replace(args.data, share_prefixes=True))
    tokens = sum(int(source.sizes.sum()) for source in sources)
    steps = max(min(SIMULATED_TOKENS, tokens) // (packs * args.seq_len), 1)
    # One epoch at most, or rows that meet themselves would pass for a saving.
    planned = list(islice(steps_of(Packer(sources, args.seq_len, args.seed, 1), sharing, packs), steps))
    computed = sum(len(batch.x) for step in planned for batch in step.batches)
    saving = sum(step.tokens for step in planned) / computed
    line = f"{saving:.2f} times fewer tokens are computed, within one epoch"
    return line if args.data.share_prefixes else f"Off. With `data.share_prefixes: true`, {line}"


# --- `finetune check`: what a run would train on, shown without weights or a GPU.

MAX_GPU_GIB = 10**6


def check(config: str, dump: str = "", gpu_gib: float = 0, gpus: int | None = None, **overrides: str) -> None:
    """Reads and tokenises the data as training would, and reports on it. Fails if training would.

    It also fails if, by its estimate, no memory plan fits.

    Args:
        config: the YAML file. Any key can be overridden, as in `--seq_len 4096`.
        dump: a file to write every training sample to.
        gpu_gib: estimate memory for a bf16 GPU of this size, and not for this machine.
        gpus: how many ranks the run will have; by default, the fewest that `parallel` allows.

    Example:
        finetune check config.yaml --gpu_gib 24
    """
    require(0 <= gpu_gib <= MAX_GPU_GIB, "--gpu_gib", f"must be above 0 and at most {MAX_GPU_GIB:,}")
    require(gpus is None or 0 < gpus <= MAX_RANKS, "--gpus", f"must be above 0 and at most {MAX_RANKS:,}")
    warn_of_unusable_gpu()
    args = TrainArgs.load(config, overrides)
    ranks = gpus or fewest_ranks(args.parallel)
    degrees = fit_degrees(args.parallel, ranks)
    with console_logging():
        rehearsal = DryRun(args, ranks)
        if trains_diffusion(args.model_id_or_path, args.data, revision_to_use(args, rehearsal.hub_commit)):
            from finetune.commands.check_diffusion import check_diffusion

            check_diffusion(rehearsal.args, dump, gpu_gib, degrees.data_ranks, rehearsal)
        else:
            _check_language(rehearsal, dump, gpu_gib, degrees)


def _check_language(rehearsal: DryRun, dump: str, gpu_gib: float, degrees: Degrees) -> None:
    args = rehearsal.args
    if dump:
        refuse_to_overwrite(Path(dump).expanduser(), args.data, args.no_eval)
    try:
        inputs = open_inputs(args, rehearsal.hub_commit, rehearsal.date, rehearsal.earlier)
    except DataError as error:
        if error.datasets is None:
            raise
        show_sections(
            titled("Data", error.datasets.summary(complete=True)),
            lengths_section(error.datasets, args.seq_len),
        )
        raise UserError(why_unusable(error.datasets, args.data, complete=True)) from None
    datasets = inputs.datasets
    show_sections(
        titled("Data", datasets.summary(complete=True)),
        titled("Rows that are not trained", datasets.problems(("bad", "dropped", "rejected"), True)),
        titled("Notices", "\n".join(inputs.notices)),
        lengths_section(datasets, args.seq_len),
        titled("Run", describe_run(args, datasets.train, degrees.data_ranks)),
        *_speed_sections(args, inputs, gpu_gib, degrees),
        duplicates_section(datasets),
        sample_section(datasets.train[0], inputs.tokenizer),
    )
    if dump:
        write_dump(Path(dump).expanduser(), datasets.train)
        print(f"Wrote every training sample to {dump}.")
    require_memory(gpu_gib, args, inputs.model_source.args, degrees)
    finish_language(rehearsal, inputs, degrees)


def finish_language(rehearsal: DryRun, inputs: Inputs, degrees: Degrees) -> None:
    args, datasets = rehearsal.args, inputs.datasets

    def read_adapter(path: Path, shapes: dict[str, torch.Size]) -> None:
        read_adapter_file(path, shapes, inputs.model_source.args, args.lora.scaling, inputs.trained_token_ids)

    rehearsal.finish(
        plan_run(args, datasets.train, degrees.data_ranks).total_steps,
        bool(datasets.eval),
        partial(_fingerprints, inputs),
        partial(_empty_model, args, inputs),
        read_adapter,
    )


def _fingerprints(inputs: Inputs) -> dict[str, str]:
    """With the weights' only if they are here: nothing is fetched."""
    source = inputs.model_source
    with suppress(ModelError):  # a folder without weights
        if all((source.folder / name).exists() for name in weight_file_names(source.folder, source.native)):
            return fingerprints_of(source.open_weights(), inputs.datasets.fingerprint)
    return {TRAINING_DATA: inputs.datasets.fingerprint}


def _empty_model(args: TrainArgs, inputs: Inputs) -> nn.Module:
    """On the meta device, for the shapes of what is trained."""
    shape = inputs.model_source.args
    if shape.is_fallback:
        from finetune.engine.fallback import prepare_to_train
        from finetune.model.fallback.network import Network

        network = Network(shape)
        prepare_to_train(network, args.lora, torch.float32, Parallel())
        return network
    with torch.device("meta"):
        model = new_network(shape)
        if args.lora.enable:
            add_adapters(model, args.lora, inputs.trained_token_ids)
    return model


def _speed_sections(args: TrainArgs, inputs: Inputs, gpu_gib: float, degrees: Degrees) -> list[str]:
    model = inputs.model_source.args
    if model.is_fallback:
        from finetune.engine.fallback import LACKS

        return [
            titled("Backend", f"transformers will run this model, without {LACKS}. Memory is not estimated.")
        ]
    return [
        titled("Shared prefixes", describe_sharing(args, inputs.datasets.train, degrees.data_ranks)),
        titled("Memory", describe_memory(args, model, gpu_gib, degrees)),
    ]
