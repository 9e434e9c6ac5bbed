"""What a published model says of how it was quantised. FP8 and MXFP4 can be read; the rest is refused."""

from pathlib import Path
from typing import Any, NamedTuple

from model.args import QuantisationError

Fields = dict[str, Any]

NAMES = {"gptq": "GPTQ", "awq": "AWQ", "modelopt": "ModelOpt"}
NAMES_BY_FILE = {
    "hf_quant_config.json": "ModelOpt",
    "quantize_config.json": "GPTQ",
    "quant_config.json": "AWQ",
}


class Quantisation(NamedTuple):
    name: str  # FP8 or MXFP4
    blocks: list[tuple[int, int]]  # the sizes it states for a block that shares a scale: (rows, columns)


def refusal(folder: Path, kind: str) -> QuantisationError:
    return QuantisationError(
        f"{folder} is quantised with {kind:.60}, and only FP8 and gpt-oss's MXFP4 can be read. "
        "Use the unquantised model that it was made from; `base_dtype: nf4` then saves as much memory"
    )


def side_file_refusal(file: Path, fields: Fields) -> QuantisationError:
    """Some tools describe their work in a file of their own, and leave config.json as it was."""
    inner = fields.get("quantization")
    algorithm = inner.get("quant_algo") if isinstance(inner, dict) else None
    return refusal(file.parent, f"{NAMES_BY_FILE[file.name]} ({algorithm or file.name})")


def read_quantisation(folder: Path, config: Fields, key: str, said: Fields) -> Quantisation:
    """`said` is the value of `key` in config.json."""
    method = said.get("quant_method")
    if key == "quantization" or (method is None and "group_size" in said):
        raise refusal(folder, "MLX")
    if method == "mxfp4" and config.get("model_type") == "gpt_oss":
        return Quantisation("MXFP4", [])
    if method == "fbgemm_fp8":
        return Quantisation("FP8", [])
    if method == "fp8" and said.get("expert_dtype", "fp8") == "fp8":
        return Quantisation("FP8", _blocks([said.get("weight_block_size", (128, 128))]))
    if method == "compressed-tensors":
        return _read_compressed_tensors(folder, said)

    if method is None and ("load_in_4bit" in said or "load_in_8bit" in said):
        method = "bitsandbytes"
    name = NAMES.get(str(method), str(method or f"an unnamed method (`{key}`)"))
    variant = said.get("quant_algo") or said.get("expert_dtype")
    raise refusal(folder, f"{name} ({variant})" if variant else name)


def _read_compressed_tensors(folder: Path, said: Fields) -> Quantisation:
    if said.get("transform_config"):  # the stored weights are rotated
        raise refusal(folder, "compressed-tensors (`transform_config`)")
    if (said.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise refusal(folder, "compressed-tensors (`sparsity_config`)")
    groups = (said.get("config_groups") or {}).values()
    schemes = [group["weights"] for group in groups if group.get("weights")]
    for scheme in schemes:
        is_fp8 = (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)
        has_plain_scales = scheme.get("strategy") in ("tensor", "channel", "block")
        if not (is_fp8 and has_plain_scales and scheme.get("symmetric", True)):
            numbers = f"{scheme.get('type')}{scheme.get('num_bits')}"
            raise refusal(folder, f"compressed-tensors ({numbers}, {said.get('format')})")
    return Quantisation("FP8", _blocks([scheme.get("block_structure") for scheme in schemes]))


def _blocks(sizes: list[Any]) -> list[tuple[int, int]]:
    blocks = [(int(rows), int(columns)) for rows, columns in filter(None, sizes)]
    if any(min(block) < 1 for block in blocks):
        raise ValueError(f"a block of weights cannot measure {blocks}")
    return blocks
