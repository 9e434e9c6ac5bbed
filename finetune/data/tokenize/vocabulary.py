"""A Hugging Face tokenizer.json: from a template's text to tokens and their loss mask."""

import json
import re
from bisect import bisect_left
from collections.abc import Callable
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from tokenizers import normalizers, pre_tokenizers

from finetune.data.tokenize.shared import any_of, check_split_size, remembering
from finetune.data.types import RowError, Sample, make_sample
from finetune.errors import UserError
from finetune.files import read_json

# --- Most tokenizers never join a word to the one before it. Looking words up then beats encoding them.

# A space after a visible ASCII character. A pattern that begins with a literal is found several times faster.
WORD_START = re.compile(r" (?<=[!-~] )")
MAX_WORDS = 300_000
MAX_WORD_LENGTH = 40


class WordCache:
    def __init__(self, encode: Callable[[str], list[int]]) -> None:
        self.first_words = Words(encode)
        self.later_words = Words(lambda word: encode(" " + word))

    def encode(self, text: str) -> np.ndarray:
        first, *later = WORD_START.split(text)
        ids = self.first_words[first] + b"".join(map(self.later_words.__getitem__, later))
        return np.frombuffer(ids, np.int32)


class Words(dict[str, bytes]):
    """Word -> its ids, as the bytes of int32s."""

    def __init__(self, encode: Callable[[str], list[int]]) -> None:
        self.encode_word = encode

    def __missing__(self, word: str) -> bytes:
        ids = np.array(self.encode_word(word), np.int32).tobytes()
        if len(word) <= MAX_WORD_LENGTH:
            if len(self) >= MAX_WORDS:
                self.clear()
            self[word] = ids
        return ids


def words_are_independent(backend: tokenizers.Tokenizer) -> bool:
    """Whether no stage of the tokenizer looks across a WORD_START."""
    splitter: Any = backend.pre_tokenizer
    if splitter is None or not isinstance(backend.normalizer, normalizers.NFC | None):
        return False
    for token in backend.get_added_tokens_decoder().values():
        if token.lstrip or token.rstrip or token.single_word or re.search("[!-~] ", token.content):
            return False
    steps: Any = splitter if isinstance(splitter, pre_tokenizers.Sequence) else [splitter]
    known = pre_tokenizers.ByteLevel | pre_tokenizers.Digits | pre_tokenizers.Split
    if not all(isinstance(step, known) for step in steps):
        return False

    # Those steps cut by regular expressions. Try them on every character that can end a word.
    def cut(text: str) -> list[str]:
        return [piece for piece, _ in splitter.pre_tokenize_str(text)]

    starts = [" the", " A", " 1234", " ...", " 's", " é", " 語", "  x", " \n\nx", " \t1"]
    words = [start + chr(code) for code in range(ord("!"), ord("~") + 1) for start in starts]
    return cut("".join(words)) == [piece for word in words for piece in cut(word)]


# --- A Hugging Face tokenizer.json with its config: text to ids, with users' control-token text kept as text.

# Put inside control-token text, this hides it from the tokenizer's search for added tokens. A normalizer,
# which runs after that search, takes it out again. Capitals and digits pass through `tojson` unchanged.
BREAKER = "QZ7BREAK4XJ"
OUR_KEY = "lean_finetune"


class Vocabulary:
    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        try:
            self.backend = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"Cannot read {path} ({error}). Copy or download it again.") from None
        self.backend.no_truncation()
        self.backend.no_padding()
        pieces = folder / "tokenizer.model"  # only handed on, for llama.cpp
        self.sentencepiece = pieces.read_bytes() if pieces.is_file() else b""

        self.config = read_json(folder / "tokenizer_config.json")
        if "added_tokens_decoder" not in self.config:  # the older layout
            self.config |= read_json(folder / "special_tokens_map.json")
        self.generation_config = read_json(folder / "generation_config.json")
        # A checkpoint's `eos_token` is the one that ends replies; the model's own is kept under our key.
        declared = self.config | self.config.get(OUR_KEY, {})
        named = {key: _content(value) for key, value in declared.items() if key.endswith("_token")}
        self.named_tokens = {key: text for key, text in named.items() if isinstance(text, str) and text}
        self._add_declared_tokens(folder)
        self.data_tokens: list[str] = declared.get("data_tokens", [])  # special ones that text may hold

        stop_ids = self.generation_config.get("eos_token_id")
        if isinstance(stop_ids, int):
            stop_ids = [stop_ids]
        stops = [self.named_tokens.get("eos_token"), *map(self.backend.id_to_token, stop_ids or [])]
        self.stops = [text for text in dict.fromkeys(stops) if text in self.added_ids]
        if not self.stops:
            raise UserError(
                f"{folder} names no end token that is in its vocabulary. "
                "Set `eos_token` in its tokenizer_config.json."
            )
        # The model uses a begin token if its post-processor puts one before a text, or its config says so.
        probe = self.backend.encode("a")
        self.begin_ids = probe.ids[:1] if probe.special_tokens_mask[:1] == [1] else []
        if self.config.get("add_bos_token") and self.named_tokens.get("bos_token") in self.added_ids:
            self.begin_ids = [self.added_ids[self.named_tokens["bos_token"]]]

    def _add_declared_tokens(self, folder: Path) -> None:
        """As transformers does, honour the tokens that only tokenizer_config.json declares."""
        added = {token.content for token in self.backend.get_added_tokens_decoder().values()}
        declared = self.config.get("added_tokens_decoder", {})
        for index in sorted(declared, key=int):
            fields = {key: value for key, value in declared[index].items() if key != "__type"}
            if fields["content"] not in added:
                self.backend.add_tokens([tokenizers.AddedToken(**fields)])
            if self.backend.token_to_id(fields["content"]) != int(index):
                raise UserError(
                    f"tokenizer.json and tokenizer_config.json in {folder} disagree on the id of "
                    f"{fields['content']}. Take both from the same model."
                )
        listed = self.config.get("extra_special_tokens") or self.config.get("additional_special_tokens") or []
        if isinstance(listed, dict):
            listed = listed.values()
        special = {*self.named_tokens.values(), *map(_content, listed)}
        undeclared = special - added - set(map(_content, declared.values()))
        known = [text for text in sorted(undeclared) if self.backend.token_to_id(text) is not None]
        self.backend.add_special_tokens(known)

        tokens = self.backend.get_added_tokens_decoder()
        self.added_ids = {token.content: index for index, token in tokens.items()}
        self.controls = {t.content for t in tokens.values() if t.special or t.content in special}
        # Text on either side of such a token is tokenised independently, so it can be cached in pieces.
        spelt = "\0".join(self.added_ids)
        self.boundary = any_of(
            t.content
            for t in tokens.values()
            if not (t.lstrip or t.normalized or t.single_word) and spelt.count(t.content) == 1
        )

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("encode", "_unbreaking")}

    def set_data_tokens(self, texts: list[str]) -> None:
        self.data_tokens = texts
        self.controls -= set(texts)
        self.control_text = any_of([*self.controls, BREAKER])

    @cached_property
    def _unbreaking(self) -> tokenizers.Tokenizer:
        spec = json.loads(self.backend.to_str())
        remove = {"type": "Replace", "pattern": {"String": BREAKER}, "content": ""}
        steps = [remove, spec["normalizer"]] if spec["normalizer"] else [remove]
        spec["normalizer"] = {"type": "Sequence", "normalizers": steps}
        return tokenizers.Tokenizer.from_str(json.dumps(spec))

    @cached_property
    def encode(self) -> Callable[[str], np.ndarray]:
        def encode(text: str) -> list[int]:
            backend = self._unbreaking if BREAKER in text else self.backend
            return backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

        if words_are_independent(self.backend):
            return remembering(WordCache(encode).encode)
        return remembering(encode)

    def encode_continuation(self, text: str) -> np.ndarray:
        """SentencePiece-style tokenizers put a space before a text. Spend it on a lone symbol."""
        if self.backend.decode([*self.encode("a"), *self.encode("b")]) == "ab":
            return self.encode(text)
        return self.encode("☺" + text)[len(self.encode("☺")) :]

    def save(self, folder: Path, stops: list[str]) -> None:
        # The generic class follows tokenizer.json; a model's own class may rebuild the pipeline otherwise.
        config = {
            key: value for key, value in self.config.items() if key not in ("chat_template", "auto_map")
        }
        listed = config.get("additional_special_tokens")
        if listed:
            config["additional_special_tokens"] = [_content(token) for token in listed]
        config |= self.named_tokens | {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": stops[0]}
        config[OUR_KEY] = {"version": 1, "eos_token": self.stops[0], "data_tokens": self.data_tokens}
        generation = self.generation_config | {"eos_token_id": [self.added_ids[text] for text in stops]}
        generation.pop("_from_model_config", None)  # or transformers may prefer config.json's end token
        # Not `backend.save`, which reports a full disk as a bare Exception.
        (folder / "tokenizer.json").write_text(self.backend.to_str(), encoding="utf-8")
        (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2))
        (folder / "generation_config.json").write_text(json.dumps(generation, indent=2))
        if self.sentencepiece:
            (folder / "tokenizer.model").write_bytes(self.sentencepiece)


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


# --- Hides control-token text from a tokenizer.json, so that it is encoded as ordinary text.


def escape(value: Any, vocabulary: Vocabulary) -> Any:
    """A copy of nested data in which `vocabulary.encode` will find no control token."""
    if isinstance(value, dict):
        return {escape(key, vocabulary): escape(item, vocabulary) for key, item in value.items()}
    if isinstance(value, list):
        return [escape(item, vocabulary) for item in value]
    if not isinstance(value, str) or not vocabulary.control_text.search(value):
        return value
    escaped = vocabulary.control_text.sub(lambda found: _broken(found[0]), value)
    # Some tokenizers look for control tokens after normalising, or can build one from its letters.
    ids = set(vocabulary.encode(escaped).tolist())
    for text in vocabulary.controls:
        if text in value and vocabulary.added_ids.get(text) in ids:
            raise RowError("This tokenizer cannot write a control token as ordinary text. Remove it.", text)
    return escaped


def _broken(text: str) -> str:
    return text[0] + BREAKER + text[1:]


# --- From a template's text, with the places of its replies, to tokens and masks.


class Part(NamedTuple):
    """The text of one training sequence, and the `start:end` of each reply that it trains."""

    text: str
    replies: list[tuple[int, int]]
    indices: list[int]  # of those replies among the messages


def samples_of(part: Part, vocabulary: Vocabulary) -> list[Sample]:
    """Trains each `start:end` span of the text after the tokens that `text[:start]` has on its own."""
    text, replies, _ = part
    cuts = sorted({0, *(found.start() for found in vocabulary.boundary.finditer(text))})
    pieces = [vocabulary.encode(text[start:end]) for start, end in pairwise([*cuts, len(text)])]
    offsets = [0, *accumulate(map(len, pieces))]
    tokens = np.concatenate(pieces)

    def cut_at(position: int) -> tuple[int, np.ndarray, bool]:
        """`text[:position]` is `tokens[:shared]` and a tail. Does the tail stay as it is in `tokens`?"""
        piece = max(bisect_left(cuts, position) - 1, 0)
        tail = vocabulary.encode(text[cuts[piece] : position])
        stays = tail.tobytes() == pieces[piece][: len(tail)].tobytes()
        return offsets[piece], tail, stays

    samples = []
    spans = []
    for start, end in replies:
        shared, tail, clean_start = cut_at(start)
        end_shared, end_tail, clean_end = cut_at(end)
        if clean_start and clean_end:
            spans.append((shared + len(tail), end_shared + len(end_tail)))
        else:  # say, a reply's first newline fuses with its header's last: a server never sees that token
            if spans and end == replies[-1][1]:  # keep the conversation's end in the last sample
                samples.append(make_sample(tokens, spans))
                spans = []
            alone = np.concatenate([tokens[:shared], tail, vocabulary.encode_continuation(text[start:end])])
            samples.append(make_sample(alone, [(shared + len(tail), len(alone))]))
            check_split_size(len(samples), len(samples) * len(alone))
    if spans:
        samples.append(make_sample(tokens, spans))
    return samples
