"""A caption, a list or a JSON file that the user wrote, in any common encoding."""

from pathlib import Path

from finetune.data.read.encoding import find_encoding
from finetune.errors import UserError

MAX_TEXT_BYTES = 256 * 2**20


def read_text(path: Path) -> str:
    try:
        if not path.is_file() or path.stat().st_size > MAX_TEXT_BYTES:
            raise UserError(f"{path} is missing, or not a text file of at most {MAX_TEXT_BYTES >> 20} MiB")
        with path.open("rb") as file:
            encoding = find_encoding(file)
        text = path.read_text(encoding).removesuffix("\x1a")
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot read {path}: {error}. It must be text, best in UTF-8") from error
    if "\0" in text:
        raise UserError(f"{path} is not text. Save it as UTF-8")
    return text
