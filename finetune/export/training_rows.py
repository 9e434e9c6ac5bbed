"""What an export takes from the run's own rows: a system prompt, tools, questions and the kind of answer."""

import json
import logging
from collections.abc import Iterator
from contextlib import chdir, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from finetune.data.image_files import ImageFinder
from finetune.data.read.sources import parse_sources
from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.data.types import Conversation, Tools
from finetune.errors import UserError
from finetune.evaluate.held_out import RunData
from finetune.export.programs import Question
from finetune.export.tokenizer import filled, parts_around_text
from finetune.field_names import Wording
from finetune.inference.prompts import questions_in
from finetune.inference.saved import SavedModel
from finetune.tasks.trained_replies import TrainedReplies

logger = logging.getLogger(__name__)

ROWS_READ = 2000  # only this many rows of each training file are examined
MAX_TOOLS = 64


def _training_files(saved: SavedModel) -> list[Path]:
    data = saved.settings.data
    for folder in [*saved.origin.folders, Path.cwd()]:
        with suppress(UserError), chdir(folder):
            specs = parse_sources(data.instruct_data, "instruct_data", data.hub_commits)
            return [file.absolute() for spec in specs for file in spec.files]
    raise UserError("Cannot find the run's `data.instruct_data`")


def trained_context(saved: SavedModel) -> tuple[Wording, Tools]:
    """The run's prompt settings, and the first MAX_TOOLS distinct tools in its training rows.

    A `data.version: 1` run did not store a system prompt that all rows share, so it is recovered here.
    """
    data = saved.settings.data
    systems = set()
    tools: dict[str, Any] = {}  # keyed by their JSON text, to drop duplicates
    try:
        for file in _training_files(saved):
            for _, row in islice(questions_in(file, data), ROWS_READ):
                if isinstance(row, Conversation):
                    systems.add(row.messages[0]["content"] if row.messages[0]["role"] == "system" else "")
                    tools |= {json.dumps(tool): tool for tool in row.tools}
    except UserError as error:
        logger.warning(f"{error}, so the export knows nothing of its rows' tools.")
    is_shared = len(systems) == 1 and saved.origin.settings.get("data.version", 1) == 1
    wording = data.wording._replace(system=systems.pop()) if is_shared and not data.system else data.wording
    return wording, list(tools.values())[:MAX_TOOLS]


def questions_for(saved: SavedModel, tokenizer: Tokenizer, count: int, wording: Wording) -> list[Question]:
    """Questions for `--verify`: held-out prompts, or else two made up. Applies the prompt settings."""
    questions = []
    with suppress(UserError):
        questions = list(islice(_held_out(saved, tokenizer), count))
    if not questions:
        logger.info("Found no held-out rows, so --verify asks two questions of its own.")
        questions = _made_up(tokenizer.can_chat)
    for question in (each for each in questions if isinstance(each, Conversation)):
        for message in question.messages:
            if message["role"] == "user":
                message["content"] = filled(message["content"], parts_around_text(wording))
        if wording.system and question.messages[0]["role"] != "system":
            question.messages.insert(0, {"role": "system", "content": wording.system})
    return questions


def _held_out(saved: SavedModel, tokenizer: Tokenizer) -> Iterator[Question]:
    sources, folder = RunData(saved, tokenizer).eval_sources()
    for source in sources:
        places = {source.place(index) for index in range(len(source.sizes))}
        for name in source.files:
            for line, row in questions_in(folder / name, saved.settings.data):
                if (name, line) in places:
                    finder = ImageFinder(folder / name, saved.settings.data.image_folder)
                    for message in [] if isinstance(row, str) else row.messages:
                        if "images" in message:
                            message["images"] = list(map(finder.open, message["images"]))
                    yield row[:200] if isinstance(row, str) else row


def _made_up(can_chat: bool) -> list[Question]:
    if not can_chat:
        return ["Once upon a time", "Here is a list:\n1. apples\n2."]
    chat = [
        {"role": "user", "content": "Name a river."},
        {"role": "assistant", "content": "The Seine."},
        {"role": "user", "content": "Where does it end?"},
    ]
    return [Conversation(chat[:1]), Conversation(chat)]


def answers_are_fixed(saved: SavedModel, replies: TrainedReplies | None) -> bool:
    """Whether the replies are labels or JSON, which are decoded greedily. True if the run's are unknown."""
    if replies:
        return replies.is_json or bool(replies.labels)
    return bool(saved.origin.settings.get("data.instruct_data"))
