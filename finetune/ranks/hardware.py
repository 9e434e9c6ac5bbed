"""What the device can do, and so what `auto` means on it."""

import importlib.util
import logging
from typing import Literal

import torch

from finetune.errors import SettingError
from model.cards import nvidia_capability

logger = logging.getLogger(__name__)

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
        from finetune.ranks.compiler_needs import unmet_need

        reason = unmet_need(device, attention_dtype)
    else:
        reason = "needs Triton and an Ampere GPU or newer"
    if reason and setting is True:
        raise SettingError("compile", f"{reason}. Or set it to `auto`")
    if reason:
        logger.warning(f"Taking the plain path, which is slower. The tuned one {reason}")
    return not reason
