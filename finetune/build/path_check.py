"""The check before the first step: a faster path must give the plain path's loss and gradients.

Gradients are compared by kind. A kind is one parameter over all layers, such as the A of `wq`: a single
tensor is too noisy to judge in 16 bits, and a norm over all of them hides a fault in a small one.
"""

import logging
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from finetune.errors import SharedError, UserError, in_brief
from finetune.model.lora import LoRALinear
from finetune.ranks.group import from_all_ranks, keeping_random_state
from finetune.ranks.mesh import local_part

logger = logging.getLogger(__name__)

# How far a kind of gradient may be from the reference, as a share of its norm.
LIMIT_IN_16_BITS = 0.15
LIMIT_IN_FLOAT32 = 0.015
NOISE_FACTOR = 2  # the limit widens to this multiple of what rounding alone does to the reference
WIDEST_LIMIT = 0.45  # so that a halved gradient never passes
LOSS_SHARE = 0.1  # a loss may differ by this share of the widest limit of a kind
SMALLEST_KIND = 1e-3  # floor for a kind's norm, as a share of the largest: a zero gradient is all noise
ADAPTER_STRENGTH = 0.08  # scales a trial's noise in LoRA's B, to change a layer's output by about 5%
FOLDED_LENGTH = 8191  # the length of a gradient's sketch. A prime, so it aligns with no row or column

PLAIN_PATH = "by the plain path, which is slower"
FAILED = "The compiled path failed"


class Result(NamedTuple):
    losses: dict[str, float]
    gradients: dict[str, Tensor]  # each parameter's gradient in all layers, shrunk by `_folded`, on the CPU


class CheckedPath(NamedTuple):
    name: str  # ends the log line "Going on ...", as in "without CUDA graphs"
    take: Callable[[], None]  # puts the model on this path
    records: bool = False  # whether this path captures and replays CUDA graphs


# Runs passes on the path that the model is on, and gives a result for each batch.
Trial = Callable[[], list[Result]]


class Mismatch(Exception):
    """A path gave another result than it should. The message has the figures."""


def result_of(losses: dict[str, Tensor], gradients: Iterable[tuple[str, Tensor | None]]) -> Result:
    by_kind: dict[str, list[Tensor]] = {}
    for name, gradient in gradients:
        if gradient is not None:
            kind = re.sub(r"\.\d+\.", ".*.", name).removesuffix(".weight")
            by_kind.setdefault(kind, []).append(_folded(local_part(gradient)))
    return Result(
        {name: loss.item() for name, loss in losses.items()},
        {kind: torch.cat(parts).cpu() for kind, parts in by_kind.items()},
    )


def _folded(gradient: Tensor) -> Tensor:
    """Adds up every FOLDED_LENGTH-th entry. This small sketch roughly keeps relative distances."""
    flat = F.pad(gradient.flatten(), (0, -gradient.numel() % FOLDED_LENGTH))
    return flat.view(-1, FOLDED_LENGTH).sum(0, dtype=torch.float32)


def distances(got: Result, wanted: Result) -> dict[str, float]:
    """The relative distance of each loss and each kind of gradient. It is infinite if either has a NaN."""
    found = {
        name: abs(got.losses[name] - loss) / max(abs(loss), 1e-6) for name, loss in wanted.losses.items()
    }
    norms = {kind: gradient.norm().item() for kind, gradient in wanted.gradients.items()}
    smallest = max(SMALLEST_KIND * max(norms.values(), default=0), 1e-30)
    for kind, gradient in wanted.gradients.items():
        difference = got.gradients.get(kind, 0) - gradient
        found[kind] = difference.norm().item() / max(norms[kind], smallest)
    return {name: math.inf if math.isnan(distance) else distance for name, distance in found.items()}


def require_within(found: dict[str, float], limits: dict[str, float], other: str) -> None:
    """Raises `Mismatch` if a distance is past its limit. `other` names the reference in the message."""
    worst = max(found, key=lambda name: found[name] / limits[name])
    what = f"its {worst}" if worst.endswith("loss") else f"its gradient of {worst}"
    if math.isinf(found[worst]):
        raise Mismatch(f"{what}, or that of {other}, is not finite")
    if found[worst] > limits[worst]:
        raise Mismatch(
            f"{what} is {found[worst]:.1%} from that of {other} (the limit is {limits[worst]:.1%})"
        )


class Reference:
    """The right results, and how far rounding may move them. Make it while the model is on a trusted path."""

    def __init__(
        self, name: str, model: nn.Module, blocks: Iterable[nn.Module], dtype: torch.dtype, trial: Trial
    ) -> None:
        self.name = name
        self.model = model
        self.seconds = 0.0  # the total time spent in trial passes
        self.results = self.run(trial)
        with _rounding_differently(blocks, dtype):
            rounded = self.run(trial)

        least = LIMIT_IN_FLOAT32 if dtype == torch.float32 else LIMIT_IN_16_BITS
        self.limits = []
        for other, result in zip(rounded, self.results, strict=True):
            noise = distances(other, result)
            limits = {
                kind: min(max(NOISE_FACTOR * noise[kind], least), WIDEST_LIMIT) for kind in result.gradients
            }
            self.limits.append(limits | dict.fromkeys(result.losses, LOSS_SHARE * max(limits.values())))

    def run(self, trial: Trial, seed: int = 0) -> list[Result]:
        began = time.monotonic()
        try:
            with _under_trial(self.model, seed):
                return trial()
        finally:
            self.seconds += time.monotonic() - began

    def compare(self, results: list[Result]) -> tuple[float, float]:
        """The largest distance of a loss, and of a kind of gradient. Raises if any is past its limit."""
        of_losses, of_gradients = [], []
        for got, wanted, limits in zip(results, self.results, self.limits, strict=True):
            found = distances(got, wanted)
            require_within(found, limits, self.name)
            of_losses += [found[name] for name in wanted.losses]
            of_gradients += [found[kind] for kind in wanted.gradients]
        return max(of_losses), max(of_gradients)

    def agreement(self, of_loss: float, of_gradients: float) -> str:
        return (
            f"agrees with {self.name}: the loss within {of_loss:.2%}, and each kind of gradient within "
            f"{of_gradients:.1%}. The check took {self.seconds:.1f} s"
        )


def take_first_right_path(
    paths: Sequence[CheckedPath], reference: Reference, trial: Trial, is_required: bool, ranks_wait: bool
) -> None:
    """Switches every rank to the first of `paths` that matches `reference`. The last, plain, is unchecked.

    With `is_required`, the first path's failure ends the run.
    With `ranks_wait` (passes use collectives), so does any exception, as other ranks are stuck mid-pass.
    """
    problems: list[str] = []
    for path in paths[:-1]:
        problem, figures = "", (0.0, 0.0)
        try:
            with keeping_random_state():
                path.take()
            if path.records:  # capture with other adapter weights, to expose a graph that bakes them in
                reference.run(trial, seed=1)
            figures = reference.compare(reference.run(trial))
        except Mismatch as error:
            problem = str(error)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the compiler, Triton and the C compiler each have their own error types
            problem = in_brief(error)
            if ranks_wait:
                raise UserError(f"{FAILED}: {problem}. Set `compile: false`") from error

        problem = next(filter(None, from_all_ranks(problem)), "")
        if not problem:
            of_losses, of_gradients = zip(*from_all_ranks(figures), strict=True)
            agreement = reference.agreement(max(of_losses), max(of_gradients))
            if problems:
                logger.warning(f"{FAILED}: {problems[0]}. Going on {path.name}, which {agreement}")
            else:
                logger.info(f"The compiled path {agreement}")
            return
        if is_required:
            raise SharedError(f"{FAILED}: {problem}. Set `compile: false`")
        problems.append(problem)
    paths[-1].take()
    logger.warning(f"{FAILED}: {problems[-1]}. Going on {paths[-1].name}")


@contextmanager
def _under_trial(model: nn.Module, seed: int) -> Iterator[None]:
    """Dropout is off, and each LoRA's B holds noise: at zero it would make the gradient of A zero too.

    Afterwards the weights and the random state are as they were.
    """
    with keeping_random_state(), ExitStack() as stack:
        torch.manual_seed(seed)
        stack.callback(model.zero_grad)
        for module in model.modules():
            if isinstance(module, nn.Dropout) and module.p > 0:
                stack.callback(module.train, module.training)
                module.eval()
            if isinstance(module, LoRALinear):
                (stored,) = module.lora_B.parameters()
                b = stored.detach()
                stack.callback(b.copy_, b.to("cpu", copy=True))
                deviation = ADAPTER_STRENGTH / (module.scaling * math.sqrt(b.size(-1)))
                b.copy_(torch.randn(b.shape) * deviation)
        yield


@contextmanager
def _rounding_differently(blocks: Iterable[nn.Module], dtype: torch.dtype) -> Iterator[None]:
    """Moves each block's inputs by about their last bit in `dtype`, as another kernel's rounding would.

    Deep models, FP8 and close routing scores magnify that by an amount that can only be measured.
    """

    def moved(x: Tensor) -> Tensor:
        if not x.is_floating_point():
            return x
        noise = torch.rand_like(x, dtype=torch.float32) - 0.5
        return (x * (1 + torch.finfo(dtype).eps * noise)).to(x.dtype)

    def move_inputs(block: nn.Module, *inputs: Any) -> Any:
        return tree_map_only(Tensor, moved, inputs)

    with ExitStack() as stack:
        for block in blocks:
            stack.enter_context(block.register_forward_pre_hook(move_inputs, with_kwargs=True))
        yield
