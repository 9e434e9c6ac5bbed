"""Qwen3: Qwen2's windows, and a norm on each head's query and key. Biases are optional."""

from model.args import ModelArgs
from model.families import qwen2
from model.families.family import Family, Fields

DEFAULTS = {"num_key_value_heads": 32, "sliding_window": 4096, "head_dim": 128}


def read(config: Fields) -> Fields:
    return {
        "windows": qwen2.read_windows(config),
        "qkv_bias": bool(config.get("attention_bias")),
        "out_bias": bool(config.get("attention_bias")),
        "qk_norm": True,
    }


def write(args: ModelArgs) -> Fields:
    return {"attention_bias": args.out_bias} | qwen2.write(args)


FAMILY = Family("Qwen3ForCausalLM", DEFAULTS, read, write)
