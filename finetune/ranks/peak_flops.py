"""The most arithmetic that a card can do. The log shows a step's share of it."""

from functools import cache

import torch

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
