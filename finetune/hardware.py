"""What the device can do, and so what `auto` means on it."""

import ctypes
import importlib.util
import os
import platform
import resource
import sys
from pathlib import Path
from typing import Literal

import torch

from finetune.distributed import get_world_size
from finetune.errors import SettingError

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


def resolve_compile(setting: bool | Literal["auto"], device: torch.device) -> bool:
    if setting is True and device.type == "cuda" and not has_flex_attention(device):
        raise SettingError("compile", "needs Triton and an Ampere GPU or newer. Set it to `auto`")
    return has_flex_attention(device) if setting == "auto" else setting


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
