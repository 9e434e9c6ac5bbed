"""Stands in for finetune/language/engine.py, for a model that transformers runs."""

import logging
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from torch.utils.checkpoint import checkpoint

from finetune.args import TrainArgs
from finetune.build.out_of_memory import explain_out_of_memory
from finetune.fallback.loading import load_weights, prepare_to_train
from finetune.fallback.passes import FallbackPasses
from finetune.fallback.rows import cut
from finetune.fallback.settings import LACKS
from finetune.ranks.device_memory import tune_allocator
from finetune.ranks.distributed import from_all_ranks, get_device, together
from finetune.ranks.mesh import Parallel
from finetune.records import Batch
from model.attention import SAFE_KERNELS
from model.fallback.network import PREFIX, Network
from model.formats.reader import WeightReader

logger = logging.getLogger(__name__)


def _kernels() -> tuple[AbstractContextManager, AbstractContextManager]:
    """For a block's two passes. The second must choose the attention kernel that the first did."""
    return nullcontext(), sdpa_kernel(SAFE_KERNELS)


class FallbackEngine:
    recordings = 0

    def __init__(self, args: TrainArgs, base: WeightReader, parallel: Parallel, dtype: torch.dtype) -> None:
        self.capacity = args.batch_size * args.seq_len
        tune_allocator(get_device())
        with together(), explain_out_of_memory(args, "transformers"):
            self.model = Network(base.args, dtype)
            # Noise in the policy alone would pass for a reward. Runs of `data.version: 1` had it.
            self.model.has_own_noise = not args.preference.loss or args.data.version == 1
            prepare_to_train(self.model, args.lora, dtype, parallel)
            load_weights(self.model, base, args.seed)
        self.model.train()

        # With no estimate to go by, `auto` saves memory where it is scarce.
        is_wanted = get_device().type == "cuda" if args.checkpoint == "auto" else args.checkpoint
        recomputes = bool(is_wanted and self.model.model.supports_gradient_checkpointing)
        if recomputes:
            for block in self.model.blocks:  # transformers itself would do so only in training mode
                block.forward = partial(checkpoint, block.forward, use_reentrant=False, context_fn=_kernels)

        self.passes = FallbackPasses(self.model, dtype)
        self.passes.packed_width = min(from_all_ranks(self.passes.packed_width))
        self._describe(recomputes)

    def _describe(self, recomputes: bool) -> None:
        passes = self.passes
        lacks = LACKS if passes.logit_rule else f"the chunked loss, {LACKS}"
        layout = "packed" if passes.packed_width else "padded, as packed ones would not stay apart"
        blocks = "are computed again" if recomputes else "keep everything"
        logger.info(
            f"transformers runs {passes.name}, without {lacks}. Samples are {layout}; blocks {blocks}."
        )
        if passes.unused:
            first = passes.unused[0].removeprefix(PREFIX)
            logger.warning(
                f"The model does not use {len(passes.unused)} of the tensors to train, such as {first}"
            )

    def cut(self, batches: list[Batch]) -> list[Batch]:
        return cut(batches, self.capacity, self.passes.packed_width)

    def warm_up(self, *_: object) -> None:
        """Nothing is compiled."""

    def loss(self, batch: Batch) -> Tensor:
        return self.passes.loss(batch)

    def backward(self, batch: Batch, factor: Tensor) -> Tensor:
        loss = self.passes.loss(batch)
        (loss * factor).backward()
        return loss.detach()
