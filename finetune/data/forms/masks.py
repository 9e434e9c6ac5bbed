"""Fields that say what to train. One that is not obeyed is never passed over."""

import re
from typing import Any

from finetune.data.forms.values import as_flag, is_blank
from finetune.data.types import RowError
from finetune.field_names import Columns, fold

# On a reply, these are obeyed: a false weight, or a true `masked`, makes it context only.
WEIGHT_KEYS = (
    *("weight", "train", "training", "trainable", "label"),
    *("loss", "loss_mask", "loss_weight", "loss_scale"),
)
SKIP_KEYS = ("ignore", "ignored", "skip", "skipped", "exclude", "excluded")
MASKED_KEYS = ("masked", "rejected", *SKIP_KEYS)
_MASK_NAME = re.compile(
    r"(?!attention_)(\w+_)?(masks?|masked|masking)(_\w+)?"
    r"|((sample|example|turn|message|token|train|training|loss)_)?weights?"
    r"|(no|not|do|dont|is|should|skip|ignore|exclude|compute|calc|calculate|use|has|with|include)"
    r"(_\w+)?_(loss|train|training|trained|trainable|learn)"
    r"|train|training|trainable|trained|learn|supervised?|loss_\w+|\w+_to_train"
    r"|(train|training)_(on\w*|details?|spans?|ranges?|turns?|roles?|flags?)"
)
_NAMES_WHAT_TO_TRAIN = re.compile(r"mask|loss_(mask|scale|on)|train_on\w*|\w+_to_train")


def refuse_mask(name: str, value: Any, where: str, columns: Columns) -> None:
    """For a field that nothing has read."""
    if columns.get("mask") != "" and _is_mask(fold(name), value):
        raise RowError(
            f"{where} has `{name[:40]}`, a mask that cannot be obeyed: only whole replies can be left out. "
            'Remove it, and give each such reply `weight: 0`. To ignore it, set `data.columns: {mask: ""}`.'
        )


def _is_mask(name: str, value: Any) -> bool:
    if is_blank(value):
        return False
    if name == "labels":
        return isinstance(value, list) and -100 in value
    flag = as_flag(value)
    if name in SKIP_KEYS:
        return flag is True
    if name == "loss":  # a number that is no flag is some model's score
        return flag is False or isinstance(value, list)
    if not _MASK_NAME.fullmatch(name):
        return False
    if flag is None and isinstance(value, str) and value[0].isalpha():  # `masked_text` is only more text
        return bool(_NAMES_WHAT_TO_TRAIN.fullmatch(name))
    if name in WEIGHT_KEYS or name.endswith("_weight"):
        return not flag
    return not (name == "masked" and flag is False)
