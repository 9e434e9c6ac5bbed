"""The ordinary suite runs on the CPU on every machine, as it compares bits and dropout masks.

A process sees the GPUs or it does not, so their tests are a run apart: `pytest -m gpu`.
"""

import gc
import multiprocessing
import os
from pathlib import Path

import pytest


def pytest_configure(config):
    os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX2")  # so that `param_dtype: auto` is fp32 on every CPU
    if "PYTEST_XDIST_WORKER" in os.environ:
        os.environ["OMP_NUM_THREADS"] = "1"  # the workers already fill the cores
    names_gpu_tests = all(Path(path).name.startswith("test_gpu") for path in config.args)
    if config.option.markexpr != "gpu" and not names_gpu_tests:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_finish():
    gc.freeze()  # or each collection walks all of transformers and torch
    # Imported once, and not by every rank that a test starts.
    multiprocessing.set_forkserver_preload(["tests.test_utils", "torch.distributed.fsdp", "torch._dynamo"])


def pytest_runtest_setup(item):
    import torch  # only now, when the GPUs are hidden or not

    if item.get_closest_marker("matrix") and "matrix" not in item.config.option.markexpr:
        pytest.skip("runs by `make test-matrix`")
    if not item.get_closest_marker("gpu"):
        return
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs an Ampere GPU, and `-m gpu`")
