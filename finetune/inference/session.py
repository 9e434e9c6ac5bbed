"""The models that `generate`, `chat` and `eval` use."""

import gc
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import torch

from finetune.args import require
from finetune.build.adapters import QUANTISED, check_base_dtype
from finetune.errors import SharedError, UserError
from finetune.inference.output import GrowingText, log_to_stderr
from finetune.inference.runner import Runner, require_base_dtype
from finetune.inference.sampler import Answer, Decode, Sampling, answer_all, decode
from finetune.inference.saved import SavedModel, open_saved
from finetune.model.families.known import FAMILIES
from finetune.ranks.group import fail_on_all_ranks, get_device, get_world_size, join_ranks
from finetune.ranks.hardware import resolve_dtype
from finetune.tasks.preference_losses import needs_reference

logger = logging.getLogger(__name__)

# --- What to tell a user whose saved model ran out of memory.


@contextmanager
def advise_on_memory(mends: Iterable[str]) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not _is_out_of_memory(error):
            raise
        raise UserError(f"Out of memory. What helps: {'; '.join(mends)}") from error


def mends_for_weights(
    dtype: torch.dtype, base_dtype: str, *, is_chat: bool, compares: bool, has_layers_to_spread: bool
) -> list[str]:
    """What would make the model smaller on this device."""
    mends = []
    if base_dtype == "float8":
        mends.append("use `--base_dtype nf4`")
    elif base_dtype != "nf4":
        mends.append("quantise the weights with `--base_dtype float8` or `nf4`")
    if dtype == torch.float32:
        mends.append("use `--param_dtype bfloat16`")
    if is_chat:
        if compares:
            mends.append("leave out --compare, which holds two models")
        mends.append("use `generate`, whose --pp_degree spreads the layers over GPUs")
    elif has_layers_to_spread:
        mends.append("spread the layers over more GPUs with torchrun and --pp_degree")
    return [*mends, "use a device with more memory"]


def _is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        return True
    # A pipeline stage wraps what its layers raise in an error of its own.
    return error.__cause__ is not None and _is_out_of_memory(error.__cause__)


# --- The models that `generate`, `chat` and `eval` use: checked before any weights are read, then loaded.


class Session:
    """Create it on every rank. With `compare` as None, the base is compared if it is known.

    A chat holds its models at the same time, in one process. The other commands load one after the other.
    """

    def __init__(
        self,
        path: str | SavedModel,
        base: str,
        compare: bool | None,
        pp_degree: int,
        base_dtype: str,
        settings: Mapping[str, str],
        is_chat: bool = False,
    ) -> None:
        join_ranks()
        log_to_stderr()
        self.pp_degree = pp_degree
        self.is_chat = is_chat
        with fail_on_all_ranks():
            require_base_dtype(base_dtype)
            _require_whole_pipelines(pp_degree)
            saved = open_saved(path, base, settings) if isinstance(path, str) else path
            self.saved = saved
            self.args = (saved.whole or saved.base).args
            self.dtype = resolve_dtype(saved.settings.param_dtype, get_device(), self.args.fits_float16)
            if saved.needed_dtype and saved.settings.param_dtype == "auto" and self.dtype != torch.float32:
                self.dtype = getattr(torch, saved.needed_dtype)
            self.base_dtype = "" if getattr(torch, base_dtype, None) == self.dtype else base_dtype
            if self.base_dtype and saved.adapter:
                saved.whole = None  # training quantised the base, and not the merged copy in the checkpoint
            if compare is None:
                compare = bool(saved.base_name)
            uses_base = compare or bool(saved.adapter) or needs_reference(saved.settings.preference)
            require(uses_base or not base, "--base", "has no use here without --compare")

            if self.args.is_fallback:
                from finetune.engine.fallback import CANNOT

                require(not self.base_dtype, "--base_dtype", f"{CANNOT}. Remove it")
                require(pp_degree == 1, "--pp_degree", f"{CANNOT}. Remove it")
            check_base_dtype(self.base_dtype, self.args)
            layers = self.args.n_layers
            require(pp_degree <= layers, "--pp_degree", f"must be at most the model's {layers} layers")
            has_stages = pp_degree == 1 or "pp_degree" in FAMILIES[self.args.family].splits
            require(
                has_stages, "--pp_degree", f"cannot split a {self.args.family} model. Try --base_dtype nf4"
            )
            self.tokenizer = saved.tokenizer()
            if self.tokenizer.vocab_size > self.args.vocab_size:
                raise UserError("The tokenizer of PATH has more tokens than the model. Use the model's own")
        self.names = ["base", "tuned"] if compare else ["tuned"]
        self._is_first_load = True

        for notice in self.tokenizer.notices:
            logger.warning(notice)
        trained_on = saved.settings.base_dtype
        if trained_on in QUANTISED and not base_dtype:
            logger.info(
                f"Using the original weights. For those that it trained on, add --base_dtype {trained_on}"
            )

    def load(self, name: str, adapter: Path | None = None) -> Runner:
        """`adapter` goes on the base."""
        if self.pp_degree > 1:
            gc.collect()  # schedules refer back to their stage, which keeps the earlier model alive
        if self._is_first_load:
            self.saved.prefer_adapter()
            if "base" in self.names or not self.saved.whole:
                self.saved.check_base()
            self._is_first_load = False
        with fail_on_all_ranks():
            weights = self.saved.base_weights(adapter) if name == "base" else self.saved.tuned_weights()
        # The runner waits for other ranks only to form its group, before anything in it can fail.
        with fail_on_all_ranks(), self.explain_out_of_memory():
            if weights.stored.args.is_fallback:
                from finetune.inference.fallback import FallbackRunner

                return FallbackRunner(weights, self.dtype)
            return Runner(weights, self.dtype, self.pp_degree, self.base_dtype)

    def explain_out_of_memory(self, *mends: str) -> AbstractContextManager[None]:
        """`mends` would make the work in the body smaller. Those that make the model smaller are added."""
        for_weights = mends_for_weights(
            self.dtype,
            self.base_dtype,
            is_chat=self.is_chat,
            compares=len(self.names) > 1,
            has_layers_to_spread=self.pp_degree < self.args.n_layers,
        )
        if self.args.is_fallback:
            for_weights = [
                mend for mend in for_weights if "--base_dtype" not in mend and "--pp_degree" not in mend
            ]
        return advise_on_memory([*mends, *for_weights])

    def answer(
        self, runner: Runner, prompts: list[list[int]], sampling: Sampling, stream: bool = False
    ) -> list[Answer]:
        """With `stream`, the only prompt's answer is printed as it grows."""
        longest = max(len(prompt) for prompt in prompts)
        too_long = self.args.why_too_long(longest + sampling.max_tokens - 1)  # the last is never fed back
        if too_long:
            raise SharedError(
                f"A prompt has {longest} tokens and may get {sampling.max_tokens} more, {too_long}. "
                "Shorten it, or lower --max_tokens"
            )
        if self.args.max_positions and longest > self.args.max_positions:
            logger.warning(f"A prompt has {longest} tokens; the model was made for {self.args.max_positions}")
        printed = GrowingText()

        def show_more(answer: Answer) -> None:
            printed.show(self.tokenizer.decode(answer.tokens), is_whole=bool(answer.finish))

        mends = ["shorten the prompts or lower --max_tokens"]
        if min(len(prompts), sampling.batch_size) > 1:
            mends.insert(0, "lower --batch_size")
        on_token = show_more if stream else None
        decoder: Decode = decode
        if runner.args.is_fallback:
            from finetune.inference import fallback

            decoder = fallback.decode
        with self.explain_out_of_memory(*mends):
            answers = answer_all(runner, prompts, self.tokenizer.stop_ids, sampling, on_token, decoder)
        if stream and len(answers[0].tokens) == sampling.max_tokens:
            logger.warning(f"(cut off at --max_tokens {sampling.max_tokens})")
        elif stream and not self.tokenizer.decode(answers[0].tokens).strip():
            logger.warning("(the model stopped without an answer)")
        return answers


def _require_whole_pipelines(pp_degree: int) -> None:
    ranks = get_world_size()
    require(
        pp_degree > 0 and ranks % pp_degree == 0,
        "--pp_degree",
        f"must divide the number of ranks, which is {ranks}. Launch with `torchrun --nproc-per-node`",
    )
