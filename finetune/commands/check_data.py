"""What `finetune check` shows of the data: its lengths, its duplicates, and its first sample."""

import os
import sys
from itertools import groupby

import numpy as np

from finetune.commands.sections import titled
from finetune.data.accounts import Datasets
from finetune.data.findings import printable
from finetune.data.pair_source import PairSource
from finetune.data.prompts import answers_otherwise, repeats
from finetune.data.source import Source
from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.data.types import Sample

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
