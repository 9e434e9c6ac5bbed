"""What the device can do, and so what `auto` means on it."""

import ctypes
import importlib.util
import logging
import os
import platform
import resource
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import Literal

import torch

from finetune.errors import SettingError
from finetune.ranks.distributed import get_world_size

logger = logging.getLogger(__name__)

FP32_FLEX_SHARED_BYTES = 2**17  # sm_86 and sm_89 have 100 KiB
HOST_SHARE = 0.7  # the rest of a machine's memory is for the system, PyTorch's code and malloc's gaps


def has_bfloat16(device: torch.device) -> bool:
    """In hardware: where it is only emulated, bf16 products are many times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def resolve_dtype(setting: str, device: torch.device) -> torch.dtype:
    if setting != "auto":
        return getattr(torch, setting)
    if has_bfloat16(device):
        return torch.bfloat16
    return torch.float16 if device.type == "cuda" else torch.float32


def has_flex_attention(device: torch.device) -> bool:
    """The CPU's FlexAttention has no backward pass, and Triton needs an Ampere GPU or newer."""
    return device.type == "cuda" and has_bfloat16(device) and importlib.util.find_spec("triton") is not None


def _why_not_compile(device: torch.device, attention_dtype: torch.dtype | None) -> str:
    if not has_flex_attention(device):
        return "needs Triton and an Ampere GPU or newer"
    # Triton builds a small Python module in C to launch each kernel.
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "needs a C compiler: install gcc, or name one in CC"
    if not Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").is_file():
        return "needs Python's C headers, which Debian and Ubuntu have in python3-dev"
    shared_bytes = torch.cuda.get_device_properties(device).shared_memory_per_multiprocessor
    if attention_dtype == torch.float32 and shared_bytes < FP32_FLEX_SHARED_BYTES:
        return "needs more shared memory for attention in float32 than this card has: use bfloat16"
    return ""


def resolve_compile(
    setting: bool | Literal["auto"], device: torch.device, attention_dtype: torch.dtype | None = None
) -> bool:
    """`attention_dtype` is that of a model which would use FlexAttention."""
    if setting is False or device.type != "cuda":
        return setting is True
    reason = _why_not_compile(device, attention_dtype)
    if reason and setting is True:
        raise SettingError("compile", f"{reason}. Or set it to `auto`")
    if reason:
        logger.warning(f"Taking the plain path, which is slower. The tuned one {reason}")
    return not reason


def memory_in_use(device: torch.device) -> tuple[int, int]:
    """Bytes now and at the peak: of tensors on a GPU, of the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device), torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":
        status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
        now = status["VmRSS"]
        return int(now.split()[0]) * 1024, int(status.get("VmHWM", now).split()[0]) * 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak, peak


def memory_available(device: torch.device) -> float:
    """Bytes that this process's tensors may take. Ranks on a CPU share their machine's memory."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return min(free + reusable, total * torch.cuda.get_per_process_memory_fraction(device))
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    container_limit = Path("/sys/fs/cgroup/memory.max")
    if container_limit.is_file() and (limit := container_limit.read_text().strip()).isdigit():
        total = min(total, int(limit))
    return HOST_SHARE * total / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def tune_allocator(device: torch.device) -> None:
    """glibc hands large blocks back to the system, and then every step pays to fault them in again.

    Among ranks it must do so: the collectives' buffers leave gaps that grow as large as the whole model.
    """
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        mmap_threshold, trim_threshold = -3, -1  # from malloc.h
        for option in (mmap_threshold, trim_threshold):
            ctypes.CDLL(None).mallopt(option, 2**30 if get_world_size() == 1 else 2**18)
