"""What `generate`, `chat` and `eval` share: the checks before any weights, the models, and their output."""

import gc
import logging
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from finetune.args import require
from finetune.data.findings import printable
from finetune.distributed import get_device, get_rank, get_world_size, join_ranks, together
from finetune.errors import UserError, did_you_mean
from finetune.hardware import resolve_dtype
from finetune.inference.runner import Runner
from finetune.inference.sampling import Answer, Sampling, answer_all
from finetune.inference.saved import open_saved

logger = logging.getLogger(__name__)

MODEL_SETTINGS = ("param_dtype", "chat_template", "chat_template_kwargs")


def log_to_stderr() -> None:
    """Standard output is for results alone."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("finetune").setLevel(logging.ERROR if get_rank() else logging.INFO)


def require_known(settings: Mapping[str, str], allowed: Iterable[str], options: Iterable[str]) -> None:
    for key in settings:
        if not any(key == name or key.startswith(f"{name}.") for name in allowed):
            hint = did_you_mean(key, [*allowed, *options])
            raise UserError(f"--{key} is not an option of this command.{hint} See --help")


class Session:
    """Create it on every rank. With `compare` as None, the base is compared if it is known."""

    def __init__(
        self, path: str, base: str, compare: bool | None, pp_degree: int, settings: Mapping[str, str]
    ) -> None:
        join_ranks()
        log_to_stderr()
        self.pp_degree = pp_degree
        with together():
            ranks = get_world_size()
            require(
                pp_degree > 0 and ranks % pp_degree == 0,
                "--pp_degree",
                f"must divide the number of ranks, which is {ranks}. Launch with `torchrun --nproc-per-node`",
            )
            self.saved = saved = open_saved(path, base, settings)
            compare = bool(saved.base_name) if compare is None else compare
            require(compare or not (base and saved.whole), "--base", "has no use here without --compare")
            self.args = (saved.whole or saved.base).args
            layers = self.args.n_layers
            require(pp_degree <= layers, "--pp_degree", f"must be at most the model's {layers} layers")
            self.tokenizer = saved.tokenizer()
            if self.tokenizer.vocab_size > self.args.vocab_size:
                raise UserError(
                    f"The tokenizer of {path} has more tokens than the model. Use the model's own"
                )
        self.names = ["base", "tuned"] if compare else ["tuned"]
        for notice in self.tokenizer.notices:
            logger.warning(notice)

    def load(self, name: str) -> Runner:
        if self.pp_degree > 1:
            gc.collect()  # schedules refer back to their runner, which keeps the earlier model alive
        with together():
            weights = self.saved.base_weights() if name == "base" else self.saved.tuned_weights()
        return Runner(weights, resolve_dtype(self.saved.settings.param_dtype, get_device()), self.pp_degree)

    def answer(
        self, runner: Runner, prompts: list[list[int]], sampling: Sampling, stream: bool = False
    ) -> list[Answer]:
        """With `stream`, the only prompt's answer is printed as it grows."""
        if (longest := max(map(len, prompts))) > (self.args.max_positions or longest):
            logger.warning(f"A prompt has {longest} tokens; the model was made for {self.args.max_positions}")
        shown = 0

        def show_more(answer: Answer) -> None:
            nonlocal shown
            text = self.tokenizer.decode(answer.tokens)
            text = text + "\n" if answer.finish else text.rstrip("\ufffd")  # a character may span tokens
            say(text[shown:], end="")
            shown = max(shown, len(text))

        answers = answer_all(
            runner, prompts, self.tokenizer.stop_ids, sampling, show_more if stream else None
        )
        if stream and answers[0].finish == "length":
            logger.warning(f"(cut off at --max_tokens {sampling.max_tokens})")
        return answers


def say(text: str, end: str = "\n") -> None:
    """From one rank, and with nothing that a terminal would obey or could not print."""
    if get_rank() == 0:
        encoding = sys.stdout.encoding or "utf-8"
        print(printable(text).encode(encoding, "backslashreplace").decode(encoding), end=end, flush=True)


def say_labelled(texts: Mapping[str, str]) -> None:
    for label, text in texts.items():
        say(f"{label.capitalize() + ':':10}" + text.strip().replace("\n", "\n" + " " * 10))
    say("")


def require_new_file(out: str) -> None:
    path = Path(out).expanduser()
    require(
        not os.path.lexists(path), "--out", f"is {out}, which exists. Nothing is overwritten: name another"
    )
    writable = path.parent.is_dir() and os.access(path.parent, os.W_OK)
    require(writable, "--out", f"is {out}, whose folder is missing or read-only. Name another")


def write_new_file(out: str, text: str) -> None:
    with together():
        if get_rank() == 0:
            with Path(out).expanduser().open("x", encoding="utf-8", errors="backslashreplace") as file:
                file.write(text)
    logger.info(f"Wrote {out}")
