"""One module per command. The exception is `train`, which is the top-level train.py."""

import sys
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).parents[2]
TRAIN = ROOT / "train.py"


@cache
def import_train() -> ModuleType:
    """Imports our train.py by path, so that a user's own train.py is neither shadowed nor run."""
    loaded = sys.modules.get("train")
    if loaded and Path(loaded.__file__ or "").resolve() == TRAIN.resolve():
        return loaded
    spec = spec_from_file_location("finetune.train", TRAIN)
    assert spec and spec.loader
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
