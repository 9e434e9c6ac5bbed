"""Which of a run's eval losses can be compared. Its eval data may change between two starts."""

import logging
from typing import Any

from finetune.run.record import Record

logger = logging.getLogger(__name__)

KEY = "eval_data"  # in the record's `extra`


def note_eval_data(record: Record, fingerprint: str, continued: Record | None) -> None:
    """`fingerprint` is empty without eval data. The run keeps the metrics of `continued`."""
    noted = continued.extra.get(KEY) if continued else None
    if fingerprint and not noted:
        noted = {"fingerprint": fingerprint, "from_step": 0}
    elif fingerprint and noted and fingerprint != noted["fingerprint"]:
        logger.warning(f"The eval data changed, so losses up to step {record.step} are no longer compared")
        noted = {"fingerprint": fingerprint, "from_step": record.step + 1}
    if noted:
        record.extra[KEY] = noted


def first_comparable_step(extra: dict[str, Any]) -> int:
    """`extra` is a record's. Earlier releases noted nothing in it."""
    return extra.get(KEY, {}).get("from_step", 0)
