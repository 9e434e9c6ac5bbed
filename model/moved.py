"""Keeps the import paths of earlier releases working. One table serves `model` and `finetune`."""

import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# A module of an earlier release: the modules that now hold what it held.
MOVED: dict[str, str] = {
    "finetune.adapters": "finetune.build.adapters",
    "finetune.checkpointing": "",
    "finetune.checkpointing.adapter_file": "finetune.language.adapter_file",
    "finetune.checkpointing.checkpointer": "finetune.run.checkpointer",
    "finetune.checkpointing.find": "finetune.run.find",
    "finetune.checkpointing.manifest": "finetune.run.manifest",
    "finetune.checkpointing.record": "finetune.run.record",
    "finetune.checkpointing.resume": "finetune.run.resume",
    "finetune.checkpointing.room": "finetune.run.room",
    "finetune.checkpointing.state": "finetune.run.state",
    "finetune.checkpointing.store": "finetune.run.store",
    "finetune.checkpointing.tensor_file": "model.formats.tensor_file",
    "finetune.checkpointing.weights": "finetune.language.weights finetune.records model.formats.tensor_file",
    "finetune.cli": "finetune.commands.cli",
    "finetune.commands.check": "finetune.commands.sections",
    "finetune.data.loader": "finetune.records",
    "finetune.data.normalise": "finetune.data.forms.rows",
    "finetune.data.normalise.fields": "finetune.field_names",
    "finetune.data.normalise.glaive": "finetune.data.forms.glaive",
    "finetune.data.normalise.messages": "finetune.data.forms.messages",
    "finetune.data.normalise.tools": "finetune.data.forms.tools",
    "finetune.data.order": "finetune.records",
    "finetune.data.read": "finetune.data.read.files",
    "finetune.data.tokenize": "finetune.data.tokenize.tokenizer",
    "finetune.data.tree": "finetune.records",
    "finetune.diffusion.check": "finetune.commands.check_diffusion",
    "finetune.diffusion.generate": "finetune.inference.media",
    "finetune.distributed": "finetune.ranks.distributed",
    "finetune.early_stopping": "finetune.run.early_stopping",
    "finetune.eval": "finetune.run.evaluate",
    "finetune.forecast": "finetune.commands.forecast",
    "finetune.hardware": "finetune.ranks.hardware",
    "finetune.heartbeat": "finetune.ranks.heartbeat",
    "finetune.hub": "finetune.build.hub",
    "finetune.language": "finetune.language.task",
    "finetune.memory": "finetune.build.memory",
    "finetune.monitoring.flops": "finetune.ranks.peak_flops finetune.language.flops",
    "finetune.offload": "finetune.build.offload",
    "finetune.optimizer": "finetune.optim.optimizer",
    "finetune.parallel": "finetune.shards finetune.ranks.mesh",
    "finetune.parallel.context": "finetune.ranks.context",
    "finetune.parallel.degrees": "finetune.ranks.degrees",
    "finetune.parallel.mesh": "finetune.ranks.mesh",
    "finetune.parallel.shards": "finetune.shards",
    "finetune.parallel.tensor": "finetune.ranks.tensor",
    "finetune.quantise": "finetune.build.quantise",
    "finetune.run_dir": "finetune.run.folder",
    "finetune.schedule": "finetune.optim.schedule",
    "finetune.schedule_free": "finetune.optim.schedule_free",
    "finetune.setup": "finetune.language.inputs",
    "finetune.signals": "finetune.run.signals",
    "finetune.speedups": "finetune.build.speedups",
    "finetune.task": "train finetune.build.hub",
    "finetune.train_tokens": "finetune.build.train_tokens",
    "model.files": "model.formats.reader",
    "model.hf_format": "model.formats.hf",
    "model.hf_writer": "model.formats.hf_writer",
    "model.native_format": "model.formats.native",
}


def _find_name(old_path: str, name: str) -> Any:
    if not name.startswith("__"):
        for new_path in MOVED[old_path].split():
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
