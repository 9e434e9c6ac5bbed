"""What `generate`, `chat` and `eval` share: the checks before any weights, the models, and their output."""

import gc
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch

from finetune.args import require
from finetune.build.quantise import check_base_dtype
from finetune.data.findings import printable
from finetune.errors import UserError, did_you_mean
from finetune.inference.loading import require_base_dtype
from finetune.inference.runner import Runner
from finetune.inference.sampling import Answer, Sampling, answer_all
from finetune.inference.saved import open_saved
from finetune.ranks.distributed import get_device, get_rank, get_world_size, join_ranks, together
from finetune.ranks.hardware import resolve_dtype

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
    """Create it on every rank. With `compare` as None, the base is compared if it is known.

    A chat holds its models at the same time, in one process. The other commands load one after the other.
    """

    def __init__(
        self,
        path: str,
        base: str,
        compare: bool | None,
        pp_degree: int,
        base_dtype: str,
        settings: Mapping[str, str],
        is_chat: bool = False,
    ) -> None:
        join_ranks()
        log_to_stderr()
        self.pp_degree, self.is_chat = pp_degree, is_chat
        with together():
            require_base_dtype(base_dtype)
            ranks = get_world_size()
            require(
                pp_degree > 0 and ranks % pp_degree == 0,
                "--pp_degree",
                f"must divide the number of ranks, which is {ranks}. Launch with `torchrun --nproc-per-node`",
            )
            self.saved = saved = open_saved(path, base, settings)
            self.dtype = resolve_dtype(saved.settings.param_dtype, get_device())
            self.base_dtype = "" if getattr(torch, base_dtype, None) == self.dtype else base_dtype
            if self.base_dtype and saved.adapter:
                saved.whole = None  # training quantised the base, and not the merged copy in the checkpoint
            compare = bool(saved.base_name) if compare is None else compare
            require(compare or not (base and saved.whole), "--base", "has no use here without --compare")
            self.args = (saved.whole or saved.base).args
            check_base_dtype(self.base_dtype, self.args)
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
        trained_on = saved.settings.base_dtype
        if trained_on in ("float8", "nf4") and not base_dtype:
            logger.info(
                f"Using the original weights. For those that it trained on, add --base_dtype {trained_on}"
            )

    def load(self, name: str) -> Runner:
        if self.pp_degree > 1:
            gc.collect()  # schedules refer back to their runner, which keeps the earlier model alive
        with together():
            weights = self.saved.base_weights() if name == "base" else self.saved.tuned_weights()
        # The runner waits for other ranks only to form its group, before anything in it can fail.
        with together(), self.explain_out_of_memory():
            return Runner(weights, self.dtype, self.pp_degree, self.base_dtype)

    @contextmanager
    def explain_out_of_memory(self, *mends: str) -> Iterator[None]:
        """`mends` would make the work in the body smaller. Those that make the model smaller are added."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not _is_out_of_memory(error):
                raise
            helpful = "; ".join([*mends, *self._mends_for_weights()])
            raise UserError(f"Out of memory. What helps: {helpful}") from error

    def _mends_for_weights(self) -> list[str]:
        is_quantised = self.base_dtype in ("float8", "nf4")
        can_spread = not self.is_chat and self.pp_degree < self.args.n_layers
        mends = {
            "quantise the weights with `--base_dtype float8` or `nf4`": not is_quantised,
            "use `--base_dtype nf4`": self.base_dtype == "float8",
            "use `--param_dtype bfloat16`": self.dtype == torch.float32,
            "leave out --compare, which holds two models": self.is_chat and len(self.names) > 1,
            "use `generate`, whose --pp_degree spreads the layers over GPUs": self.is_chat,
            "spread the layers over more GPUs with torchrun and --pp_degree": can_spread,
            "use a device with more memory": True,
        }
        return [mend for mend, applies in mends.items() if applies]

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

        mends = ["shorten the prompts or lower --max_tokens"]
        if min(len(prompts), sampling.batch_size) > 1:
            mends.insert(0, "lower --batch_size")
        on_token = show_more if stream else None
        with self.explain_out_of_memory(*mends):
            answers = answer_all(runner, prompts, self.tokenizer.stop_ids, sampling, on_token)
        if stream and answers[0].finish == "length":
            logger.warning(f"(cut off at --max_tokens {sampling.max_tokens})")
        return answers


def _is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        return True
    # A pipeline stage wraps what its layers raise in an error of its own.
    return error.__cause__ is not None and _is_out_of_memory(error.__cause__)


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
