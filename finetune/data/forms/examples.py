"""From a row in any known form to an Example. Training, scoring and generation all read rows here."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from finetune.args import DataArgs
from finetune.data.forms.images import place_images, take_image_column
from finetune.data.forms.messages import LEFT_OFF, without_last_replies
from finetune.data.forms.preferences import common_turns, is_pair, read_sides
from finetune.data.forms.prompt_template import read_worded
from finetune.data.forms.rows import TEXT_OR_ANSWER
from finetune.data.forms.values import is_blank
from finetune.data.read.folders import TEXT_SUFFIXES
from finetune.data.read.json_rows import parse_row
from finetune.data.read.records import AmbiguousRow, Note, ReadOptions, suffix_of
from finetune.data.read.sources import read_file
from finetune.data.types import Conversation, Message, RowError, Tools
from finetune.field_names import fold, unused_note, with_dotted_names

NAMES_OF_VERSION_2 = {"chosen_messages", "rejected_messages"}  # `data.version: 1` ignores these fields
FIRST_ROWS = 1000  # how many rows `kind_of_rows` looks at
NO_REPLY = (
    "The row does not end with one expected reply, which a built-in reward compares answers with. "
    "Add it, or name its column in `data.columns.completion`."
)


@dataclass
class Example:
    """A prompt with no answer, with one, or with a chosen and a rejected one. Or else plain text."""

    messages: list[Message] = field(default_factory=list)  # the prompt
    tools: Tools = field(default_factory=list)
    answers: list[Conversation] = field(default_factory=list)  # each includes the prompt's messages
    fields: dict[str, Any] = field(default_factory=dict)  # the row, as its file holds it
    text: str = ""
    # `answers` without what `data.system` and the template add. Hashed, so editing those keeps the split.
    # A row with no answer has its prompt here.
    unworded: list[Conversation] = field(default_factory=list)

    @property
    def system(self) -> str:
        return self.messages[0]["content"] if self.messages and self.messages[0]["role"] == "system" else ""

    @property
    def images(self) -> list[Any]:
        messages = [message for each in self.answers for message in each.messages] or self.messages
        return [image for message in messages for image in message.get("images", ())]

    @property
    def prompt(self) -> Conversation | str:
        return Conversation(self.messages, self.tools) if self.messages else self.text


def read_example(row: Any, options: ReadOptions, notes: set[str]) -> Example:
    """Reads one row. If `options.needs_answer` is false, any kind of row is taken, without its answers."""
    if options.has_prompts:
        return _read_question(row, options, notes)
    fields = row if isinstance(row, dict) else {}
    row, images = take_image_column(flattened(row, options), options, notes)
    has_pair = options.has_pairs if options.needs_answer else _has_pair(row, options)
    if has_pair:
        sides = read_sides(row, options, notes)
    else:
        read = read_worded(row, options, notes)
        if isinstance(read, str) and images:  # the text may be a question about the image, or its caption
            raise AmbiguousRow(TEXT_OR_ANSWER, "it has images, which plain text cannot hold")
        if isinstance(read, str):
            return Example(fields=fields, text=read)
        sides = [read]

    conversations = [conversation for side in sides for conversation in side]
    if images or any("images" in message for each in conversations for message in each.messages):
        if not options.reads_images:
            raise RowError("The row has an image, and `data.version` is below 3, which reads none. Raise it.")
        for conversation in conversations:
            conversation.messages = place_images(conversation.messages, images)

    answers = [trained for trained, _ in sides]
    messages = answers[0].messages
    if len(answers) == 2:
        messages = messages[: common_turns(messages, answers[1].messages)] or messages
    example = Example(without_last_replies(messages), answers[0].tools, fields=fields)
    if options.needs_answer:
        example.answers = answers
        example.unworded = [unworded for _, unworded in sides]
        if options.version > 1 and isinstance(row, dict):
            _refuse_cut_off({name: cell for name, cell in row.items() if not is_blank(cell)}, notes)
    elif not example.messages:
        raise RowError("The conversation has only replies. Add a user message.")
    else:
        example.unworded = [Conversation(sides[0][1].messages[: len(example.messages)], example.tools)]
    return example


def _has_pair(row: Any, options: ReadOptions) -> bool:
    return not options.columns.get("completion") and is_pair(row, options.columns)


def _read_question(row: Any, options: ReadOptions, notes: set[str]) -> Example:
    """Reads a prompt, and its expected reply if the row could be trained on. A pair's is the chosen one."""
    has_pair = _has_pair(flattened(row, options), options)
    for_training = replace(options, has_prompts=False, needs_answer=True, has_pairs=has_pair)
    own_notes: set[str] = set()
    try:
        example = read_example(row, for_training, own_notes)
        has_one_reply = example.answers and len(example.answers[0].messages) == len(example.messages) + 1
        if not has_one_reply or LEFT_OFF in own_notes:
            raise AmbiguousRow(NO_REPLY)
    except RowError:
        if options.needs_answer:
            raise
        example = read_example(row, options.for_prompts(), notes)
        if not example.messages and "text" not in options.columns:
            fix = "Name it in `data.columns.prompt` to ask it, or in `data.columns.text` to continue it."
            raise AmbiguousRow(f"`text` may be a question, or plain text. {fix}") from None
        return example
    notes |= own_notes
    return replace(example, answers=example.answers[:1], unworded=example.unworded[:1])


def flattened(row: Any, options: ReadOptions) -> Any:
    """The row, with a top-level field for each nested value (`a.b`) that `data.columns` names."""
    if options.version == 1 and isinstance(row, dict):
        unknown = NAMES_OF_VERSION_2 - set(map(fold, options.columns.values()))
        row = {name: cell for name, cell in row.items() if fold(name) not in unknown}
    return with_dotted_names(row, options.known_columns)


def _refuse_cut_off(fields: dict[str, Any], notes: set[str]) -> None:
    """Refuses an answer that hit the token limit, as the `finish` field from `generate --out` records."""
    for name in fields:
        finish = name.removesuffix("answer") + "finish"
        is_trained = unused_note(name) not in notes or (name == "answer" and "messages" in fields)
        if name.endswith("answer") and fields.get(finish) == "length" and is_trained:
            raise RowError(
                f"The answer was cut off (`{finish}` is `length`), and would teach the model to stop there. "
                "Generate it again with a higher --max_tokens."
            )


def read_examples(path: Path, options: ReadOptions) -> Iterator[tuple[int, Example]]:
    """Each good row of a file, with its line."""
    for line, row in _parsed_rows(path, options):
        with suppress(RowError):
            yield line, read_example(row, options, set())


def kind_of_rows(path: Path, data: DataArgs) -> Literal["pairs", "text", "conversations"]:
    """The kind of data in a file, judged by its first rows. Bad rows are reported later, not here."""
    options = ReadOptions(columns=data.known_columns, encoding=data.encoding, sheet=data.sheet)
    rows = [row for _, row in islice(_parsed_rows(path, options), FIRST_ROWS) if isinstance(row, dict)]
    has_pairs = any(is_pair(flattened(row, options), options.columns) for row in rows)
    if has_pairs and "completion" not in data.columns:
        return "pairs"
    texts = 0
    for row in rows:
        with suppress(RowError):
            texts += not read_example(row, options, set()).answers
    is_document = not rows and suffix_of(path) in TEXT_SUFFIXES
    return "text" if is_document or texts > len(rows) / 2 else "conversations"


def _parsed_rows(path: Path, options: ReadOptions) -> Iterator[tuple[int, Any]]:
    for line, value, _ in read_file(path, options):
        if not isinstance(value, Note):
            with suppress(RowError):
                yield line, parse_row(value)
