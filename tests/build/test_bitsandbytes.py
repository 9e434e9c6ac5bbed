"""On a CPU with bf16, a plain `import bitsandbytes` asks the Hub for a kernel, and warns if it gets none."""

import subprocess
import sys

import pytest
import torch

from tests.test_utils import REPO

QUANTISE = """
import sys, types, torch
from finetune.build.adapters import quantise_frozen

kernels = sys.modules["kernels"] = types.ModuleType("kernels")
kernels.get_kernel = lambda *args, **kwargs: print("asked the Hub")
quantise_frozen([], "nf4", torch.device("cpu"))
assert sys.modules["kernels"] is kernels
assert torch.ops.bitsandbytes.dequantize_4bit
"""


@pytest.mark.skipif(not torch.cpu._is_avx512_bf16_supported(), reason="needs a CPU with bf16")
def test_nf4_fetches_nothing_and_says_nothing():
    done = subprocess.run([sys.executable, "-c", QUANTISE], cwd=REPO, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
