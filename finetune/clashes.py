"""Finds our `model` and `train` even if a user's model.py, model/ or train.py has the name.

The user's keeps it. Ours is then loaded from where it lies, under a private name.
"""

import re
import sys
from importlib.machinery import FileFinder, ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import NoReturn

ROOT = Path(__file__).parents[1]
MODEL = ROOT / "model/__init__.py"
TRAIN = ROOT / "train.py"


def import_train() -> ModuleType:
    """It leaves the name `train` free, and runs none of a user's code."""
    for name in ("train", "_finetune_train"):
        if _is_loaded_from(name, TRAIN):
            return sys.modules[name]
    return _load("_finetune_train", TRAIN)


def import_model() -> None:
    if _is_loaded_from("model", MODEL) or _is_loaded_from("_finetune_model", MODEL):
        return
    if "model" in sys.modules or _is_users(find_spec("model")):
        sys.path_hooks.insert(0, _renaming_finder)
        sys.path_importer_cache.pop(str(ROOT / "finetune"), None)
        _load("_finetune_model", MODEL)
    else:
        vars(_load("model", MODEL))["__getattr__"] = _refuse_name


def _is_loaded_from(name: str, file: Path) -> bool:
    loaded = getattr(sys.modules.get(name), "__file__", None)
    return loaded is not None and Path(loaded).resolve() == file.resolve()


def _is_users(spec: ModuleSpec | None) -> bool:
    if spec is None:
        return False
    if spec.origin:
        return Path(spec.origin).resolve() != MODEL.resolve()
    # A folder with no __init__.py. One that holds only weights has no use for the name.
    return any(any(Path(folder).glob("*.py")) for folder in spec.submodule_search_locations or ())


def _refuse_name(name: str) -> NoReturn:
    """For a name that our `model` lacks. It may be in a user's file that came too late to get the name."""
    spec = PathFinder.find_spec("model")
    if spec and spec.origin and _is_users(spec) and not name.startswith("_"):
        raise ImportError(
            f"`model` is lean-finetune's package, as {spec.origin} came into reach only after "
            "`import finetune`. Rename it, or restart Python and import it first"
        )
    raise AttributeError(f"module 'model' has no attribute {name!r}")


def _load(name: str, file: Path) -> ModuleType:
    is_renaming = _renaming_finder in sys.path_hooks
    loader = (_RenamingLoader if is_renaming else SourceFileLoader)(name, str(file))
    spec = spec_from_file_location(name, file, loader=loader)
    assert spec
    module = sys.modules[name] = module_from_spec(spec)
    try:
        loader.exec_module(module)
    except BaseException:  # such as Ctrl-C in a notebook, after which the cell is run again
        del sys.modules[name]
        raise
    return module


class _RenamingLoader(SourceFileLoader):
    """Points our files' imports of `model` at the private name. It reads and writes no cached bytecode."""

    def get_code(self, name: str) -> CodeType:
        source = self.get_data(self.path).decode()
        renamed = re.sub(r"(?m)^( *(?:from|import) )model\b", r"\1_finetune_model", source)
        return compile(renamed, self.path, "exec", dont_inherit=True)


def _renaming_finder(folder: str) -> FileFinder:
    if not any(Path(folder).is_relative_to(ROOT / package) for package in ("finetune", "model")):
        raise ImportError("not one of our folders")  # Python then asks its next hook
    return FileFinder(folder, (_RenamingLoader, [".py"]))
