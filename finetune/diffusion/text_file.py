"""A caption, a list or a JSON file that the user wrote, in any common encoding."""

from pathlib import Path

from finetune.data.read.encoding import ADVICE, encoding_note, find_encoding
from finetune.data.read.records import Note, Record
from finetune.errors import UserError

MAX_TEXT_BYTES = 256 * 2**20


def read_text(path: Path, given_encoding: str = "", notices: list[str] | None = None) -> str:
    """`notices` gets a line of the first file that is found to be in each code page."""
    try:
        if not path.is_file() or path.stat().st_size > MAX_TEXT_BYTES:
            raise UserError(f"{path} is missing, or not a text file of at most {MAX_TEXT_BYTES >> 20} MiB")
        with path.open("rb") as file:
            encoding = find_encoding(file, given_encoding)
            if not given_encoding and notices is not None:
                _note_once(path, encoding_note(file, encoding, ""), notices)
        text = path.read_text(encoding).removesuffix("\x1a")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    except UnicodeError as error:
        raise UserError(f"Cannot read {path}: {error}. {ADVICE}") from error
    if "\0" in text:
        raise UserError(f"{path} is not text. Save it as UTF-8")
    return text


def _note_once(path: Path, found: Record | None, notices: list[str]) -> None:
    if found and isinstance(found.value, Note) and not any(found.value.text in said for said in notices):
        notices.append(found.value.at(path, found.line))
