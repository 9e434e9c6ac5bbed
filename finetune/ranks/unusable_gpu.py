"""Whether PyTorch can use a GPU, and one warning when the machine has a card that it cannot use."""

import os
import platform
import shutil
import warnings
from functools import cache
from pathlib import Path

import torch

ROOT = Path("/")
NVIDIA_VENDOR = "0x10de"  # on the PCI bus
DISPLAY_CLASS = "0x03"  # cards without a screen have this class too


def can_use_gpu() -> bool:
    """PyTorch calls a card available even if it has no kernels for it, and fails at the first one."""
    if not torch.cuda.is_available():
        return False
    if torch.version.cuda is None:  # ROCm names its targets in another way
        return True
    return any(_has_kernels_for(card) for card in range(torch.cuda.device_count()))


def _has_kernels_for(card: int) -> bool:
    major, minor = torch.cuda.get_device_capability(card)
    targets = torch.cuda.get_arch_list()  # such as sm_86, sm_90a and compute_120
    for target in targets:
        kind, number = target.rstrip("af").split("_")
        built_major, built_minor = divmod(int(number), 10)
        is_old_enough = (built_major, built_minor) <= (major, minor)
        # Machine code runs within its generation. The driver translates `compute` code for any later one.
        if is_old_enough and (built_major == major or kind == "compute"):
            return True
    return not targets  # a build that does not list them is trusted


@cache
def warn_of_unusable_gpu() -> None:
    if cards_are_hidden() or not _has_nvidia_card():
        return
    with warnings.catch_warnings(record=True) as remarks:  # or every rank would repeat the cause
        if not can_use_gpu():
            from finetune.ranks.gpu_diagnosis import show_diagnosis

            show_diagnosis()
            return
    for remark in remarks:
        warnings.showwarning(remark.message, remark.category, remark.filename, remark.lineno)


def cards_are_hidden() -> bool:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible is not None and visible.strip() in ("", "-1")


def _has_nvidia_card() -> bool:
    """One that this process was given."""
    if any(os.access(node, os.R_OK) for node in ROOT.glob("dev/nvidia[0-9]*")):
        return True
    if (ROOT / "dev/dxg").exists():  # WSL has this one node for any maker's cards
        return shutil.which("nvidia-smi") is not None
    # Without a driver there are no nodes, and only the bus shows a card. It also shows the cards that a
    # container or a Slurm job was not given. A container is known by its lack of the kernel's modules.
    is_container = not (ROOT / "lib/modules" / platform.release()).is_dir()
    if is_container or "SLURM_JOB_ID" in os.environ:
        return False
    return any(_is_nvidia_card(device) for device in ROOT.glob("sys/bus/pci/devices/*"))


def _is_nvidia_card(device: Path) -> bool:
    try:
        vendor = (device / "vendor").read_text()
        kind = (device / "class").read_text()
    except OSError:
        return False
    return vendor.startswith(NVIDIA_VENDOR) and kind.startswith(DISPLAY_CLASS)
