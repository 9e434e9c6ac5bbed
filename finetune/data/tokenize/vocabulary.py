"""A Hugging Face tokenizer.json with its config: text to ids, with users' control-token text kept as text."""

import json
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from finetune.data.tokenize.shared import any_of, remembering
from finetune.data.tokenize.word_cache import WordCache, words_are_independent
from finetune.errors import UserError
from finetune.json_file import read_json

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
