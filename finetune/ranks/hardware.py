"""What the device can do, what `auto` means on it, and why PyTorch cannot use a GPU that is there."""

import importlib.util
import logging
import os
import platform
import shutil
import sys
import sysconfig
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Literal

import torch

from finetune.args import TrainArgs
from finetune.errors import SettingError
from finetune.model.args import ModelArgs
from finetune.model.cards import nvidia_capability, shared_memory

logger = logging.getLogger(__name__)

APPLE_GPU = torch.device("mps", 0)
AMD_WITH_BFLOAT16 = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")  # CDNA, and RDNA 3 or later
FP32_FLEX_SHARED_BYTES = 2**17  # shared memory that fp32 FlexAttention needs. sm_86 and sm_89 have 100 KiB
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
ROOT = Path("/")
NVIDIA_VENDOR = "0x10de"  # NVIDIA's PCI vendor id
DISPLAY_CLASS = "0x03"  # the PCI class of GPUs, even those with no display output
BUILDS = "https://pytorch.org/get-started/locally/"


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware has bf16. Where it is only emulated, matmuls are many times slower than fp32."""
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    if device.type == "cuda" and torch.version.hip:  # PyTorch claims bf16 even on AMD cards that lack it
        return torch.cuda.get_device_properties(device).gcnArchName.startswith(AMD_WITH_BFLOAT16)
    if device.type == "cuda":
        return nvidia_capability(device) >= (8, 0)
    if not (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()):
        return False
    # oneDNN computes the products, and ONEDNN_MAX_CPU_ISA can keep it from those instructions.
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def resolve_dtype(setting: str, device: torch.device, fits_float16: bool = False) -> torch.dtype:
    """The dtype that `setting` means here. `fits_float16`: the activations are known not to overflow fp16."""
    is_old_card = device.type == "cuda" and not has_bfloat16(device)
    if setting == "bfloat16" and is_old_card:  # emulated attention takes memory quadratic in the length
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
    """Whether to compile. Give `attention_dtype` if the model would use FlexAttention."""
    if setting is False or device.type != "cuda":
        return setting is True
    c_compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not has_flex_attention(device):
        need = "Triton and an Ampere GPU or newer"
    elif not any(map(shutil.which, c_compilers)):  # Triton builds a small C module to launch each kernel
        need = "a C compiler: install gcc, or name one in CC"
    elif not Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").is_file():
        need = "Python's C headers, which Debian and Ubuntu have in python3-dev"
    elif attention_dtype == torch.float32 and shared_memory(device) < FP32_FLEX_SHARED_BYTES:
        need = "more shared memory for attention in float32 than this card has: use bfloat16"
    else:
        return True
    if setting is True:
        raise SettingError("compile", f"needs {need}. Or set it to `auto`")
    logger.warning(f"Taking the plain path, which is slower. The compiled path needs {need}")
    return False


@cache
def peak_flops(device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((1e12 * rate for card, rate in PEAK_TFLOPS.items() if card in name), None)


def has_apple_gpu() -> bool:
    return torch.backends.mps.is_available() and not _are_gpus_hidden()


def unsupported_on_apple_gpu(args: TrainArgs, model: ModelArgs, ranks: int) -> str:
    """The first feature of this run that a Mac's GPU lacks, or an empty string."""
    needs = {
        "several ranks": ranks > 1,
        "a model that transformers runs": model.is_fallback,
        f"`base_dtype: {args.base_dtype}`": args.base_dtype in ("float8", "nf4"),
        "`checkpoint: offload`": args.checkpoint == "offload",
        "`compile: true`": args.compile is True,
    }
    return next((need for need, applies in needs.items() if applies), "")


# --- Whether PyTorch can use a GPU, and one warning when the machine has a card that it cannot use.


def can_use_gpu() -> bool:
    """PyTorch calls a card available even if it has no kernels for it, and fails at the first one."""
    if not torch.cuda.is_available():
        return False
    is_rocm = torch.version.cuda is None  # ROCm names its architectures differently, so is not checked
    return is_rocm or any(_has_kernels_for(card) for card in range(torch.cuda.device_count()))


def _has_kernels_for(card: int) -> bool:
    capability = torch.cuda.get_device_capability(card)
    targets = torch.cuda.get_arch_list()  # such as sm_86, sm_90a and compute_120
    for target in targets:
        kind, number = target.rstrip("af").split("_")
        built_for = divmod(int(number), 10)
        # Machine code runs within its generation. The driver translates `compute` code for any later one.
        if built_for <= capability and (built_for[0] == capability[0] or kind == "compute"):
            return True
    return not targets  # a build that lists no architectures is assumed to work


@cache
def warn_of_unusable_gpu() -> None:
    """Warns once for each machine. It prints, as the ranks have not joined and logging is not set up."""
    if _are_gpus_hidden() or not _has_nvidia_card():
        return
    # Holds back PyTorch's warnings, or every rank would print why the GPU is unusable.
    with warnings.catch_warnings(record=True) as remarks:
        cause = "" if can_use_gpu() else _why_unusable()
    if not cause:
        for remark in remarks:
            warnings.showwarning(remark.message, remark.category, remark.filename, remark.lineno)
    elif int(os.environ.get("LOCAL_RANK", 0)) == 0:
        print(
            "Warning: This machine has an NVIDIA GPU that PyTorch cannot use, so the CPU is used. "
            f"{cause}. To choose the CPU without this warning, set CUDA_VISIBLE_DEVICES=-1.",
            file=sys.stderr,
        )


def _why_unusable() -> str:
    build = f"torch {torch.__version__}"
    if torch.version.cuda is None:
        return f"The cause: {build} was built without CUDA. Install a CUDA build from {BUILDS}"
    try:
        torch.cuda.init()  # raises the reason that `is_available` hides
    except (RuntimeError, AssertionError) as error:
        return (
            f'PyTorch says: "{" ".join(str(error).split())}". Check CUDA_VISIBLE_DEVICES, if it is set. '
            f"Install a driver for CUDA {torch.version.cuda} or newer, or a build for yours from {BUILDS}"
        )
    major, minor = torch.cuda.get_device_capability(0)
    return (
        f"The cause: {build} has no kernels for the {torch.cuda.get_device_name(0)} (sm_{major}{minor}), "
        f"only for {', '.join(torch.cuda.get_arch_list())}. Install a build for this card from {BUILDS}"
    )


def _are_gpus_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES", "unset").strip() in ("", "-1")


def _has_nvidia_card() -> bool:
    """Whether this process has been given an NVIDIA card, whether or not PyTorch can use it."""
    if any(os.access(node, os.R_OK) for node in ROOT.glob("dev/nvidia[0-9]*")):
        return True
    if (ROOT / "dev/dxg").exists():  # WSL's GPU device file, which does not say who made the card
        return shutil.which("nvidia-smi") is not None
    # Without a driver there are no nodes, and only the bus shows a card. It also shows the cards that a
    # container or a Slurm job was not given. A container is known by its lack of the kernel's modules.
    is_container = not (ROOT / "lib/modules" / platform.release()).is_dir()
    if is_container or "SLURM_JOB_ID" in os.environ:
        return False
    for device in ROOT.glob("sys/bus/pci/devices/*"):
        with suppress(OSError):
            vendor, kind = (device / "vendor").read_text(), (device / "class").read_text()
            if vendor.startswith(NVIDIA_VENDOR) and kind.startswith(DISPLAY_CLASS):
                return True
    return False
