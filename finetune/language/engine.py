"""The model on its device, run in the fastest way that fits: plain, compiled, or replayed as graphs."""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from finetune.args import TrainArgs
from finetune.build.memory import MemoryModel
from finetune.build.plan import MemoryPlan
from finetune.language.inputs import Inputs
from finetune.language.passes import Passes
from finetune.ranks.device_memory import memory_available, tune_allocator
from finetune.ranks.distributed import from_all_ranks, get_device, get_world_size
from finetune.ranks.mesh import Parallel
from finetune.records import Batch
from finetune.wrapped_model import load_model

if TYPE_CHECKING:
    from finetune.language.replay import Replayer

logger = logging.getLogger(__name__)


class Engine:
    def __init__(
        self, args: TrainArgs, inputs: Inputs, parallel: Parallel, dtype: torch.dtype, can_compile: bool
    ) -> None:
        self.args = args
        self.device = get_device()
        compiled = all(from_all_ranks(can_compile))
        source = inputs.model_source
        self.available = min(from_all_ranks(memory_available(self.device)))
        self.memory = MemoryModel(args, source.args, dtype, self.device.type, compiled, parallel.degrees)
        plan = self._choose_plan()
        tune_allocator(self.device)
        self.model = load_model(
            source,
            args.lora,
            plan,
            dtype,
            base_dtype=args.base_dtype,
            compile=compiled,
            seed=args.seed,
            token_ids=inputs.trained_token_ids,
            parallel=parallel,
        )
        self.passes = Passes(self.model, parallel, self.device, dtype)
        if compiled:
            from finetune.language.compiled_passes import CompiledPasses

            full_tokens = args.batch_size * args.seq_len
            self.passes = CompiledPasses(self.model, parallel, self.device, dtype, full_tokens)
        self.replayer: Replayer | None = None

    def _choose_plan(self) -> MemoryPlan:
        """Also decides on CUDA graphs, which the estimate then counts."""
        if self.device.type == "cuda" or self.args.cuda_graphs is True:
            from finetune.language.replay_choice import replays

            self.memory.replayed = replays(self.memory, self.available, self.device)
        plan, explanation = self.memory.choose(self.available)
        logger.info(explanation)
        return plan

    def warm_up(self, longest_sample: int, has_eval: bool) -> None:
        if not self.passes.compiled:
            return
        from finetune.language.compiled_passes import CompiledPasses
        from finetune.language.replay import Replayer
        from finetune.language.warm_up import compile_ahead

        assert isinstance(self.passes, CompiledPasses)
        # Ranks that were stopped in the middle of a pass cannot start another.
        may_fail = self.args.compile == "auto" and get_world_size() == 1
        if not compile_ahead(self.passes, longest_sample, has_eval, may_fail):
            self._take_plain_path()
        elif self.memory.replayed:
            self.replayer = Replayer(self.passes)

    def _take_plain_path(self) -> None:
        from finetune.build.speedups import speed_up_transformer, undo_speed_up

        dtype = self.passes.dtype
        self.memory = replace(self.memory, compiled=False, replayed=False)
        self.passes = Passes(self.model, self.passes.parallel, self.device, dtype)
        undo_speed_up(list(self.model.layers))
        speed_up_transformer(self.model, self._choose_plan(), self.args.lora, False, self.device, dtype, 1)

    def loss(self, batch: Batch) -> Tensor:
        if self.replayer and self.replayer.works and not torch.is_grad_enabled():
            return self.replayer.score(batch)
        return self.passes.loss(batch)
