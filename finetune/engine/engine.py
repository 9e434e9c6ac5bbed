"""The model on its device, run in the fastest way that fits: plain, compiled, or replayed as graphs."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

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
from finetune.engine.graphs import Replayer, replays
from finetune.engine.passes import (
    TRIAL_TOKENS,
    CompiledPasses,
    Passes,
    compile_ahead,
    quiet_compiler,
    trial_batches,
)
from finetune.model.kernels.attention import LONG_DOCUMENT
from finetune.ranks.group import from_all_ranks, get_device
from finetune.ranks.memory import memory_available, tune_allocator
from finetune.ranks.mesh import Parallel
from finetune.records import Batch
from finetune.wrapped_model import load_model

logger = logging.getLogger(__name__)

SummedLoss = Callable[[Passes, Batch], Tensor]


class Engine:
    def __init__(
        self,
        args: TrainArgs,
        source: ModelSource,
        token_ids: list[int],
        parallel: Parallel,
        dtype: torch.dtype,
        can_compile: bool,
    ) -> None:
        self.args = args
        self.parallel = parallel
        self.dtype = dtype
        self.device = get_device()
        self.full_tokens = args.batch_size * args.seq_len
        compiled = all(from_all_ranks(can_compile))
        self.available = min(from_all_ranks(memory_available(self.device)))
        self.memory = MemoryModel(args, source.args, dtype, self.device.type, compiled, parallel.degrees)
        if self.device.type == "cuda" or args.cuda_graphs is True:
            self.memory.replayed = replays(self.memory, self.available, self.device)
        self.plan, explanation = self.memory.choose(self.available)
        logger.info(explanation)
        tune_allocator(self.device)
        self.model = load_model(
            source,
            args.lora,
            self.plan,
            dtype,
            base_dtype=args.base_dtype,
            compile=compiled,
            seed=args.seed,
            token_ids=token_ids,
            parallel=parallel,
        )
        self.params = dict(self.model.named_parameters())
        self.passes = self._passes(compiled)
        self.replayer: Replayer | None = None
        self.recordings = 0

    def loss(self, batch: Batch) -> Tensor:
        if self.replayer and not torch.is_grad_enabled():
            return self._replayed(self.replayer, self.replayer.score(batch))
        return self.passes.loss(batch)

    def backward(self, batch: Batch, factor: Tensor) -> Tensor:
        if self.replayer:
            return self._replayed(self.replayer, self.replayer.backward(batch, factor))
        loss = self.passes.loss(batch)
        (loss * factor).backward()
        return loss.detach()

    def _replayed(self, replayer: "Replayer", loss: Tensor) -> Tensor:
        """The loss is right even if its recording was not."""
        self.recordings = replayer.attempts
        if replayer.problem:
            logger.warning(f"A CUDA graph failed: {replayer.problem}. Going on without CUDA graphs")
            self.replayer = None
        return loss

    def warm_up(
        self, batches: Iterator[Batch], longest_sample: int, has_eval: bool, summed_loss: SummedLoss
    ) -> None:
        """Compiles, and takes the fastest path on which `summed_loss` gives the plain path's results."""
        if not isinstance(self.passes, CompiledPasses):
            return
        logger.info(
            "Compiling kernels, once for all lengths. This can take a minute; later runs use the cache"
        )
        is_long = self.passes.has_cudnn and self.passes.padded_length(longest_sample) >= LONG_DOCUMENT
        trials = trial_batches(batches, self.full_tokens, self.model.args.vocab_size, self.device, is_long)
        trial = partial(self.trial, trials, has_eval, summed_loss)

        def path(name: str, memory: MemoryModel) -> CheckedPath:
            return CheckedPath(name, partial(self._take, memory, is_long, has_eval), memory.replayed)

        unreplayed = replace(self.memory, replayed=False)
        paths = [path("with CUDA graphs", self.memory)] if self.memory.replayed else []
        paths.append(path("without CUDA graphs", unreplayed))
        if fuses(self.args.lora, self.model.args, self.device, self.parallel.degrees.tp):
            paths.append(path("without fused LoRA", replace(unreplayed, may_fuse=False)))
        paths.append(path(PLAIN_PATH, replace(unreplayed, compiled=False)))

        with self.on_leanest_plain_path():
            reference = Reference("the plain path", self.model, self.model.layers, self.dtype, trial)
        with quiet_compiler():
            take_first_right_path(
                paths, reference, trial, self.args.compile is True, self.parallel.splits_a_pass
            )
        if self.replayer:
            self.replayer.retire_recordings()  # they were made without dropout

    def trial(self, batches: list[Batch], has_eval: bool, summed_loss: SummedLoss) -> list[Result]:
        results = []
        replayer = self.replayer
        for batch in batches:
            losses = {}
            if has_eval:
                with torch.no_grad():
                    losses["eval loss"] = (
                        replayer.score(batch) if replayer else summed_loss(self.passes, batch)
                    )
            if replayer:
                losses["loss"] = replayer.backward(batch, torch.ones((), device=self.device))
                if replayer.problem:
                    raise Mismatch(replayer.problem)
            else:
                losses["loss"] = summed_loss(self.passes, batch)
                losses["loss"].backward()
            results.append(result_of(losses, ((name, param.grad) for name, param in self.params.items())))
            self.model.zero_grad()
        return results

    @contextmanager
    def on_leanest_plain_path(self) -> Iterator[None]:
        keeps = tuple(max(keep, Keep.INPUT) for keep in self.plan.keeps)
        self._apply(MemoryPlan(keeps, tile=TRIAL_TOKENS["cuda"]), compiled=False, may_fuse=False)
        yield
        self._apply(self.plan, self.memory.compiled, self.memory.may_fuse)

    def _take(self, memory: MemoryModel, has_long_documents: bool, has_eval: bool) -> None:
        if self.replayer:
            self.replayer = None
            gc.collect()  # its pool holds a whole pass's memory
        plan, explanation = memory.choose(self.available)
        if plan != self.plan:
            logger.info(explanation)
        self.memory, self.plan = memory, plan
        self._apply(plan, memory.compiled, memory.may_fuse)
        if isinstance(self.passes, CompiledPasses):
            compile_ahead(self.passes, has_long_documents, has_eval)
            if memory.replayed:
                self.replayer = Replayer(self.passes)

    def _apply(self, plan: MemoryPlan, compiled: bool, may_fuse: bool) -> None:
        undo_speed_up(list(self.model.layers))
        tp_degree = self.parallel.degrees.tp
        lora = self.args.lora
        speed_up_transformer(self.model, plan, lora, compiled, self.device, self.dtype, tp_degree, may_fuse)
        self.passes = self._passes(compiled)

    def _passes(self, compiled: bool) -> Passes:
        if compiled:
            return CompiledPasses(self.model, self.parallel, self.device, self.dtype, self.full_tokens)
        return Passes(self.model, self.parallel, self.device, self.dtype)
