"""Linear layers over a forest of tokens, against the recurrence written out for each path."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from finetune.model.attention import branches
from finetune.model.recurrent import fla, plain
from finetune.model.recurrent import forest as operator
from finetune.model.recurrent.forest import Forest
from finetune.model.recurrent.plain import DeltaNetArgs, Inputs, PlainRule, backward_bytes
from tests.build.test_speedups import Tensors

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


def test_the_last_states_are_those_of_each_branch_and_go_on_token_by_token():
    positions = positions_of("tree")
    inputs = Inputs(*(x.detach() for x in random_inputs(len(positions))))
    _, states = PlainRule(branches(positions), CPU, keeps_states=True).with_states(inputs)
    following = Inputs(*(x[: len(states)] for x in inputs))
    got = plain.one_token(following, states)
    for index, (_, path) in enumerate(branches(positions)):
        outputs, state = token_by_token(*(x[np.append(path, index)] for x in inputs))
        assert_near([got[index], states[index]], [outputs[-1], state])


def test_a_slow_decay_is_not_rounded_away_in_bf16():
    q, k, v, g, beta = random_inputs(600, dtype=torch.bfloat16)
    slow = torch.full_like(g, -1e-3).requires_grad_()
    assert_follows_the_recurrence(np.arange(600), Inputs(q, k, v, slow, beta * 0.01), tolerance=4e-3)


@pytest.mark.parametrize("tokens", [256, 1024])
def test_the_backward_pass_takes_the_memory_that_is_estimated(monkeypatch, tokens):
    monkeypatch.setitem(plain.HEAD_TOKENS, "cpu", 512)
    monkeypatch.setattr("finetune.model.recurrent.plain.FILLING", 1)
    inputs = random_inputs(tokens, key_heads=2, key_dim=64, value_dim=64)
    rule = PlainRule(branches(np.arange(tokens)), CPU)
    with Tensors() as seen:
        rule.gradients(inputs, torch.ones_like(inputs.v))
    estimate = backward_bytes(DeltaNetArgs(2, 64, 4, 64, 4), tokens, torch.float32, "cpu")
    assert seen.peak <= estimate <= 1.4 * seen.peak  # it also counts the gradients that the block joins


def kernel_stand_in(q, k, v, *, g, beta, initial_state, output_final_state, cu_seqlens, **options):
    """What fla documents of `chunk_gated_delta_rule`."""
    assert options["use_qk_l2norm_in_kernel"] and torch.equal(options["cu_seqlens_cpu"], cu_seqlens)
    lengths = cu_seqlens.diff().tolist()
    starts = [0] * len(lengths) if initial_state is None else initial_state
    sequences = zip(*(x[0].split(lengths) for x in (q, k, v, g, beta)), starts, strict=True)
    outputs, states = zip(*(token_by_token(*sequence) for sequence in sequences), strict=True)
    return torch.cat(outputs)[None].to(v.dtype), torch.stack(states) if output_final_state else None


@pytest.fixture
def install_fla(monkeypatch):
    monkeypatch.setattr(operator, "KERNEL_DEVICES", ("cpu",))
    monkeypatch.setattr(fla, "_is_usable", {})
    monkeypatch.setattr(fla, "TRIAL_BRANCHES", [(0, 70), (66, 70)])

    def install(kernel):
        module = SimpleNamespace(chunk_gated_delta_rule=kernel)
        monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", module)

    return install


@pytest.mark.parametrize("name", ["packed", "tree"])
def test_the_calls_to_fla_hand_the_state_down_the_tree(install_fla, caplog, name):
    calls = []

    def kernel(*args, **kwargs):
        calls.append(kwargs["cu_seqlens"].diff().tolist())
        return kernel_stand_in(*args, **kwargs)

    install_fla(kernel)
    positions = positions_of(name)
    assert_follows_the_recurrence(positions, random_inputs(len(positions), dtype=torch.float16), 2e-3)
    assert calls[-1] == {"packed": [64, 1, 130, 3], "tree": [12, 72, 3, 4]}[name]
    assert not caplog.text


def refusing_backward(*args, **kwargs):
    def refuse(grad):
        raise RuntimeError("upgrade Triton\nand more")

    output, states = kernel_stand_in(*args, **kwargs)
    if output.requires_grad:
        output.register_hook(refuse)
    return output, states


def failing_later(*args, **kwargs):
    if len(kwargs["cu_seqlens"]) > 4:
        raise RuntimeError("out of resource")
    return kernel_stand_in(*args, **kwargs)


def forgetting(*args, **kwargs):
    return kernel_stand_in(*args, **kwargs | {"initial_state": None})


@pytest.mark.parametrize(
    ("kernel", "dtype", "reason"),
    [
        (None, torch.float16, 'pip install ".[fla]"'),
        (refusing_backward, torch.float16, "upgrade Triton)"),
        (failing_later, torch.float16, "out of resource"),
        (forgetting, torch.float16, "wrong results"),
        (kernel_stand_in, torch.float32, "float32"),
    ],
)
def test_without_working_kernels_the_twin_runs_and_says_so_once(
    install_fla, monkeypatch, caplog, kernel, dtype, reason
):
    if kernel:
        install_fla(kernel)
    else:
        monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", None)
    positions = positions_of("packed")
    assert_follows_the_recurrence(positions, random_inputs(len(positions), dtype=dtype), 2e-3)
    (line,) = caplog.messages
    assert "plain PyTorch" in line and reason in line


@pytest.mark.parametrize(
    ("major", "triton", "is_unsafe"), [(12, "3.6.0", True), (10, "3.10.0", False), (8, "3.6.0", False)]
)
def test_an_old_triton_is_kept_off_blackwell(monkeypatch, major, triton, is_unsafe):
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__version__=triton))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 0))
    assert fla._may_corrupt_memory(torch.device("cuda")) == is_unsafe


@pytest.mark.gpu
@pytest.mark.parametrize("name", FORESTS)
def test_flas_kernels_match_the_twin(caplog, name):
    pytest.importorskip("fla")
    if torch.cuda.get_device_capability()[0] >= 9:  # where the kernels refuse an older one
        pytest.importorskip("triton", minversion="3.7.1")
    positions = positions_of(name)
    device = torch.device("cuda")
    inputs = random_inputs(len(positions), 4, 128, 128, torch.bfloat16, device)
    got = Forest(positions, 4, device).delta_rule(inputs)
    wanted = PlainRule(branches(positions), device).output(inputs)
    assert all(fla._is_usable.values()), caplog.text
    if name == "one token":  # whose decay has no gradient
        inputs = inputs.v, inputs.beta
    assert_near(with_gradients(got, inputs), with_gradients(wanted, inputs), tolerance=0.03)
