"""From a row in any known form to an Example."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from finetune.args import DataArgs
from finetune.data.forms.preferences import is_pair, read_pair
from finetune.data.forms.prompt_template import read_worded
from finetune.data.read.json_rows import check_depth, parse_json
from finetune.data.read.records import Note, ReadOptions, suffix_of
from finetune.data.read.sources import open_input, read_rows
from finetune.data.types import Conversation, Message, RowError, Tools
from finetune.field_names import fold, unused_note, with_dotted_names

NAMES_OF_VERSION_2 = {"chosen_messages", "rejected_messages"}  # to `data.version: 1`, they are extra fields
FIRST_ROWS = 1000  # tell what kind of data a file holds


@dataclass
class Example:
    messages: list[Message] = field(default_factory=list)
    tools: Tools = field(default_factory=list)
    answers: list[Conversation] = field(default_factory=list)
    fields: dict[str, Any] = field(default_factory=dict)
    text: str = ""
    unworded: list[Conversation] = field(default_factory=list)

    @property
    def system(self) -> str:
        first = self.answers[0].messages[0]
        return first["content"] if first["role"] == "system" else ""


def parse_row(value: Any) -> Any:
    if isinstance(value, RowError):
        raise value
    if isinstance(value, str):
        return parse_json(value)
    check_depth([value])
    return value


def flattened(row: Any, options: ReadOptions) -> Any:
    if options.version == 1 and isinstance(row, dict):
        unknown = NAMES_OF_VERSION_2 - set(map(fold, options.columns.values()))
        row = {name: cell for name, cell in row.items() if fold(name) not in unknown}
    return with_dotted_names(row, options.known_columns)


def read_example(row: Any, options: ReadOptions, notes: set[str]) -> Example:
    fields = row if isinstance(row, dict) else {}
    row = flattened(row, options)
    if options.has_pairs:
        pair, hashed = read_pair(row, options.columns, notes, options.wording)
        return Example(answers=list(pair), fields=fields, unworded=list(hashed))
    read, unworded = read_worded(row, options.columns, options.setting, notes, options.wording)
    for name in fields if options.version > 1 else ():
        finish = name.removesuffix("answer") + "finish"
        if name.endswith("answer") and fields.get(finish) == "length" and unused_note(name) not in notes:
            raise RowError(
                f"The answer was cut off (`{finish}` is `length`), and would teach the model to stop there. "
                "Generate it again with a higher --max_tokens."
            )
    if isinstance(read, str) or isinstance(unworded, str):
        return Example(fields=fields, text=str(read))
    return Example(answers=[read], fields=fields, unworded=[unworded])


def _parsed_rows(path: Path, options: ReadOptions) -> Iterator[tuple[int, Any]]:
    with open_input(path) as file:
        for line, value, _ in read_rows(file, suffix_of(path), options):
            if not isinstance(value, Note):
                with suppress(RowError):
                    yield line, parse_row(value)


def read_examples(path: Path, options: ReadOptions) -> Iterator[tuple[int, Example]]:
    """Each good row of a file, with its line."""
    for line, row in _parsed_rows(path, options):
        with suppress(RowError):
            yield line, read_example(row, options, set())


def kind_of_rows(path: Path, data: DataArgs) -> Literal["pairs", "text", "conversations"]:
    """Judged by the file's first rows. Its faults are left for the reading of the whole file."""
    options = ReadOptions(columns=data.known_columns, encoding=data.encoding, sheet=data.sheet)
    rows = [row for _, row in islice(_parsed_rows(path, options), FIRST_ROWS) if isinstance(row, dict)]
    if "completion" not in data.columns and any(
        is_pair(flattened(row, options), options.columns) for row in rows
    ):
        return "pairs"
    texts = 0
    for row in rows:
        with suppress(RowError):
            texts += not read_example(row, options, set()).answers
    is_document = not rows and suffix_of(path) in (".txt", ".md")
    return "text" if is_document or texts > len(rows) / 2 else "conversations"
