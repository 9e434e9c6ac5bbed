"""Results on standard output and all else on standard error, from one rank."""

import logging
import sys
from collections.abc import Mapping

from finetune.data.findings import printable
from finetune.ranks.distributed import get_rank


def log_to_stderr() -> None:
    """Standard output is for results alone."""
    logger = logging.getLogger("finetune")
    if not logger.hasHandlers():  # a caller who set logging up keeps their own handlers
        logging.basicConfig(format="%(message)s")
    if get_rank() > 0:
        logger.setLevel(logging.ERROR)
    elif logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)


def say(text: str, end: str = "\n") -> None:
    """From one rank, and with nothing that a terminal would obey or could not print."""
    if get_rank() == 0:
        encoding = sys.stdout.encoding or "utf-8"
        print(printable(text).encode(encoding, "backslashreplace").decode(encoding), end=end, flush=True)


def say_labelled(texts: Mapping[str, str]) -> None:
    for label, text in texts.items():
        say(f"{label.capitalize() + ':':10}" + text.strip().replace("\n", "\n" + " " * 10))
    say("")


class GrowingText:
    """Prints only what was added since the last call."""

    def __init__(self) -> None:
        self.shown = 0

    def show(self, text: str, is_whole: bool) -> None:
        text = text + "\n" if is_whole else text.rstrip("\ufffd")  # a character may span tokens
        say(text[self.shown :], end="")
        self.shown = max(self.shown, len(text))
