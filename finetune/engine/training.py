"""Our own transformer in training, on the fastest path that fits and gives the right results.

The paths, from the fastest: replayed as CUDA graphs, compiled with fused LoRA, compiled, and plain.
"""

import gc
import logging
import warnings
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from finetune.args import TrainArgs
from finetune.build.base_model import ModelSource
from finetune.build.memory import Keep, MemoryModel, MemoryPlan
from finetune.build.path_check import (
    PLAIN_PATH,
    CheckedPath,
    Mismatch,
    Reference,
    Result,
    result_of,
    take_first_right_path,
)
from finetune.build.speedups import fuses, speed_up_transformer, undo_speed_up
from finetune.data.batches import build_batch
from finetune.data.types import Sample
from finetune.engine.graphs import Replayer, replays
from finetune.engine.own import OwnEngine, dummy_batch
from finetune.loss import CHUNK_LOGITS
from finetune.model.attention import branches, to_device
from finetune.model.kernels.attention import LONG_DOCUMENT
from finetune.ranks.group import fail_on_all_ranks, from_all_ranks, get_device
from finetune.ranks.hardware import resolve_compile
from finetune.ranks.memory import memory_available
from finetune.ranks.mesh import Parallel
from finetune.records import Batch
from finetune.vision.markers import FIRST_IMAGE_ID
from finetune.wrapped_model import load_model

logger = logging.getLogger(__name__)

COMPILER_LOGS = ("torch._dynamo", "torch._inductor", "torch._functorch", "torch.fx", "torch.utils._sympy")
# Before the first step, short trial passes check each fast path's results against the plain path's.
MOST_TRIAL_TOKENS = {"cuda": 2048, "mps": 256, "cpu": 512}
FEWEST_TRIAL_TOKENS = 64
FEWEST_TRIAL_DOCUMENTS = 3
CPU = torch.device("cpu")


class TrainingEngine(OwnEngine):
    def __init__(
        self,
        args: TrainArgs,
        source: ModelSource,
        token_ids: list[int],
        parallel: Parallel,
        dtype: torch.dtype,
    ) -> None:
        device = get_device()
        with fail_on_all_ranks():
            can_compile = resolve_compile(args.compile, device, dtype)
        self.compiled = all(from_all_ranks(can_compile))
        self.available = min(from_all_ranks(memory_available(device)))
        self.memory = MemoryModel(args, source.args, dtype, device.type, self.compiled, parallel.degrees)
        if device.type == "cuda" or args.cuda_graphs is True:
            self.memory.replayed = replays(self.memory, self.available, device)
        self.plan, explanation = self.memory.choose(self.available)
        logger.info(explanation)
        model = load_model(
            source,
            args.lora,
            self.plan,
            dtype,
            base_dtype=args.base_dtype,
            compile=self.compiled,
            seed=args.seed,
            token_ids=token_ids,
            parallel=parallel,
        )
        super().__init__(model, parallel, device, dtype)
        self.settings = args
        self.may_replay = args.cuda_graphs is not False
        self.ranks_wait = parallel.splits_a_pass
        self.full_tokens = args.batch_size * args.seq_len
        self.params = dict(model.named_parameters())
        self.replayer: Replayer | None = None

    def loss(self, batch: Batch) -> Tensor:
        if self.replayer and not torch.is_grad_enabled():
            return self._after_replay(self.replayer, self.replayer.score(batch))
        return super().loss(batch)

    def backward(self, batch: Batch, factor: Tensor) -> Tensor:
        if self.replayer:
            return self._after_replay(self.replayer, self.replayer.backward(batch, factor))
        return super().backward(batch, factor)

    def _after_replay(self, replayer: Replayer, loss: Tensor) -> Tensor:
        """Stops replaying if a recording failed. `loss` then came from an ordinary pass, so it is right."""
        self.recordings = replayer.attempts
        if replayer.problem:
            logger.warning(f"A CUDA graph failed: {replayer.problem}. Going on without CUDA graphs")
            self.replayer = None
        return loss

    def warm_up(
        self, batches: Iterator[Batch], longest_sample: int, has_eval: bool, by_log_probs: bool = False
    ) -> None:
        if not self.compiled:
            return
        logger.info(
            "Compiling kernels, once for all lengths. This can take a minute; later runs use the cache"
        )
        uses_cudnn = self.has_cudnn and self.padded_length(longest_sample) >= LONG_DOCUMENT
        trial = partial(self._trial, self._trial_batches(batches, uses_cudnn), has_eval, by_log_probs)

        def path(name: str, memory: MemoryModel) -> CheckedPath:
            return CheckedPath(name, partial(self._take_path, memory, uses_cudnn, has_eval), memory.replayed)

        unreplayed = replace(self.memory, replayed=False)
        paths = [path("with CUDA graphs", self.memory)] if self.memory.replayed else []
        paths.append(path("without CUDA graphs", unreplayed))
        if fuses(self.settings.lora, self.args, self.device, self.degrees.tp):
            paths.append(path("without fused LoRA", replace(unreplayed, may_fuse=False)))
        paths.append(path(PLAIN_PATH, replace(unreplayed, compiled=False)))

        with self._on_leanest_plain_path():
            reference = Reference("the plain path", self.model, self.model.layers, self.dtype, trial)
        with _quiet_compiler():
            take_first_right_path(paths, reference, trial, self.settings.compile is True, self.ranks_wait)
        if self.replayer:
            self.replayer.retire_recordings()  # the trials' graphs were captured with dropout off

    def check_against_cpu(self, batches: Iterator[Batch], has_eval: bool, by_log_probs: bool = False) -> str:
        """Compares this device's passes with the CPU's in fp32. Says how they agree, or raises `Mismatch`."""
        trial = partial(self._trial, self._trial_batches(batches, uses_cudnn=False), has_eval, by_log_probs)
        dtype = self.dtype
        with self._on_leanest_plain_path(), _weights_on_cpu(self.model):
            self.device, self.dtype = CPU, torch.float32
            reference = Reference("the CPU", self.model, self.model.layers, dtype, trial)
        return reference.agreement(*reference.compare(reference.run(trial)))

    def _take_path(self, memory: MemoryModel, uses_cudnn: bool, has_eval: bool) -> None:
        if self.replayer:
            self.replayer = None
            gc.collect()  # frees the graphs' pool, which holds a whole pass's memory
        plan, explanation = memory.choose(self.available)
        if plan != self.plan:
            logger.info(explanation)
        self.memory, self.plan = memory, plan
        self._apply(plan, memory.compiled)
        if memory.compiled:
            self._compile_ahead(uses_cudnn, has_eval)
            if memory.replayed:
                # A reference cycle would keep the graphs' memory allocated after the run.
                self.replayer = Replayer(weakref.proxy(self))

    @contextmanager
    def _on_leanest_plain_path(self) -> Iterator[None]:
        """Runs the body uncompiled, recomputing every block. Then restores the path, `device` and `dtype`."""
        usual = self.device, self.dtype
        keeps = tuple(max(keep, Keep.INPUT) for keep in self.plan.keeps)
        self._apply(MemoryPlan(keeps, tile=MOST_TRIAL_TOKENS["cuda"]), compiled=False)
        yield
        self.device, self.dtype = usual
        self._apply(self.plan, self.memory.compiled)

    def _apply(self, plan: MemoryPlan, compiled: bool) -> None:
        self.compiled = compiled
        undo_speed_up(self.model.layers)
        lora, may_fuse = self.settings.lora, self.memory.may_fuse
        speed_up_transformer(
            self.model, plan, lora, compiled, self.device, self.dtype, self.degrees.tp, may_fuse
        )

    def _compile_ahead(self, uses_cudnn: bool, has_eval: bool) -> None:
        """Compiles on dummy batches, so no wait or failure comes mid-run. Leaves no gradient or update."""
        # The compiler tunes its kernels for the first size that it sees.
        tokens = self.padded_length(min(self.full_tokens, LONG_DOCUMENT))
        batches = [dummy_batch(tokens, tokens)]
        if uses_cudnn:
            batches.append(dummy_batch(tokens, tokens, is_one_document=True))
        try:
            for batch in batches:
                if has_eval:
                    self.model.eval()
                    with torch.no_grad():
                        self.loss(batch)
                    self.model.train()
                self.loss(batch).backward()
        finally:
            self.model.train().zero_grad()

    def _trial(self, batches: list[Batch], has_eval: bool, by_log_probs: bool) -> list[Result]:
        def loss_of(batch: Batch) -> Tensor:
            if not by_log_probs:
                return self.loss(batch)
            # Checks cross-entropy: a preference loss subtracts near-equal terms, so is too noisy to compare.
            return -(self.log_probs(batch) * to_device(batch.loss_weights, self.device)).sum()

        results = []
        replayer = self.replayer
        for batch in batches:
            losses = {}
            if has_eval:
                with torch.no_grad():
                    losses["eval loss"] = replayer.score(batch) if replayer else loss_of(batch)
            if replayer:
                losses["loss"] = replayer.backward(batch, torch.ones((), device=self.device))
                if replayer.problem:
                    raise Mismatch(replayer.problem)
            else:
                losses["loss"] = loss_of(batch)
                losses["loss"].backward()
            results.append(result_of(losses, ((name, param.grad) for name, param in self.params.items())))
            self.model.zero_grad()
        return results

    def _trial_batches(self, batches: Iterator[Batch], uses_cudnn: bool) -> list[Batch]:
        """Small batches for comparing paths, made of the first documents in `batches`.

        They have at most half of a micro-batch's tokens and logits: the plain path takes twice the memory.
        """
        tokens = max(min(self.full_tokens // 2, MOST_TRIAL_TOKENS[self.device.type]), FEWEST_TRIAL_TOKENS)
        rows = min(tokens, CHUNK_LOGITS[self.device.type] // self.args.vocab_size // 2)
        documents = (batch.x[path] for batch in batches for _, path in branches(batch.positions))

        samples, room = [], tokens
        for document in islice(documents, tokens):
            longest = min(tokens // FEWEST_TRIAL_DOCUMENTS, room)
            # Keeps both ends: the start may be a shared prefix, and the end tells documents apart.
            if len(document) > longest:
                document = np.concatenate([document[: longest // 2], document[-(longest - longest // 2) :]])
            samples.append(_all_trained(np.append(document, document[0])))
            room -= len(document)
            if room < 2:
                break

        trials = [build_batch(samples, share_prefixes=True).padded(tokens)]
        if uses_cudnn:
            long_document = _all_trained(np.resize(trials[0].x, LONG_DOCUMENT + 1))
            trials.append(build_batch([long_document], share_prefixes=False))
        return [_with_spread_targets(batch, rows) for batch in trials]


def _all_trained(tokens: np.ndarray) -> Sample:
    return Sample(tokens, np.ones(len(tokens), bool))


def _with_spread_targets(batch: Batch, count: int) -> Batch:
    """Scores `count` tokens from the later half of the positions.

    Prompts count too: on answers that the model knows, the loss is near zero and mostly rounding.
    Early positions do not: trained models have huge activations in a document's first tokens.
    """
    late = np.flatnonzero(batch.positions >= np.median(batch.positions))
    rows = late[np.linspace(0, len(late) - 1, count).astype(np.int64)]
    counts = 1 + np.arange(count, dtype=np.float32) % 2
    targets = np.where(batch.y[rows] < FIRST_IMAGE_ID, batch.y[rows], 0)  # an image token has no logit
    return replace(batch, loss_positions=rows, targets=targets, loss_weights=counts)


@contextmanager
def _quiet_compiler() -> Iterator[None]:
    """Hides the compiler's warnings, which are about choices that a user cannot change. Errors show."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=r"(torch|triton)\b")
        for log in map(logging.getLogger, COMPILER_LOGS):
            stack.callback(log.setLevel, log.level)
            log.setLevel(logging.ERROR)
        yield


class _ToCpu(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.to(CPU, torch.float32)  # a Mac's CPU is many times slower in 16 bits


@contextmanager
def _weights_on_cpu(model: nn.Module) -> Iterator[None]:
    """Makes each weight read as an fp32 CPU copy, made on access, so the model is never in memory twice."""
    places = [
        (module, name) for module in model.modules() for name, _ in module.named_parameters(recurse=False)
    ]
    for module, name in places:
        parametrize.register_parametrization(module, name, _ToCpu(), unsafe=True)
    yield
    for module, name in places:
        parametrize.remove_parametrizations(module, name, leave_parametrized=False)
