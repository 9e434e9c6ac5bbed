"""The samples of a run: each file is read once before training, and given the size of a bucket."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from finetune.args import TrainArgs
from finetune.data.dataset import fold_of
from finetune.data.findings import count_of, printable
from finetune.diffusion.digests import digest_of, file_digest, shared_among_ranks
from finetune.diffusion.families import Family, Size
from finetune.diffusion.listing import Listed, list_media, read_entries
from finetune.diffusion.media import kind_of, measure
from finetune.errors import UserError
from finetune.ranks.distributed import together

CACHE = "diffusion/v1"  # raise the version with any change to what is stored
SHOWN_PROBLEMS = 100
# Without buckets a file keeps its shape, within this many frames and this area.
LARGEST_FOR_IMAGES, LARGEST_FOR_VIDEOS = Size(1, 1024, 1024), Size(49, 480, 720)


class Sample(NamedTuple):
    path: Path
    caption: str
    digest: str  # of the file
    frames_in_file: int
    size: Size
    reshape_mode: str


class Dataset(NamedTuple):
    train: list[Sample]
    eval: list[Sample]
    notices: list[str]

    def summary(self) -> str:
        lines = []
        for use, samples in (("Train", self.train), ("Eval", self.eval)):
            if sizes := Counter(sample.size for sample in samples).most_common():
                listed = ", ".join(f"{count:,} at {size}" for size, count in sizes[:12])
                lines.append(
                    f"{use}: {count_of(len(samples), 'sample')}; {listed}{', ...' * (len(sizes) > 12)}"
                )
        return "\n".join([*lines, "Sizes are frames x height x width"])


def _inspect(path: Path, cache: Path) -> tuple[str, Size] | str:
    """The file's digest and size, or what is wrong with it. The same bytes are decoded only once."""
    try:
        note = cache / "sizes" / (digest := file_digest(path)) / kind_of(path)
        with suppress(OSError, ValueError, TypeError):
            return digest, Size(*json.loads(note.read_bytes()))
        size = measure(path)
    except (UserError, OSError) as error:
        return str(error)
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(json.dumps(size))
    return digest, size


def choose_size(own: Size, buckets: list[Size], family: Family) -> Size:
    """The most frames that the clip can fill, then the nearest aspect ratio, then the largest."""
    if not buckets:
        limit = LARGEST_FOR_VIDEOS if family.is_video else LARGEST_FOR_IMAGES
        scale = min(math.sqrt(limit.height * limit.width / (own.height * own.width)), 1)
        buckets = [Size(min(own.frames, limit.frames), round(own.height * scale), round(own.width * scale))]
    frames = family.nearest_valid(own).frames

    def misfit(bucket: Size) -> tuple[float, ...]:
        spare = frames - family.nearest_valid(bucket).frames
        stretch = abs(math.log(bucket.width * own.height / (bucket.height * own.width or 1) or 1))
        return spare < 0, abs(spare), round(stretch, 9), -bucket.height * bucket.width

    return min(buckets, key=misfit)


def _fit(item: Listed, own: Size, family: Family, notices: list[str]) -> Size:
    buckets = item.entry.buckets(kind_of(item.path))
    bucket = choose_size(own, buckets, family)
    size = full = family.nearest_valid(bucket)
    if not family.is_video and own.frames > 1:
        notices.append("An image model takes only the first frame of a video")
    elif (frames := family.nearest_valid(own).frames) < full.frames:
        size = full._replace(frames=frames)
        notices.append(f"A clip too short for its bucket of {bucket} stays short")
    if full != bucket:
        what = f"The bucket {bucket} becomes {full}," if buckets else "A file's size is moved to"
        notices.append(f"{what} the nearest size that the model takes")
    return size


def load_dataset(args: TrainArgs, family: Family) -> Dataset:
    """Call it on every rank."""
    problems: list[str] = []
    notices: list[str] = []
    with together():
        entries = read_entries(args.data.dataset_config)
        listed = [item for entry in entries for item in list_media(entry, problems, notices)]
    cache = args.cache_folder / CACHE
    found = shared_among_ranks(lambda path: _inspect(path, cache), [item.path for item in listed])
    samples, files_by_notice = [], dict[str, list[Path]]()
    for item, facts in zip(listed, found, strict=True):
        if isinstance(facts, str):
            problems.append(facts)
            continue
        (digest, own), mode, remarks = facts, item.entry.reshape_mode, list[str]()
        size = _fit(item, own, family, remarks)
        for remark in remarks:
            files_by_notice.setdefault(remark, []).append(item.path)
        if mode == "center_crop" and (own.height < size.height or own.width < size.width):
            problems.append(f"{item.path} is {own}, too small for `center_crop` to {size}. Use `resize_crop`")
        samples.append(Sample(item.path, item.caption, digest, own.frames, size, mode))
    notices += [
        f"{text} ({count_of(len(at), 'file')}, such as {at[0]})" for text, at in files_by_notice.items()
    ]
    with together():
        if problems:
            more = [f"and {len(problems) - SHOWN_PROBLEMS:,} more"] * (len(problems) > SHOWN_PROBLEMS)
            raise UserError(
                printable("\n  ".join(["The data has faults:", *problems[:SHOWN_PROBLEMS], *more]))
            )
        train, held_out = _hold_out(samples, args)
    if held_out and args.no_eval:
        notices.append(
            f"`data.eval_fraction` holds out {count_of(len(held_out), 'sample')}, despite `no_eval`"
        )
    return Dataset(train, [] if args.no_eval else held_out, list(map(printable, notices)))


def _hold_out(samples: list[Sample], args: TrainArgs) -> tuple[list[Sample], list[Sample]]:
    """A file's side depends on its content alone: copies stay together, and new files move no old one."""
    if args.eval_fold:
        held = set(fold_of(np.array([sample.digest for sample in samples]), args))
        return [s for s in samples if s.digest not in held], [s for s in samples if s.digest in held]
    fraction = args.data.eval_fraction
    draws = [int(sample.digest[:12], 16) / 16**12 for sample in samples]
    limit = max(fraction, min(draws)) if fraction else -1  # at least one is held out
    if max(draws) <= limit:
        raise UserError("`data.eval_fraction` holds out every file. Lower it, or add files that differ")
    drawn = list(zip(samples, draws, strict=True))
    return [each for each, draw in drawn if draw > limit], [each for each, draw in drawn if draw <= limit]


def fingerprint(samples: Sequence[Sample]) -> str:
    """Of what is trained on, wherever its files lie."""
    return digest_of([sample[1:] for sample in samples])
