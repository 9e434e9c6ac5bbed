"""The key-value cache for a batch of prompts. The model reaches it only through `Layout.attend`."""

from functools import partial
from itertools import pairwise
from os.path import commonprefix

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from finetune.data.batches import grow_tree
from finetune.model.args import ModelArgs
from finetune.model.attention import (
    SAFE_KERNELS,
    Attend,
    Layout,
    attend_to_cache,
    attend_with_sinks,
    lay_out,
    to_device,
)
from finetune.model.recurrent.forest import Forest, last_tokens
from finetune.model.recurrent.plain import Inputs, PlainRule, one_token

GROWTH = 128  # when the cache is full, it grows by this many positions


class KeyValueCache:
    """`start` and `extend` return a forward pass's tokens, its layout, and the rows to take logits from."""

    def __init__(self, windows: tuple[int | None, ...], device: torch.device, dtype: torch.dtype) -> None:
        self.windows = windows
        self.device = device
        self.dtype = dtype
        self.layers: dict[int, Tensor] = {}  # keys and values: (2, sequences, heads, positions, head_dim)

    def start(self, prompts: list[list[int]]) -> tuple[Tensor, Layout, Tensor]:
        """The prompts run as a prefix tree, so a shared system prompt or tool list is computed once."""
        order = sorted(range(len(prompts)), key=lambda index: prompts[index])
        in_order = [prompts[index] for index in order]
        # A prompt's last token is never shared, so that each prompt has its own row of logits.
        shared = [len(commonprefix([before, prompt[:-1]])) for before, prompt in pairwise(in_order)]
        tokens, positions, paths = grow_tree([np.array(prompt) for prompt in in_order], [0, *shared])

        self.lengths = np.array([len(prompt) for prompt in prompts])
        places = np.zeros((len(prompts), self.lengths.max()), np.int64)  # each token's index in the tree
        for index, path in zip(order, paths, strict=True):
            places[index, : len(path)] = path
        rows = places[np.arange(len(prompts)), self.lengths - 1]
        self.places = places

        layout = lay_out(positions, self.windows, self.device, self.dtype)
        on_device = to_device(places, self.device)
        layout.attend = [partial(self._fill, i, kernel, on_device) for i, kernel in enumerate(layout.attend)]
        return to_device(tokens, self.device), layout, to_device(rows, self.device)

    def _fill(
        self,
        layer: int,
        kernel: Attend,
        places: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None = None,
    ) -> Tensor:
        self.layers[layer] = torch.cat([k, v])[:, :, places].transpose(1, 2)
        return kernel(q, k, v) if sinks is None else attend_with_sinks(kernel, q, k, v, sinks)

    def keep(self, sequences: list[int]) -> None:
        """Keeps the cache of the sequences at these indices, and drops the rest."""
        if len(sequences) < len(self.lengths):
            self.lengths = self.lengths[sequences]
            for layer in self.layers:
                self.layers[layer] = self.layers[layer][:, sequences]

    def extend(self, tokens: list[int]) -> tuple[Tensor, Layout, Tensor]:
        """The inputs of a decoding step, which appends one token to each sequence."""
        positions = to_device(self.lengths, self.device)
        rows = torch.arange(len(tokens), device=self.device)
        self.lengths = self.lengths + 1
        ages = positions[:, None, None, None] - torch.arange(self.lengths.max(), device=self.device)
        seen = {window: (ages >= 0) & (ages < (window or torch.inf)) for window in set(self.windows)}
        attend: list[Attend] = [
            partial(self._attend, layer, rows, positions, seen[window])
            for layer, window in enumerate(self.windows)
        ]
        return to_device(np.array(tokens), self.device), Layout(positions, attend), rows

    def _attend(
        self,
        layer: int,
        rows: Tensor,
        positions: Tensor,
        seen: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None = None,
    ) -> Tensor:
        if seen.size(-1) > self.layers[layer].size(3):
            self.layers[layer] = F.pad(self.layers[layer], (0, 0, 0, GROWTH))
        self.layers[layer][:, rows, :, positions] = torch.cat([k, v]).permute(2, 0, 1, 3)
        keys, values = self.layers[layer][:, :, :, : seen.size(-1)]
        # Grouped-query attention: a KV head's query heads go on the position axis, so keys are not copied.
        queries = q[0].transpose(0, 1).unflatten(1, (keys.size(1), -1))
        if sinks is None:
            with sdpa_kernel(SAFE_KERNELS):  # excludes cuDNN, which would replan for each new length
                mixed = F.scaled_dot_product_attention(queries, keys, values, seen)
        else:
            mixed = attend_to_cache(queries, keys, values, seen, sinks)
        return mixed.flatten(1, 2).transpose(0, 1)[None]


# --- The cache for linear-attention layers: each sequence's recurrent state and last few convolution inputs.


class _Prompts:
    """The prefill's prefix-tree structure, which all linear-attention layers share."""

    def __init__(
        self, positions: np.ndarray, paths: list[np.ndarray], width: int, device: torch.device
    ) -> None:
        # One prompt may be a prefix of another. Each gets its own branch, so that it has a final state.
        ends = np.array([path[-1] for path in paths])
        order = np.argsort(ends)
        own_lengths = np.diff(ends[order], prepend=-1)
        branches = [(int(length), paths[index]) for length, index in zip(own_lengths, order, strict=True)]
        self.rule = PlainRule(branches, device, keeps_states=True)
        self.branch_of_prompt = to_device(np.argsort(order), device)
        self.forest = Forest(positions, width, device)
        self.last_tokens = to_device(np.stack([last_tokens(path, width) for path in paths]), device)


class _LinearLayer:
    """One linear-attention layer's cache. The first call prefills; later calls decode one token each."""

    def __init__(self, prompts: _Prompts) -> None:
        self.prompts = prompts
        self.has_started = False  # stays False for a layer on another pipeline stage

    def convolve(self, x: Tensor, taps: Tensor) -> Tensor:
        if not self.has_started:
            tokens = self.prompts.last_tokens
            self.window: Tensor = x[tokens].where(tokens[..., None] >= 0, 0)  # (sequences, width, channels)
            return self.prompts.forest.convolve(x, taps)
        self.window = torch.cat([self.window[:, 1:], x[:, None]], 1)
        return (self.window.float() * taps).sum(1).to(x.dtype)

    def delta_rule(self, inputs: Inputs) -> Tensor:
        if not self.has_started:
            output, states = self.prompts.rule.with_states(inputs)
            self.state: Tensor = states[self.prompts.branch_of_prompt]
            self.has_started = True
            return output
        return one_token(inputs, self.state)

    def keep(self, sequences: list[int]) -> None:
        if self.has_started and len(sequences) < len(self.state):
            self.window = self.window[sequences]
            self.state = self.state[sequences]


class RecurrentCache(KeyValueCache):
    def __init__(self, args: ModelArgs, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(args.windows, device, dtype)
        self.args = args

    def start(self, prompts: list[list[int]]) -> tuple[Tensor, Layout, Tensor]:
        tokens, layout, rows = super().start(prompts)
        assert layout.forest is not None
        paths = [places[:length] for places, length in zip(self.places, self.lengths, strict=True)]
        shared = _Prompts(layout.forest, paths, self.args.details.delta_net.conv_width, self.device)
        self.linear_layers = {layer: _LinearLayer(shared) for layer in self.args.linear_layers}
        return tokens, self._with_linear_layers(layout), rows

    def keep(self, sequences: list[int]) -> None:
        super().keep(sequences)
        for layer in self.linear_layers.values():
            layer.keep(sequences)

    def extend(self, tokens: list[int]) -> tuple[Tensor, Layout, Tensor]:
        on_device, layout, rows = super().extend(tokens)
        return on_device, self._with_linear_layers(layout), rows

    def _with_linear_layers(self, layout: Layout) -> Layout:
        attend: list = [self.linear_layers.get(layer, each) for layer, each in enumerate(layout.attend)]
        return Layout(layout.positions, attend)
