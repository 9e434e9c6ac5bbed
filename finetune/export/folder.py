"""An export's folder appears whole or not at all, and overwrites nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from finetune.drafts import scratch_beside


def is_free(final: Path) -> bool:
    if not final.exists():
        return True
    return final.is_dir() and not any(final.iterdir()) and final != Path.cwd()


@contextmanager
def appearing_whole(final: Path) -> Iterator[Path]:
    """Gives a hidden folder to fill, which becomes `final` if all goes well."""
    final.parent.mkdir(parents=True, exist_ok=True)
    with scratch_beside(final) as scratch:
        folder = scratch / "export"
        folder.mkdir()
        yield folder
        folder.rename(final)  # fails if anything has appeared there
