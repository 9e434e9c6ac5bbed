"""What compiling needs besides Triton and a recent GPU."""

import os
import shutil
import sysconfig
from pathlib import Path

import torch

from model.cards import shared_memory

FP32_FLEX_SHARED_BYTES = 2**17  # sm_86 and sm_89 have 100 KiB


def unmet_need(device: torch.device, attention_dtype: torch.dtype | None) -> str:
    """The end of a sentence, or nothing if all are met."""
    # Triton builds a small Python module in C to launch each kernel.
    c_compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, c_compilers)):
        return "needs a C compiler: install gcc, or name one in CC"
    if not Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").is_file():
        return "needs Python's C headers, which Debian and Ubuntu have in python3-dev"
    if attention_dtype == torch.float32 and shared_memory(device) < FP32_FLEX_SHARED_BYTES:
        return "needs more shared memory for attention in float32 than this card has: use bfloat16"
    return ""
