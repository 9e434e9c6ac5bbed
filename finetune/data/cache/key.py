"""An entry's name: a hash of all that decides its content."""

import hashlib
import json
from pathlib import Path

from finetune.data.cache.entry import FORMAT_VERSION
from finetune.data.read.paths import SourceSpec, open_input
from finetune.data.read.records import suffix_of

_DATA = Path(__file__).parents[1]
_OUTSIDE_DATA = (
    "data_args.py",
    "field_names.py",
    "json_file.py",
    "errors.py",
)  # `did_you_mean` words a part of the stored findings


def code_files() -> list[Path]:
    """Their text is part of the key, so a change to how rows become tokens cannot leave stale ones behind."""
    return sorted(_DATA.rglob("*.py")) + [_DATA.parent / name for name in _OUTSIDE_DATA]


def entry_key(spec: SourceSpec, tokenizer_fingerprint: str, columns: dict[str, str]) -> str:
    """Files count by their bytes, since a size and a time can stay the same through an edit."""
    code = b"".join(path.read_bytes() for path in code_files())
    parts = [FORMAT_VERSION, tokenizer_fingerprint, sorted(columns.items()), spec.setting]
    parts += [spec.encoding, spec.sheet, spec.wording, spec.has_pairs, spec.spellings, spec.version]
    for path in spec.files:
        with open_input(path) as file:
            parts += [suffix_of(path), hashlib.file_digest(file, "sha256").hexdigest()]
    return hashlib.sha256(code + json.dumps(parts).encode()).hexdigest()[:32]
