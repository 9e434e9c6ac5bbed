"""What kernels need to know of a device. PyTorch calls AMD's GPUs `cuda` too."""

import torch

AMD_SHARED_BYTES = 64 * 2**10


@torch.compiler.assume_constant_result
def nvidia_capability(device: torch.device) -> tuple[int, int]:
    """The CUDA compute capability, or (0, 0) if the device is not an NVIDIA GPU."""
    if device.type != "cuda" or torch.version.hip:
        return (0, 0)
    return torch.cuda.get_device_capability(device)


def shared_memory(device: torch.device) -> int:
    """The bytes of shared memory in one of the GPU's multiprocessors."""
    if torch.version.hip:
        return AMD_SHARED_BYTES
    return torch.cuda.get_device_properties(device).shared_memory_per_multiprocessor


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64
