"""Image and video files, as upright RGB frames."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from finetune.diffusion.families import Size
from finetune.diffusion.pipeline import require_extra
from finetune.errors import UserError
from finetune.vision.pictures import IMAGE_SUFFIXES, ImageError, as_seen, open_image

require_extra("av")
require_extra("PIL")
import av  # noqa: E402
from PIL import Image, ImageOps  # noqa: E402

KINDS = {
    "image": tuple(suffix for suffix in IMAGE_SUFFIXES if suffix != ".gif"),
    "video": (".mp4", ".mov", ".mkv", ".webm", ".avi", ".gif"),
}
# FFmpeg detects the format from the content, and would otherwise follow a disguised playlist to other files.
VIDEO_OPTIONS = {"format_whitelist": "mov,matroska,avi,gif"}
DECODING_ERRORS = (OSError, ValueError, SyntaxError, IndexError, av.FFmpegError)


def kind_of(path: Path) -> str:
    return next((kind for kind, suffixes in KINDS.items() if path.suffix.lower() in suffixes), "")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except ImageError:
        raise
    except DECODING_ERRORS as error:
        raise UserError(f"Cannot read {path} ({error}). Replace or remove it") from error


def _frames(path: Path, wanted: Sequence[int]) -> Iterator[Image.Image | None]:
    """Yields each `wanted` frame as RGB, and None for the others. All are decoded, so that damage shows."""
    if kind_of(path) == "image":
        yield open_image(path)
        return
    with path.open("rb") as file, av.open(file, "r", options=VIDEO_OPTIONS) as container:
        for index, frame in enumerate(container.decode(video=0)):
            if index in wanted:
                image = Image.fromarray(frame.to_ndarray(format="rgba"))
                yield as_seen(image.rotate(frame.rotation, expand=True))
            else:
                yield None


def measure(path: Path) -> Size:
    with _reading(path):
        first, *others = _frames(path, [0])
    assert first
    return Size(1 + len(others), first.height, first.width)


def _reshape(image: Image.Image, size: Size, mode: str) -> Image.Image:
    sides = size.width, size.height
    if mode == "center_crop":
        left = (image.width - size.width) // 2
        top = (image.height - size.height) // 2
        return image.crop((left, top, left + size.width, top + size.height))
    if mode == "resize_crop":
        return ImageOps.fit(image, sides, Image.Resampling.BILINEAR)
    return image.resize(sides, Image.Resampling.BICUBIC)


def read_pixels(path: Path, frames_in_file: int, size: Size, mode: str) -> Tensor:
    """(3, frames, height, width) from -1 to 1. The frames are spread evenly over the whole clip."""
    wanted = np.linspace(0, frames_in_file - 1, size.frames).round().astype(int).tolist()
    with _reading(path):
        frames = zip(range(wanted[-1] + 1), _frames(path, wanted), strict=False)
        reshaped = [np.asarray(_reshape(image, size, mode)) if image else None for _, image in frames]
        pixels = torch.from_numpy(np.array([reshaped[index] for index in wanted]))
    return pixels.permute(3, 0, 1, 2) / 127.5 - 1


def write_video(path: Path, frames: Sequence[Image.Image], fps: int) -> None:
    with path.open("xb") as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("h264", fps, options={"crf": "17"})
        stream.width, stream.height = frames[0].size
        for image in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
