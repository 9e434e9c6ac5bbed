"""Llama, and the many models that use its class, such as SmolLM2. No windows; biases are optional."""

from model.args import ModelArgs
from model.families.family import Family, Fields, one_window_for_all


def read(config: Fields) -> Fields:
    return {
        "windows": one_window_for_all(config, None),
        "qkv_bias": bool(config.get("attention_bias")),
        "out_bias": bool(config.get("attention_bias")),
        "mlp_bias": bool(config.get("mlp_bias")),
    }


def write(args: ModelArgs) -> Fields:
    return {"attention_bias": args.out_bias, "mlp_bias": args.mlp_bias}


FAMILY = Family("LlamaForCausalLM", {}, read, write)
