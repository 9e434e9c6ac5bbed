"""The command that serves an export in vLLM, or why there is none. The rules are those of vLLM 0.35."""

import json
import shlex
from pathlib import Path

from safetensors.torch import load_file

from finetune.errors import UserError
from finetune.inference.saved import SavedModel
from finetune.json_file import read_json
from model.formats.names import PEFT_STACKS

MAX_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # all that --max-lora-rank takes


class Unservable(Exception):
    """The message says why."""


def vllm_advice(out: Path, saved: SavedModel, format: str) -> str:
    try:
        if format == "peft":
            arguments = _for_adapter(out, saved)
        elif format == "mistral":
            arguments = [str(out), *native_options(out)]
        else:
            arguments = [str(out)]
    except Unservable as reason:
        return f"vLLM cannot serve this export: {reason}. For vLLM, use --format hf."
    return "To serve it: " + shlex.join(["vllm", "serve", *arguments, *dtype_options(saved)])


def dtype_options(saved: SavedModel) -> list[str]:
    """Left to itself, vLLM rounds float32 to 16 bits."""
    return ["--dtype", saved.needed_dtype] if saved.needed_dtype else []


def native_options(out: Path) -> list[str]:
    params = read_json(out / "params.json")
    windows = params.get("sliding_window")
    if "moe" in params:
        raise Unservable("it does not read Mixtral in Mistral's format")
    if isinstance(windows, list) and len(set(windows) - {None}) > 1:
        raise Unservable("it takes only one size of window")
    mode = "hf" if (out / "tokenizer.json").is_file() else "mistral"
    return ["--config-format", "mistral", "--load-format", "mistral", "--tokenizer-mode", mode]


def _for_adapter(out: Path, saved: SavedModel) -> list[str]:
    config = read_json(out / "adapter_config.json")
    if config.get("trainable_token_indices"):
        raise Unservable("its adapters cannot hold the rows of `lora.train_tokens`")
    if config["r"] > MAX_RANKS[-1]:
        raise Unservable(f"its adapters have a rank of at most {MAX_RANKS[-1]}")
    keys = load_file(out / "adapter_model.safetensors")  # mapped, not read
    modules = {key.removesuffix(".lora_A.weight") for key in keys if ".lora_A." in key}
    stacks = {stack for stack in PEFT_STACKS if any(module.endswith(stack) for module in modules)}
    parts = {module.rpartition(".")[2] for module in modules if ".experts." in module} - {"base_layer"}
    if len(stacks) == 1 or len(parts) in (1, 2):
        raise Unservable("it needs adapters on all of an expert's matrices, or on none")
    try:
        base = saved.base
    except UserError:
        raise Unservable("the base model was not found, which --base mends") from None
    if base.native and base.args.moe:
        raise Unservable("it does not read the base, a Mixtral, in Mistral's format")

    arguments = [base.name, *(["--revision", base.commit] if base.commit else [])]
    max_rank = min(rank for rank in MAX_RANKS if rank >= config["r"])
    arguments += ["--tokenizer", str(out), "--generation-config", str(out)]
    arguments += ["--enable-lora", "--max-lora-rank", str(max_rank)]
    adapter: dict[str, object] = {"name": "tuned", "path": str(out)}
    # Of the models with fused experts, this one's class alone does not declare them.
    if stacks and base.args.family == "qwen3_5_moe_text" and not base.args.wrapper:
        arguments.append("--enable-mixed-moe-lora-format")
        adapter["is_3d_lora_weight"] = True
    elif not set(str(out)) & set("=,"):
        return [*arguments, "--lora-modules", f"tuned={out}"]
    return [*arguments, "--lora-modules", json.dumps(adapter)]
