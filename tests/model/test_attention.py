"""The plain and the fused kernel, against attention written out with a dense mask."""

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from finetune.model.attention import FLEX_BLOCK, attend_with_sinks, lay_out, one_document
from finetune.model.kernels.attention import lay_out_compiled
from tests.build.test_speedups import Tensors

CPU = torch.device("cpu")


def random_forest(random, tokens, longest):
    positions = []
    while len(positions) < tokens:
        start = random.integers(positions[-1] + 1) if positions and random.random() < 0.7 else 0
        positions += range(start, start + random.integers(1, longest))
    return np.array(positions[:tokens])


def dense_mask(positions, window):
    """A token sees itself and, walking back, each first token of a smaller depth."""
    mask, stack = torch.zeros(len(positions), len(positions), dtype=torch.bool), []
    for index, depth in enumerate(positions):
        stack[depth:] = [index]
        mask[index, stack[-(window or len(stack)) :]] = True
    return mask


def written_out(q, k, v, mask, sinks=None):
    k, v = (x.repeat_interleave(q.size(1) // k.size(1), 1) for x in (k, v))
    scores = (q @ k.mT / q.size(-1) ** 0.5).masked_fill(~mask, -torch.inf)
    if sinks is None:
        return scores.softmax(-1) @ v
    scores = torch.cat([scores, sinks[:, None, None].expand(*q.shape[:3], 1)], -1)
    return scores.softmax(-1)[..., :-1] @ v


@pytest.mark.parametrize("seed", range(12))
def test_the_plain_kernel_on_random_forests(monkeypatch, seed):
    monkeypatch.setattr("finetune.model.attention.MASKED_QUERIES", 512 if seed % 2 else 5)
    random, window = np.random.default_rng(seed), [None, 7, 40][seed % 3]
    positions = random_forest(random, 120, 30) if seed > 2 else np.arange(30)
    torch.manual_seed(seed)
    q, k, v = (torch.randn(1, heads, len(positions), 8, requires_grad=True) for heads in (4, 2, 2))
    (attend,) = lay_out(positions, (window,), CPU, torch.float32).attend
    assert (attend is one_document) == (seed in (0, 2))
    mask, sinks = dense_mask(positions, window), torch.randn(4, requires_grad=True)
    assert_same_with_gradients(attend(q, k, v), written_out(q, k, v, mask), (q, k, v))
    with_sinks = attend_with_sinks(attend, q, k, v, sinks)
    assert_same_with_gradients(with_sinks, written_out(q, k, v, mask, sinks), (q, k, v, sinks))


def assert_same_with_gradients(got, wanted, inputs):
    torch.testing.assert_close(got, wanted)
    upstream = torch.randn_like(got)
    torch.testing.assert_close(*(torch.autograd.grad(output, inputs, upstream) for output in (got, wanted)))


@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize("shape", ["window", "long prefix"])
def test_the_plain_kernel_takes_memory_in_line_with_the_tokens(shape, has_sinks):
    def peak(tokens):
        second_branch = np.arange(tokens // 2, 3 * tokens // 4)
        positions = np.concatenate([np.arange(3 * tokens // 4), second_branch])
        positions, window = (np.arange(tokens), 300) if shape == "window" else (positions, None)
        q, k, v = (torch.randn(1, heads, tokens, 8, requires_grad=True) for heads in (2, 1, 1))
        with Tensors() as seen:
            (attend,) = lay_out(positions, (window,), CPU, torch.float32).attend
            output = attend_with_sinks(attend, q, k, v, torch.ones(2)) if has_sinks else attend(q, k, v)
            output.sum().backward()
        return seen.peak

    assert peak(8192) < 4.4 * peak(2048)


def test_cudnn_is_never_allowed_whatever_the_caller_chose(monkeypatch):
    allowed, plain_attention = [], torch.nn.functional.scaled_dot_product_attention

    def attention(*args, **kwargs):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return plain_attention(*args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attention)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        for positions in (np.arange(12), np.array([0, 1, 2, 3, 4, 5, 5, 0, 1, 2, 1, 2])):
            (attend,) = lay_out(positions, (None,), CPU, torch.float32).attend
            attend(*torch.randn(3, 1, 2, 12, 8))
    assert allowed == [False] * 5


def listed_blocks(counts, columns):
    blocks = torch.zeros(columns.shape[-2:], dtype=torch.bool)
    for row, count in enumerate(counts[0, 0]):
        blocks[row, columns[0, 0, row, :count]] = True
    return blocks.repeat_interleave(FLEX_BLOCK, 0).repeat_interleave(FLEX_BLOCK, 1)


def test_the_block_mask_is_the_dense_mask():
    """Put together as the kernel does: whole blocks untested, partial blocks tested, the rest skipped."""
    whole_blocks = 0
    for seed in range(12):
        random, window = np.random.default_rng(seed), [None, 50, 400][seed % 3]
        positions = random_forest(random, 8 * FLEX_BLOCK, [40, 600][seed % 2])
        mask = lay_out_compiled(positions, (window,), CPU).attend[0].mask
        whole = listed_blocks(mask.full_kv_num_blocks, mask.full_kv_indices)
        partial = listed_blocks(mask.kv_num_blocks, mask.kv_indices)
        index = torch.arange(len(positions))
        assert not (whole & partial).any()
        assert torch.equal(listed_blocks(mask.q_num_blocks, mask.q_indices), partial.T)  # for going back
        assert torch.equal(listed_blocks(mask.full_q_num_blocks, mask.full_q_indices), whole.T)
        assert torch.equal(
            whole | partial & mask.mask_mod(0, 0, index[:, None], index), dense_mask(positions, window)
        )
        whole_blocks += int(whole.any())
    assert whole_blocks >= 3
