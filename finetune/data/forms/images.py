"""Where a row's images stand. No file is opened here: data/image_files.py does that.

A user's message gets one IMAGE_MARK in its text for each entry of its `images`.
"""

import re
from typing import Any

from finetune.data.forms.values import as_list, filled, is_blank, is_message
from finetune.data.read.json_rows import parse_json
from finetune.data.read.records import ReadOptions
from finetune.data.types import Message, RowError
from finetune.field_names import FIELDS, fold, mapping_note, meaning_of
from finetune.vision.pictures import IMAGE_MARK

IMAGE_TAG = "<image>"
TAG_OR_MARK = re.compile(rf"\n?{IMAGE_TAG}\n?|{IMAGE_MARK}")  # the chat template adds its own line breaks
IMAGE_TYPES = ("image", "image_url", "input_image")  # the `type` of a content part
# The keys that lead from a part or a cell to its image, the preferred ones first.
BASE64_KEYS = ("bytes", "base64", "data")
SOURCE_KEYS = (*BASE64_KEYS, "image", "image_url", "inline_data", "source", "path", "url")
NOT_IMAGES = 'If the data has no images, set `data.columns: {images: ""}`.'


def source_in(value: Any) -> Any:
    """The path, URL or bytes that a part or a cell holds. None for a part that only marks a place."""
    if not isinstance(value, dict):
        return value
    fields = filled(value)
    key = next((key for key in SOURCE_KEYS if not is_blank(fields.get(key))), "")
    inner = fields.get(key)
    is_bare_base64 = key in BASE64_KEYS and type(inner) is str and not inner.startswith("data:")
    return f"data:;base64,{inner}" if is_bare_base64 else source_in(inner)


def take_image_column(row: Any, options: ReadOptions, notes: set[str]) -> tuple[Any, list[Any]]:
    """The row without its column of images, and those images."""
    columns = options.known_columns
    names = [name for name in row if meaning_of(name, columns) == "images"] if isinstance(row, dict) else []
    if not names:
        return row, []
    mapped = [name for name in names if fold(name) == fold(columns.get("images", ""))]
    if mapped:
        notes.add(mapping_note("images", columns["images"]))
    cells = [row[name] for name in mapped or names if not is_blank(row[name])]
    if len(cells) > 1:
        raise RowError("The row has two columns of images. Name one in `data.columns.images`.")
    cell = cells[0] if cells else []
    if isinstance(cell, str) and re.match(r"""\s*\[\s*["'{\]]""", cell):  # a table stores a list as JSON text
        cell = parse_json(cell, "The list of images is not JSON. Write it with json.dumps.")
    sources = list(map(source_in, as_list(cell)))
    if any(map(is_blank, sources)):
        raise RowError(f"An image has no path and no bytes. {NOT_IMAGES}")
    others = {name: value for name, value in row.items() if name not in (mapped or names)}
    if sources and _has_no_prompt(others, options):
        free = next((name for name in FIELDS["prompt"] if name not in map(fold, others)), "input")
        others[columns.get("prompt") or free] = IMAGE_TAG * len(sources)
    return others, sources


def _has_no_prompt(row: dict[str, Any], options: ReadOptions) -> bool:
    """Whether the row asks nothing in words, so that its images are the whole prompt."""
    for name, cell in row.items():
        meaning = meaning_of(name, options.known_columns)
        asks = meaning in ("prompt", "input", "messages", "text") or fold(name) == "contents"
        is_conversation = (
            meaning in ("completion", "chosen") and isinstance(cell, list) and any(map(is_message, cell[1:]))
        )
        if (asks or is_conversation) and not is_blank(cell):
            return False
    return not options.wording.template


def place_images(messages: list[Message], sources: list[Any]) -> list[Message]:
    """Fills the empty image parts and `<image>` tags with `sources` in turn. With neither, they go first."""
    users = [message for message in messages if message["role"] == "user"]
    for message in users:
        if message["content"].count(IMAGE_MARK) != len(message.get("images", ())):
            raise RowError("A message beside images has the character U+FDD0, which marks one. Remove it.")
    places = sum(message.get("images", []).count(None) for message in users)
    if sources:
        places += sum(message["content"].count(IMAGE_TAG) for message in users)
    go_first = not places and users and not any("images" in message for message in users)
    if places != len(sources) and not go_first:
        cause = "The row needs one image for each `<image>` or empty image part in its user's messages."
        raise RowError(cause, f"{len(sources)} for {places}")
    if not sources:
        return messages

    waiting = iter(sources)
    placed = []
    for message in messages:
        if message["role"] == "user":
            text = message["content"]
            if go_first and message is users[0]:
                text = IMAGE_TAG * len(sources) + text
            own = iter(message.get("images", ()))
            found = [next(own) if mark == IMAGE_MARK else None for mark in TAG_OR_MARK.findall(text)]
            if images := [next(waiting) if source is None else source for source in found]:
                message = message | {"content": TAG_OR_MARK.sub(IMAGE_MARK, text), "images": images}
        placed.append(message)
    return placed
