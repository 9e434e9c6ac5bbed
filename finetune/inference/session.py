"""The models that `generate`, `chat` and `eval` use: checked before any weights are read, then loaded."""

import gc
import logging
import secrets
from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_type_hints

import torch
import torch.distributed as dist
from torch import Tensor

from finetune.args import TrainArgs
from finetune.build.adapters import (
    QUANTISED,
    check_base_dtype,
    import_bitsandbytes,
    projections_of,
    quantise_frozen,
    wrap_in_adapters,
)
from finetune.build.base_model import as_user_errors
from finetune.build.memory import advise_on_out_of_memory, what_helps
from finetune.console import say
from finetune.data.findings import count_of
from finetune.engine.backends import CANNOT, check_positions
from finetune.engine.base import Engine
from finetune.engine.own import OwnEngine
from finetune.engine.sampler import Answer, Sampling, answer_all
from finetune.errors import SharedError, UserError, require
from finetune.inference.confidence import confidence_of
from finetune.inference.saved import SavedModel, Weights, open_saved
from finetune.model.families.known import FAMILIES
from finetune.model.formats.adapters import read_adapter
from finetune.model.lora import plain_name
from finetune.ranks.group import fail_on_all_ranks, from_all_ranks, get_device, get_world_size, join_ranks
from finetune.ranks.hardware import resolve_dtype
from finetune.tasks.graders import Labels
from finetune.tasks.replies import without_thoughts
from finetune.tasks.trained_replies import leading_space
from finetune.vision.tower import ImageRows
from finetune.wrapped_model import cast_trainable, new_model, stream_weights

logger = logging.getLogger(__name__)

BASE_DTYPES = [kind for kind in get_args(get_type_hints(TrainArgs)["base_dtype"]) if kind]
IMAGE_SETTINGS = ("data.image_size", "data.image_folder", "cache_dir")  # flags of all three commands


class Trim(NamedTuple):
    """Cuts from a decoded answer the template's leading space, and all from the first stop text on."""

    lead: str
    stops: list[str]

    def __call__(self, text: str) -> str:
        end = min((text.index(stop) for stop in self.stops if stop in text), default=None)
        return text[:end].removeprefix(self.lead)


NO_TRIM = Trim("", [])


class Session:
    """A saved model and its base, ready to load. Create it on every rank.

    If `compare` is None, the base is compared whenever it is known. A chat keeps both models loaded, in
    one process; the other commands load one at a time.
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
        self.pp_degree = pp_degree
        self.is_chat = is_chat
        with fail_on_all_ranks():
            _check_options(pp_degree, base_dtype)
            self.saved = saved = open_saved(path, base, settings) if isinstance(path, str) else path
            self.args = (saved.whole or saved.base).args
            self.dtype = resolve_dtype(saved.settings.param_dtype, get_device(), self.args.fits_float16)
            if saved.needed_dtype and saved.settings.param_dtype == "auto" and self.dtype != torch.float32:
                self.dtype = getattr(torch, saved.needed_dtype)
            self.base_dtype = "" if getattr(torch, base_dtype, None) == self.dtype else base_dtype
            if self.base_dtype and saved.adapter:
                saved.whole = None  # use base plus adapter: training quantised the base, not the merge
            if compare is None:
                compare = bool(saved.base_name)
            uses_base = compare or bool(saved.adapter) or saved.settings.preference.needs_reference
            require(uses_base or not base, "--base", "has no use here without --compare")
            self._check_model()
            self.tokenizer = saved.tokenizer()
            if self.tokenizer.vocab_size > self.args.vocab_size:
                raise UserError("The tokenizer of PATH has more tokens than the model. Use the model's own")
        self.names = ["base", "tuned"] if compare else ["tuned"]
        self.shares_prefixes = not self.args.is_fallback
        self._is_first_load = True

        for notice in self.tokenizer.notices:
            logger.warning(notice)
        trained_on = saved.settings.base_dtype
        if trained_on in QUANTISED and not base_dtype:
            logger.info(
                f"Using the original weights. For those that it trained on, add --base_dtype {trained_on}"
            )

    def _check_model(self) -> None:
        """Refuses the options that this model cannot honour."""
        args = self.args
        require(not (args.is_fallback and self.base_dtype), "--base_dtype", f"{CANNOT}. Remove it")
        check_base_dtype(self.base_dtype, args)
        if self.pp_degree > 1:
            require(not args.is_fallback, "--pp_degree", f"{CANNOT}. Remove it")
            has_enough = self.pp_degree <= args.n_layers
            require(has_enough, "--pp_degree", f"must be at most the model's {args.n_layers} layers")
            can_split = "pp_degree" in FAMILIES[args.family].splits
            require(can_split, "--pp_degree", f"cannot split a {args.family} model. Try --base_dtype nf4")

    def check_length(self, longest: int) -> None:
        """Refuses to score a sample of so many tokens, if the model cannot run it. Call it on every rank."""
        if too_long := self.args.why_too_long(longest):
            raise SharedError(f"A sample has {longest} tokens, {too_long}. Lower --seq_len")
        with fail_on_all_ranks():
            check_positions(self.args, longest)

    def load(self, name: str, adapter: Path | None = None) -> Engine:
        """Loads the "tuned" or the "base" model. `adapter`, if given, is applied to the base.

        The images that the tokenizer has met are encoded first, so that the vision tower can be unloaded.
        """
        if self.pp_degree > 1:
            gc.collect()  # frees the previous model, which a pipeline's reference cycles keep alive
        if self._is_first_load:
            self.saved.prefer_adapter()
            if "base" in self.names or not self.saved.whole:
                self.saved.check_base()
            self._is_first_load = False
        with fail_on_all_ranks():
            weights = self.saved.base_weights(adapter) if name == "base" else self.saved.tuned_weights()
        images = ImageRows(
            self.tokenizer.vision, weights.stored, self.dtype, self.saved.settings.cache_folder
        )
        images.encode_all()
        with fail_on_all_ranks(), self.explain_out_of_memory():
            engine = load_engine(weights, self.dtype, self.pp_degree, self.base_dtype)
        engine.images = images
        return engine

    def explain_out_of_memory(self, *fixes: str) -> AbstractContextManager[None]:
        """Adds advice to out-of-memory errors: the caller's `fixes`, then ways to shrink the model."""
        is_own = not self.args.is_fallback
        can_spread = is_own and self.pp_degree < self.args.n_layers
        for_the_model = {
            "quantise the weights with `--base_dtype float8` or `nf4`": is_own
            and self.base_dtype not in QUANTISED,
            "use `--base_dtype nf4`": self.base_dtype == "float8",
            "use `--param_dtype bfloat16`": self.dtype == torch.float32,
            "leave out --compare, which holds two models": self.is_chat and len(self.names) > 1,
            "spread the layers over GPUs with torchrun and --pp_degree of `generate` or `eval`": can_spread,
            "use a device with more memory": True,
        }
        return advise_on_out_of_memory(what_helps(dict.fromkeys(fixes, True) | for_the_model))

    def sampling(
        self, max_tokens: int | None = None, seed: int | None = None, raw: bool = False, **options: Any
    ) -> Sampling:
        """Fills in the length that the run's replies need, and a fresh seed. Call it on every rank."""
        if max_tokens is None:
            replies = None if raw else self.saved.replies
            max_tokens = (replies and replies.max_tokens) or Sampling.max_tokens
            if self.args.length_limit:  # leave room for the prompt
                max_tokens = min(max_tokens, self.args.length_limit // 2)
        sampling = Sampling(max_tokens=max_tokens, seed=seed or 0, **options)
        is_random = sampling.temperature > 0
        require(is_random or sampling.n == 1, "--n", "would repeat one answer. Add --temperature 1")
        if is_random and seed is None:
            sampling.seed = from_all_ranks(secrets.randbelow(2**31))[0]
            logger.info(f"Sampling with seed {sampling.seed}")
        return sampling

    def trim(self, stop: str | list[str] | None = None, raw: bool = False) -> Trim:
        stops = [stop] if isinstance(stop, str) else stop or []
        require(all(stops), "--stop", "is empty, and would end every answer at once. Remove it")
        return Trim("" if raw else leading_space(self.tokenizer), stops)

    def answer(
        self,
        engine: Engine,
        prompts: list[list[int]],
        sampling: Sampling,
        stream: bool = False,
        trim: Trim = NO_TRIM,
    ) -> list[Answer]:
        """Answers the prompts, up to a stop token or text. `stream` prints a lone answer live."""
        longest = max(map(len, prompts))
        too_long = self.args.why_too_long(longest + sampling.max_tokens - 1)  # the last token is not an input
        if too_long:
            raise SharedError(
                f"A prompt has {longest} tokens and may get {sampling.max_tokens} more, {too_long}. "
                "Shorten it, or lower --max_tokens"
            )
        if self.args.max_positions and longest > self.args.max_positions:
            logger.warning(f"A prompt has {longest} tokens; the model was made for {self.args.max_positions}")
        stops = trim.stops
        stop_bytes = max((len(stop.encode(errors="replace")) for stop in stops), default=0)
        printed = 0  # characters of the answer printed so far

        def on_token(answer: Answer) -> None:
            nonlocal printed
            # A token has at least a byte. One more is decoded, as a first token may lose its space.
            tail = self.tokenizer.decode(answer.tokens[-stop_bytes - 1 :]) if stops else ""
            if answer.finish in ("", "length") and any(stop in tail for stop in stops):
                answer.finish = "stop"
            if stream:
                text = trim(self.tokenizer.decode(answer.tokens))
                if not answer.finish:  # holds back a partial character, and what may begin a stop text
                    text = text.rstrip("\ufffd")[: -stop_bytes or None]
                say(text[printed:], end="\n" if answer.finish else "")
                printed = max(printed, len(text))

        is_batch = len(prompts) * sampling.n > 1 and sampling.batch_size != 1
        fixes = ["lower --batch_size"] if is_batch else []
        with self.explain_out_of_memory(*fixes, "shorten the prompts or lower --max_tokens"):
            answers = answer_all(
                engine, prompts, self.tokenizer.stop_ids, sampling, on_token if stream or stops else None
            )
        if stream and answers[0].finish != "stop":
            logger.warning(f"(cut off at --max_tokens {sampling.max_tokens})")
        elif stream and not trim(self.tokenizer.decode(answers[0].tokens)).strip():
            logger.warning("(the model stopped without an answer)")
        return answers

    def record_of(self, answer: Answer, trim: Trim) -> dict[str, Any]:
        """The answer's text, confidence and finish, as `--out` holds them."""
        text = self.tokenizer.decode(answer.tokens)
        confidence = confidence_of(answer, trim._replace(lead="")(text), self.tokenizer.decode)
        return {"answer": trim(text), "confidence": None, "finish": answer.finish} | confidence

    def log_faults(self, records: list[dict[str, Any]], sampling: Sampling, raw: bool, always: bool) -> None:
        """Counts the answers that were cut off or are no label. If none is, it logs only if `always`."""
        whole = [without_thoughts(record["answer"]) for record in records if record["finish"] == "stop"]
        counts = {f"cut off at {sampling.max_tokens:,} tokens": len(records) - len(whole)}
        if self.saved.replies and self.saved.replies.labels and not raw:
            labels = Labels(Counter(self.saved.replies.labels))
            counts["none of the trained labels"] = sum(labels.find(text) is None for text in whole)
        if always or any(counts.values()):
            faults = ", ".join(f"{count:,} {fault}" for fault, count in counts.items())
            level = logging.WARNING if any(counts.values()) else logging.INFO
            logger.log(level, f"{count_of(len(records), 'answer')}: {faults}")


def _check_options(pp_degree: int, base_dtype: str) -> None:
    problem = f"must be one of {', '.join(BASE_DTYPES)}, not {base_dtype!r:.80}"
    require(base_dtype in ("", *BASE_DTYPES), "--base_dtype", problem)
    if base_dtype == "nf4":
        import_bitsandbytes("`--base_dtype nf4`")
    ranks = get_world_size()
    problem = f"must divide the number of ranks, which is {ranks}. Launch with `torchrun --nproc-per-node`"
    require(pp_degree > 0 and ranks % pp_degree == 0, "--pp_degree", problem)


def load_engine(weights: Weights, dtype: torch.dtype, stages: int = 1, base_dtype: str = "") -> Engine:
    """A saved model on this rank's device, or its part of a pipeline. Call it on every rank."""
    group = dist.new_subgroups(stages)[0] if stages > 1 else None  # needs all ranks, so before any can fail
    stored = weights.stored
    model = new_model(stored.args, dtype).requires_grad_(False)
    # Keep the adapter separate: merged into weights under 32 bits, most of a small update would round away.
    if weights.adapter and (dtype != torch.float32 or base_dtype):
        with as_user_errors():
            adapter = read_adapter(weights.adapter, stored)
        adapted = [
            name for name in projections_of(model) if f"{name}.lora_A.weight" in adapter.weights.shapes
        ]
        wrap_in_adapters(model, adapted, adapter.rank, adapter.scaling)
        cast_trainable(model, dtype)
    if base_dtype:
        quantise_frozen(model.layers, base_dtype, get_device())
    model.requires_grad_(False).eval()

    def read(name: str) -> Tensor:
        if name in stored.shapes:
            return weights.read(name)  # with the adapter's other changes merged in, such as token embeddings
        if plain_name(name) in stored.shapes:  # the base weight of a layer wrapped in LoRA
            return stored.read(plain_name(name))
        return adapter.weights.read(name)

    if group is not None:
        from finetune.inference.pipeline import PipelineEngine

        stage = PipelineEngine(model, dtype, group)
        for part in stage.own_modules():
            stream_weights(model.get_submodule(part), read, stored.shapes, prefix=f"{part}.")
        return stage
    stream_weights(model, read, stored.shapes)
    if stored.args.is_fallback:
        from finetune.engine.fallback import TransformersEngine

        return TransformersEngine(model, dtype)
    return OwnEngine(model, None, get_device(), dtype)
