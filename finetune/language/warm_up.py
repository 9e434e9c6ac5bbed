"""Compiles before the first step, on made-up batches, so that no wait and no failure comes later."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from finetune.errors import SettingError, in_brief
from finetune.language.compiled_passes import CompiledPasses, made_up_batch
from model.kernels.cudnn_attention import LONG_DOCUMENT

logger = logging.getLogger(__name__)

COMPILER_LOGS = ("torch._dynamo", "torch._inductor", "torch._functorch", "torch.fx", "torch.utils._sympy")


def compile_ahead(passes: CompiledPasses, longest_sample: int, has_eval: bool, may_fail: bool) -> bool:
    """Whether it worked. Call it on every rank. It changes no weight, and leaves no gradient."""
    logger.info("Compiling kernels, once for all lengths. This can take a minute; later runs use the cache")
    # The compiler tunes its kernels for the first size that it sees.
    tokens = passes.padded_length(min(passes.full_tokens, LONG_DOCUMENT))
    batches = [made_up_batch(tokens, tokens)]
    if passes.has_cudnn and passes.padded_length(longest_sample) >= LONG_DOCUMENT:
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
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # the compiler, Triton and the C compiler each raise their own kinds
        if not may_fail:
            raise SettingError("compile", f"failed ({in_brief(error)}). Set it to false") from error
        logger.warning(f"Taking the plain path, which is slower. The tuned one failed: {in_brief(error)}")
        return False
    finally:
        passes.model.train().zero_grad()
    return True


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
