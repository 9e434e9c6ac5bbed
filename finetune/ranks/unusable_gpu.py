"""Whether PyTorch can use a GPU, and one warning when the machine has a card that it cannot use."""

import os
import platform
import shutil
import sys
import warnings
from functools import cache
from pathlib import Path

import torch

ROOT = Path("/")
NVIDIA_VENDOR, DISPLAY_CLASS = "0x10de", "0x03"  # on the PCI bus; cards without a screen have this class too
BUILDS = "https://pytorch.org/get-started/locally/"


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
    """Once for each machine. Printed, since it comes before the ranks have joined or logging is set up."""
    if _cards_are_hidden() or not _has_nvidia_card():
        return
    with warnings.catch_warnings(record=True) as remarks:  # or every rank would repeat the cause
        problem = "" if can_use_gpu() else _cause_and_mend()
    if not problem:
        for remark in remarks:
            warnings.showwarning(remark.message, remark.category, remark.filename, remark.lineno)
    elif int(os.environ.get("LOCAL_RANK", 0)) == 0:
        print(
            f"Warning: This machine has an NVIDIA GPU that PyTorch cannot use, so the CPU is used. {problem} "
            "To choose the CPU without this warning, set CUDA_VISIBLE_DEVICES=-1.",
            file=sys.stderr,
        )


def _cards_are_hidden() -> bool:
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
        vendor, kind = (device / "vendor").read_text(), (device / "class").read_text()
    except OSError:
        return False
    return vendor.startswith(NVIDIA_VENDOR) and kind.startswith(DISPLAY_CLASS)


def _cause_and_mend() -> str:
    build = f"torch {torch.__version__}"
    if torch.version.cuda is None:
        return f"The cause: {build} was built without CUDA. Install a CUDA build from {BUILDS}."
    try:
        torch.cuda.init()  # raises the reason that `is_available` keeps to itself
    except (RuntimeError, AssertionError) as error:
        reason = " ".join(str(error).split()).rstrip(".")
        mend = (
            f"Install a driver for CUDA {torch.version.cuda} or newer (`nvidia-smi` shows the present one), "
            f"or a build of torch for your driver from {BUILDS}."
        )
        if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
            mend = f"Check that CUDA_VISIBLE_DEVICES={visible} names a card. If it does: {mend}"
        return f'PyTorch says: "{reason}". {mend}'
    major, minor = torch.cuda.get_device_capability(0)
    return (
        f"The cause: {build} has no kernels for the {torch.cuda.get_device_name(0)} (sm_{major}{minor}), "
        f"only for {', '.join(torch.cuda.get_arch_list())}. Install a build for this card from {BUILDS}."
    )
