"""Opens the images that rows name. A data file may name only those in its own folder or `data.image_folder`.

So a downloaded data set cannot bring a user's other pictures into a model or a report.
"""

import os
import re
import unicodedata
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from finetune.data.forms.examples import Example
from finetune.data.forms.images import NOT_IMAGES, place_images
from finetune.data.types import Message, RowError, as_user_error
from finetune.files import write_atomically
from finetune.vision.pictures import ImageError, Picture, digest_of, read_picture, source_of

OUTSIDE = "The image lies outside the data file's folder. To allow its folder, set `data.image_folder`."


class InlineImage(str):
    """An image that was given in memory. The string is its path, once `Rows.in_file` has written it."""

    content: bytes


@dataclass
class ImageFinder:
    """Opens the images of one data `file`. Without a file, any path is allowed, from the current folder."""

    file: Path | None = None
    image_folder: str = ""
    store: Path | None = None  # a folder for images that come as bytes, so that they need not stay in memory
    paths: dict[str, str] = field(default_factory=dict)  # with a `store`: each path tried -> `state_of` it

    @property
    def folders(self) -> list[Path]:
        own = self.file.parent if self.file else Path()
        return [Path(self.image_folder).expanduser(), own] if self.image_folder else [own]

    def open_all(self, example: Example) -> None:
        """Replaces the images in the example's messages with Pictures."""
        copies = [message for each in example.answers + example.unworded for message in each.messages]
        lists = [message["images"] for message in example.messages + copies if "images" in message]
        sources = {id(source): source for images in lists for source in images}  # the copies share them
        opened = {key: self.open(source) for key, source in sources.items()}
        for images in lists:
            images[:] = [opened.get(id(source), source) for source in images]

    def open(self, value: Any) -> Picture:
        if isinstance(value, Picture):
            return value
        try:
            source = source_of(getattr(value, "content", value), self.folders[0])
            if isinstance(source, str):
                source = self._allowed([str(source_of(value, folder)) for folder in self.folders])
            picture = read_picture(source)
        except ImageError as error:
            is_no_path = self.file and isinstance(value, str) and not Path(value[-100:]).suffix
            raise RowError(
                f"{error.cause} {NOT_IMAGES}" if is_no_path else error.cause, error.detail
            ) from None
        if self.store and isinstance(source, bytes):
            path = self.store.absolute() / picture.digest
            if state_of(str(path)) != picture.digest:
                path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(path, source, is_shared=True)
            self.paths[str(path)] = picture.digest
            return replace(picture, source=str(path))
        return picture

    def _allowed(self, paths: list[str]) -> str:
        """The one of the paths that exists, or else the last. A link counts as the file that it leads to."""
        if re.search("[\0\ud800-\udc7f\udd00-\udfff]", paths[0]):
            raise ImageError("The image's path has a character that no path can hold. Correct it.")
        tried = list(dict.fromkeys(spelling for path in paths for spelling in _spellings(path)))
        if self.store:
            self.paths.update({path: state_of(path) for path in tried})
        found = [path for path in tried if os.path.exists(path)] or paths[-1:]
        # The Hub's cache, like some users' folders, links each file to one place.
        homes = [*self.folders, Path(os.path.realpath(self.file)).parent] if self.file else []
        real = Path(os.path.realpath(found[0]))
        if homes and not any(real.is_relative_to(os.path.realpath(home)) for home in homes):
            raise ImageError(OUTSIDE, found[0][-300:])
        if len(found) > 1 and len(set(map(state_of, found))) > 1:
            raise ImageError("The path fits two different images. Write it in full.", " and ".join(found))
        return found[0]


def _spellings(path: str) -> list[str]:
    """The path, then its spellings on other systems: Windows has backslashes, and macOS splits accents."""
    slashed = path.replace("\\", "/")
    return [path, unicodedata.normalize("NFD", slashed), unicodedata.normalize("NFC", slashed)]


def state_of(path: str) -> str:
    """The digest of the file's bytes, or "" if it cannot be read. It is recomputed only after a change."""
    try:
        status = os.stat(path)
        return _digest(path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    except (OSError, ImageError):
        return ""


@lru_cache(maxsize=2**20)
def _digest(path: str, *stamps: int) -> str:
    return digest_of(path)


def user_message(text: str, images: list[Any]) -> Message:
    """A user's message with these paths or Pillow images, where the text has `<image>`, or else first."""
    message = {"role": "user", "content": text}
    try:
        return place_images([message], list(map(ImageFinder().open, images)))[0] if images else message
    except RowError as error:
        raise as_user_error(error) from None
