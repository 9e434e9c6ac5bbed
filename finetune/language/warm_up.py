"""Compiles before the first step, on made-up batches, so that no wait and no failure comes later."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from finetune.language.passes import Passes, made_up_batch
from model.cudnn_attention import LONG_DOCUMENT, has_cudnn_kernel

logger = logging.getLogger(__name__)

COMPILER_LOGS = ("torch._dynamo", "torch._inductor", "torch._functorch", "torch.fx", "torch.utils._sympy")


def compile_ahead(passes: Passes, longest_sample: int, has_eval: bool) -> None:
    """Call it on every rank. It changes no weight, and leaves no gradient."""
    logger.info("Compiling kernels, once for all lengths. This can take a minute; later runs use the cache")
    # The compiler tunes its kernels for the first size that it sees.
    tokens = passes.padded_length(min(passes.full_tokens, LONG_DOCUMENT))
    batches = [made_up_batch(tokens, tokens)]
    has_cudnn = has_cudnn_kernel(passes.device, passes.dtype, passes.model.args.head_dim)
    if has_cudnn and passes.padded_length(longest_sample) >= LONG_DOCUMENT:
        batches.append(made_up_batch(tokens, tokens, is_one_document=True))

    try:
        with _quiet_compiler():
            for batch in batches:
                if has_eval:
                    passes.model.eval()
                    with torch.no_grad():
                        passes.loss(batch)
                    passes.model.train()
                passes.loss(batch).backward()
    finally:
        passes.model.train().zero_grad()


@contextmanager
def _quiet_compiler() -> Iterator[None]:
    """Its warnings are about its own choices, which a user cannot change. Errors still show."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=r"(torch|triton)\b")
        for log in map(logging.getLogger, COMPILER_LOGS):
            stack.callback(log.setLevel, log.level)
            log.setLevel(logging.ERROR)
        yield
