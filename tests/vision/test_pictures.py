"""Image files open as a person sees them, or are refused."""

import base64
import io
import os
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from finetune.vision.pictures import ORIENTATION, ImageError, read_picture, thumbnail
from tests.vision.models import file_bytes, noise

UPRIGHT = Image.new("RGB", (48, 32), "white")
UPRIGHT.paste("red", (0, 0, 16, 16))
UPRIGHT.paste("black", (32, 16, 48, 32))
PNG = file_bytes(UPRIGHT)


def sideways(kind, **options):
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    return file_bytes(UPRIGHT.rotate(90, expand=True), kind, exif=exif.tobytes(), **options)


def clear():
    pixels = np.array(UPRIGHT.convert("RGBA"))
    pixels[pixels.min(-1) == 255] = 0  # clear and black, which `convert` would show as black
    return Image.fromarray(pixels)


def heic():
    pillow_heif.register_heif_opener()
    return sideways("HEIF", quality=-1, chroma=444)


TWINS = {
    "phone": lambda: sideways("JPEG", quality=100, subsampling=0),
    "phone, opened by the user": lambda: Image.open(io.BytesIO(sideways("JPEG", quality=100, subsampling=0))),
    "sideways TIFF": lambda: sideways("TIFF"),
    "HEIC": heic,
    "clear": lambda: file_bytes(clear()),
    "clear, in memory": clear,
    "clear palette": lambda: file_bytes(clear(), "GIF"),
    "CMYK": lambda: file_bytes(UPRIGHT.convert("CMYK"), "JPEG", quality=100),
    "data URL": lambda: "data:image/png;base64," + base64.b64encode(PNG).decode(),
    "Parquet's": lambda: {"bytes": PNG, "path": "gone.png"},
}


@pytest.mark.parametrize("name", TWINS)
def test_an_image_equals_its_upright_twin_on_white(name):
    picture = read_picture(TWINS[name]())
    assert (picture.width, picture.height) == UPRIGHT.size
    assert np.abs(np.array(picture.open(), int) - np.array(UPRIGHT)).max() <= 3


def test_16_bits_are_scaled():
    picture = read_picture(file_bytes(Image.fromarray(np.array([[0, 0x8000, 0xFFFF]], np.uint16))))
    assert np.array(picture.open())[0, :, 0].tolist() == [0, 128, 255]


def test_an_image_is_known_by_its_bytes(tmp_path):
    (tmp_path / "a b.png").write_bytes(PNG)
    picture = read_picture("a b.png", tmp_path)
    assert picture == read_picture(PNG) == read_picture((tmp_path / "a b.png").as_uri())
    (tmp_path / "a b.png").write_bytes(file_bytes(noise(48, 32)))
    assert read_picture("a b.png", tmp_path) != picture
    with pytest.raises(ImageError, match="has changed"):
        picture.open()


def claiming(width, height):
    """A PNG file whose header gives this size, which its pixels do not have."""
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.parametrize(
    "value, cause",
    [
        ("missing.png", "no such image"),
        ("a\0b", "no such image"),
        ("pipe", "no such image"),
        ("https://example.invalid/a.png", "not fetched"),
        ("data:image/png;base64,A", "base64 is damaged"),
        (7, "must be a file's path"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n", "not a JPEG"),
        (PNG[:-40], "cannot be decoded"),
        (file_bytes(noise(64, 64), "JPEG")[:-500], "cannot be decoded"),
        (claiming(12_000, 12_000), "over the limit of 128,000,000 pixels"),
        (claiming(10**6, 10**6), "over the limit of 128,000,000 pixels"),
        (file_bytes(UPRIGHT, "TIFF", save_all=True, append_images=[UPRIGHT]), "several frames or pages"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(value, cause, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ImageError, match=cause):
        read_picture(value, tmp_path)


def test_a_thumbnail_is_small_and_has_no_metadata():
    url = thumbnail(read_picture(sideways("JPEG", comment="At home")), 24)
    content = base64.b64decode(url.partition(",")[2])
    assert Image.open(io.BytesIO(content)).size == (24, 16)
    assert b"Exif" not in content and b"At home" not in content
