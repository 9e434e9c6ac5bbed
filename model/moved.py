"""Keeps the import paths of earlier releases working. The table is moved.txt, for `finetune` too."""

import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any


def _read_table() -> dict[str, list[str]]:
    table = Path(__file__).with_suffix(".txt").read_text()
    lines = table.replace("model.", f"{__package__}.").splitlines()  # see finetune/clashes.py
    rows = [line.split(":") for line in lines if not line.startswith("#")]
    return {old_path: new_paths.split() for old_path, new_paths in rows}


MOVED = _read_table()


def _find_name(old_path: str, name: str) -> Any:
    if not name.startswith("__"):
        for new_path in MOVED[old_path]:
            names = vars(import_module(new_path))
            if name in names:
                return names[name]
    raise AttributeError(f"module {old_path!r} has no attribute {name!r}")


class _OldPaths(MetaPathFinder, Loader):
    """Loads whatever still lies at an old path, if anything, and looks up the names that it lacks."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name not in MOVED:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.loader is None:  # a folder that only stale caches keep has no loader
            return ModuleSpec(name, self, is_package=True)
        spec.loader_state, spec.loader = spec.loader, self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        spec: Any = module.__spec__
        if spec.loader_state:
            module.__loader__ = spec.loader = spec.loader_state
            spec.loader.exec_module(module)
        vars(module)["__getattr__"] = partial(_find_name, module.__name__)


sys.meta_path.insert(0, _OldPaths())
