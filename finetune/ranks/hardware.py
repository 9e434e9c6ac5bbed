"""What the device can do, and so what `auto` means on it."""

import importlib.util
import logging
import os
import platform
import shutil
import sys
import sysconfig
import warnings
from functools import cache
from pathlib import Path
from typing import Literal

import torch

from finetune.errors import SettingError
from finetune.model.cards import nvidia_capability, shared_memory

logger = logging.getLogger(__name__)

# --- Why PyTorch cannot use the machine's NVIDIA card, and what would mend that.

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


# --- Whether PyTorch can use a GPU, and one warning when the machine has a card that it cannot use.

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


# --- What compiling needs besides Triton and a recent GPU.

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


# --- What the device can do, and so what `auto` means on it.

AMD_WITH_BFLOAT16 = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")  # CDNA; RDNA from 3 on


def has_bfloat16(device: torch.device) -> bool:
    """In hardware: where it is only emulated, bf16 products are many times slower than fp32."""
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    if device.type == "cuda" and torch.version.hip:  # PyTorch claims it for all of AMD's cards
        return torch.cuda.get_device_properties(device).gcnArchName.startswith(AMD_WITH_BFLOAT16)
    if device.type == "cuda":
        return nvidia_capability(device) >= (8, 0)
    has_instructions = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    # oneDNN computes the products, and ONEDNN_MAX_CPU_ISA can keep it from those instructions.
    return (
        has_instructions
        and torch.backends.mkldnn.is_available()
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def resolve_dtype(setting: str, device: torch.device, fits_float16: bool = False) -> torch.dtype:
    """`fits_float16` is whether the model's activations are known to stay within that range."""
    is_old_card = device.type == "cuda" and not has_bfloat16(device)
    if (
        setting == "bfloat16" and is_old_card
    ):  # emulated, its attention takes memory by the square of the length
        raise SettingError("param_dtype", "is bfloat16, which this GPU lacks. Use float32 or float16")
    if setting != "auto":
        return getattr(torch, setting)
    if has_bfloat16(device):
        return torch.bfloat16
    return torch.float16 if is_old_card and fits_float16 else torch.float32


def has_flex_attention(device: torch.device) -> bool:
    """The CPU's FlexAttention has no backward pass, and Triton needs an Ampere GPU or newer."""
    return device.type == "cuda" and has_bfloat16(device) and importlib.util.find_spec("triton") is not None


def resolve_compile(
    setting: bool | Literal["auto"], device: torch.device, attention_dtype: torch.dtype | None = None
) -> bool:
    """`attention_dtype` is that of a model which would use FlexAttention."""
    if setting is False or device.type != "cuda":
        return setting is True
    if has_flex_attention(device):
        reason = unmet_need(device, attention_dtype)
    else:
        reason = "needs Triton and an Ampere GPU or newer"
    if reason and setting is True:
        raise SettingError("compile", f"{reason}. Or set it to `auto`")
    if reason:
        logger.warning(f"Taking the plain path, which is slower. The tuned one {reason}")
    return not reason


# --- The most arithmetic that a card can do. The log shows a step's share of it.

# Dense 16-bit TFLOP/s, by a part of the card's name. The first match counts.
PEAK_TFLOPS = {
    "B200": 2250,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100-": 312,
    "A100 ": 312,
    "L40S": 362,
    "RTX 4090": 165,
    "V100": 125,
    "Tesla T4": 65,
}


@cache
def peak_flops(device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((1e12 * rate for card, rate in PEAK_TFLOPS.items() if card in name), None)
