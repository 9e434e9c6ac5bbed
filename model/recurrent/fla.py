"""The gated delta rule by the Triton kernels of the optional `fla-core`. plain.py has the plain version."""

import logging
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.torch_version import TorchVersion

from ..attention import branches, to_device
from ..cards import nvidia_capability
from .plain import Branch, Chunks, Inputs, PlainRule, cut

logger = logging.getLogger("finetune.kernels")  # under `finetune`, so that warnings reach the run's log

CHUNK = 64  # the chunk size of fla's kernels
# The self-test's ranges of positions: two samples and a fork. The kernels autotune on the first size seen.
TRIAL_BRANCHES = [(0, 900), (150, 700), (0, 598)]
TOLERANCE = 0.05  # far above the rounding of 16-bit products


class _Call(NamedTuple):
    """One kernel call: sequences that can run together, as their parents all ran in the previous call."""

    tokens: int
    bounds: Tensor
    host_bounds: Tensor
    parents: Tensor | None  # each sequence's parent, as an index into the previous call's sequences


def _sequences_by_call(chunks: Chunks) -> list[list[list[int]]]:
    """For each kernel call, its sequences: chains of chunk indices that end at a fork or at a leaf."""
    children = np.bincount(chunks.parents[chunks.parents >= 0], minlength=len(chunks.parents))
    calls: list[list[list[int]]] = []
    homes: list[tuple[int, list[int]]] = []  # for each chunk, its call and its sequence
    for chunk, parent in enumerate(chunks.parents):
        if parent >= 0 and children[parent] == 1:
            call, sequence = homes[parent]
        else:
            call = homes[parent][0] + 1 if parent >= 0 else 0
            sequence = []
            if call == len(calls):
                calls.append([])
            calls[call].append(sequence)
        sequence.append(chunk)
        homes.append((call, sequence))
    return calls


class FlaRule:
    def __init__(self, branches: Iterable[Branch], device: torch.device) -> None:
        chunks = cut(branches, CHUNK)
        self.calls = []
        order = []
        ending_in: dict[int, int] = {}  # for the previous call: maps each sequence's last chunk to its index
        for sequences in _sequences_by_call(chunks):
            bounds = np.cumsum([0, *(chunks.lengths[sequence].sum() for sequence in sequences)])
            parents = None
            if ending_in:
                above = [ending_in[chunks.parents[sequence[0]]] for sequence in sequences]
                parents = to_device(np.array(above), device)
            self.calls.append(
                _Call(int(bounds[-1]), to_device(bounds, device), torch.tensor(bounds), parents)
            )
            ending_in = {sequence[-1]: index for index, sequence in enumerate(sequences)}
            order += [chunk for sequence in sequences for chunk in sequence]

        # The kernels take the sequences end to end, without the padding of short chunks.
        is_token = chunks.is_token[order]
        tokens = chunks.tokens[order][is_token]
        moved_to = np.empty_like(chunks.tokens)
        moved_to[order] = is_token.cumsum().reshape(is_token.shape) - 1
        self.is_in_place = np.array_equal(tokens, np.arange(len(tokens)))
        self.tokens = to_device(tokens, device)
        self.places = to_device(moved_to.flatten()[chunks.places], device)

    def output(self, inputs: Inputs) -> Tensor:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        by_call = zip(*map(self._by_call, inputs), strict=True)
        outputs = []
        states: Any = None
        for call, (q, k, v, g, beta) in zip(self.calls, by_call, strict=True):
            output, states = chunk_gated_delta_rule(
                q[None],
                k[None],
                v[None],
                g=g[None],
                beta=beta[None],
                initial_state=None if call.parents is None else states[call.parents],
                output_final_state=call is not self.calls[-1],
                use_qk_l2norm_in_kernel=True,
                cu_seqlens=call.bounds,
                cu_seqlens_cpu=call.host_bounds,
            )
            outputs.append(output.squeeze(0))
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return output if self.is_in_place else output.index_select(0, self.places)

    def gradients(self, inputs: Inputs, output_grad: Tensor) -> list[Tensor]:
        return list(torch.autograd.grad(self.output(inputs), inputs, output_grad))

    def _by_call(self, x: Tensor) -> tuple[Tensor, ...]:
        if not self.is_in_place:
            # Unlike other gathers, `embedding` sums a shared token's gradients in fp32 and in a fixed order.
            x = F.embedding(self.tokens, x.flatten(1)).view(-1, *x.shape[1:])
        return (x,) if len(self.calls) == 1 else x.split([call.tokens for call in self.calls])


_is_usable: dict[tuple, bool] = {}  # whether fla's kernels work, by dtype and shape of the heads


def attempt(work: Callable[[], Any], inputs: Inputs) -> Any:
    """Returns `work()`, or None if fla's kernels cannot be used on such inputs, which is logged once."""
    kind = (inputs.v.dtype, inputs.k.shape[1:], inputs.v.shape[1:])
    if _is_usable.get(kind) is False:
        return None
    try:
        problem = "" if kind in _is_usable else _first_problem(inputs)
        if not problem:
            _is_usable[kind] = True
            return work()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # fla refuses some GPUs and Triton versions, with errors of many types
        brief = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:240]
        problem = f"fla's kernels failed ({brief})"
        if isinstance(error, ModuleNotFoundError) and str(error.name).partition(".")[0] == "fla":
            problem = 'For fla\'s kernels, run in your clone of lean-finetune: pip install ".[fla]"'
    _is_usable[kind] = False
    logger.warning(f"Linear attention runs in plain PyTorch, which is slower. {problem}")
    return None


def _may_corrupt_memory(device: torch.device) -> bool:
    """True on Blackwell with Triton before 3.7.1, where fla only warns (on Hopper it raises).

    No process recovers from the corruption.
    """
    import triton

    return nvidia_capability(device)[0] >= 10 and TorchVersion(triton.__version__) < "3.7.1"


def _first_problem(like: Inputs) -> str:
    """Why fla's kernels cannot be used on inputs like `like`, or "" if they can.

    Some pairs of GPU and Triton version have miscomputed them, so they must first match PlainRule.
    """
    if like.v.dtype == torch.float32:
        return "fla's kernels would round float32"
    if _may_corrupt_memory(like.v.device):
        return "On this card, fla's kernels need Triton 3.7.1 or newer"
    positions = np.concatenate([np.arange(start, stop) for start, stop in TRIAL_BRANCHES])
    device = like.v.device
    generator = torch.Generator(device).manual_seed(0)

    def made_up(x: Tensor) -> Tensor:
        return torch.randn(len(positions), *x.shape[1:], generator=generator, device=device).to(x.dtype)

    q, k, v, g, beta = map(made_up, like)
    output_grad = made_up(v)
    results = []
    with torch.enable_grad():
        inputs = Inputs(*(x.requires_grad_() for x in (q, k, v, F.logsigmoid(g + 4), beta.sigmoid())))
        for rule in (FlaRule(branches(positions), device), PlainRule(branches(positions), device)):
            with torch.no_grad():
                output = rule.output(inputs)
            results.append([output, *rule.gradients(inputs, output_grad)])
    for got, wanted in zip(*results, strict=True):
        if not (got.float() - wanted.float()).norm() <= TOLERANCE * wanted.float().norm():
            return "fla's kernels give wrong results with this card and Triton"
    return ""
