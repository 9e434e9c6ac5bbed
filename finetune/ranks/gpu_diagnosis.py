"""Why PyTorch cannot use the machine's NVIDIA card, and what would mend that."""

import os
import sys

import torch

BUILDS = "https://pytorch.org/get-started/locally/"


def show_diagnosis() -> None:
    """Once for each machine. Printed, since it comes before the ranks have joined or logging is set up."""
    if int(os.environ.get("LOCAL_RANK", 0)) == 0:
        print(
            "Warning: This machine has an NVIDIA GPU that PyTorch cannot use, so the CPU is used. "
            f"{_cause_and_mend()} To choose the CPU without this warning, set CUDA_VISIBLE_DEVICES=-1.",
            file=sys.stderr,
        )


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
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible:
            mend = f"Check that CUDA_VISIBLE_DEVICES={visible} names a card. If it does: {mend}"
        return f'PyTorch says: "{reason}". {mend}'
    major, minor = torch.cuda.get_device_capability(0)
    return (
        f"The cause: {build} has no kernels for the {torch.cuda.get_device_name(0)} (sm_{major}{minor}), "
        f"only for {', '.join(torch.cuda.get_arch_list())}. Install a build for this card from {BUILDS}."
    )
