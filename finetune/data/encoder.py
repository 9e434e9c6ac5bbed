"""A tokenising worker's job: from a chunk of records to the flat arrays of the token cache."""

import hashlib
import json
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from finetune.data.findings import Kind
from finetune.data.forms.examples import Example
from finetune.data.forms.images import IMAGE_TAG, NOT_IMAGES
from finetune.data.forms.preferences import IDENTICAL
from finetune.data.image_files import ImageFinder
from finetune.data.read.records import ADVICE, FileError, Note, ReadOptions, Record, Rejected, text_of
from finetune.data.survey import Survey
from finetune.data.tokenize.template import NO_THOUGHT
from finetune.data.tokenize.tokenizer import Tokenizer
from finetune.data.types import Conversation, Group, RowError, Sample, hash_samples, make_sample, tree_size
from finetune.field_names import is_bookkeeping, meaning_of
from finetune.vision.pictures import Picture

ERROR_KINDS: dict[type, Kind] = {Rejected: "rejected", FileError: "fatal", RowError: "bad"}

ROW = np.dtype(
    [
        ("number", "<u8"),  # the row's index in the cache; 0 on disk, and set by `whole_source`
        ("file", "<u4"),
        ("line", "<u8"),
        ("is_text", "?"),
        ("samples", "<u4"),
        ("longest", "<u4"),  # input tokens in the row's longest sample
        ("group_size", "<u4"),  # input tokens of a preference pair, with shared prefixes counted once; else 0
        ("prompt", "<u4"),  # tokens of a prompt that the model answers itself; else 0
        ("has_reply", "?"),  # whether the data answers the row's prompt
        ("details", "<u4"),  # the row's bytes in `details`
        ("images", "<u4"),  # the row's entries in `images`
        # Hashes of the row. Checkpoints store them.
        ("digest", "<u8"),  # of its tokens, masks and details
        ("content", "<u8"),  # of its text and images, so independent of the tokenizer
        ("system", "<u8"),  # of its system prompt, or 0
        # Four hashes of the non-system turns: those before the first, second and last reply, and all.
        ("openings", "<u8", 4),
    ]
)
SAMPLE = np.dtype([("length", "<u4"), ("targets", "<u4"), ("answer", "<u4")])
ARRAYS = {
    "rows": ROW,
    "samples": SAMPLE,
    "tokens": np.dtype("<i4"),  # or 64 bits; see `Encoder.token_type`
    "trained": np.dtype("?"),
    "details": np.dtype("u1"),
    "images": np.dtype("<u8"),
}

Chunk = list[tuple[int, Record]]  # each record with the index of its file
Event = tuple[Kind, str, int, int, str]  # kind, cause, file, line, detail


class Encoded(NamedTuple):
    arrays: dict[str, bytes]  # what to append to each of ARRAYS
    events: list[Event]
    survey: Survey
    pictures: list[Picture]
    paths: dict[str, str]  # see `ImageFinder.paths`


def hash_of(picture: Picture) -> int:
    return int(picture.digest[:16], 16)


@dataclass
class Encoder:
    tokenizer: Tokenizer
    options: ReadOptions
    files: list[Path]
    image_store: Path

    @property
    def token_type(self) -> str:
        return "<i8" if self.tokenizer.vision.can_see else "<i4"  # an image's ids need 64 bits

    def __call__(self, chunk: Chunk) -> Encoded:
        rows = []
        details = []
        pictures: list[Picture] = []
        paths: dict[str, str] = {}
        samples: list[tuple[int, Sample]] = []  # (index of the answer in its row, sample)
        events: list[Event] = []
        survey = Survey()
        for file, (line, value, _) in chunk:
            if isinstance(value, Note):
                events.append(("note", value.text, file, line, value.detail))
                continue
            notes: set[str] = set()
            try:
                example = survey.read(value, self.options, notes)
                shown = self._open_images(example, file, paths)
                row, group, detail = self._encode(example, notes)
            except RowError as error:
                kind = next(kind for cls, kind in ERROR_KINDS.items() if isinstance(error, cls))
                events.append((kind, error.cause, file, line, error.detail))
                continue
            row |= {"number": 0, "file": file, "line": line, "images": len(shown)}
            rows.append(tuple(map(row.get, ROW.names or ())))
            details.append(detail)
            pictures += shown
            if self.options.has_prompts:
                survey.present.update(self._columns(example).keys())
            samples += [(index, sample) for index, answer in enumerate(group.answers) for sample in answer]
            if example.unworded:
                survey.note_system(example.system)
            events += [("note", note, file, line, "") for note in sorted(notes)]
        counts = [(len(tokens), np.count_nonzero(trained), answer) for answer, (tokens, trained) in samples]
        arrays = {
            "rows": np.array(rows, ROW).tobytes(),
            "samples": np.array(counts, SAMPLE).tobytes(),
            "tokens": b"".join(sample.tokens.tobytes() for _, sample in samples),
            "trained": b"".join(sample.trained.tobytes() for _, sample in samples),
            "details": b"".join(details),
            "images": np.array([hash_of(picture) for picture in pictures], "<u8").tobytes(),
        }
        return Encoded(arrays, events, survey, pictures, paths)

    def _open_images(self, example: Example, file: int, paths: dict[str, str]) -> list[Picture]:
        vision, options = self.tokenizer.vision, self.options
        has_images = bool(example.images)
        if has_images:
            if not vision.can_see:
                raise RowError(f"{vision.refusal} {NOT_IMAGES}")
            ImageFinder(self.files[file], options.image_folder, self.image_store, paths).open_all(example)
        if vision.can_see and options.reads_images and options.columns.get("images") != "":
            messages = example.answers[0].messages if example.answers else example.messages
            if any(each["role"] == "user" and IMAGE_TAG in each["content"] for each in messages):
                fix = f"Name their column in `data.columns.images`. {NOT_IMAGES}"
                raise RowError(f"The row has `{IMAGE_TAG}`, and no image for it. {fix}")
        return example.images if has_images else []

    def _columns(self, example: Example) -> dict[str, Any]:
        """The fields that go to the rewards. Images are known by their bytes, so their paths are left out."""
        fields = example.fields
        return {
            name: cell for name, cell in fields.items() if meaning_of(name, self.options.columns) != "images"
        }

    def _encode(self, example: Example, notes: set[str]) -> tuple[dict[str, Any], Group, bytes]:
        """The row's fields of ROW, its samples and its details."""
        content = "".join(map(_content_of, example.unworded)) or _content_of(example.text)
        _note_invisible(content, notes)
        prompt, details = 0, b""
        if self.options.has_prompts:
            group = Group([[self._question(example, notes)]])
            prompt = int(group.samples[0].trained.argmax())
            expected = self.tokenizer.decode(group.samples[0].tokens[prompt:-1].tolist())
            details = text_of(self._for_rewards(example, expected)).encode(errors="backslashreplace")
            columns = {
                name: cell for name, cell in self._columns(example).items() if not is_bookkeeping(name)
            }
            content += json.dumps(columns, default=str, sort_keys=True)
        else:
            group = self._tokenise(example, notes)
        own, digest = group.samples, hash_samples(group.samples)
        system, openings = _openings_of(example)
        row = {
            "is_text": not (example.answers or prompt),
            "samples": len(own),
            "longest": max(len(sample.tokens) - 1 for sample in own),
            "group_size": tree_size(own) if len(group.answers) > 1 else 0,
            "prompt": prompt,
            "has_reply": bool(example.answers),
            "details": len(details),
            "digest": _hash(digest + details) if details else int.from_bytes(digest[:8]),
            "content": _hash(content.encode()),
            "system": system,
            "openings": openings,
        }
        return row, group, details

    def _question(self, example: Example, notes: set[str]) -> Sample:
        """The prompt and then, as the targets, the expected reply or else only a stop token."""
        if not example.messages:
            tokens = self.tokenizer.encode_text(example.text, notes).tokens
            return make_sample(tokens.astype(self.token_type), [(len(tokens) - 1, len(tokens))])
        # A made-up reply puts the prompt through the checks that a training row gets.
        history = [each | {"weight": 0} if "weight" in each else each for each in example.messages]
        reply = example.answers[0].messages[-1] if example.answers else {"role": "assistant", "content": "."}
        conversation = Conversation([*history, reply], example.tools)
        tokens, trained = self.tokenizer.encode_conversation(conversation, notes)[-1]
        notes.discard(NO_THOUGHT)  # the reply is not trained
        start = int(trained.argmax())
        if not example.answers:
            tokens = np.append(tokens[:start], self.tokenizer.stop_ids[0])
        return make_sample(tokens.astype(self.token_type), [(start, len(tokens))])

    def _for_rewards(self, example: Example, expected: str) -> dict[str, Any]:
        """The fields of a PromptRow, other than its tokens."""
        messages = [{key: each[key] for key in each if key != "weight"} for each in example.messages]
        messages = messages or [{"role": "user", "content": example.text}]
        turns = sum(message["role"] != "system" for message in messages)
        is_listed = not example.fields or any(
            meaning == "messages" or (meaning in ("prompt", "input") and str(cell).startswith(("[{", "{'")))
            for name, cell in example.fields.items()
            if cell and (meaning := meaning_of(name, self.options.columns))
        )
        return {
            "messages": messages,
            "is_text": turns == 1 and not is_listed,
            "expected": expected if example.answers else None,
            "columns": self._columns(example),
            "tools": example.tools,
        }

    def _tokenise(self, example: Example, notes: set[str]) -> Group:
        answers = [self.tokenizer.encode_conversation(answer, notes) for answer in example.answers]
        group = Group([])
        for samples in answers or [[self.tokenizer.encode_text(example.text, notes)]]:
            if not samples or not all(sample.trained[1:].any() for sample in samples):
                raise RowError("The row gives no token to train on. Fill or remove it.")
            group.answers.append([Sample(np.asarray(ids, self.token_type), mask) for ids, mask in samples])
        if group.has_identical_answers:  # the two answers differed only in text that the template drops
            raise Rejected(IDENTICAL)
        return group


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8])


def _content_of(row: Conversation | str) -> str:
    """A row as JSON, for hashing. Rows that differ only in tool call ids or weights count as duplicates."""
    content: object = row
    if isinstance(row, Conversation):
        keys = ("role", "name", "content", "reasoning_content")
        calls = [call["function"] for message in row.messages for call in message.get("tool_calls", ())]
        said = [[*map(message.get, keys), *map(str, message.get("images", ()))] for message in row.messages]
        content = [said, calls, row.tools]
    try:
        return json.dumps(content, ensure_ascii=False, sort_keys=True).encode().decode()
    except TypeError as error:
        cause = "A tool or a call holds a value that is not JSON. Make it a string."
        raise RowError(cause, str(error)) from None
    except UnicodeEncodeError as error:  # a lone surrogate
        cause = f"The row has bytes that cannot be decoded, or half of an escaped character. {ADVICE}"
        before = error.object[: error.start].rpartition('"')[2][-30:]  # quote only the faulty JSON string
        raise RowError(cause, f"after {before!r}" if before else "at the start of a text") from None


def _openings_of(example: Example) -> tuple[int, list[int]]:
    """The hashes for ROW's `system` and `openings`. A preference pair uses its chosen answer."""
    if not example.unworded:
        return 0, [_hash(example.text.encode())] * 4
    system = turns = 0
    prompts = []
    for message in example.unworded[0].messages:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        said = [message["role"], message["content"].strip(), calls, *map(str, message.get("images", ()))]
        turn = json.dumps(said, sort_keys=True).encode()
        if message["role"] == "assistant":
            prompts.append(turns)
        if message["role"] == "system":
            system = _hash(system.to_bytes(8) + turn)
        else:
            turns = _hash(turns.to_bytes(8) + turn)
    if not example.answers:
        prompts.append(turns)
    second = prompts[1] if len(prompts) > 1 else prompts[0]
    return system, [prompts[0], second, prompts[-1], turns]


def _note_invisible(content: str, notes: set[str]) -> None:
    """Notes characters that look ordinary, but tokenise differently from what a user would type."""
    if re.search(r"\\u00[01]", content) or any(char in content for char in "\xa0\u200b\ufffd"):
        notes.add("has no-break spaces, or control or replacement characters, which are trained as they are")
    if not unicodedata.is_normalized("NFC", content):
        notes.add("has decomposed accents (not Unicode NFC), which are trained as they are")
