"""`finetune check`: what a run would train on, shown without weights or a GPU."""

import json
import os
import sys
from itertools import groupby, islice
from pathlib import Path

import numpy as np

from finetune.args import TrainArgs
from finetune.build.hub import trains_diffusion
from finetune.commands.forecast import describe_memory, describe_sharing
from finetune.commands.sections import show_sections, titled
from finetune.config import load_config
from finetune.data.dataset import DataError, Datasets, why_unusable
from finetune.data.findings import count_of, printable
from finetune.data.loader import plan_run
from finetune.data.order import Packer
from finetune.data.read.paths import parse_sources
from finetune.data.source import Source
from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.errors import UserError
from finetune.language.inputs import open_inputs
from finetune.ranks.layouts import fit_degrees
from finetune.ranks.unusable_gpu import warn_of_unusable_gpu
from finetune.run.folder import require_free_run_dir

FEW_STEPS = 10
SIMULATED_PACKS = 20_000
SHOWN_CHARS = 1_200  # of each trained or untrained stretch of the sample
SHOWN_STRETCHES = 12
DUMP_START = b'{"source": '


def check(config: str, dump: str = "", gpu_gib: float = 0, gpus: int | None = None, **overrides: str) -> None:
    """Reads and tokenises the data as training would, and reports on it. Fails if training would.

    Args:
        config: the YAML file. Any key can be overridden, as in `--seq_len 4096`.
        dump: a file to write every training sample to.
        gpu_gib: estimate memory for a bf16 GPU of this size, and not for this machine.
        gpus: how many ranks the run will have; by default, the fewest that `parallel` allows.
    """
    if gpu_gib < 0 or (gpus is not None and gpus < 1):
        raise UserError("`--gpu_gib` and `--gpus` must be above 0.")
    warn_of_unusable_gpu()
    args = load_config(config, overrides)
    parallel = args.parallel
    fewest = (parallel.dp_degree or 1) * (parallel.dp_shards or 1) * parallel.tp_degree * parallel.cp_degree
    degrees = fit_degrees(parallel, gpus or fewest)
    if trains_diffusion(args.model_id_or_path, args.data):
        from finetune.commands.check_diffusion import check_diffusion

        return check_diffusion(args, dump, gpu_gib, degrees.data_ranks)
    if dump:
        _refuse_to_overwrite(Path(dump).expanduser(), args)
    try:
        inputs = open_inputs(args)
    except DataError as error:
        if error.datasets is None:
            raise
        show_sections(_data(error.datasets), _lengths(error.datasets, args.seq_len))
        raise UserError(why_unusable(error.datasets, args.data, complete=True)) from None
    datasets = inputs.datasets
    show_sections(
        _data(datasets),
        titled("Rows that are not trained", datasets.problems(("bad", "dropped", "rejected"), True)),
        titled("Notices", "\n".join(inputs.notices)),
        _lengths(datasets, args.seq_len),
        _run(args, datasets.train, degrees.data_ranks),
        titled("Shared prefixes", describe_sharing(args, datasets.train, degrees.data_ranks)),
        titled("Memory", describe_memory(args, inputs.model_source.args, gpu_gib, degrees)),
        _duplicates(datasets),
        _sample(datasets.train[0], inputs.tokenizer),
    )
    if dump:
        _write_dump(Path(dump).expanduser(), datasets.train)
        print(f"Wrote every training sample to {dump}.")
    require_free_run_dir(args)
    print("Ready to train.")


def _data(datasets: Datasets) -> str:
    return titled("Data", datasets.summary(complete=True))


def _lengths(datasets: Datasets, seq_len: int) -> str:
    """Before anything is cut, split or dropped."""
    sources = [source for spec, source, _ in datasets.accounts if spec.setting != "eval_instruct_data"]
    sizes = np.concatenate([source.cached.samples["length"].astype(np.int64) - 1 for source in sources])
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
    return titled(f"Sample lengths in tokens, against seq_len {seq_len:,}", "\n".join(lines))


def _run(args: TrainArgs, sources: list[Source], gpus: int) -> str:
    plan = plan_run(args, sources, gpus)
    planned = plan.total_steps * plan.packs_per_step
    drawn, fills = np.zeros(len(sources)), []  # samples of each source; tokens of each pack
    for pack in islice(Packer(sources, args.seq_len, args.seed, args.epochs), min(planned, SIMULATED_PACKS)):
        fills.append(sum(int(sources[source].sizes[index]) for source, index in pack))
        drawn += np.bincount([source for source, _ in pack], minlength=len(sources))
    epochs = drawn / [len(source.sizes) for source in sources]
    estimated = planned > len(fills) == SIMULATED_PACKS
    if estimated:
        pace = np.array([(source.weight or len(source.rows)) / len(source.rows) for source in sources])
        epochs = pace * planned * np.mean(fills) / (pace @ [source.sizes.sum() for source in sources])

    lines = [
        f"{count_of(plan.total_steps, 'step')} of {count_of(plan.packs_per_step, 'pack')}",
        f"packing efficiency {np.mean(fills) / args.seq_len:.1%}: the share of a pack that holds tokens",
        *(f"{count:.2f} epochs of {source.name}" for source, count in zip(sources, epochs, strict=True)),
    ]
    if plan.total_steps < FEW_STEPS:
        lines.append("So few updates teach little. Raise `epochs` or `max_steps`, or lower `seq_len`.")
    if estimated:
        lines.append(f"(estimated from the first {SIMULATED_PACKS:,} packs)")
    if args.packs_per_step is None and gpus == 1:
        effect = "fewer steps" if args.epochs else "more epochs"
        lines.append(f"This is for one GPU (see `--gpus`). More GPUs make larger steps, and so {effect}.")
    return titled("Run", printable("\n".join(lines)))


def _duplicates(datasets: Datasets) -> str:
    contents = np.concatenate([source.rows["content"] for source in datasets.train])
    repeated = np.ones(len(contents), bool)
    repeated[np.unique(contents, return_index=True)[1]] = False
    by_source = np.split(repeated, np.cumsum([len(source.rows) for source in datasets.train])[:-1])
    lines = _count_rows("training rows that duplicate an earlier one", datasets.train, by_source)
    if datasets.eval:
        shared = [datasets.shared_rows(source) for source in datasets.eval]
        lines += _count_rows("rows in both train and eval", datasets.eval, shared)
    return titled("Duplicates", printable("\n".join(lines)))


def _count_rows(what: str, sources: list[Source], masks: list[np.ndarray]) -> list[str]:
    lines = [f"{what}: {sum(int(mask.sum()) for mask in masks):,}"]
    for source, mask in zip(sources, masks, strict=True):
        rows = source.rows[mask]
        lines += [f"  {source.files[row['file']]}, line {row['line']}" for row in rows[:5]]
        if len(rows) > 5:
            lines.append(f"  and {len(rows) - 5:,} more in {source.name}")
    return lines


def _sample(source: Source, tokenizer: Tokenizer) -> str:
    coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    before, after = ("\x1b[30;42m", "\x1b[0m") if coloured else ("[[", "]]")
    sample, stretches = source.sample(0), []
    for trained, run in groupby(zip(*sample, strict=True), key=lambda pair: pair[1]):
        text = printable(tokenizer.decode([int(token) for token, _ in run]))
        if len(text) > SHOWN_CHARS:
            half = SHOWN_CHARS // 2
            text = f"{text[:half]} (... {len(text) - 2 * half:,} more characters ...) {text[-half:]}"
        stretches.append(before + text + after if trained else text)
    if len(stretches) > SHOWN_STRETCHES:
        stretches[SHOWN_STRETCHES - 2 : -2] = ["\n(... more turns ...)\n"]
    file, line = source.place(0)
    title = f"The first sample ({printable(file)}, line {line}), with {before}trained tokens{after} marked"
    return f"{title}\n{''.join(stretches)}"


def _refuse_to_overwrite(path: Path, args: TrainArgs) -> None:
    """Only an earlier dump is replaced, which covers the settings, the template and the model too."""
    settings = ("data", "instruct_data") + (() if args.no_eval else ("eval_instruct_data",))
    for spec in (spec for key in settings for spec in parse_sources(getattr(args.data, key), key)):
        inside = path.resolve().is_relative_to(Path(spec.name).expanduser().resolve())
        if inside or (path.exists() and any(file.exists() and path.samefile(file) for file in spec.files)):
            raise UserError(f"`--dump {path}` would write into the input {spec.name}. Choose another path.")
    if path.is_dir() or not path.parent.is_dir():
        raise UserError(f"`--dump {path}` must name a file in a folder that exists.")
    if path.is_file() and os.access(path, os.R_OK):
        with path.open("rb") as file:
            start = file.read(4096)
        if start and not (start.startswith(DUMP_START) and b', "tokens": [' in start):
            raise UserError(
                f"`--dump {path}` would overwrite a file that is not a dump. Choose another path."
            )


def _write_dump(path: Path, sources: list[Source]) -> None:
    try:
        with path.open("w", encoding="utf-8") as output:
            for source in sources:
                for index in range(len(source.sizes)):
                    (file, line), (tokens, trained) = source.place(index), source.sample(index)
                    arrays = {"tokens": tokens.tolist(), "trained": trained.astype(int).tolist()}
                    print(json.dumps({"source": file, "line": line, **arrays}), file=output)
    except OSError as error:
        raise UserError(f"Cannot write the dump {path}: {error.strerror}.") from error
