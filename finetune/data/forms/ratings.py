"""Rows that rate their answers. A rejected answer is never trained on."""

from typing import Any

from finetune.data.forms.values import as_flag
from finetune.data.read.records import Rejected
from finetune.data.types import RowError
from finetune.field_names import CHOSEN_NAMES, REJECTED_NAMES

REJECTED = "The answer is marked as rejected, so it is never trained on."


def refuse_preferences(filled: dict[str, Any], mapped: set[str]) -> None:
    """`filled` is a row's values that are not blank, `mapped` the names in `data.columns`; both folded."""
    refused = REJECTED_NAMES.intersection(filled, mapped)
    if refused:
        raise RowError(f"`data.columns` names `{min(refused)}`, and rejected answers are never trained on.")
    if mapped & CHOSEN_NAMES:
        return
    for name in sorted((CHOSEN_NAMES | REJECTED_NAMES).intersection(filled)):
        flag = as_flag(filled[name])
        if flag is None or filled.keys() >= {"chosen", "rejected"}:
            raise RowError(
                "The row is preference data (chosen and rejected answers). To learn from both, set "
                "`preference.loss`, such as to `dpo`. To train on the chosen answers alone, name them in "
                '`data.columns.completion`, or beside `messages` set `data.columns: {rejected: ""}`.',
                f"`{name}`",
            )
        is_rejected = flag if name in REJECTED_NAMES else not flag
        if is_rejected:
            raise Rejected(REJECTED)


def refuse_bad_label(label: Any) -> None:
    good = as_flag(label)
    if good is None:
        raise RowError(
            "The label is neither true nor false, so the answer may be a rejected one. "
            'If labels do not rate the answers, set `data.columns: {label: ""}`.',
            repr(label)[:60],
        )
    if not good:
        raise Rejected(REJECTED)
