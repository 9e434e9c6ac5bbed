"""Scoring and answering with a model that transformers runs."""

import logging
from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import Tensor

from finetune.engine.fallback import FallbackPasses, cut, load_weights
from finetune.inference.runner import Runner, adapter_to_keep_apart
from finetune.inference.sampler import NO_ROOM, Answer, Sampling, choose, draws_for
from finetune.inference.saved import Weights
from finetune.model.fallback.network import AdaptedLinear, Network
from finetune.model.fallback.probes import ignores_padding, run_decoding
from finetune.model.formats.adapters import Adapter
from finetune.ranks.group import get_device, get_rank, get_world_size
from finetune.records import Batch, TrainedWeights
from finetune.shards import fill

logger = logging.getLogger(__name__)


def _load_network(weights: Weights, dtype: torch.dtype) -> Network:
    network = Network(weights.stored.args, dtype)
    adapter = adapter_to_keep_apart(weights, dtype)
    wrapped = _wrap_adapted_projections(network, adapter, dtype) if adapter else set()
    network.requires_grad_(False).eval()

    def read(name: str) -> Tensor:
        is_wrapped = name.rpartition(".")[0] in wrapped
        return weights.stored.read(name) if is_wrapped else weights.read(name)

    load_weights(network, TrainedWeights(weights.stored.shapes, read))
    for name, param in network.named_parameters():
        if adapter and ".lora_" in name:
            fill(param, adapter.weights.read(name))
    return network


def _wrap_adapted_projections(network: Network, adapter: Adapter, dtype: torch.dtype) -> set[str]:
    """Returns their names."""
    projections = network.projections()
    adapted = {name for name in projections if f"{name}.lora_A.weight" in adapter.weights.shapes}
    for name in adapted:
        with torch.device("meta"):
            wrapper = AdaptedLinear(projections[name], adapter.rank, adapter.scaling, dropout=0)
        wrapper.lora_A.to(dtype)
        wrapper.lora_B.to(dtype)
        network.set_submodule(name, wrapper)
    return adapted


class FallbackRunner(Runner):
    """Each rank holds the whole model."""

    def __init__(self, weights: Weights, dtype: torch.dtype) -> None:
        self.args = weights.stored.args
        self.device = get_device()
        self.dtype = dtype
        self.stages = 1
        self.pipelines = get_world_size()
        self.pipeline = get_rank()
        self.network = _load_network(weights, dtype)
        self.passes = FallbackPasses(self.network, dtype)

    @torch.no_grad()
    def losses(self, batches: list[Batch]) -> list[float]:
        (batch,) = batches
        parts = cut(batches, len(batch.x), self.passes.packed_width)
        return [sum(self.passes.loss(part).item() for part in parts)]

    @cached_property
    def takes_batches(self) -> bool:
        if ignores_padding(self.network, self.dtype):
            return True
        logger.warning(
            f"Padding would change what {self.passes.name} says, so it answers one prompt at a time"
        )
        return False


def decode(
    runner: Runner,
    prompts: list[list[int]],
    batch: list[Answer],
    sampling: Sampling,
    add: Callable[[Answer, int], None],
) -> None:
    """In the place of `decode` in sampler.py."""
    assert isinstance(runner, FallbackRunner)
    limit = runner.passes.position_limit
    size = len(batch) if len(batch) == 1 or runner.takes_batches else 1
    # When the longest text reaches the last position, the others go on without it.
    while going := [answer for answer in batch if not answer.finish][:size]:
        texts = [prompts[answer.number] + answer.tokens for answer in going]
        longest = max(range(len(texts)), key=lambda index: len(texts[index]))
        room = limit + 1 - len(texts[longest]) if limit else sampling.max_tokens
        if room > 0:
            next_tokens = partial(_next_tokens, going, sampling, add)
            run_decoding(runner.network, texts, min(room, sampling.max_tokens), next_tokens)
        else:
            logger.warning(f"An answer was cut off, as the model has only {limit} positions")
            add(going[longest], NO_ROOM)


def _next_tokens(
    answers: list[Answer], sampling: Sampling, add: Callable[[Answer, int], None], logits: Tensor
) -> list[int | None]:
    tokens = choose(logits, sampling, draws_for(answers, sampling)).tolist()
    for answer, token in zip(answers, tokens, strict=True):
        if not answer.finish:
            add(answer, token)
    return [None if answer.finish else answer.tokens[-1] for answer in answers]
