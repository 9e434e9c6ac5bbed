"""The kinds in which frozen weights can rest. model/quantised.py does the work."""

NF4_BLOCK = 32  # weights that share a bf16 scale
QUANTISED_BYTES = {"float8": 1, "nf4": 0.5 + 2 / NF4_BLOCK, "bfloat16": 2, "float16": 2, "float32": 4}


def stored_as(name: str, kind: str) -> str:
    """Keys and values are a small share of the weights, and in 4 bits cause a quarter of the error."""
    is_key_or_value = not {"wk", "wv", "k_proj", "v_proj"}.isdisjoint(name.split("."))
    return "float8" if kind == "nf4" and is_key_or_value else kind
