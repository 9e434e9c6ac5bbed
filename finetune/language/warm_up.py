"""The passes before the first step: those that compile, and those by which the run's path is checked."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import islice

import numpy as np
import torch

from finetune.data.tree import build_batch
from finetune.data.types import Sample
from finetune.language.compiled_passes import CompiledPasses, made_up_batch
from finetune.loss import CHUNK_LOGITS
from finetune.records import Batch
from model.attention import branches
from model.kernels.cudnn_attention import LONG_DOCUMENT

logger = logging.getLogger(__name__)

COMPILER_LOGS = ("torch._dynamo", "torch._inductor", "torch._functorch", "torch.fx", "torch.utils._sympy")
TRIAL_TOKENS = {"cuda": 2048, "mps": 256, "cpu": 512}  # at most
FEWEST_TRIAL_TOKENS = 64
TRIAL_DOCUMENTS = 3  # at least


def compile_ahead(passes: CompiledPasses, has_long_documents: bool, has_eval: bool) -> None:
    """So that no wait and no failure comes later. It changes no weight, and leaves no gradient."""
    # The compiler tunes its kernels for the first size that it sees.
    tokens = passes.padded_length(min(passes.full_tokens, LONG_DOCUMENT))
    batches = [made_up_batch(tokens, tokens)]
    if has_long_documents:
        batches.append(made_up_batch(tokens, tokens, is_one_document=True))
    try:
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
def quiet_compiler() -> Iterator[None]:
    """Its warnings are about its own choices, which a user cannot change. Errors still show."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=r"(torch|triton)\b")
        for log in map(logging.getLogger, COMPILER_LOGS):
            stack.callback(log.setLevel, log.level)
            log.setLevel(logging.ERROR)
        yield


def trial_batches(
    batches: Iterator[Batch],
    full_tokens: int,
    vocab_size: int,
    device: torch.device,
    has_long_documents: bool = False,
) -> list[Batch]:
    """Made of the first documents in `batches`. The plain path takes about twice the memory for each token
    and each logit, so they have at most half of those of a full micro-batch.
    """
    tokens = max(min(full_tokens // 2, TRIAL_TOKENS[device.type]), FEWEST_TRIAL_TOKENS)
    rows = min(tokens, CHUNK_LOGITS[device.type] // vocab_size // 2)
    documents = (batch.x[path] for batch in batches for _, path in branches(batch.positions))

    samples, room = [], tokens
    for document in islice(documents, tokens):
        longest = min(tokens // TRIAL_DOCUMENTS, room)
        if len(document) > longest:  # its start may be shared with others, and its end is its own
            document = np.concatenate([document[: longest // 2], document[-(longest - longest // 2) :]])
        with_target = np.append(document, document[0])
        samples.append(Sample(with_target, np.ones(len(with_target), bool)))
        room -= len(document)
        if room < 2:
            break

    forest = build_batch(samples, share_prefixes=True).padded(tokens)
    trials = [forest]
    if has_long_documents:
        text = np.resize(forest.x, LONG_DOCUMENT + 1)
        trials.append(build_batch([Sample(text, np.ones(len(text), bool))], share_prefixes=False))
    return [_with_spread_targets(batch, rows) for batch in trials]


def _with_spread_targets(batch: Batch, count: int) -> Batch:
    """Prompts too: a run that knows its answers has a loss near zero there, which is mostly rounding.

    But only the deeper half of the tokens. Trained models park huge activations in a document's first ones.
    """
    deep = np.flatnonzero(batch.positions >= np.median(batch.positions))
    rows = deep[np.linspace(0, len(deep) - 1, count).astype(np.int64)]
    counts = 1 + np.arange(count, dtype=np.float32) % 2
    return replace(batch, rows=rows, targets=batch.y[rows], counts=counts)
