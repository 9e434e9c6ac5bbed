"""The file that `--out` names. It is checked before the work starts, and never overwrites another."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from finetune.args import require
from finetune.drafts import whole_text_file
from finetune.errors import UserError
from finetune.ranks.distributed import get_rank, together

logger = logging.getLogger(__name__)


def require_new_file(out: str) -> None:
    path = Path(out).expanduser()
    require(
        not os.path.lexists(path), "--out", f"is {out}, which exists. Nothing is overwritten: name another"
    )
    writable = path.parent.is_dir() and os.access(path.parent, os.W_OK)
    require(writable, "--out", f"is {out}, whose folder is missing or read-only. Name another")


def wants_csv(out: str) -> bool:
    """Any other name gets JSON, unless it promises another kind of table."""
    suffix = Path(out).suffix.lower()
    is_other_table = suffix in (".xlsx", ".xls", ".ods", ".tsv", ".parquet")
    require(not is_other_table, "--out", f"cannot write {suffix}. Name a .csv file, or a .json one")
    return suffix == ".csv"


@contextmanager
def explaining_write_errors(out: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise UserError(f"Cannot write {out}: {cause}. Mend that, and run the same command") from error


def write_new_file(out: str, text: str) -> None:
    with together(), explaining_write_errors(out):
        if get_rank() == 0:
            with whole_text_file(Path(out).expanduser(), may_replace=False) as file:
                file.write(text)
    logger.info(f"Wrote {out}")
