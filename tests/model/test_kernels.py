"""The Triton kernels without a GPU: run by the interpreter, and compiled for three generations of card."""

import os
import subprocess
import sys

import pytest
import torch

triton = pytest.importorskip("triton")

from finetune.model.kernels import gate  # noqa: E402
from tests.model.kernel_checks import CASES, assert_near, results  # noqa: E402

SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}  # that one program may have
POINTERS = {
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float8_e4m3fn: "*fp8e4nv",
    torch.uint8: "*u8",
}


def interpret():
    gate.BACKWARD_TOKENS = 128  # so that a few tokens take several programs
    for name in CASES:
        for tokens, width, rank in ((150, 384, 16), (3, 128, 32)):
            for got, wanted in results(name, "cpu", torch.float16, tokens, width, rank):
                # The interpreter has no bf16 products, and rounds to FP8 less well than a card.
                assert_near(got, wanted, 0.15 if name == "float8" else 0.002)
                print(name)


@pytest.mark.slow
def test_the_interpreted_kernels_match_their_twins():
    """Triton chooses its interpreter when it is imported, hence the new process."""
    command = [sys.executable, "-c", "from tests.model.test_kernels import interpret; interpret()"]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert set(done.stdout.split()) == set(CASES)


def source_of(kernel, args, kwargs):
    """As Triton would specialise this launch."""
    given = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    signature, constants, hints = {}, {}, {}
    for index, param in enumerate(kernel.params):
        value = given[param.name]
        if param.is_constexpr or value is None:
            signature[param.name], constants[param.name] = "constexpr", value
        elif isinstance(value, torch.Tensor):
            signature[param.name], hints[index,] = POINTERS[value.dtype], [["tt.divisibility", 16]]
        else:
            signature[param.name] = "fp32" if isinstance(value, float) else "i32"
    return triton.compiler.ASTSource(kernel, signature, constants, hints)


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_the_kernels_compile_and_fit_the_card(monkeypatch, capability):
    launches = []
    with monkeypatch.context() as patch:
        patch.setattr(triton.JITFunction, "run", lambda *args, **kwargs: launches.append((args, kwargs)))
        patch.setenv("TRITON_INTERPRET", "1")  # takes the kernels' branch, though the tensors are on the CPU
        for name in CASES:
            if name != "float8" or capability >= 89:
                list(results(name, "cpu", torch.bfloat16, 2, 4096, 16))
        list(results("gate", "cpu", torch.bfloat16, 2, 4096, max(gate.RANKS)))
    assert len(launches) >= 8

    target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
    for (kernel, *args), kwargs in launches:
        options = {name: value for name, value in kwargs.items() if name.startswith("num_")}
        built = triton.compile(source_of(kernel, args, kwargs), target, options)
        assert built.metadata.shared <= SHARED_BYTES[capability], kernel


def test_a_width_that_no_tile_divides_takes_the_twin(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(triton.JITFunction, "run", lambda *args, **kwargs: pytest.fail("a kernel ran"))
    for got, wanted in results("gate", "cpu", torch.float16, 5, 48, 16):
        assert_near(got, wanted, 0.005)
