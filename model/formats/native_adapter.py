"""Reads what a Mistral-native lora.safetensors says of itself."""

import json
from pathlib import Path

from safetensors import safe_open

from model.formats.adapter import Described
from model.formats.native import NATIVE_SCALING
from model.formats.reader import read_json


def describe_native(file: Path) -> Described:
    with safe_open(file, "pt") as opened:
        header = opened.metadata() or {}
    if "scaling" in header:
        scaling = float(header["scaling"]) / float(header["folded_into_B"])
        return Described(scaling, json.loads(header["token_ids"]))
    params = file.with_name("params.json")  # another trainer may give the scaling there
    lora = dict(read_json(params).get("lora") or {}) if params.is_file() else {}
    return Described(float(lora.get("scaling", NATIVE_SCALING)), [])
