"""Prompts from a file: lines of text, or rows in any form that training reads, with or without answers."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from finetune.args import DataArgs
from finetune.console import printable
from finetune.data.columns import IMAGE_PATH
from finetune.data.forms.examples import read_example
from finetune.data.forms.images import IMAGE_TAG
from finetune.data.forms.prompt_template import build_prompt
from finetune.data.forms.tools import normalise_tools
from finetune.data.image_files import ImageFinder, InlineImage, user_message
from finetune.data.read.folders import ROW_SUFFIXES, SOURCE_SUFFIXES, is_image
from finetune.data.read.json_rows import parse_json, parse_row
from finetune.data.read.records import ADVICE, NoHeader, Note, ReadOptions, find_encoding, suffix_of
from finetune.data.read.sources import HUB, hub_names, parse_sources, read_file
from finetune.data.tokenize.jinja import USE_CHATML
from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.data.types import Conversation, Message, RowError, as_user_error
from finetune.errors import UserError, require
from finetune.field_names import fold, with_dotted_names
from finetune.vision.pictures import IMAGE_MARK, Picture

logger = logging.getLogger(__name__)

SETTING = "eval_instruct_data"  # prompt files are read like this setting's, which allows chats or plain text


class Prompt(NamedTuple):
    line: int
    text: str  # the last message, which is shown beside the answer
    tokens: list[int]
    row: Any = None  # the raw row, if the prompt came from a file
    source: str = ""  # the prompt's file, set only if there are several
    pictures: Sequence[Picture] = ()  # those of all its messages. In `text`, each is an <image>
    context: Conversation | None = None  # the row's whole prompt, if that is more than one message


@dataclass
class PromptEncoder:
    """Tokenises prompts. `system` and `tools` are defaults for chats without any. `data` is the run's."""

    tokenizer: Tokenizer
    system: str
    tools: list[dict[str, Any]]
    raw: bool = False
    data: DataArgs = field(default_factory=DataArgs)
    image_folder: str = ""  # not the run's, where a new image's name could find a training image
    has_warned: bool = False

    def of_row(self, row: str | dict[str, Any] | list[Any], line: int = 1) -> Prompt:
        """Encodes a text, or a row in any form that training reads, with the run's prompt settings."""
        if isinstance(row, InlineImage):
            return self.of_text("", line, [row])
        if isinstance(row, str):
            return self.of_text(row, line)
        if row is None:
            raise UserError("The prompt is empty. Fill or remove it")
        try:
            finder = ImageFinder(None, self.image_folder)
            return self.encode(_question(row, _options(self.data), finder), line)
        except RowError as error:
            raise as_user_error(error) from None

    def of_text(self, text: str, line: int = 1, images: Sequence[Any] = ()) -> Prompt:
        if self.raw:
            require(not images, "--raw", "continues plain text, which holds no images. Remove it")
            return self.encode(text, line)
        if not self.tokenizer.can_chat:
            raise UserError(
                f"The model has no chat template. To continue the text, add --raw. To ask it, {USE_CHATML}."
            )
        return self.encode(Conversation([self.user_message(text, images)]), line)

    def user_message(self, text: str, images: Sequence[Any] = ()) -> Message:
        """`images` are paths or Pillow images."""
        return user_message(self._in_template(text) if text or not images else "", list(images))

    def _in_template(self, text: str) -> str:
        """Fills the prompt template with `text` (JSON, for several columns). If it cannot, returns `text`."""
        wording = self.data.wording
        if not wording.template:
            return text
        if len({fold(name) for name in wording.cells}) == 1:
            with suppress(RowError):  # raised if the text is empty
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
        text = messages[-1]["content"].replace(IMAGE_MARK, IMAGE_TAG)
        pictures = [picture for message in messages for picture in message.get("images", ())]
        context = row if len(row.messages) > 1 or row.tools else None
        return Prompt(line, text, tokens, pictures=pictures, context=context)

    def remind_of_images(self, prompts: list[Prompt]) -> None:
        if prompts and self.data.image_size and not self.tokenizer.vision.pictures:
            logger.warning(
                "The model was tuned on images, and no prompt has one. A file's name is only text, "
                "unless --image or a column `image` holds it. --data.columns.images names another column"
            )

    def remind_of_context(self) -> None:
        """Hints at --tools and --system, since a model stores neither tools nor per-row system prompts."""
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
        """The prompts in `name`, which is a file, a folder or a data set on the Hub."""
        files = [Path(name).expanduser()]
        if name.startswith(HUB) or files[0].is_dir():
            files = parse_sources([name], SETTING, data.hub_commits)[0].files
        elif not files[0].is_file():
            raise UserError(f"There is no file {files[0]}. Correct --prompts")
        return [
            prompt._replace(source=str(file) if len(files) > 1 and not is_image(file) else "")
            for file in files
            for prompt in self._of_file(file, _options(data))
        ]

    def _refuse_unread_images(self, prompt: Prompt, options: ReadOptions) -> None:
        """A model that can see must not answer blind because the column of images has an unknown name."""
        may_have_images = self.tokenizer.vision.can_see and options.columns.get("images") != ""
        if may_have_images and not prompt.pictures and isinstance(prompt.row, dict):
            for name, cell in prompt.row.items():
                if isinstance(cell, str) and cell not in prompt.text and IMAGE_PATH.fullmatch(cell):
                    raise RowError(f'`{name}` may hold images. Give --data.columns.images its name, or ""')

    def _of_file(self, path: Path, options: ReadOptions) -> list[Prompt]:
        prompts = []
        finder = ImageFinder(path, self.image_folder)
        notes: dict[str, str] = {}  # the reader's warnings: only the first of each kind is kept
        for line, row in _rows(path, options):
            try:
                if isinstance(row, Note):
                    notes.setdefault(row.text, row.at(path, line))
                elif isinstance(row, NoHeader):
                    name = (options.wording.cells or [options.columns.get("prompt") or "prompt"])[0]
                    flag = "--data.prompt_template" if options.wording.cells else "--data.columns.prompt NAME"
                    raise RowError(f"The file has no column `{name}`. Add it, or give {flag}", row.detail)
                elif isinstance(row, RowError):
                    raise row
                elif re.search("[\ud800-\udfff]", json.dumps(row, ensure_ascii=False, default=str)):
                    raise RowError(f"It has bytes that cannot be decoded. {ADVICE}")
                elif isinstance(row, str):
                    prompts.append(self.of_text(row, line))
                else:
                    prompts.append(self.encode(_question(row, options, finder), line)._replace(row=row))
                    self._refuse_unread_images(prompts[-1], options)
            except (RowError, UserError) as error:
                reason = as_user_error(error) if isinstance(error, RowError) else error
                raise UserError(f"{path}, line {line}: {reason}") from None
        for note in notes.values():
            logger.warning(printable(note))
        if not prompts:
            raise UserError(f"{path} holds no prompts")
        return prompts


def _options(data: DataArgs) -> ReadOptions:
    """Options for reading prompts: no `label` column, and no system prompt yet, as --system may set one."""
    columns = data.column_names | {"label": ""}
    wording = data.wording._replace(system="")
    return ReadOptions(SETTING, columns, wording, data.encoding, data.sheet, needs_answer=False)


def _rows(path: Path, options: ReadOptions) -> Iterator[tuple[int, Any]]:
    """Yields (line, row or Note or RowError). Text-file lines and texts for a template stay strings."""
    if is_image(path):  # `read_file` would add its folder's name as the answer
        yield 1, {"image": str(path.absolute())}
        return
    is_table = suffix_of(path) in ROW_SUFFIXES + SOURCE_SUFFIXES
    for line, value, _ in read_file(path, options):
        if not is_table and isinstance(value, dict) and list(value) == ["text"]:
            lines = enumerate(value["text"].split("\n"), line)
            yield from ((number, text) for number, text in lines if text.strip())
            continue
        try:
            row = parse_row(value)
        except RowError as error:
            row = error
        yield line, {"prompt": row} if isinstance(row, str) and not options.wording.template else row


def _question(row: Any, options: ReadOptions, finder: ImageFinder | None = None) -> Conversation | str:
    """The row's prompt. Its images are opened only if there is a `finder`."""
    if not isinstance(row, dict):
        row = {"messages" if isinstance(row, list) else "prompt": row}
    example = read_example(row, options, set())
    if finder:
        finder.open_all(example)
    return example.prompt


def questions_in(path: Path, data: DataArgs) -> Iterator[tuple[int, Conversation | str]]:
    """Each usable row's line, and the row without its last answer. `data.system` is not added."""
    options = _options(data)
    for line, row in _rows(path, options):
        if not isinstance(row, Note | RowError):
            with suppress(RowError):
                yield line, row if isinstance(row, str) else _question(row, options)


def _first_conversation(path: Path, data: DataArgs) -> Conversation | None:
    with suppress(OSError, UserError):
        for _, asked in questions_in(path, data):
            return asked if isinstance(asked, Conversation) else None
    return None


def read_tools(path: str) -> list[dict[str, Any]]:
    """Reads tool definitions from a JSON list, or from the first row of a data file."""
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
