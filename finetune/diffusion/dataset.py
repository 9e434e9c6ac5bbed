"""The samples of a run: each file is read once before training, and given the size of a bucket."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from finetune.data.findings import count_of, printable
from finetune.diffusion.buckets import fit_size
from finetune.diffusion.digests import digest_of, shared_among_ranks
from finetune.diffusion.entries import read_entries
from finetune.diffusion.families import Family, Size
from finetune.diffusion.listing import list_media
from finetune.diffusion.media import kind_of, measure
from finetune.errors import UserError
from finetune.ranks.distributed import together
from finetune.run.manifest import checksum

CACHE = "diffusion/v1"  # raise the version with any change to what is stored
SHOWN_PROBLEMS = 100
SHOWN_SIZES = 12


class Sample(NamedTuple):
    path: Path
    caption: str
    digest: str  # of the file
    frames_in_file: int
    size: Size
    reshape_mode: str

    @property
    def pixels_key(self) -> tuple[str, int, Size, str]:
        """All that decides its pixels."""
        return self.digest, self.frames_in_file, self.size, self.reshape_mode


class Dataset(NamedTuple):
    train: list[Sample]
    eval: list[Sample]
    notices: list[str]

    @property
    def eval_fingerprint(self) -> str:
        """Empty if there is no eval data."""
        scored = sorted((sample.pixels_key, sample.caption) for sample in self.eval)
        return hashlib.sha256(repr(scored).encode()).hexdigest() if scored else ""

    def summary(self) -> str:
        lines = []
        for use, samples in (("Train", self.train), ("Eval", self.eval)):
            if samples:
                sizes = Counter(sample.size for sample in samples).most_common()
                listed = [f"{count:,} at {size}" for size, count in sizes[:SHOWN_SIZES]]
                if len(sizes) > SHOWN_SIZES:
                    listed.append("...")
                lines.append(f"{use}: {count_of(len(samples), 'sample')}; {', '.join(listed)}")
        return "\n".join([*lines, "Sizes are frames x height x width"])


def _inspect(path: Path, cache: Path) -> tuple[str, Size] | str:
    """The file's digest and size, or what is wrong with it. The same bytes are decoded only once."""
    try:
        digest = checksum(path)
        note = cache / "sizes" / digest / kind_of(path)
        with suppress(OSError, ValueError, TypeError):
            return digest, Size(*json.loads(note.read_bytes()))
        size = measure(path)
    except (UserError, OSError) as error:
        return str(error)
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(json.dumps(size))
    return digest, size


def read_samples(
    dataset_config: str, cache_folder: Path, family: Family, encoding: str = ""
) -> tuple[list[Sample], list[str]]:
    """And notices. Call it on every rank."""
    problems: list[str] = []
    notices: list[str] = []
    with together():
        entries = read_entries(dataset_config, encoding, notices)
        listed = [item for entry in entries for item in list_media(entry, problems, notices, encoding)]
    paths = [item.path for item in listed]
    found = shared_among_ranks(lambda path: _inspect(path, cache_folder / CACHE), paths)

    samples = []
    files_by_remark: dict[str, list[Path]] = {}
    for item, facts in zip(listed, found, strict=True):
        if isinstance(facts, str):
            problems.append(facts)
            continue
        digest, own = facts
        size, remarks = fit_size(own, item.entry.buckets(kind_of(item.path)), family)
        for remark in remarks:
            files_by_remark.setdefault(remark, []).append(item.path)
        mode = item.entry.reshape_mode
        if mode == "center_crop" and (own.height < size.height or own.width < size.width):
            problems.append(f"{item.path} is {own}, too small for `center_crop` to {size}. Use `resize_crop`")
        samples.append(Sample(item.path, item.caption, digest, own.frames, size, mode))
    for remark, files in files_by_remark.items():
        notices.append(f"{remark} ({count_of(len(files), 'file')}, such as {files[0]})")
    with together():
        if problems:
            raise UserError(_describe_problems(problems))
    return samples, notices


def _describe_problems(problems: list[str]) -> str:
    lines = ["The data has faults:", *problems[:SHOWN_PROBLEMS]]
    if len(problems) > SHOWN_PROBLEMS:
        lines.append(f"and {len(problems) - SHOWN_PROBLEMS:,} more")
    return printable("\n  ".join(lines))


def digests_to_hold_out(digests: Sequence[str], fraction: float) -> set[str]:
    """A file's side depends on its content alone: copies stay together, and new files move no old one."""
    if not fraction:
        return set()
    draws = {digest: int(digest[:12], 16) / 16**12 for digest in digests}
    limit = max(fraction, min(draws.values()))  # at least one is held out
    if max(draws.values()) <= limit:
        raise UserError("`data.eval_fraction` holds out every file. Lower it, or add files that differ")
    return {digest for digest, draw in draws.items() if draw <= limit}


def fingerprint(samples: Sequence[Sample]) -> str:
    """Of what is trained on, wherever its files lie."""
    return digest_of([(sample.caption, *sample.pixels_key) for sample in samples])
