"""The kinds in which frozen weights can rest. model/quantised.py does the work."""

NF4_BLOCK = 32  # weights that share a bf16 scale
QUANTISED_BYTES = {"float8": 1, "nf4": 0.5 + 2 / NF4_BLOCK, "bfloat16": 2, "float16": 2, "float32": 4}


def stored_as(name: str, kind: str) -> str:
    """Keys and values are a small share of the weights, and in 4 bits cause a quarter of the error."""
    parts = set(name.split("."))
    # A linear layer's gates are tiny, and an error in its decay compounds from token to token.
    if kind in ("float8", "nf4") and parts & {"in_proj_a", "in_proj_b"}:
        return "bfloat16"
    is_key_or_value = bool(parts & {"wk", "wv", "k_proj", "v_proj"})
    return "float8" if kind == "nf4" and is_key_or_value else kind
