"""An entry of the token cache: a folder of flat arrays that is memory-mapped, and their index."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from finetune.data.findings import Finding
from finetune.data.survey import Survey

FORMAT_VERSION = 4
ROW = np.dtype(
    [
        ("file", "<u4"),
        ("line", "<u8"),
        ("samples", "<u4"),
        ("is_text", "?"),
        ("content", "<u8"),  # a hash of what the row says, whatever the tokenizer
        ("system", "<u8"),  # a hash of its system prompt, or 0
        (
            "openings",
            "<u8",
            4,
        ),  # hashes of its other turns up to the first, second and last reply, and of all
        ("digest", "<u8"),  # a hash of its tokens and masks
        ("chosen_samples", "<u4"),  # of a pair: how many of its samples, which come first, are chosen
        ("pair_size", "<u4"),  # of a pair: its samples' tokens as one tree
    ]
)
SAMPLE = np.dtype([("length", "<u4"), ("targets", "<u4")])
ARRAYS = {"rows": ROW, "samples": SAMPLE, "tokens": np.dtype("<i4"), "trained": np.dtype("?")}


@dataclass
class Tokenised:
    """Every good row of a source at full length: `seq_len` and the eval split are applied on top."""

    rows: np.ndarray
    samples: np.ndarray
    tokens: np.ndarray
    trained: np.ndarray
    findings: list[Finding]
    survey: Survey


def open_entry(entry: Path) -> Tokenised | None:
    """None if the entry is missing or damaged."""
    try:
        index = json.loads((entry / "index.json").read_bytes())
        arrays = {}
        for name, dtype in ARRAYS.items():
            size = (entry / name).stat().st_size
            if size != index["bytes"][name]:
                return None
            arrays[name] = np.asarray(np.memmap(entry / name, dtype, "r")) if size else np.empty(0, dtype)
        findings = [Finding(**finding) for finding in index["findings"]]
        survey = Survey()
        survey.add(index["survey"])
        return Tokenised(**arrays, findings=findings, survey=survey)
    except (FileNotFoundError, ValueError, KeyError):
        return None
