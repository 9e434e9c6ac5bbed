"""The memory that tensors live in: a GPU's, or on a CPU the host's."""

import ctypes
import os
import platform

import torch

from finetune.ranks.distributed import get_world_size
from finetune.ranks.host_memory import process_memory, total_memory

HOST_SHARE = 0.7  # the rest of a machine's memory is for the system, PyTorch's code and malloc's gaps


def memory_in_use(device: torch.device) -> tuple[int, int]:
    """Bytes now and at the peak: of tensors on a GPU, of the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device), torch.cuda.max_memory_allocated(device)
    if device.type == "mps":  # it keeps no peak, but its driver holds on to what was needed
        return torch.mps.current_allocated_memory(), torch.mps.driver_allocated_memory()
    return process_memory()


def memory_available(device: torch.device) -> float:
    """Bytes that this process's tensors may take. Ranks on a CPU share their machine's memory."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return min(free + reusable, total * torch.cuda.get_per_process_memory_fraction(device))
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return HOST_SHARE * total_memory() / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def tune_allocator(device: torch.device) -> None:
    """glibc hands large blocks back to the system, and then every step pays to fault them in again.

    Among ranks it must do so: the collectives' buffers leave gaps that grow as large as the whole model.
    """
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        mmap_threshold, trim_threshold = -3, -1  # from malloc.h
        for option in (mmap_threshold, trim_threshold):
            ctypes.CDLL(None).mallopt(option, 2**30 if get_world_size() == 1 else 2**18)
