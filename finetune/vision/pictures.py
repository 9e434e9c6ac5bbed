"""Image files: known by their bytes, and opened as a person sees them."""

import base64
import hashlib
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import numpy as np

from finetune.errors import UserError, import_extra

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE_MARK = "\ufdd0"  # stands for an image in a message's text. Unicode reserves it for programs' own use
IMAGE_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".png",
    ".webp",
    ".avif",
    ".bmp",
    ".tif",
    ".tiff",
    ".gif",
    ".heic",
    ".heif",
)
FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "BMP", "TIFF", "GIF"]  # some of Pillow's others start programs
HEIC_BRANDS = (b"ftyphei", b"ftyphev", b"ftypmif", b"ftypmsf")  # bytes 4 to 10 of the file
MAX_PIXELS = 128_000_000
MAX_BYTES = 256 * 2**20
ORIENTATION, SIDEWAYS = 274, (5, 6, 7, 8)  # the EXIF tag, and its values that swap width and height
TOO_MANY_PIXELS = f"The image is over the limit of {MAX_PIXELS:,} pixels. Scale it down."

_sizes: dict[str, tuple[int, int]] = {}  # by digest, so that an image in many rows is decoded once


class ImageError(UserError):
    """An image that cannot be used. `cause` ends with the fix, and `detail` says which image."""

    def __init__(self, cause: str, detail: str = "") -> None:
        super().__init__(f"{cause} ({detail})" if detail else cause)
        self.cause = cause
        self.detail = detail


@dataclass(frozen=True)
class Picture:
    digest: str  # the SHA-256 of the file's bytes
    width: int = field(compare=False)  # both sides are those of the upright image
    height: int = field(compare=False)
    source: str | bytes = field(compare=False, repr=False)  # an absolute path, or the file's bytes

    def __str__(self) -> str:
        return self.digest

    def open(self) -> "Image":
        content = _content_of(self.source)
        name = _name_of(self.source)
        if hashlib.sha256(content).hexdigest() != self.digest:
            raise ImageError("The image has changed since the data was read. Start again.", name)
        with _opened(content, name) as stored:
            return as_seen(stored)


def read_picture(value: Any, folder: Path = Path()) -> Picture:
    """Takes a path from `folder`, a `data:` or `file:` URL, bytes, `{bytes, path}` or a Pillow image."""
    if isinstance(value, Picture):
        return value
    source = source_of(value, folder)
    content = _content_of(source)
    digest = hashlib.sha256(content).hexdigest()
    if digest not in _sizes:
        with _opened(content, _name_of(source)) as stored:
            _sizes[digest] = _checked_size(stored)
    return Picture(digest, *_sizes[digest], source)


def open_image(path: Path) -> "Image":
    with _opened(_content_of(str(path)), str(path)) as stored:
        return as_seen(stored)


def digest_of(path: str | Path) -> str:
    return hashlib.sha256(_content_of(str(path))).hexdigest()


def as_bytes(image: "Image") -> bytes:
    """A Pillow image as a PNG file, upright and on white."""
    file = io.BytesIO()
    with _decoding("a Pillow image"):
        _require_few_pixels(image)
        as_seen(image).save(file, "PNG", compress_level=1, exif=b"", icc_profile=None)
    return file.getvalue()


def thumbnail(picture: Picture, side: int = 160) -> str:
    """A small copy as a `data:` URL. It has none of the file's metadata, such as where it was taken."""
    image, file = picture.open(), io.BytesIO()
    image.thumbnail((side, side))
    image.info.clear()
    image.save(file, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


def as_seen(image: "Image") -> "Image":
    """The image upright and in RGB, with white behind what is transparent."""
    from PIL import Image, ImageCms, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode in ("I", "F"):
        raise ValueError("its 32-bit pixels have no fixed range")
    if image.mode.startswith("I;16"):  # `convert` would clip 16-bit pixels to 255, not scale them
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode == "CMYK" and image.info.get("icc_profile"):  # the profile says how its inks look
        inks = ImageCms.ImageCmsProfile(io.BytesIO(image.info["icc_profile"]))
        image = ImageCms.buildTransform(inks, ImageCms.createProfile("sRGB"), "CMYK", "RGB").apply(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def source_of(value: Any, folder: Path) -> str | bytes:
    """An absolute path, which is not yet opened, or a file's bytes."""
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    if isinstance(value, bytes):
        return value
    if hasattr(value, "getexif"):
        return as_bytes(value)
    if not isinstance(value, str | Path):
        raise ImageError("An image must be a file's path, its bytes or a Pillow image.", f"{value!r:.60}")
    text = str(value).strip()
    if text.startswith("data:"):
        try:
            return base64.b64decode(text.partition(";base64,")[2])
        except ValueError:
            raise ImageError("The image's base64 is damaged. Replace or remove it.", text[:40]) from None
    if text.startswith("file://"):
        text = unquote(text.removeprefix("file://"))
    elif re.match(r"[a-zA-Z][\w+.-]+://", text):
        raise ImageError("An image's web address is not fetched. Download it, and give its path.", text[:200])
    path = Path(text).expanduser() if text.startswith("~/") else Path(text)
    return str((folder / path).absolute())


def _name_of(source: str | bytes) -> str:
    return source[-300:] if isinstance(source, str) else f"{len(source):,} bytes in the row"


def _content_of(source: str | bytes) -> bytes:
    name = _name_of(source)
    try:
        if isinstance(source, str) and not Path(source).is_file():
            raise ImageError("There is no such image file. Correct its path.", name)
        if (Path(source).stat().st_size if isinstance(source, str) else len(source)) > MAX_BYTES:
            raise ImageError(f"The image is over the limit of {MAX_BYTES >> 20} MiB. Scale it down.", name)
        return Path(source).read_bytes() if isinstance(source, str) else source
    except OSError as error:
        raise ImageError(f"The image file cannot be read: {error.strerror}.", name) from None


@contextmanager
def _opened(content: bytes, name: str) -> Iterator["Image"]:
    """The image with only its header read. Errors in the body, which decodes it, name the image."""
    pillow = import_extra("PIL.Image", "vision", "An image")
    formats = FORMATS
    if content[4:11] in HEIC_BRANDS:
        import_extra("pillow_heif", "vision", "A HEIC image").register_heif_opener()
        formats = [*FORMATS, "HEIF"]
    with _decoding(name), pillow.open(io.BytesIO(content), formats=formats) as stored:
        _require_few_pixels(stored)
        yield stored


@contextmanager
def _decoding(name: str) -> Iterator[None]:
    from PIL import Image

    try:
        with warnings.catch_warnings(action="ignore"):  # of damaged metadata, and of sizes within our limit
            yield
    except Image.DecompressionBombError:
        raise ImageError(TOO_MANY_PIXELS, name) from None
    except ImageError as error:
        raise ImageError(error.cause, name) from None
    except Image.UnidentifiedImageError:
        known = "JPEG, PNG, WebP, AVIF, HEIC, BMP, TIFF or GIF"
        raise ImageError(f"The file is not a {known} image. Replace or remove it.", name) from None
    except Exception as error:  # each of Pillow's decoders has its own errors
        raise ImageError("The image cannot be decoded. Replace or remove it.", f"{name}: {error}") from None


def _require_few_pixels(image: "Image") -> None:
    if image.width * image.height > MAX_PIXELS:
        raise ImageError(TOO_MANY_PIXELS)


def _checked_size(stored: "Image") -> tuple[int, int]:
    """The upright width and height. The image is decoded, so that damage shows."""
    if stored.format in ("JPEG", "MPO"):
        width, height = stored.size
        stored.draft(None, (1, 1))  # decodes at an eighth of the size, which is quicker
        as_seen(stored)
        return (height, width) if stored.getexif().get(ORIENTATION) in SIDEWAYS else (width, height)
    if stored.format != "HEIF" and getattr(stored, "is_animated", False):
        raise ImageError("The image has several frames or pages. Save each as a file of its own.")
    return as_seen(stored).size
