"""`fit` trains a model, and `load` opens one. docs/python.md explains both."""

import os
import sys
from typing import TYPE_CHECKING

from finetune.errors import UserError

if TYPE_CHECKING:
    from finetune.api.fitting import fit
    from finetune.api.tuned import Tuned, load

__all__ = ["Tuned", "UserError", "fit", "load"]

if sys.platform == "win32":
    sys.exit("lean-finetune does not run on Windows itself. Install it in WSL2, which can use the GPU too.")

SPINS = 3000  # an idle OpenMP thread spins about 0.1 ms: enough to stay awake between two operations


def shorten_spinning() -> None:
    """OpenMP's idle threads spin 300,000 times before they sleep, which starves another run on the same CPU.

    OpenMP reads the variable once, when PyTorch is imported. A value that the user has set is kept.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(SPINS))


shorten_spinning()


def __getattr__(name: str) -> object:
    """Imports the API on first use, since importing PyTorch takes seconds."""
    if name not in __all__:
        raise AttributeError(f"module 'finetune' has no attribute {name!r}")
    from finetune.api import fitting, tuned

    return getattr(fitting if name == "fit" else tuned, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
