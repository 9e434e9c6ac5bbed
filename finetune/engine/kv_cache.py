"""The key-value cache of the sequences being decoded. The model reaches it only through `Layout.attend`.

Keys and values lie in pages of PAGE positions, and sequences that start alike share their first pages.
A decoding step takes the queries to the pages, so each page is read once, however many sequences hold it.
Each page gives each of its readers a partial result, and a sequence's results are then merged.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from finetune.model.args import ModelArgs
from finetune.model.attention import Attend, Layout, attend_with_sinks, to_device
from finetune.model.cards import nvidia_capability
from finetune.model.recurrent.forest import Forest, last_tokens
from finetune.model.recurrent.plain import Inputs, PlainRule, one_token

PAGE = 32
# A pool's pages are multiplied in one batch, padded to its most read page. So each pool takes pages with
# about equally many readers: up to the first of these numbers, up to the second, and so on.
POOL_READERS = (1, 8, 64)
POOLS = len(POOL_READERS) + 1
# A pool that is too full or too empty moves to this multiple of the pages that it needs. Free pages are read
# too, but on a card each move also costs a new CUDA graph.
HEADROOM = {"cuda": 1.5, "mps": 1.2, "cpu": 1.2}
NO_PAGE = -1  # pads the table. Any other entry is `index in the pool * POOLS + pool`
MASKED = -1e30  # finite, so that a page that lies wholly outside a window gives no NaN


class Readers(NamedTuple):
    """Who reads one pool's pages in a decoding step. Both are (pages, most readers of a page)."""

    sequences: Tensor
    ages: Tensor  # how many positions the page's start lies behind that sequence's new token


class Step(NamedTuple):
    """All that differs between decoding steps. Each tensor has a row for each sequence."""

    tokens: Tensor
    positions: Tensor  # for RoPE
    slots: Tensor  # where the new keys and values go, among the first pool's positions
    results: Tensor  # the index of each page's partial result among those of all pools, or NO_PAGE
    readers: dict[int, Readers]  # by pool


class KeyValueCache:
    skips_held_tokens = True  # whether a prefill can start from the pages of an earlier one

    def __init__(self, args: ModelArgs, device: torch.device) -> None:
        self.args = args
        self.device = device
        # For each pool and layer, the keys and values: (2, heads, pages, PAGE, head_dim).
        self.pools: list[dict[int, Tensor]] = [{} for _ in range(POOLS)]
        self.headroom = HEADROOM[device.type]
        self.sizes = [0] * POOLS
        self.moves = 0  # how often a pool has moved in memory
        # Each sequence's pages. Row 0 keeps those of the latest prompt that the next prompt may share.
        self.table = np.full((1, 1), NO_PAGE)
        self.lengths = np.empty(0, np.int64)
        self.positions: list[int] = []  # for RoPE, of each sequence's next token

    @property
    def tokens_held(self) -> int:
        return PAGE * len(np.flatnonzero(np.bincount(self.table[self.table != NO_PAGE])))

    def keep(self, sequences: list[int]) -> None:
        """Keeps the sequences at these indices. The others' pages become free."""
        self.table = np.concatenate([self.table[:1], self.table[1:][sequences]])
        self.lengths = self.lengths[sequences]
        self.positions = [self.positions[index] for index in sequences]

    def _new_pages(self, pools: np.ndarray) -> np.ndarray:
        """A free page from each of these pools. Pools that are too full or too empty move first."""
        pages = np.empty_like(pools)
        for pool, size in enumerate(self.sizes):
            in_pool = (self.table % POOLS == pool) & (self.table != NO_PAGE)
            used = np.flatnonzero(np.bincount(self.table[in_pool] // POOLS))
            wanted = int((pools == pool).sum())
            needed = len(used) + wanted
            if not size / self.headroom**2 <= needed <= size:
                self.table[in_pool] = used.searchsorted(self.table[in_pool] // POOLS) * POOLS + pool
                self._move(pool, used, math.ceil(self.headroom * needed) if size else needed)
                used = np.arange(len(used))
            free = np.flatnonzero(np.bincount(used, minlength=self.sizes[pool]) == 0)
            pages[pools == pool] = free[:wanted] * POOLS + pool
        return pages

    def _move(self, pool: int, used: np.ndarray, size: int) -> None:
        """Makes a pool `size` pages long, with the `used` ones first."""
        kept = to_device(np.pad(used, (0, size - len(used))), self.device)
        layers = self.pools[pool]
        for layer in list(layers):
            layers[layer] = layers[layer].index_select(2, kept)
        if not size:
            layers.clear()
        self.sizes[pool] = size
        self.moves += 1

    def _widen(self, pages: int) -> None:
        """Lets a row of the table hold so many pages, and drops the columns that no row uses."""
        used = int((self.table != NO_PAGE).any(0).sum())
        self.table = np.pad(
            self.table[:, :used], [(0, 0), (0, max(pages - used, 0))], constant_values=NO_PAGE
        )

    # --- Prefill

    def add(
        self, x: Tensor, layout: Layout, paths: list[np.ndarray], shared: np.ndarray, most: int
    ) -> tuple[Tensor, Layout, Tensor]:
        """Adds a sequence for each path of a prefix tree. Returns the pass's tokens, layout and output rows.

        `shared` counts the tokens that each prompt shares with the one before it, and goes on for the
        prompts that still wait. At `most` so many sequences are decoded at once.
        """
        pages, sources = self._add_rows(paths, shared // PAGE, most)
        ends = np.array([path[-1] for path in paths])
        self.lengths = np.append(self.lengths, [len(path) for path in paths])
        self.positions += (layout.positions[to_device(ends, self.device)] + 1).tolist()

        # The tree starts with the tokens that its first prompt shares with the prefill before.
        held = self.table[-len(paths), : shared[0] // PAGE if self.skips_held_tokens else 0]
        skipped = PAGE * len(held)
        reads, writes = {}, {}
        for pool in reversed(range(POOLS)):  # the order of a sequence's pages: early ones have more readers
            if (in_pool := held % POOLS == pool).any():
                reads[pool] = to_device(held[in_pool] // POOLS, self.device)
            if (in_pool := pages % POOLS == pool).any():
                arrays = (pages[in_pool] // POOLS, sources[in_pool])
                writes[pool] = [to_device(array, self.device) for array in arrays]
        attend: list[Attend] = [
            partial(self._fill, layer, kernel, reads, writes) for layer, kernel in enumerate(layout.attend)
        ]
        layout = layout.for_tokens(slice(skipped, None), attend)
        return x[skipped:], layout, to_device(ends - skipped, self.device)

    def _add_rows(
        self, paths: list[np.ndarray], shared: np.ndarray, most: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Adds the table's rows. Returns the new pages, and for each the tree's tokens that fill it."""
        pools, sources = [], []
        for index, path in enumerate(paths):
            own = np.arange(shared[index], math.ceil(len(path) / PAGE))
            # A page is read by the prompts that follow, until one of them shares too little.
            followers = np.minimum.accumulate(shared[index + 1 : index + most])
            pools.append(np.searchsorted(POOL_READERS, 1 + (followers[:, None] > own).sum(0)))
            sources.append(path.take(own[:, None] * PAGE + np.arange(PAGE), mode="clip"))
        pages = self._new_pages(np.concatenate(pools))

        self._widen(math.ceil(max(map(len, paths)) / PAGE))
        rows = [self.table[0]]
        for count, own in zip(shared, np.split(pages, np.cumsum(list(map(len, pools)))[:-1]), strict=False):
            padding = np.full(self.table.shape[1] - count - len(own), NO_PAGE)
            rows.append(np.concatenate([rows[-1][:count], own, padding]))
        self.table = np.vstack([rows[-1], self.table[1:], *rows[1:]])
        self.table[0, shared[len(paths)] if len(shared) > len(paths) else 0 :] = NO_PAGE
        return pages, np.concatenate(sources)

    def _fill(
        self,
        layer: int,
        kernel: Attend,
        reads: dict[int, Tensor],
        writes: dict[int, list[Tensor]],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Runs the tree's own kernel, with the held tokens put back in front, and fills the new pages."""
        held = [self.pools[pool][layer].index_select(2, pages).flatten(2, 3) for pool, pages in reads.items()]
        both = torch.cat([*held, torch.cat([k, v])], 2)
        for pool, (pages, sources) in writes.items():
            if layer not in self.pools[pool]:
                self.pools[pool][layer] = k.new_zeros(2, k.size(1), self.sizes[pool], PAGE, k.size(3))
            self.pools[pool][layer][:, :, pages] = both[:, :, sources]
        skipped = both.size(2) - q.size(2)
        if skipped:
            q, k, v = F.pad(q, (0, 0, skipped, 0)), both[:1], both[1:]
        mixed = kernel(q, k, v) if sinks is None else attend_with_sinks(kernel, q, k, v, sinks)
        return mixed[:, :, skipped:]

    # --- Decoding

    def extend(self, tokens: list[int], padded: Callable[[int], int] = int) -> Step:
        """Appends a token to each sequence. `padded` rounds sizes up, so that steps have few shapes."""
        page, place = np.divmod(self.lengths, PAGE)
        starting = np.flatnonzero(place == 0)
        new_pages = self._new_pages(np.zeros_like(starting))
        self._widen(padded(int(page.max()) + 1))
        table = self.table[1:]
        table[starting, page[starting]] = new_pages
        slots = table[np.arange(len(table)), page] // POOLS * PAGE + place

        readers = {}
        results = np.full_like(table, NO_PAGE)
        first_result = 0
        for pool, size in enumerate(self.sizes):
            sequences, columns = np.nonzero((table % POOLS == pool) & (table != NO_PAGE))
            if not len(sequences):
                continue
            pages = table[sequences, columns] // POOLS
            seats = _count_earlier_equals(pages)
            width = padded(int(seats.max()) + 1)
            seated = np.zeros((2, size, width), np.int64)  # an empty seat's result is never read
            seated[:, pages, seats] = sequences, self.lengths[sequences] - columns * PAGE
            readers[pool] = Readers(*to_device(seated, self.device))
            results[sequences, columns] = first_result + pages * width + seats
            first_result += size * width

        rows = np.arange(padded(len(tokens))) % len(tokens)  # padding repeats sequences, and so their writes
        arrays = (np.array(tokens), np.array(self.positions), slots, results)
        self.lengths = self.lengths + 1
        self.positions = [position + 1 for position in self.positions]
        tokens_, positions, slots_, results_ = (to_device(array[rows], self.device) for array in arrays)
        return Step(tokens_, positions, slots_, results_, readers)

    def inputs(self, step: Step) -> tuple[Tensor, Layout, Tensor]:
        """A step's tokens, layout and output rows. It reads nothing on the host, so it can be recorded."""
        plan = cache(partial(_plan, step))  # layers with the same window and heads share one
        attend: list[Attend] = [
            partial(self._attend, layer, step, partial(plan, window))
            for layer, window in enumerate(self.args.windows)
        ]
        return step.tokens, Layout(step.positions, attend), torch.arange(len(step.tokens), device=self.device)

    def _attend(
        self,
        layer: int,
        step: Step,
        plan_for: Callable[[int, int], "_Plan"],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None = None,
    ) -> Tensor:
        _, heads, _, head_dim = k.shape
        if layer not in self.pools[0]:  # every prompt so far filled its last page, and shared it
            self.pools[0][layer] = k.new_zeros(2, heads, self.sizes[0], PAGE, head_dim)
        self.pools[0][layer].flatten(2, 3).index_copy_(2, step.slots, torch.cat([k, v]))
        keys, values = zip(*(self.pools[pool][layer].flatten(1, 2) for pool in step.readers), strict=True)
        plan = plan_for(heads, q.size(1) // heads)

        def times(rows: Tensor, pools: Sequence[Tensor]) -> Tensor:
            """Multiplies each row by its own page."""
            parts = zip(rows.split(plan.sizes), pools, strict=True)
            return torch.cat([_product(x.view(len(pages), -1, x.size(1)), pages) for x, pages in parts])

        queries = q[0].transpose(0, 1).reshape(-1, head_dim).index_select(0, plan.queries)
        scores = torch.add(plan.mask, times(queries, [pages.mT for pages in keys]), alpha=head_dim**-0.5)
        shares = scores.softmax(-1)
        outputs = times(shares.to(v.dtype), values)

        # A page's output is weighted by its share of the sequence's whole softmax.
        log_sums = scores.amax(-1) - shares.amax(-1).log()
        log_sums = log_sums[plan.results].masked_fill_(plan.is_padding, -torch.inf)
        if sinks is not None:
            log_sums = torch.cat([log_sums, sinks.float()[:, None].expand(len(log_sums), -1, 1)], -1)
        weights = log_sums.softmax(-1)[..., : plan.results.size(-1)].flatten(0, 1)
        # Unlike `index_add`, this sum is not atomic, so a GPU gives the same result every time.
        mixed = F.embedding_bag(plan.results.flatten(0, 1), outputs, mode="sum", per_sample_weights=weights)
        return mixed.to(q.dtype).view(1, -1, q.size(1), head_dim).transpose(1, 2)


class _Plan(NamedTuple):
    """A decoding step's attention, as rows that each take one query head to one page.

    Rows run by pool, key head, page, reader, and query head within the key head's group.
    """

    sizes: list[int]  # each pool's number of rows
    queries: Tensor  # (rows,): an index among the sequences' query heads
    mask: Tensor  # (rows, PAGE), to add to the scores
    results: Tensor  # (sequences, query heads, pages): the row of each partial result
    is_padding: Tensor  # where `results` runs past a sequence's pages


def _plan(step: Step, window: int | None, heads: int, group: int) -> _Plan:
    numbers = partial(torch.arange, device=step.tokens.device)
    query_heads = numbers(heads * group).view(heads, 1, group)
    queries, ages, rows = [], [], []
    sizes: list[int] = []
    for readers in step.readers.values():  # each of these tensors is (heads, pages x readers, group)
        queries.append(readers.sequences.view(-1, 1) * heads * group + query_heads)
        ages.append(readers.ages.view(-1, 1).expand_as(queries[-1]).flatten())
        rows.append(sum(sizes) + numbers(len(ages[-1])).view_as(queries[-1]))
        sizes.append(len(ages[-1]))
    age = torch.cat(ages)[:, None] - numbers(PAGE)
    mask = torch.where((age >= 0) & (age < (window or torch.inf)), 0.0, MASKED)
    results = torch.cat(rows, 1)[:, step.results].permute(1, 0, 3, 2).flatten(1, 2).contiguous()
    flat_queries = torch.cat([each.flatten() for each in queries])
    return _Plan(sizes, flat_queries, mask, results, step.results[:, None] == NO_PAGE)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """The rows of a batched product, in fp32. In 16 bits, a score of 30 would be off by up to 0.12."""
    if left.dtype != torch.float32 and nvidia_capability(left.device) >= (8, 0):
        return torch.bmm(left, right, out_dtype=torch.float32).flatten(0, 1)
    return torch.bmm(left.float(), right.float()).flatten(0, 1)


def _count_earlier_equals(values: np.ndarray) -> np.ndarray:
    """For each value, how often it occurs earlier in the array."""
    order = values.argsort(kind="stable")
    counts = np.empty_like(order)
    counts[order] = np.arange(len(order)) - values[order].searchsorted(values[order])
    return counts


# --- The cache for linear-attention layers: each sequence's recurrent state and last few convolution inputs.


class _Prompts:
    """A prefill's prefix tree, as all linear-attention layers need it."""

    def __init__(
        self, positions: np.ndarray, paths: list[np.ndarray], width: int, device: torch.device
    ) -> None:
        # One prompt may be a prefix of another. Each gets its own branch, so that it has a final state.
        ends, firsts, branch = np.unique([path[-1] for path in paths], return_index=True, return_inverse=True)
        own_lengths = np.diff(ends, prepend=-1)
        branches = [(int(length), paths[index]) for length, index in zip(own_lengths, firsts, strict=True)]
        self.rule = PlainRule(branches, device, keeps_states=True)
        self.branch_of_prompt = to_device(branch, device)
        self.forest = Forest(positions, width, device)
        self.last_tokens = to_device(np.stack([last_tokens(path, width) for path in paths]), device)


class _Memory:
    """What one linear-attention layer knows of each sequence. It stays empty on another pipeline stage."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}

    def append(self, name: str, rows: Tensor) -> None:
        self.tensors[name] = torch.cat([self.tensors.get(name, rows[:0]), rows])

    def convolve(self, x: Tensor, taps: Tensor) -> Tensor:
        window = self.tensors["window"] = torch.cat([self.tensors["window"][:, 1:], x[:, None]], 1)
        return (window.float() * taps).sum(1).to(x.dtype)

    def delta_rule(self, inputs: Inputs) -> Tensor:
        return one_token(inputs, self.tensors["state"])


class _Prefill(NamedTuple):
    """Runs a linear-attention layer on new prompts, and adds their sequences to its memory."""

    memory: _Memory
    prompts: _Prompts

    def convolve(self, x: Tensor, taps: Tensor) -> Tensor:
        tokens = self.prompts.last_tokens
        self.memory.append("window", x[tokens].where(tokens[..., None] >= 0, 0))
        return self.prompts.forest.convolve(x, taps)

    def delta_rule(self, inputs: Inputs) -> Tensor:
        output, states = self.prompts.rule.with_states(inputs)
        self.memory.append("state", states[self.prompts.branch_of_prompt])
        return output


class RecurrentCache(KeyValueCache):
    skips_held_tokens = False  # no recurrent state is kept for the end of a shared prefix

    def __init__(self, args: ModelArgs, device: torch.device) -> None:
        super().__init__(args, device)
        self.memories = {layer: _Memory() for layer in args.linear_layers}

    def keep(self, sequences: list[int]) -> None:
        super().keep(sequences)
        for memory in self.memories.values():
            memory.tensors = {name: tensor[sequences] for name, tensor in memory.tensors.items()}

    def add(
        self, x: Tensor, layout: Layout, paths: list[np.ndarray], shared: np.ndarray, most: int
    ) -> tuple[Tensor, Layout, Tensor]:
        assert layout.forest is not None
        prompts = _Prompts(layout.forest, paths, self.args.details.delta_net.conv_width, self.device)
        x, layout, rows = super().add(x, layout, paths, shared, most)
        prefills = {layer: _Prefill(memory, prompts) for layer, memory in self.memories.items()}
        return x, _with_linear_layers(layout, prefills), rows

    def inputs(self, step: Step) -> tuple[Tensor, Layout, Tensor]:
        x, layout, rows = super().inputs(step)
        return x, _with_linear_layers(layout, self.memories), rows


def _with_linear_layers(layout: Layout, linear: dict) -> Layout:
    return replace(layout, attend=[linear.get(layer, each) for layer, each in enumerate(layout.attend)])


def state_bytes(args: ModelArgs) -> int:
    """What one sequence's recurrent states take, over all layers."""
    if not args.linear_layers:
        return 0
    net = args.details.delta_net
    return (
        4
        * len(args.linear_layers)
        * (net.value_heads * net.key_dim * net.value_dim + net.conv_width * net.channels)
    )
