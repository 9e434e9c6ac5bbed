"""Conversations and documents to tokens. docs/templates.md explains the rules."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from finetune.data.types import Conversation, Message, Sample, Tools
from finetune.errors import UserError
from finetune.vision.markers import Vision

EXPORTED_TEKKEN = "mistral/tekken.json"  # where an `hf` export keeps Mistral's tokenizer file
TOKENIZER_FILES = [  # what to download from the Hub
    "tekken.json",
    EXPORTED_TEKKEN,
    "tokenizer.model*",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "params.json",
]


class Tokenizer(Protocol):
    """A picklable tokenizer. Its encoders add a fixed phrase to `notes` for each repair made to a row."""

    stop_ids: list[int]  # the first one ends a trained reply
    vocab_size: int  # the largest id + 1
    notices: list[str]  # messages to show the user once
    can_chat: bool  # false for a model without a chat template
    vision: Vision  # how it turns images into tokens

    @property
    def fingerprint(self) -> str:
        """A hash that changes whenever the tokens or masks could."""

    def encode_conversation(self, conversation: Conversation, notes: set[str]) -> list[Sample]:
        """Samples that train each reply once, after exactly a server's prompt for it. Raises RowError."""

    def encode_text(self, text: str, notes: set[str]) -> Sample:
        """A whole document, between the model's begin token (if it uses one) and its end token."""

    def encode_prompt(self, messages: list[Message], tools: Tools | None = None) -> list[int]:
        """The tokens that a server would send to get the next reply. Raises UserError."""

    def decode(self, ids: Sequence[int], special: bool = True) -> str:
        """The text of the tokens. With `special`, that includes control tokens and images' placeholders."""

    def token_id(self, text: str) -> int | None:
        """The id of the single token that spells `text`, if there is one."""

    def allow_in_data(self, ids: Sequence[int]) -> None:
        """Lets text in the data become these special tokens, except those that the chat format uses."""

    def save(self, folder: Path) -> None:
        """Writes what `load_tokenizer` or a server needs to produce the trained tokens."""


def load_tokenizer(
    folder: Path,
    chat_template: str = "",
    chat_template_kwargs: dict[str, Any] | None = None,
    date: str = "",
    dynamic_chunk_fn_call: bool = True,
    vision: Vision | None = None,
) -> Tokenizer:
    """`chat_template` is "" (the model's own), "chatml" or a file. `date` is an ISO date, or "" for today."""
    folder = Path(folder)
    vision = vision or Vision()
    mistral_file = mistral_file_in(folder)
    if mistral_file and not chat_template:
        if chat_template_kwargs:
            raise UserError(
                f"`chat_template_kwargs` cannot apply: {mistral_file} has Mistral's fixed chat format, "
                "not a template. Remove the setting."
            )
        from finetune.data.tokenize.mistral import MistralTokenizer

        return MistralTokenizer(mistral_file, dynamic_chunk_fn_call, vision)

    if (folder / "tokenizer.json").is_file():
        from finetune.data.tokenize.template import TemplateTokenizer

        return TemplateTokenizer(
            folder, chat_template, chat_template_kwargs, date, dynamic_chunk_fn_call, vision
        )
    if mistral_file:
        raise UserError(
            f"`chat_template` needs a tokenizer.json, and {folder} has only {mistral_file.name}, "
            "which has Mistral's fixed chat format. Remove the setting."
        )
    raise UserError(
        f"{folder} has no tokenizer that can be read. "
        "Copy the model's tokenizer.json, tekken.json or tokenizer.model.v* there."
    )


def mistral_file_in(folder: Path) -> Path | None:
    versioned = sorted(
        (int(match[1]), path)
        for path in folder.glob("tokenizer.model.v*")
        if (match := re.fullmatch(r"\.v(\d+)(m\d+)?", path.suffix))
    )
    candidates = [folder / "tekken.json", folder / EXPORTED_TEKKEN, *(path for _, path in versioned[::-1])]
    # Llama 2 has a tokenizer.model too, so the plain name is Mistral's only in a native folder.
    if (folder / "params.json").is_file() and not (folder / "tokenizer.json").is_file():
        candidates.append(folder / "tokenizer.model")
    return next(filter(Path.is_file, candidates), None)
