"""`fit` trains a model, and `load` opens one. docs/python.md explains both."""

import sys
from typing import TYPE_CHECKING

if sys.platform == "win32":  # first, as the imports below need Unix
    sys.exit("lean-finetune does not run on Windows itself. Install it in WSL2, which can use the GPU too.")

from finetune.clashes import import_model
from finetune.errors import UserError
from finetune.threads import shorten_spinning

if TYPE_CHECKING:
    from finetune.api.fitting import fit
    from finetune.api.tuned import Tuned, load

__all__ = ["Tuned", "UserError", "fit", "load"]

shorten_spinning()
import_model()  # which also keeps the import paths of earlier releases working


def __getattr__(name: str) -> object:
    """PyTorch takes seconds to import, so it waits for the first use."""
    if name not in __all__:
        raise AttributeError(f"module 'finetune' has no attribute {name!r}")
    from finetune.api import fitting, tuned

    return getattr(fitting if name == "fit" else tuned, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
