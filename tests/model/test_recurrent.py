"""Linear layers over a forest of tokens, against the recurrence written out for each path."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from model.attention import branches
from model.recurrent import plain
from model.recurrent.forest import Forest
from model.recurrent.plain import Inputs

CPU = torch.device("cpu")
FORESTS = {
    "one token": [(0, 1)],
    "packed": [(0, 64), (0, 1), (0, 130), (0, 3)],
    # Forks within a chunk, at its edge, below other forks, and one token after another.
    "tree": [
        (0, 140),
        (135, 200),
        (128, 131),
        (130, 132),
        (64, 70),
        (63, 66),
        (2, 3),
        (1, 70),
        (0, 66),
        (65, 67),
    ],
}


def positions_of(name):
    return np.concatenate([np.arange(start, stop) for start, stop in FORESTS[name]])


def random_inputs(tokens, key_heads=2, key_dim=8, value_dim=6, dtype=torch.float32, device=CPU):
    torch.manual_seed(0)
    heads = 2 * key_heads
    q, k = torch.randn(2, tokens, key_heads, key_dim, device=device).to(dtype)
    v = torch.randn(tokens, heads, value_dim, device=device).to(dtype)
    g = -torch.rand(tokens, heads, device=device) * torch.logspace(-2.5, 1.3, heads, device=device)
    beta = torch.rand(tokens, heads, device=device).to(dtype)
    return Inputs(*(x.requires_grad_() for x in (q, k, v, g, beta)))


def token_by_token(q, k, v, g, beta, state=0):
    q, k, v, g, beta = (x.double() for x in (q, k, v, g, beta))
    q, k = ((x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()).repeat_interleave(2, 1) for x in (q, k))
    outputs = []
    for query, key, value, decay, strength in zip(q, k, v, g.exp(), beta, strict=True):
        state = state * decay[:, None, None]
        error = value - (key[..., None] * state).sum(1)
        state = state + strength[:, None, None] * key[..., None] * error[:, None]
        outputs.append((query[..., None] * state).sum(1) / query.size(-1) ** 0.5)
    return torch.stack(outputs), state


def each_path_alone(positions, function, *tensors):
    return torch.cat([function(*(x[path] for x in tensors))[-own:] for own, path in branches(positions)])


def with_gradients(output, inputs):
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
    return [output, *torch.autograd.grad(output, inputs, weights)]


def assert_near(got, wanted, tolerance=1e-5):
    for ours, theirs in zip(got, wanted, strict=True):
        assert (ours.double() - theirs.double()).norm() <= tolerance * theirs.double().norm()


def assert_follows_the_recurrence(positions, inputs, tolerance=1e-5):
    got = Forest(positions, 4, inputs.v.device).delta_rule(inputs)
    wanted = each_path_alone(positions, lambda *path: token_by_token(*path)[0], *inputs)
    assert_near(with_gradients(got, inputs), with_gradients(wanted, inputs), tolerance)


@pytest.mark.parametrize("name", FORESTS)
def test_the_delta_rule_sees_a_tokens_ancestors_alone(monkeypatch, name):
    monkeypatch.setitem(plain.HEAD_TOKENS, "cpu", 2000)  # the tree's heads take turns
    positions = positions_of(name)
    assert_follows_the_recurrence(positions, random_inputs(len(positions)))


@pytest.mark.parametrize("width", [1, 4])
@pytest.mark.parametrize("name", FORESTS)
def test_the_convolution_sees_a_tokens_ancestors_alone(name, width):
    positions = positions_of(name)
    x, taps = torch.randn(len(positions), 5, requires_grad=True), torch.randn(width, 5, requires_grad=True)

    def alone(path):
        return F.conv1d(F.pad(path.T, (width - 1, 0)), taps.T[:, None], groups=5).T

    got = Forest(positions, width, CPU).convolve(x, taps)
    wanted = each_path_alone(positions, alone, x)
    assert_near(with_gradients(got, (x, taps)), with_gradients(wanted, (x, taps)))
