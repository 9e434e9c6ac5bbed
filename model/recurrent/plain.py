"""The gated delta rule in plain PyTorch, a chunk at a time and in fp32.

Each value head has a state S of (key_dim, value_dim). For each token, with unit q and k:

    S = exp(g) S;   write = beta (v - k S);   S = S + k^T write;   output = q S / sqrt(key_dim)

A token's write depends on the earlier writes of its chunk, so a chunk's writes solve one triangular system.
Each chunk starts from the state in which its parent chunk ends.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..attention import to_device

CHUNK = 64
LEAST_LOG_DECAY = -30.0  # any less would give denormal numbers, which slow a CPU down
# Heads run in groups, so that tokens x heads stays within this. A group has at least one key head.
HEAD_TOKENS = {"cpu": 2**12, "mps": 2**15, "cuda": 2**17}
# For the memory estimate: padded tokens per real token. Samples of 128 tokens or more need fewer.
FILLING = 1.25

Branch = tuple[int, np.ndarray]  # (own length, token indices from the root): see `attention.branches`


@dataclass(frozen=True)
class DeltaNetArgs:
    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    conv_width: int

    @property
    def channels(self) -> int:
        """The convolution's width in channels: one token's queries, keys and values together."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


class Inputs(NamedTuple):
    q: Tensor  # (tokens, key heads, key_dim)
    k: Tensor
    v: Tensor  # (tokens, value heads, value_dim). Neighbouring value heads share a key head
    g: Tensor  # (tokens, value heads): the logarithm of the decay
    beta: Tensor  # (tokens, value heads)


@dataclass
class Chunks:
    """A token forest cut into chunks. Parents come before their children, and only a full chunk has any."""

    tokens: np.ndarray  # (chunks, size): token indices. A short chunk is padded with its last token
    lengths: np.ndarray
    parents: np.ndarray  # each chunk's preceding chunk, or -1 for the first of a path
    depths: np.ndarray  # how many ancestors each chunk has
    places: np.ndarray  # for each token, where its own output is in `tokens.flatten()`
    ends: np.ndarray  # for each branch, its last chunk

    @property
    def is_token(self) -> np.ndarray:
        """(chunks, size): false for the repeats that pad a short chunk."""
        return np.arange(self.tokens.shape[1]) < self.lengths[:, None]


def cut(branches: Iterable[Branch], size: int) -> Chunks:
    """Cuts the forest into chunks. Every path is cut at the same positions: the multiples of `size`.

    A branch that forks between two cuts repeats the shared tokens since the last cut, which is cheaper than
    keeping a state for every fork.
    """
    tokens: list[np.ndarray] = []
    places = []
    lengths: list[int] = []
    parents: list[int] = []
    depths: list[int] = []
    ends = []
    chain: list[int] = []  # the chunks of the latest path
    for own_length, path in branches:
        shared = len(path) - own_length
        chain = chain[: shared // size]
        first_place = len(tokens) * size + shared % size
        places.append(first_place + np.arange(own_length))
        for start in range(len(chain) * size, len(path), size):
            parents.append(chain[-1] if chain else -1)
            depths.append(len(chain))
            lengths.append(min(size, len(path) - start))
            chain.append(len(tokens))
            tokens.append(path.take(np.arange(start, start + size), mode="clip"))
        ends.append(chain[-1])
    return Chunks(
        tokens=np.stack(tokens),
        lengths=np.array(lengths),
        parents=np.array(parents),
        depths=np.array(depths),
        places=np.concatenate(places),
        ends=np.array(ends),
    )


class _Level(NamedTuple):
    """The chunks at one depth. The first `continued` are those whose final state is needed."""

    chunks: int
    continued: int
    parents: Tensor | None  # indices into the previous level. None if they are its continued chunks in order


def unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6)


def _decay(logarithm: Tensor) -> Tensor:
    return logarithm.clamp(min=LEAST_LOG_DECAY).exp()


class PlainRule:
    def __init__(self, branches: Iterable[Branch], device: torch.device, keeps_states: bool = False) -> None:
        """With `keeps_states`, `with_states` gives the state in which each branch ends."""
        chunks = cut(branches, CHUNK)
        is_continued = np.isin(np.arange(len(chunks.parents)), chunks.parents) | keeps_states
        order = np.lexsort((~is_continued, chunks.depths))
        rank = np.argsort(order)  # each chunk's place in that order

        self.levels: list[_Level] = []
        start_before = continued = 0
        for members in np.split(order, np.flatnonzero(np.diff(chunks.depths[order])) + 1):
            parents = rank[chunks.parents[members]] - start_before
            is_in_order = not self.levels or np.array_equal(parents, np.arange(continued))
            start_before = rank[members[0]]
            continued = int(is_continued[members].sum())
            self.levels.append(
                _Level(len(members), continued, None if is_in_order else to_device(parents, device))
            )

        self.tokens = to_device(chunks.tokens[order].flatten(), device)
        self.is_token = to_device(chunks.is_token[order][:, None, None, :, None], device)
        self.places = to_device(rank[chunks.places // CHUNK] * CHUNK + chunks.places % CHUNK, device)
        self.ends = to_device(rank[chunks.ends], device)
        self.head_tokens = HEAD_TOKENS[device.type]

    def output(self, inputs: Inputs) -> Tensor:
        return torch.cat([self._run(part)[0] for part in self._head_groups(inputs)], 1)

    def with_states(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """The states are (branches, value heads, key_dim, value_dim)."""
        outputs, final_states = [], []
        for part in self._head_groups(inputs):
            output, states = self._run(part)
            outputs.append(output)
            final_states.append(torch.cat(states)[self.ends].flatten(1, 2))
        return torch.cat(outputs, 1), torch.cat(final_states, 1)

    def gradients(self, inputs: Inputs, output_grad: Tensor) -> list[Tensor]:
        """Each group of heads is run again, so only one group's activations are held at a time."""
        parts = list(self._head_groups(inputs))
        output_grads = output_grad.split([part.v.size(1) for part in parts], 1)
        grads = []
        for part, grad in zip(parts, output_grads, strict=True):
            grads.append(torch.autograd.grad(self._run(part)[0], part, grad))
        return [torch.cat(groups, 1) for groups in zip(*grads, strict=True)]

    def _head_groups(self, inputs: Inputs) -> Iterator[Inputs]:
        key_heads, value_heads = inputs.k.size(1), inputs.v.size(1)
        group = value_heads // key_heads
        at_once = max(self.head_tokens // (len(self.tokens) * group), 1)
        widths = (at_once, at_once, at_once * group, at_once * group, at_once * group)
        for part in zip(*(x.split(width, 1) for x, width in zip(inputs, widths, strict=True)), strict=True):
            yield Inputs(*part)

    def _chunked(self, x: Tensor, key_heads: int) -> Tensor:
        """(tokens, heads, ...) -> (chunks, key heads, heads of each key head, CHUNK, width)"""
        group = x.size(1) // key_heads
        x = x.index_select(0, self.tokens).view(len(self.is_token), CHUNK, key_heads, group, -1)
        return x.permute(0, 2, 3, 1, 4).contiguous()

    def _run(self, inputs: Inputs) -> tuple[Tensor, list[Tensor]]:
        """The output, and for each level the final states that are needed."""
        _, key_heads, key_dim = inputs.k.shape
        q = self._chunked(unit(inputs.q.float()) * key_dim**-0.5, key_heads)
        k = self._chunked(unit(inputs.k.float()), key_heads)
        v = self._chunked(inputs.v.float(), key_heads)
        # A short chunk's padding neither decays the state nor writes to it.
        g = self._chunked(inputs.g.float(), key_heads) * self.is_token
        beta = self._chunked(inputs.beta.float(), key_heads) * self.is_token

        # Within each chunk. In a (CHUNK, CHUNK) matrix, a row's token reads from a column's.
        since_start = g.cumsum(-2)
        # The diagonal is zeroed before the exp, or its two large gradients would cancel only roughly.
        between = _decay((since_start - since_start.mT).tril(-1)).tril()
        identity = torch.eye(CHUNK, device=q.device)
        solved = torch.linalg.solve_triangular(beta * (k @ k.mT), identity, upper=False, unitriangular=True)
        to_writes = solved * between * beta.mT  # the decay commutes with solving
        to_outputs = (q @ k.mT) * between
        from_start = _decay(since_start)
        to_end = _decay(since_start[..., -1:, :] - since_start)

        # Carry the state from chunk to chunk. All chunks at one depth run as a batch.
        counts = [level.chunks for level in self.levels]
        by_level = [x.split(counts) for x in (q, k, v, to_writes, to_outputs, from_start, to_end)]
        outputs = []
        states: list[Tensor] = []
        for level, *tensors in zip(self.levels, *by_level, strict=True):
            q, k, v, to_writes, to_outputs, from_start, to_end = tensors
            going = slice(level.continued)
            if states:
                state = states[-1] if level.parents is None else states[-1].index_select(0, level.parents)
                writes = to_writes @ torch.addcmul(v, from_start, k @ state, value=-1)
                outputs.append(torch.addcmul(to_outputs @ writes, from_start, q @ state))
                written = (k[going] * to_end[going]).mT @ writes[going]
                states.append(torch.addcmul(written, from_start[going, :, :, -1:], state[going]))
            else:  # a path starts from a state of zero
                writes = to_writes @ v
                outputs.append(to_outputs @ writes)
                states.append((k[going] * to_end[going]).mT @ writes[going])

        output = torch.cat(outputs).permute(0, 3, 1, 2, 4).reshape(-1, *inputs.v.shape[1:])
        return output.index_select(0, self.places).to(inputs.v.dtype), states


def one_token(inputs: Inputs, state: Tensor) -> Tensor:
    """Decodes one token per sequence, and updates `state`: (sequences, value heads, key_dim, value_dim)."""
    group = inputs.v.size(1) // inputs.k.size(1)
    q, k = (unit(x.float()).repeat_interleave(group, 1)[:, :, None] for x in (inputs.q, inputs.k))
    state *= inputs.g.exp()[..., None, None]
    write = inputs.beta[..., None, None] * (inputs.v[:, :, None] - k @ state)
    state.addcmul_(k.mT, write)
    output = q @ state * q.size(-1) ** -0.5
    return output[:, :, 0].to(inputs.v.dtype)


def backward_bytes(args: DeltaNetArgs, tokens: int, dtype: torch.dtype, device_type: str) -> float:
    """Memory for the delta rule's backward pass, beyond what the forward kept. Tensor counts are measured."""
    values = args.value_heads * args.value_dim
    gradients = tokens * (2 * args.channels + values) * dtype.itemsize

    # The plain rule takes as many heads at a time as its budget allows, but at least one key head's.
    of_all_heads = FILLING * tokens * args.value_heads
    head_tokens = min(of_all_heads, max(HEAD_TOKENS[device_type], of_all_heads / args.key_heads))
    working = head_tokens * (7 * (args.key_dim + args.value_dim) + 500) * 4
    if device_type == "cuda":  # fla's kernels take all heads at once. This count is read from their source
        working = max(working, FILLING * tokens * 12 * values * dtype.itemsize)
    return gradients + working
