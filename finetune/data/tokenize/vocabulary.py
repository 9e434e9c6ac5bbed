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

from finetune.data.tokenize.shared import any_of, cached_encoder, check_split_size, note_control_text
from finetune.data.types import RowError, Sample, make_sample
from finetune.errors import UserError
from finetune.files import read_json

# Inserted into control-token text in the data, so that the tokenizer does not match it as an added token. A
# normalizer removes the insert after that matching. Capitals and digits pass through `tojson` unchanged.
BREAKER = "QZ7BREAK4XJ"
OUR_KEY = "lean_finetune"  # in tokenizer_config.json
# A space after a visible ASCII character. A pattern that begins with a literal is found several times faster.
WORD_START = re.compile(r" (?<=[!-~] )")
MAX_CACHED_WORDS = 300_000
MAX_CACHED_WORD_LENGTH = 40


class Part(NamedTuple):
    """The text of one training sequence."""

    text: str
    replies: dict[int, tuple[int, int]]  # the index of a trained message -> its start and end in the text


class Vocabulary:
    """Wraps tokenizer.json. Text in the data must never become `controls`; `stops` are the EOS tokens."""

    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        try:
            self.backend = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # `tokenizers` raises a bare Exception
            raise UserError(f"Cannot read {path} ({error}). Copy or download it again.") from None
        self.backend.no_truncation()
        self.backend.no_padding()
        pieces = folder / "tokenizer.model"  # unused here, but `save` copies it for llama.cpp
        self.sentencepiece = pieces.read_bytes() if pieces.is_file() else b""

        self.config = read_json(folder / "tokenizer_config.json")
        if "added_tokens_decoder" not in self.config:  # older models list special tokens in another file
            self.config |= read_json(folder / "special_tokens_map.json")
        self.generation_config = read_json(folder / "generation_config.json")
        # A checkpoint's `eos_token` is the one that ends replies; the model's own is kept under our key.
        declared = self.config | self.config.get(OUR_KEY, {})
        named = {key: _content(value) for key, value in declared.items() if key.endswith("_token")}
        self.named_tokens = {key: text for key, text in named.items() if isinstance(text, str) and text}
        self._add_declared_tokens(folder)
        self.data_tokens: list[str] = declared.get("data_tokens", [])  # special tokens allowed in the data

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
        # Text on either side of a `boundary` token is tokenised independently, so it is cached in pieces.
        all_tokens = "\0".join(self.added_ids)
        self.boundary = any_of(
            t.content
            for t in tokens.values()
            if not (t.lstrip or t.normalized or t.single_word) and all_tokens.count(t.content) == 1
        )

    def __getstate__(self) -> dict[str, Any]:
        cached = ("encode", "_breaker_backend")
        return {key: value for key, value in vars(self).items() if key not in cached}

    def set_data_tokens(self, texts: list[str]) -> None:
        self.data_tokens = texts
        self.controls -= set(texts)
        self.control_text = any_of([*self.controls, BREAKER])

    def escape(self, value: Any, notes: set[str]) -> Any:
        """Inserts BREAKER into control-token text in nested data, so `encode` treats it as ordinary text."""
        return self._escaped(value) if note_control_text(value, self.control_text, notes) else value

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escaped(item) for item in value]
        if not isinstance(value, str) or not self.control_text.search(value):
            return value
        escaped = self.control_text.sub(lambda found: found[0][0] + BREAKER + found[0][1:], value)
        # Some tokenizers look for control tokens after normalising, or can build one from its letters.
        ids = set(self.encode(escaped).tolist())
        for text in self.controls:
            if text in value and self.added_ids.get(text) in ids:
                raise RowError("This tokenizer cannot write a control token as text. Remove it.", text)
        return escaped

    @cached_property
    def _breaker_backend(self) -> tokenizers.Tokenizer:
        """A copy of the backend that removes BREAKER."""
        spec = json.loads(self.backend.to_str())
        remove = {"type": "Replace", "pattern": {"String": BREAKER}, "content": ""}
        steps = [remove, spec["normalizer"]] if spec["normalizer"] else [remove]
        spec["normalizer"] = {"type": "Sequence", "normalizers": steps}
        return tokenizers.Tokenizer.from_str(json.dumps(spec))

    @cached_property
    def encode(self) -> Callable[[str], np.ndarray]:
        def encode(text: str) -> list[int]:
            backend = self._breaker_backend if BREAKER in text else self.backend
            return backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

        first_words, later_words = WordCache(encode), WordCache(lambda word: encode(" " + word))

        def encode_by_words(text: str) -> np.ndarray:
            first, *later = WORD_START.split(text)
            return np.frombuffer(first_words[first] + b"".join(map(later_words.__getitem__, later)), np.int32)

        return cached_encoder(encode_by_words if words_are_independent(self.backend) else encode)

    def encode_continuation(self, text: str) -> np.ndarray:
        """Encodes mid-sequence text: a dummy symbol absorbs the leading space that SentencePiece adds."""
        if self.backend.decode([*self.encode("a"), *self.encode("b")]) == "ab":
            return self.encode(text)
        return self.encode("☺" + text)[len(self.encode("☺")) :]

    def samples_of(self, part: Part) -> list[Sample]:
        """Tokenises a part, so that each reply follows the tokens that its prompt has when encoded alone."""
        text = part.text
        replies = [span for _, span in sorted(part.replies.items())]
        cuts = sorted({0, *(found.start() for found in self.boundary.finditer(text))})
        pieces = [self.encode(text[start:end]) for start, end in pairwise([*cuts, len(text)])]
        offsets = [0, *accumulate(map(len, pieces))]
        tokens = np.concatenate(pieces)

        def cut_at(position: int) -> tuple[int, np.ndarray, bool]:
            """Encodes `text[:position]` alone, which gives `tokens[:n]` and then a tail.

            Returns n, the tail, and whether `tokens` also continues with that tail.
            """
            piece = max(bisect_left(cuts, position) - 1, 0)
            tail = self.encode(text[cuts[piece] : position])
            stays = tail.tobytes() == pieces[piece][: len(tail)].tobytes()
            return offsets[piece], tail, stays

        samples = []
        spans = []
        for start, end in replies:
            shared, tail, clean_start = cut_at(start)
            end_shared, end_tail, clean_end = cut_at(end)
            if clean_start and clean_end:
                spans.append((shared + len(tail), end_shared + len(end_tail)))
            else:  # a token such as "\n\n" spans the reply's edge, unlike in serving, so encode it apart
                if spans and end == replies[-1][1]:  # keep the conversation's end in the last sample
                    samples.append(make_sample(tokens, spans))
                    spans = []
                reply = self.encode_continuation(text[start:end])
                alone = np.concatenate([tokens[:shared], tail, reply])
                samples.append(make_sample(alone, [(shared + len(tail), len(alone))]))
                check_split_size(len(samples), len(samples) * len(alone))
        if spans:
            samples.append(make_sample(tokens, spans))
        return samples

    def save(self, folder: Path, stops: list[str]) -> None:
        config = {key: item for key, item in self.config.items() if key not in ("chat_template", "auto_map")}
        if listed := config.get("additional_special_tokens"):
            config["additional_special_tokens"] = [_content(token) for token in listed]
        # The generic class follows tokenizer.json, while a model's own class may build another pipeline.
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


class WordCache(dict[str, bytes]):
    """Word -> its ids, as the bytes of int32s. Looking words up is faster than encoding them."""

    def __init__(self, encode: Callable[[str], list[int]]) -> None:
        self.encode_word = encode

    def __missing__(self, word: str) -> bytes:
        ids = np.array(self.encode_word(word), np.int32).tobytes()
        if len(word) <= MAX_CACHED_WORD_LENGTH:
            if len(self) >= MAX_CACHED_WORDS:
                self.clear()
            self[word] = ids
        return ids


def words_are_independent(backend: tokenizers.Tokenizer) -> bool:
    """Whether encoding word by word is exact: no stage of the tokenizer looks across a WORD_START."""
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
