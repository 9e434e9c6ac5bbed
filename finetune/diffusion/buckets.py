"""The size at which a file is trained."""

import math

from finetune.diffusion.families import Family, Size

# Without buckets a file keeps its shape, within this many frames and this area.
LARGEST_FOR_IMAGES = Size(1, 1024, 1024)
LARGEST_FOR_VIDEOS = Size(49, 480, 720)


def choose_size(own: Size, buckets: list[Size], family: Family) -> Size:
    """The most frames that the clip can fill, then the nearest aspect ratio, then the largest."""
    if not buckets:
        limit = LARGEST_FOR_VIDEOS if family.is_video else LARGEST_FOR_IMAGES
        scale = min(math.sqrt(limit.height * limit.width / (own.height * own.width)), 1)
        return Size(min(own.frames, limit.frames), round(own.height * scale), round(own.width * scale))
    frames = family.nearest_valid(own).frames

    def misfit(bucket: Size) -> tuple[float, ...]:
        spare = frames - family.nearest_valid(bucket).frames
        stretch = abs(math.log(bucket.width * own.height / (bucket.height * own.width)))
        return spare < 0, abs(spare), round(stretch, 9), -bucket.height * bucket.width

    return min(buckets, key=misfit)


def fit_size(own: Size, buckets: list[Size], family: Family) -> tuple[Size, list[str]]:
    """A size that the model takes, and remarks on where it differs from what was asked for."""
    bucket = choose_size(own, buckets, family)
    valid_bucket = family.nearest_valid(bucket)
    frames = family.nearest_valid(own).frames
    size = valid_bucket
    remarks = []
    if not family.is_video and own.frames > 1:
        remarks.append("An image model takes only the first frame of a video")
    elif frames < valid_bucket.frames:
        size = valid_bucket._replace(frames=frames)
        remarks.append(f"A clip too short for its bucket of {bucket} stays short")
    if valid_bucket != bucket:
        what = f"The bucket {bucket} becomes {valid_bucket}," if buckets else "A file's size is moved to"
        remarks.append(f"{what} the nearest size that the model takes")
    return size, remarks
