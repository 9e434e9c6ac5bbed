"""Makes an adapter of a model with experts mean the same in PEFT 0.20, 0.21 and 0.22.

These fuse the experts' matrices as they load, and take `gate_proj` and its kin to name the fused ones.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from model.args import ModelArgs
from model.formats.names import has_fused_stacks
from model.formats.reader import read_json
from model.formats.tensor_file import WEIGHTS_VERSION, write_json, write_tensors

GATE_AND_DOWN = [("w1", "w2"), ("gate_proj", "down_proj")]
FEED_FORWARD = (".w1", ".w2", ".w3", ".gate_proj", ".up_proj", ".down_proj")


def mend_for_every_peft(folder: Path, model: ModelArgs) -> None:
    """Rewrites an adapter that we wrote. One that is already mended stays as it is."""
    has_experts = model.moe or (model.is_fallback and 'experts"' in model.config_json)  # as `num_experts`
    config = read_json(folder / "adapter_config.json")
    is_written_by_peft = "inference_mode" in config
    has_pattern = isinstance(config.get("target_modules"), str)  # a vision wrapper's, which names whole paths
    if not has_experts or has_fused_stacks(model) or is_written_by_peft or has_pattern:
        return
    file = folder / "adapter_model.safetensors"
    stored = load_file(file)
    for gate, down in GATE_AND_DOWN:
        if gate in config["target_modules"] and down not in config["target_modules"]:
            config["target_modules"].append(down)
            stored |= _idle_down(stored, gate, down)
            metadata = {"lean_finetune_version": str(WEIGHTS_VERSION)}
            file.unlink()  # it stays mapped
            shapes = {key: tensor.shape for key, tensor in stored.items()}
            write_tensors(file, shapes, torch.float32, stored.items(), metadata)
    write_json(folder / "adapter_config.json", config | _dense_as_parameters(config, stored))


def _idle_down(stored: Mapping[str, Tensor], gate: str, down: str) -> dict[str, Tensor]:
    """PEFT drops the experts' adapters on gate and up unless down has one too. So it gets one of zeros."""
    return {
        key.replace(f".{gate}.{part}.", f".{down}.{other}."): torch.zeros(tensor.T.shape)
        for part, other in [("lora_A", "lora_B"), ("lora_B", "lora_A")]
        for key, tensor in stored.items()
        if f".{gate}.{part}." in key
    }


def without_idle_down(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A trained A is never all zeros."""
    downs = [key for key in stored if key.endswith((".w2.lora_A.weight", ".down_proj.lora_A.weight"))]
    if any(stored[key].any() for key in downs):
        return dict(stored)
    idle = {*downs, *(key.replace(".lora_A.", ".lora_B.") for key in downs)}
    return {key: tensor for key, tensor in stored.items() if key not in idle}


def _dense_as_parameters(config: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    """Before 0.22, PEFT drops the adapters of dense layers and shared experts that are named as modules."""
    modules = (key.removeprefix("base_model.model.").removesuffix(".lora_A.weight") for key in keys)
    dense = sorted(name for name in modules if name.endswith(FEED_FORWARD) and ".experts." not in name)
    if not dense:
        return {}
    return {
        "target_modules": [name for name in config["target_modules"] if name not in dense],
        "exclude_modules": dense,
        "target_parameters": [f"{name}.weight" for name in dense],
        "lora_dropout": 0.0,  # PEFT refuses dropout on parameters
    }
