"""The memory that is free and in use on the host and on the device, in bytes."""

import ctypes
import os
import platform
import re
import resource
import sys
from pathlib import Path

import torch

from finetune.ranks.group import get_world_size

HOST_SHARE = 0.7  # the rest of a machine's memory is for the system, PyTorch's code and malloc's gaps
# For cgroup v2, then v1: a container's limit file, its statistics file, and the unreclaimable memory's line.
CGROUPS = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "rss"),
)
INSTALLED = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def memory_in_use(device: torch.device) -> tuple[int, int]:
    """The current and peak bytes in use: by tensors on a GPU, or by the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device), torch.cuda.max_memory_allocated(device)
    if device.type == "mps":  # MPS records no peak, but its driver holds on to the most that was needed
        return torch.mps.current_allocated_memory(), torch.mps.driver_allocated_memory()
    if sys.platform == "linux":
        now_kib = _read_number("/proc/self/status", "VmRSS:") or 0
        peak_kib = _read_number("/proc/self/status", "VmHWM:") or now_kib
        return now_kib * 1024, peak_kib * 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak, peak


def memory_available(device: torch.device) -> float:
    """What this process's tensors may take. Ranks on a CPU share their machine's memory."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return min(free + reusable, total * torch.cuda.get_per_process_memory_fraction(device))
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    limit = _read_number("/sys/fs/cgroup/memory.max") or INSTALLED
    return HOST_SHARE * min(INSTALLED, limit) / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def memory_free(device: torch.device) -> float:
    """What this process may still allocate, with its model loaded."""
    if device.type == "cuda":  # PyTorch's unused memory is not counted, as much of it belongs to CUDA graphs
        torch.cuda.empty_cache()
        return min(torch.cuda.mem_get_info(device)[0], memory_available(device))
    if device.type == "mps":
        return memory_available(device)
    return free_host_memory() / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def free_host_memory() -> int:
    """The bytes of host memory that can still be allocated, within any container's limit."""
    free_kib = _read_number("/proc/meminfo", "MemAvailable:")
    if free_kib is None:
        return INSTALLED // 2
    free = free_kib * 1024
    for limit_file, statistics_file, held_label in CGROUPS:
        limit = _read_number(f"/sys/fs/cgroup/{limit_file}")
        held = _read_number(f"/sys/fs/cgroup/{statistics_file}", held_label)
        if limit is not None and held is not None:
            free = min(free, limit - held)
    return free


def _read_number(path: str, label: str = "") -> int | None:
    """The number after `label`, or the first. None if the file is absent, or says `max` for no limit."""
    try:
        found = re.search(rf"^{label}\s*(\d+)", Path(path).read_text(), re.MULTILINE)
    except OSError:
        return None
    return int(found[1]) if found else None


def tune_allocator(device: torch.device) -> None:
    """Stops glibc handing large blocks back to the system, as every step would fault them in again.

    With several ranks it must hand them back, or collectives' buffers leave gaps as large as the model.
    """
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        mmap_threshold, trim_threshold = -3, -1  # mallopt's option numbers, from malloc.h
        for option in (mmap_threshold, trim_threshold):
            ctypes.CDLL(None).mallopt(option, 2**30 if get_world_size() == 1 else 2**18)
