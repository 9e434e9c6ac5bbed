"""The small JSON files that lie in the folders of runs, exports and tokenizers."""

import json
from pathlib import Path
from typing import Any

from finetune.errors import UserError


def read_json(path: Path) -> dict[str, Any]:
    """An absent file counts as empty."""
    try:
        content = json.loads(path.read_bytes()) if path.is_file() else {}
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} ({error}). Copy or download it again.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold a JSON object. Copy or download it again.")
    return content
