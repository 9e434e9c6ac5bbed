"""The cache of a model with linear layers. Each holds a state and the last few inputs of every sequence."""

import numpy as np
import torch
from torch import Tensor

from finetune.inference.cache import KeyValueCache
from model.args import ModelArgs
from model.attention import Layout, to_device
from model.recurrent.forest import Forest, last_tokens
from model.recurrent.plain import Inputs, PlainRule, one_token


class _Prompts:
    """What the linear layers share of the pass over the prompts."""

    def __init__(
        self, positions: np.ndarray, paths: list[np.ndarray], width: int, device: torch.device
    ) -> None:
        # One prompt may begin another. Each is a branch of its own here, so that a chunk ends where it does.
        ends = np.array([path[-1] for path in paths])
        order = np.argsort(ends)
        own_lengths = np.diff(ends[order], prepend=-1)
        branches = [(int(length), paths[index]) for length, index in zip(own_lengths, order, strict=True)]
        self.rule = PlainRule(branches, device, keeps_states=True)
        self.branch_of_prompt = to_device(np.argsort(order), device)
        self.forest = Forest(positions, width, device)
        self.last_tokens = to_device(np.stack([last_tokens(path, width) for path in paths]), device)


class _LinearLayer:
    """A Recurrence: first over the prompts, then over one more token of each sequence."""

    def __init__(self, prompts: _Prompts) -> None:
        self.prompts = prompts
        self.has_started = False  # never, for a layer of another pipeline stage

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
