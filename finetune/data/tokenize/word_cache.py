"""Most tokenizers never join a word to the one before it. Looking words up then beats encoding them."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import tokenizers
from tokenizers import normalizers, pre_tokenizers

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
