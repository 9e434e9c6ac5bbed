"""Reads the tensors that state.py wrote, on any layout of ranks.

The planner and the reader are driven from here because `dcp.load` unpickles without restriction, and
buries the system's errors in a BaseException of its own.
"""

import pickle
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from finetune.errors import UserError
from finetune.run.read_back import MAX_JSON_BYTES

METADATA_PARTS = {
    "torch": {"Size", "float32", "float64", "bfloat16", "float16", "int64", "int32", "uint8", "bool"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "TensorStorageMetadata", "ChunkStorageMetadata"),
        *("TensorProperties", "_MEM_FORMAT_ENCODING"),
    },
}


class _MetadataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in METADATA_PARTS.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return super().find_class(module, name)


class StateReader:
    """Waits for no other rank. Only tensors are read, and PyTorch reads those with `weights_only`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            with (folder / ".metadata").open("rb") as file:
                if (folder / ".metadata").stat().st_size > 16 * MAX_JSON_BYTES:
                    raise ValueError("it is over the limit of 1 GiB")
                self.metadata = _MetadataOnly(file).load()
            # key: a tensor with no data, of the stored shape and dtype
            self.stored = {
                key: torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")
                for key, entry in self.metadata.state_dict_metadata.items()
            }
            if any("/" in piece.relative_path for piece in self.metadata.storage_data.values()):
                raise ValueError("it names a file in another folder")
        except Exception as error:
            raise self._refusal(error) from error

    def load_into(self, tensors: dict[str, Tensor]) -> None:
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False)
        reader = dcp.FileSystemReader(self.folder)
        planner.set_up_planner(tensors, self.metadata)
        reader.set_up_storage_reader(self.metadata, is_coordinator=False)
        try:
            reader.read_data(planner.create_local_plan(), planner).wait()
        except pickle.UnpicklingError as error:
            raise self._refusal("a shard holds more than a tensor") from error

    def _refusal(self, cause: object) -> UserError:
        return UserError(f"{self.folder} was not written by lean-finetune, and is not loaded: {cause}")
