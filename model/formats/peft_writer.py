"""Writes a LoRA adapter in PEFT's format."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from model.args import ModelArgs
from model.formats.names import PEFT_STACKS, has_fused_stacks, hf_name, peft_name
from model.formats.tensor_file import Tensors, write_json, write_stored


def write_peft(
    folder: Path,
    trained: Tensors,
    model: ModelArgs,
    rank: int,
    scaling: float,
    dropout: float,
    token_ids: list[int],
    base_name: str,
    **more_config: Any,
) -> None:
    stacks: list[str] = []
    if has_fused_stacks(model):
        from model.formats.peft_experts import FoldedAdapter

        trained = FoldedAdapter(trained)
        stacks = trained.target_parameters

    def modules_with(part: str) -> list[str]:
        names = (name.partition(part)[0] for name in trained.shapes if part in name)
        modules = (name for name in names if not name.endswith(PEFT_STACKS))
        return sorted({hf_name(name, model).rpartition(".")[2] for name in modules})

    alpha = float(scaling * rank)
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "lora_dropout": 0.0 if model.moe else dropout,  # PEFT refuses dropout on experts
        "target_modules": modules_with(".lora_A"),
    }
    if stacks:
        config["target_parameters"] = stacks
    if model.wrapper and config["target_modules"]:
        from model.formats.wrapper import text_modules

        config["target_modules"] = text_modules(config["target_modules"])
    if token_ids:
        config["trainable_token_indices"] = dict.fromkeys(modules_with(".trained_rows"), token_ids)
    write_json(folder / "adapter_config.json", config | more_config)
    path = folder / "adapter_model.safetensors"
    write_stored(path, trained.shapes, trained.read, model, torch.float32, partial(peft_name, model=model))
    if model.moe or model.is_fallback:
        from model.formats.peft_versions import mend_for_every_peft

        mend_for_every_peft(folder, model)
