"""Prompts from a file: lines of text, or rows in any form that training reads, with or without answers."""

import json
import logging
import re
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from finetune.args import DataArgs
from finetune.data.findings import printable
from finetune.data.forms.preferences import is_pair, prompt_of
from finetune.data.forms.prompt_template import build_prompt, read_worded
from finetune.data.forms.providers import from_bare_items, with_our_fields
from finetune.data.forms.tools import normalise_tools
from finetune.data.forms.values import is_blank
from finetune.data.read.folders import ROW_SUFFIXES, SOURCE_SUFFIXES
from finetune.data.read.json_rows import parse_json
from finetune.data.read.records import ADVICE, NoHeader, Note, find_encoding, suffix_of
from finetune.data.read.sources import HUB, hub_names, parse_sources, read_records
from finetune.data.tokenize.jinja import USE_CHATML
from finetune.data.tokenize.template import TemplateTokenizer
from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.data.types import Conversation, RowError, as_user_error
from finetune.errors import UserError
from finetune.field_names import Wording, fold, meaning_of, with_dotted_names

logger = logging.getLogger(__name__)

SETTING = "eval_instruct_data"  # reads conversations and plain text alike
STAND_IN = "?"  # the data readers want a row to end with an answer


class Prompt(NamedTuple):
    line: int
    text: str  # the last message, for the output
    tokens: list[int]
    row: Any = None  # as a file held it
    source: str = ""  # the file, if it is one of several


@dataclass
class PromptEncoder:
    """`system` and `tools` go to the conversations that have none of their own. `data` is the run's."""

    tokenizer: Tokenizer
    system: str
    tools: list[dict[str, Any]]
    raw: bool = False
    data: DataArgs = field(default_factory=DataArgs)
    has_warned: bool = False

    def of_row(self, row: str | dict[str, Any] | list[Any], line: int = 1) -> Prompt:
        """A text, or a row in any form that training reads, asked as the run asked its own."""
        if isinstance(row, str):
            return self.of_text(row, line)
        if row is None:
            raise UserError("The prompt is empty. Fill or remove it")
        try:
            return self.encode(_ask(row, self.data.column_names, self.data.wording), line)
        except RowError as error:
            raise as_user_error(error) from None

    def of_text(self, text: str, line: int = 1) -> Prompt:
        if self.raw:
            return self.encode(text, line)
        if isinstance(self.tokenizer, TemplateTokenizer) and not self.tokenizer.template.source:
            raise UserError(
                f"The model has no chat template. To continue the text, add --raw. To ask it, {USE_CHATML}."
            )
        return self.encode(Conversation([{"role": "user", "content": self.user_message(text)}]), line)

    def user_message(self, text: str) -> str:
        """The text fills a template of one column. For several, it is their JSON, or else the whole."""
        wording = self.data.wording
        if not wording.template:
            return text
        if len({fold(name) for name in wording.cells}) == 1:
            with suppress(RowError):  # it is empty
                return build_prompt({wording.cells[0]: text}, wording).trained
        with suppress(RowError):
            row = parse_json(text)
            if isinstance(row, dict):
                return build_prompt(with_dotted_names(row, wording.known_columns({})), wording).trained
        if not self.has_warned:
            example = json.dumps(dict.fromkeys(wording.cells, "..."), ensure_ascii=False)
            problem = f"The text is sent as it is. The model was trained on {wording.template!r}"
            logger.warning(printable(f"{problem}: write it so, or give the cells as {example}"))
            self.has_warned = True
        return text

    def encode(self, row: Conversation | str, line: int = 1) -> Prompt:
        if isinstance(row, str):
            if self.system or self.tools:
                raise UserError("Plain text is continued as it is, so --system and --tools cannot apply")
            try:
                return Prompt(line, row, self.tokenizer.encode_text(row, set()).tokens[:-1].tolist())
            except RowError as error:
                raise as_user_error(error) from None
        if self.raw:
            raise UserError('--raw continues plain text. Write the row as {"text": ...}')
        messages = row.messages
        system = self.system or self.data.system
        if system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        tokens = self.tokenizer.encode_prompt(messages, row.tools or self.tools)
        return Prompt(line, messages[-1]["content"], tokens)

    def remind_of_context(self) -> None:
        """Tools do not travel with a model, nor do system prompts that differ from row to row."""
        if hub_names(self.data.instruct_data):
            return  # a hint is not worth a download
        with suppress(UserError):  # the run's data may be gone
            for spec in parse_sources(self.data.instruct_data, "instruct_data")[:1]:
                row = _first_conversation(spec.files[0], self.data)
                if row and row.tools and not self.tools:
                    logger.info("The first training row has tools. --tools takes them from its file")
                if row and row.messages[0]["role"] == "system" and not (self.system or self.data.system):
                    logger.info("The first training row has a system prompt. --system gives one")

    def of_source(self, name: str, data: DataArgs) -> list[Prompt]:
        """A file, a folder or a data set on the Hub."""
        files = [Path(name).expanduser()]
        if name.startswith(HUB) or files[0].is_dir():
            files = parse_sources([name], SETTING, data.hub_commits)[0].files
        prompts = []
        for file in files:
            of_file = self.of_file(file, data.column_names, data.encoding, data.sheet)
            prompts += [each._replace(source=str(file)) for each in of_file] if len(files) > 1 else of_file
        return prompts

    def of_file(
        self, path: Path, columns: dict[str, str], encoding: str = "", sheet: str = ""
    ) -> list[Prompt]:
        prompts = []
        notes: dict[str, str] = {}  # the first of each kind
        wording = self.data.wording
        for line, value in _rows(path, wording.known_columns(columns), encoding, sheet):
            try:
                if isinstance(value, Note):
                    notes.setdefault(value.text, value.at(path, line))
                elif isinstance(value, NoHeader):
                    raise UserError(f"{_lacks_columns(columns, wording)} ({value.detail})")
                elif re.search("[\ud800-\udfff]", value if isinstance(value, str) else _cells_of(value)):
                    raise UserError(f"It has bytes that cannot be decoded. {ADVICE}")
                elif isinstance(value, _Line):
                    prompts.append(self.of_text(value, line))
                else:
                    row = _parsed(value)
                    if isinstance(row, str) and wording.template:
                        prompts.append(self.of_text(row, line))
                    else:
                        prompts.append(self.encode(_ask(row, columns, wording), line)._replace(row=row))
            except (RowError, UserError) as error:
                reason = as_user_error(error) if isinstance(error, RowError) else error
                raise UserError(f"{path}, line {line}: {reason}") from None
        for note in notes.values():
            logger.warning(printable(note))
        if not prompts:
            raise UserError(f"{path} holds no prompts")
        return prompts


class _Line(str):
    """Of a text file. Any other string from the reader is JSON."""


def _lacks_columns(columns: dict[str, str], wording: Wording) -> str:
    if wording.template:
        return f"The file has no column `{wording.cells[0]}`. Add it, or give another --data.prompt_template"
    name = columns.get("prompt") or "prompt"
    return f"The file has no column `{name}`. Name its prompts' column with --data.columns.prompt NAME"


def _cells_of(value: Any) -> str:
    return "".join(map(str, value.values())) if isinstance(value, dict) else ""


def _rows(path: Path, columns: dict[str, str], encoding: str, sheet: str) -> Generator[tuple[int, Any]]:
    is_table = suffix_of(path) in ROW_SUFFIXES + SOURCE_SUFFIXES
    if not path.is_file():
        raise UserError(f"There is no file {path}. Correct --prompts")
    with path.open("rb") as file:
        for line, value, _ in read_records(file, suffix_of(path), columns, SETTING, encoding, sheet):
            if not is_table and isinstance(value, dict) and list(value) == ["text"]:
                lines = enumerate(value["text"].split("\n"), line)
                yield from ((number, _Line(text)) for number, text in lines if text.strip())
            else:
                yield line, value


def _parsed(value: Any) -> Any:
    if isinstance(value, RowError):
        raise value
    return parse_json(value) if isinstance(value, str) else value


def _ask(row: Any, columns: dict[str, str], wording: Wording) -> Conversation | str:
    """A row without its last answer, if it has one."""
    if isinstance(row, list):
        row = {"messages": row}
    elif not isinstance(row, dict):
        row = {"prompt": row}
    row = with_dotted_names(row, wording.known_columns(columns))
    asked: Conversation | str
    unrated = columns | {"label": ""}
    if is_pair(row, columns) and not columns.get("completion"):
        asked = prompt_of(row, unrated, Wording(template=wording.template))
    else:
        row = _with_answer(row, columns, wording)
        asked, _ = read_worded(row, unrated, SETTING, set(), Wording(template=wording.template))
    while isinstance(asked, Conversation) and asked.messages[-1]["role"] == "assistant":
        asked.messages.pop()
        if not asked.messages:
            raise RowError("The conversation has only replies. Add a user message.")
    return asked


def _with_answer(row: dict[str, Any], columns: dict[str, str], wording: Wording) -> dict[str, Any]:
    cells = {fold(name) for name in wording.cells}
    answers = {fold(name) for name in wording.answers} - cells
    row = {name: value for name, value in row.items() if fold(name) not in answers}
    row = with_our_fields(row, columns, set())
    known = wording.known_columns(columns)
    names = {meaning_of(name, known): name for name in row if not is_blank(row[name])}
    answer_is_named = fold(names.get("completion", "?")) == fold(columns.get("completion", ""))
    if "messages" in names and not answer_is_named:
        row = row | {names["messages"]: _with_stand_in(row[names["messages"]])}
    elif "completion" not in names and {meaning_of(name, known) for name in row} & {"prompt", "input"}:
        row = row | {columns.get("completion") or "completion": STAND_IN}
    return row


def _with_stand_in(listed: Any) -> Any:
    if isinstance(listed, str) and listed.startswith("["):
        listed = parse_json(listed)
    if not isinstance(listed, list):
        return listed
    if len(listed) % 2 and all(isinstance(item, str) for item in listed):
        with suppress(RowError):  # they may name their speakers
            return [*from_bare_items(listed), {"role": "assistant", "content": STAND_IN}]
        return [*listed, STAND_IN]
    return [*from_bare_items(listed), {"role": "assistant", "content": STAND_IN}]


def questions_in(path: Path, data: DataArgs) -> Generator[tuple[int, Conversation | str]]:
    """Each usable row's line, and the row without its last answer. `data.system` is not added."""
    columns = data.column_names
    with closing(_rows(path, data.wording.known_columns(columns), data.encoding, data.sheet)) as rows:
        for line, value in rows:
            with suppress(RowError):
                if isinstance(value, _Line):
                    yield line, str(value)
                elif not isinstance(value, Note):
                    yield line, _ask(_parsed(value), columns, data.wording)


def _first_conversation(path: Path, data: DataArgs) -> Conversation | None:
    with suppress(OSError, UserError), closing(questions_in(path, data)) as questions:
        for _, asked in questions:
            return asked if isinstance(asked, Conversation) else None
    return None


def read_tools(path: str) -> list[dict[str, Any]]:
    """From a JSON list, or from the first row of a data file."""
    if not path:
        return []
    file = Path(path).expanduser()
    row = _first_conversation(file, DataArgs())
    if row and row.tools:
        return row.tools
    try:
        with file.open("rb") as opened:
            encoding = find_encoding(opened)
        return normalise_tools(file.read_text(encoding))
    except (OSError, ValueError, RowError) as error:
        raise UserError(f"--tools must name a JSON list of tools, or data that has tools: {error}") from None
