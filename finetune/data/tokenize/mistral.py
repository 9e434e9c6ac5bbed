"""Mistral's tokenizers, through mistral-common.

The library reports no reply's position, so we validate and normalise as it does, then encode each message.
"""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from mistral_common import __version__ as library_version
from mistral_common.exceptions import MistralCommonException
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.protocol.instruct.validator import ValidationMode
from mistral_common.tokens.tokenizers import mistral

from finetune.data.tokenize import shared
from finetune.data.types import (
    Conversation,
    Message,
    RowError,
    Sample,
    Tools,
    as_user_error,
    is_trained,
    make_sample,
)
from finetune.errors import SettingError, UserError
from finetune.vision.markers import Vision

EARLIER_CALLS = "calls or results before a later user message are left out, as Mistral's v2 format does"
TEXT_BESIDE_CALLS = "text beside calls trained, but left out of later prompts, which cannot hold it"
TAGS_AS_TEXT = "`<think>` tags trained as text: only `reasoning_content` gets Mistral's [THINK] tokens"
SPARE_TOKEN = re.compile(r"<SPECIAL_\d+>|\[control_\d+\]")  # reserved tokens that no chat format uses

# mistral-common encodes all text as plain text, so an image's special tokens pass through it behind a tag.
TOKEN_TAG = "QZ7IMAGE4XJ"
IMAGE_TOKEN = re.compile(TOKEN_TAG + r"(\[IMG(?:_BREAK|_END)?\])")


class MistralTokenizer:
    can_chat = True

    def __init__(self, path: Path, split_tool_chats: bool, vision: Vision) -> None:
        self.vision = vision
        self.path = path
        self.split_tool_chats = split_tool_chats
        try:
            self.content = path.read_bytes()  # the file may be gone by the time we save
            library: Any = mistral.MistralTokenizer.from_file(path, mode=ValidationMode.agnostic)
        except Exception as error:  # sentencepiece, json and mistral-common raise unrelated error types
            raise UserError(f"Cannot read {path} ({error}). Copy or download it again.") from None
        self.validator = library._chat_completion_request_validator
        self.normalizer = library._instruct_request_normalizer
        self.instruct = library.instruct_tokenizer
        self.backend = self.instruct.tokenizer
        self.version = int(self.backend.version.value[1:])
        if self.version == 1 and self.backend.is_special("[INST]"):
            raise UserError(
                f"{path} is newer than its name says, and the name decides the chat format. "
                "Give it its version, as in tokenizer.model.v3."
            )
        plain_encode = self.backend.encode
        self._encode = shared.cached_encoder(lambda text: plain_encode(text, False, False))
        self.backend.encode = self._cached_encode
        self._validate_tools = lru_cache(maxsize=256)(self._validate_tools_json)  # saves 1 ms for each tool
        self._control_text = shared.any_of(map(self.backend.id_to_piece, self.backend.special_ids))

        self.holds_reasoning = getattr(self.instruct, "BEGIN_THINK", None) is not None
        self.stop_ids = [self.backend.eos_id]
        self.vocab_size = self.backend.n_words
        self.notices = []
        if (path.parent / "tokenizer.json").is_file():
            self.notices.append(f"Tokens and chat format come from {path.name}, not from tokenizer.json.")
        digest = hashlib.sha256(self.content).hexdigest()
        self.fingerprint = shared.fingerprint(
            library_version, digest, self.version, split_tool_chats, vision.fingerprint
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return MistralTokenizer, (self.path, self.split_tool_chats, self.vision)

    def _cached_encode(self, text: str, bos: bool, eos: bool) -> list[int]:
        begin = [self.backend.bos_id] if bos else []
        end = [self.backend.eos_id] if eos else []
        tokens: list[int] = []
        for index, piece in enumerate(IMAGE_TOKEN.split(text)):  # odd pieces are an image's special tokens
            tokens += [self._ids[piece]] if index % 2 else self._encode(piece).tolist()
        return begin + tokens + end

    def _validate_tools_json(self, tools: str) -> None:
        request = ChatCompletionRequest.from_openai([{"role": "user", "content": ""}], json.loads(tools))
        self.validator.validate_request(request)

    def encode_conversation(self, conversation: Conversation, notes: set[str]) -> list[Sample]:
        tools = conversation.tools
        with _refusals():
            messages = self._prepare(conversation.messages, tools, notes)
            groups = self._groups(messages, tools)
            samples: list[Sample] = []
            for group in groups:
                shared.check_split_size(len(groups), sum(len(sample.tokens) for sample in samples))
                samples.append(self._sample(messages[: group[-1] + 1], tools, set(group)))
        return shared.samples_to_keep(samples, bool(tools) and not self.split_tool_chats, notes)

    def _prepare(self, messages: list[Message], tools: Tools, notes: set[str]) -> list[Message]:
        with shared.image_refusals():
            self.vision.add(shared.pictures_of(messages))
        writes_ids = 3 <= self.version < 13
        messages = shared.with_mistral_call_ids(messages, notes if writes_ids else set())
        messages = shared.join_replies(messages, "\n\n", notes)
        if dropped := next(self._dropped(messages, tools), None):
            raise RowError(
                f"Mistral's v{self.version} chat format cannot hold {dropped}. Remove that from the row, "
                "or set `chat_template` to `chatml` (which needs the model's tokenizer.json)."
            )
        shared.note_control_text([messages, tools], self._control_text, notes)  # it stays ordinary text
        if any(TOKEN_TAG in text for text in shared.strings_in([messages, tools])):
            raise RowError(f"The text {TOKEN_TAG} is reserved. Remove it.")
        if self.version == 2 and _has_unseen_calls(messages):
            notes.add(EARLIER_CALLS)
        if any(map(self._cannot_be_history, messages)):
            notes.add(TEXT_BESIDE_CALLS)
        if self.holds_reasoning and any(is_trained(m) and "</think>" in m["content"] for m in messages):
            notes.add(TAGS_AS_TEXT)
        self.validator.validate_messages(self._request(messages, []).messages)
        if tools:
            self._validate_tools(json.dumps(tools))
        return messages

    def _dropped(self, messages: list[Message], tools: Tools) -> Iterator[str]:
        """Describes each thing in the conversation that this version of the format would leave out."""
        if self.version == 1 and (tools or any(message.get("tool_calls") for message in messages)):
            yield "`tools` or `tool_calls`"
        if self.version >= 7 and tools and all(message["role"] != "user" for message in messages):
            yield "`tools` without a user message"
        for previous, message in pairwise([{"role": ""}, *messages]):
            if message.get("name") and message["role"] != "tool":
                yield "a message's `name`"
            if message.get("images") and message["role"] != "user":
                yield "an image outside a user message"
            if message.get("reasoning_content") and not self.holds_reasoning:
                yield "`reasoning_content`"
            if self.version == 2 and previous["role"] == message["role"] == "tool":
                yield "the results of parallel calls"
            if self._cannot_be_history(message) and not is_trained(message):
                yield "text beside `tool_calls` in a reply that is not trained"
            if self.version in (2, 3) and message["role"] == "tool":  # v2 and v3 rewrite JSON results
                with suppress(ValueError, RecursionError):
                    json.loads(message["content"], object_pairs_hook=_refuse_repeated_keys)

    def _cannot_be_history(self, message: Message) -> bool:
        """Before v7, mistral-common refuses a message that has both text and calls."""
        return self.version < 7 and bool(message["content"] and message.get("tool_calls"))

    def _groups(self, messages: list[Message], tools: Tools) -> list[list[int]]:
        """The indices of the trained replies, grouped by the sequence that they can share."""
        tools_move = bool(tools) and self.version < 13  # tools are written before the last user message
        has_system = any(message["role"] == "system" and message["content"] for message in messages)
        system_moves = has_system and self.version in (2, 3)
        calls_vanish = self.version == 2 and any(message.get("tool_calls") for message in messages)
        groups: list[list[int]] = [[]]
        for index, message in enumerate(messages):
            if is_trained(message):
                groups[-1].append(index)
            if (
                (message["role"] == "user" and (tools_move or system_moves or calls_vanish))
                or (message["role"] == "system" and self.version < 7)  # it rewrites the first system prompt
                or self._cannot_be_history(message)
            ):
                groups.append([])
        return [group for group in groups if group]

    def _request(self, messages: list[Message], tools: Tools) -> Any:
        plain = [
            {key: value for key, value in message.items() if value and key not in ("weight", "images")}
            | {"content": "" if self._cannot_be_history(message) else self._content_of(message)}
            for message in messages
        ]
        return ChatCompletionRequest.from_openai(plain, tools or None)

    def _content_of(self, message: Message) -> str:
        if not message.get("images"):
            return message["content"]
        parts = shared.parts_of(message)
        if len(parts) == 2:  # Mistral's format moves a lone image before a lone text
            parts.sort(key=lambda part: part["type"])
        texts = (self.vision.sizing.text(self.vision.grid_of(picture)) for picture in message["images"])
        return "".join(part.get("text") or next(texts).replace("[", TOKEN_TAG + "[") for part in parts)

    def _encode_chat(self, messages: list[Message], tools: Tools) -> tuple[list[int], list[tuple[int, int]]]:
        """The tokens of mistral-common's `encode_chat_completion`, and the `start:end` of every reply."""
        request = self.normalizer.from_chat_completion_request(self._request(messages, tools))
        first_user, last_user = self.instruct.find_first_last_user(request)
        tokens = self.instruct.start()
        replies = []
        for index, message in enumerate(request.messages):
            if message.role == "assistant":
                start = len(tokens)
                tokens += self.instruct.encode_assistant_message(message, index < last_user)
                replies.append((start, len(tokens)))
            elif message.role == "tool":
                tokens += self.instruct.encode_tool_message(message, index < last_user)[0]
            elif message.role == "system":
                tokens += self.instruct.encode_system_message(message)[0]
            else:
                tokens += self.instruct.encode_user_message(
                    message,
                    request.available_tools,
                    is_last=index == last_user,
                    is_first=index == first_user,
                    system_prompt=request.system_prompt,
                    settings=request.settings,
                )[0]
        if shared.pictures_of(messages):
            tokens = shared.with_image_ids(np.array(tokens), messages, self).tolist()
        return tokens, replies

    def _sample(self, messages: list[Message], tools: Tools, trained: set[int]) -> Sample:
        tokens, replies = self._encode_chat(messages, tools)
        if self._cannot_be_history(messages[-1]):  # insert its text before its calls, as v7 and later do
            start = replies[-1][0]
            tokens[start:start] = self._encode(messages[-1]["content"].rstrip(" ")).tolist()
            replies[-1] = start, len(tokens)
        indices = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        spans = [span for index, span in zip(indices, replies, strict=True) if index in trained]
        return make_sample(np.array(tokens, np.int64 if shared.pictures_of(messages) else np.int32), spans)

    def encode_text(self, text: str, notes: set[str]) -> Sample:
        shared.note_control_text(text, self._control_text, notes)
        begin, end = self.backend.bos_id, self.backend.eos_id
        tokens = np.concatenate([[begin], self._encode(text), [end]], dtype=np.int32)
        return make_sample(tokens, [(1, len(tokens))])

    def encode_prompt(self, messages: list[Message], tools: Tools | None = None) -> list[int]:
        tools = tools or []
        try:
            with _refusals():
                return self._encode_chat(self._prepare(messages, tools, set()), tools)[0]
        except RowError as error:
            raise as_user_error(error) from None

    def decode(self, ids: Sequence[int], special: bool = True) -> str:
        # Decode in runs: asked to keep control tokens, SentencePiece returns all other text as raw pieces.
        known = [i for i in shared.with_placeholders(ids, self) if i < self.vocab_size]
        return "".join(
            "".join(map(self.backend.id_to_piece, run)) if is_special else self.backend.decode(list(run))
            for is_special, run in groupby(known, self.backend.is_special)
            if special or not is_special
        )

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {piece: index for index, piece in reversed(list(enumerate(self.backend.vocab())))}

    def token_id(self, text: str) -> int | None:
        return self._ids.get(text, self._ids.get(text.replace(" ", "▁")))

    def allow_in_data(self, ids: Sequence[int]) -> None:
        for piece in (self.backend.id_to_piece(index) for index in ids if self.backend.is_special(index)):
            if SPARE_TOKEN.fullmatch(piece):
                raise SettingError(
                    "lora.train_tokens",
                    f"names {piece}, which Mistral's tokenizer never makes from text. Remove it, or set "
                    "`chat_template`, which selects the model's tokenizer.json",
                )

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        # A plain tokenizer.model would pass for Mistral's only beside a params.json.
        name = "tokenizer.model.v1" if self.path.name == "tokenizer.model" else self.path.name
        (folder / name).write_bytes(self.content)
        self.vision.save(folder)


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except (MistralCommonException, ValueError) as error:
        cause = "Mistral's chat format refuses the conversation. Change the row."
        raise RowError(cause, str(error)[:300]) from None


def _has_unseen_calls(messages: list[Message]) -> bool:
    """Whether a call or result is in no sample: v2 drops those that come before the last user message."""
    unseen = False
    for message in messages:
        if is_trained(message):
            unseen = False
        elif message["role"] == "tool" or message.get("tool_calls"):
            unseen = True
        elif message["role"] == "user" and unseen:
            return True
    return False


def _refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> None:
    for key, times in Counter(key for key, _ in pairs).items():
        if times > 1:
            cause = "A tool result repeats a JSON key, and Mistral's chat format keeps only its last value."
            raise RowError(f"{cause} Rename one of them.", key)
