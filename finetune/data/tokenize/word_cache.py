"""Most tokenizers never join a word to the one before it. Looking words up then beats encoding them."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import tokenizers
from tokenizers import normalizers, pre_tokenizers

WORD_START = re.compile(r"(?<=[!-~])(?= )")  # before a space that follows a visible ASCII character
MAX_WORDS = 300_000
MAX_WORD_LENGTH = 40


class WordCache(dict[str, bytes]):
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

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(b"".join(map(self.__getitem__, WORD_START.split(text))), np.int32)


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
