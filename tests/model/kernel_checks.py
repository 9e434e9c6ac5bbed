"""Each Triton kernel beside its plain version in fp32, for the interpreter, the compiler and a GPU."""

import torch

from finetune.model.kernels import float8, gate, low_rank, norm
from finetune.model.quantised import FLOAT8


def assert_near(got, wanted, tolerance):
    for index, (one, other) in enumerate(zip(got, wanted, strict=True)):
        error = (one.float() - other.float()).norm() / other.float().norm()
        assert one.shape == other.shape and error < tolerance, f"output {index} is {error:.4f} off"


def copies(tensors):
    """Kernels overwrite some of their inputs."""
    return [tensor.clone() for tensor in tensors]


def in_fp32(tensors):
    return [tensor.to(torch.float32, copy=True) for tensor in tensors]


def norm_cases(new, tokens, width, rank):
    x, weight, grad, residual_grad = (
        new(tokens, width) * 3,
        new(width),
        new(tokens, width),
        new(tokens, width),
    )
    yield [norm.rms_norm(x, weight, 0.5)], [norm.plain_rms_norm(*in_fp32([x, weight]), 0.5)]
    wanted = norm.plain_rms_norm_backward(*in_fp32([x, weight]), 0.5, *in_fp32([grad, residual_grad]))
    yield norm.rms_norm_backward(x, weight, 0.5, grad, residual_grad), wanted


def low_rank_cases(new, tokens, width, rank):
    wide, narrow = new(tokens, width - 32), new(tokens, 3 * rank) / 4  # the last tile is not full
    for factors, residual in (
        ((narrow[:, rank : 2 * rank], new(width - 32, rank).T), new(*wide.shape)),  # as going forward
        ((narrow, new(3 * rank, width - 32)), None),  # as going back
    ):
        got = low_rank.add_low_rank(wide.clone(), *factors, 0.7, residual)
        yield [got], [low_rank.plain_add_low_rank(*in_fp32([wide, *factors]), 0.7, residual)]


def gate_cases(new, tokens, width, rank):
    inputs = [new(tokens, width), new(tokens, width), new(tokens, 2 * rank) / 4]
    inputs += [new(width, rank), new(width, rank), new(rank, width) / 8]
    grads = [new(tokens, width), new(tokens, rank)]
    yield gate.gate_forward(*inputs), gate.plain_gate_forward(*in_fp32(inputs))
    yield (
        gate.gate_backward(*copies(inputs), grads),
        gate.plain_gate_backward(*in_fp32(inputs), in_fp32(grads)),
    )


def float8_cases(new, tokens, width, rank):
    parts = [new(tokens, width), new(tokens, 48) * 3, new(tokens, 48)]
    factors = [new(part.size(1), 1).float().abs() for part in parts]
    for given in ((parts[:1], []), (parts[:2], factors[:2]), (parts, factors)):
        pairs = float8.joined_in_float8(*given), float8.plain_joined_in_float8(*given)
        yield [[codes.float() * scales, scales] for codes, scales in pairs]
    weights = [new(rows, width - 32).to(FLOAT8) for rows in (144, 48)]
    yield [float8.joined_and_transposed(weights)], [float8.plain_joined_and_transposed(weights)]


CASES = {"norm": norm_cases, "low_rank": low_rank_cases, "gate": gate_cases, "float8": float8_cases}


def results(name, device, dtype, tokens, width, rank):
    """Pairs of the kernel's outputs and the plain version's."""
    torch.manual_seed(0)
    return CASES[name](lambda *shape: torch.randn(shape, device=device).to(dtype), tokens, width, rank)
