"""What the readers share: their limits and options, the records that they give, and text from bytes."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple, TextIO

from finetune.args import DATA_VERSION, WESTERN_OR_UTF8, TrainArgs
from finetune.data.types import RowError
from finetune.field_names import Columns, Wording

BLOCK = 1 << 20  # how much of a file is read at a time
MAX_ROW_CHARS = 8_000_000
MAX_DEPTH = 64
DOCUMENT_CHARS = 1_000_000
IMAGE_CHARS = 10_000  # what an image adds to its record's size, for sharing out the work
TOO_LARGE = f"The row has more than {MAX_ROW_CHARS:,} characters. Split it."
TOO_DEEP = f"The row is nested more than {MAX_DEPTH} levels deep. Flatten it."

UTF8 = "utf-8-sig"  # with or without a byte-order mark
UNICODE = (UTF8, "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# The encodings that chardet may pick. Given all, it takes some Western files for rare ones: "½" becomes "œ".
CODE_PAGES = (
    *(f"cp{number}" for number in (866, 874, 932, 949, *range(1250, 1259))),
    *("mac-roman", "mac-cyrillic", "iso8859-2", "iso8859-5", "koi8-r", "euc-jp", "gb18030", "big5"),
)
SAMPLE_BYTES = 200_000  # the most that chardet looks at when it detects an encoding
PIECE_BYTES = 1024
MAX_CHANCE_UTF8 = 0.05  # a file is UTF-8 if at least this share of its non-ASCII byte runs is valid UTF-8
ADVICE = "Save the file as UTF-8, or name its encoding in `data.encoding`, as in cp1250."


@dataclass(frozen=True)
class ReadOptions:
    """All the settings that decide how a file becomes examples."""

    setting: str = "instruct_data"  # the `data` setting that lists the file
    columns: Columns = field(default_factory=dict)
    wording: Wording = Wording()
    encoding: str = ""
    sheet: str = ""
    has_pairs: bool = False  # whether `preference.loss` is set
    spellings: tuple[str, ...] = ()
    version: int = DATA_VERSION
    needs_answer: bool = True  # false if a prompt alone will do
    has_prompts: bool = False  # whether the model answers each prompt itself, for a reward or a teacher
    image_folder: str = field(default="", repr=False)  # not in the cache's key, which is this repr

    @classmethod
    def for_run(cls, args: TrainArgs, setting: str) -> "ReadOptions":
        data, reinforcement = args.data, args.reinforcement
        return cls(
            setting=setting,
            columns=dict(sorted(data.column_names.items())),
            wording=data.wording,
            encoding=data.code_page,
            sheet=data.sheet,
            has_pairs=bool(args.preference.loss),
            spellings=tuple(data.spellings),
            version=data.version,
            needs_answer=reinforcement.needs_expected or not reinforcement.is_on,
            has_prompts=reinforcement.is_on,
            image_folder=data.image_folder,
        )

    def for_prompts(self) -> "ReadOptions":
        """Options that read only a row's prompt, whatever its answer, label or mask holds."""
        columns = {"completion": "", "reasoning": ""} | self.columns | {"label": "", "mask": ""}
        return replace(self, columns=columns, needs_answer=False, has_prompts=False)

    @property
    def reads_images(self) -> bool:
        return self.version >= 3

    @cached_property
    def known_columns(self) -> Columns:
        return self.wording.known_columns(self.columns)


class FileError(RowError):
    """A fault after which rows cannot be told apart, so `on_error: skip` does not pass over it."""


class NoHeader(FileError):
    """A file that should be a table, and has no header."""


class AmbiguousRow(RowError):
    """A row whose fields do not say what to train, until `data.columns` names them."""


class Rejected(RowError):
    """A row marked as a bad answer, or a pair with no preference. It is left out, and is no error."""


class Note(NamedTuple):
    """Something about the file that the user should know."""

    text: str
    detail: str = ""  # quoted when the note is first shown

    def at(self, path: Path, line: int) -> str:
        quote = f' "{self.detail}"' if self.detail else ""
        return f"{path}, line {line} {self.text}{quote}"


class Record(NamedTuple):
    line: int  # counted from 1; in Parquet, the row's number
    value: str | dict[str, Any] | RowError | Note  # a str is JSON, which is left for a worker to parse
    size: int = 0  # roughly, in characters


def text_of(value: Any) -> str:
    """A row or a cell as JSON. Bytes, which are images, are only counted."""

    def spell(odd: Any) -> str:
        return f"{len(odd)} bytes" if isinstance(odd, bytes) else str(odd)

    return json.dumps(value, ensure_ascii=False, default=spell)


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def as_text_stream(file: IO[bytes], encoding: str) -> Iterator[TextIO]:
    file.seek(0)
    # A byte that cannot be decoded becomes a lone surrogate, for which only its own row is refused.
    stream = io.TextIOWrapper(file, encoding, errors="surrogateescape")
    try:
        yield stream
    finally:
        if not file.closed:
            stream.detach()  # the caller closes the file


def first_bytes(file: IO[bytes]) -> bytes:
    file.seek(0)
    start = file.read(32)
    file.seek(0)
    return start


def find_encoding(file: IO[bytes], given: str = "") -> str:
    """The file's encoding. Detected Unicode beats `given` (`data.encoding`), which is set for all files."""
    import chardet

    # The sample is the file's start, and the pieces that are not ASCII, however late they come.
    file.seek(0)
    sample = file.read(PIECE_BYTES)
    while len(sample) < SAMPLE_BYTES and (piece := file.read(PIECE_BYTES)):
        if not piece.isascii():
            sample += piece
    candidates = ["ascii", "utf-8", *UNICODE, *CODE_PAGES]
    found = chardet.detect(sample, compat_names=False, include_encodings=candidates)["encoding"]
    if found == "utf-8":
        return UTF8
    if found in UNICODE:
        return found
    if given == WESTERN_OR_UTF8:  # `data.version: 1` chooses only between Windows-1252 and UTF-8
        is_western = sample.decode("utf-8", "ignore").isascii() and not re.search(rb"[\x80-\xff]{4}", sample)
        return "cp1252" if is_western else UTF8
    if given:
        return given
    # chardet takes UTF-8 with a stray byte for a code page, which would garble every other accent.
    runs = re.findall(rb"[\x80-\xff]+", sample)
    utf8_runs = sum(run.decode("utf-8", "ignore").encode() == run for run in runs)
    if not found or utf8_runs >= MAX_CHANCE_UTF8 * len(runs):
        return UTF8
    # Real text has no C1 control characters: finding one means that the true encoding is not a candidate.
    garbled = _first_line_with(r"[\x80-\x9f]", file, found)
    if garbled:
        raise UnicodeError(f"as {found}, line {garbled[0]} has control characters: {garbled[1]!r}")
    return found


def encoding_note(file: IO[bytes], encoding: str, given: str) -> Record | None:
    """A note that quotes a non-ASCII line, so the user can check the encoding, or says `given` is unused."""
    if encoding != given and encoding in UNICODE:
        note = Note("starts a file in Unicode, which needs no `data.encoding`")
        return None if given in ("", WESTERN_OR_UTF8) else Record(1, note)
    accented = _first_line_with(r"[^\x00-\x7f]", file, encoding)
    return accented and Record(accented[0], Note(f"is read with `data.encoding: {encoding}`:", accented[1]))


def _first_line_with(pattern: str, file: IO[bytes], encoding: str) -> tuple[int, str] | None:
    """The number of the first line that matches `pattern`, and the text around the match."""
    with as_text_stream(file, encoding) as stream:
        number = 1
        while line := stream.readline(BLOCK):
            if found := re.search(pattern, line):
                return number, line[max(0, found.start() - 40) : found.end() + 60].strip()
            number += line.endswith("\n")
    return None


def read_documents(stream: TextIO) -> Iterator[Record]:
    """A text file is one document. To bound memory, a very long one is cut at a paragraph, line or word."""
    line = 1
    text = stream.read(DOCUMENT_CHARS + 1)
    while text:
        end = len(text)
        if end > DOCUMENT_CHARS:
            breaks = (text.rfind(gap, len(text) // 2) + len(gap) for gap in ("\n\n", "\n", " "))
            end = next((place for place in breaks if place > len(text) // 2), end)
            yield Record(
                line, Note(f"starts a part of a text that is cut every {DOCUMENT_CHARS:,} characters")
            )
        if text[:end].strip():
            yield Record(line, {"text": text[:end]}, end)
        line += text.count("\n", 0, end)
        rest = text[end:]
        text = rest + stream.read(DOCUMENT_CHARS + 1 - len(rest))
