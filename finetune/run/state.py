"""A checkpoint's tensors, in PyTorch's distributed format: each rank writes its shards, any layout reads.

The planners are driven from here, because `dcp.save` and `dcp.load` bury the system's errors, such as a full
disk, in a BaseException of their own, and because `dcp.load` unpickles without restriction.
"""

import pickle
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.tensor import DTensor

from finetune.errors import UserError
from finetune.optimizer import shipped_weight
from finetune.ranks.group import fail_on_all_ranks, from_all_ranks, get_rank, host_group
from finetune.ranks.mesh import local_part

MAX_METADATA_BYTES = 2**30
# The only globals, by module, that the pickle in `.metadata` may load.
METADATA_PARTS = {
    "torch": {"Size", "float32", "float64", "bfloat16", "float16", "int64", "int32", "uint8", "bool"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "TensorStorageMetadata", "ChunkStorageMetadata"),
        *("TensorProperties", "_MEM_FORMAT_ENCODING"),
    },
}


def own_share(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors that this rank saves. An unsharded tensor is the same on all ranks, so rank 0 saves it."""
    return {key: value for key, value in tensors.items() if get_rank() == 0 or isinstance(value, DTensor)}


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """Leaves out what the base class would store: this machine's path."""


class SavedState:
    """Writes this rank's shards, then lets rank 0 gather any tensor whole. Create it on every rank."""

    def __init__(self, folder: Path, tensors: dict[str, Tensor], on_host: bool) -> None:
        self.tensors = tensors
        rank = get_rank()
        planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
        # The writer holds a whole file's tensors on the host, so use one file only if they are there already.
        writer = _Writer(folder, single_file_per_rank=on_host, per_thread_copy_ahead=0)
        with fail_on_all_ranks():
            planner.set_up_planner(tensors, is_coordinator=rank == 0)
            plan = writer.prepare_local_plan(planner.create_local_plan())
        plans = from_all_ranks(plan)
        with fail_on_all_ranks():
            plans, self.metadata = planner.create_global_plan(plans)
            try:
                written = writer.write_data(writer.prepare_global_plan(plans)[rank], planner).wait()
            except RuntimeError as error:  # `torch.save` hides the system's error behind its own
                cause = error.__context__ if isinstance(error.__context__, OSError) else error
                raise cause from None
        all_written = from_all_ranks(written)
        with fail_on_all_ranks():
            if rank == 0:
                writer.finish(self.metadata, all_written)
        self.own_files = {folder / result.storage_data.relative_path for result in written}
        # For each tensor's key, its shards: (the rank that holds the shard, the shard's offsets and sizes).
        self.pieces: dict[str, list[tuple[int, Any]]] = {}
        for holder, plan in enumerate(plans):
            for item in plan.items:
                if item.tensor_data and item.tensor_data.chunk.sizes.numel():
                    self.pieces.setdefault(item.index.fqn, []).append((holder, item.tensor_data.chunk))

    def use_on_rank_0(self, use: Callable[[Callable[[str], Tensor | None]], None]) -> None:
        """On rank 0, calls `use` with a reader of whole tensors. Other ranks send their shards on demand."""
        with fail_on_all_ranks():
            if get_rank() == 0:
                try:
                    use(self._whole)
                finally:
                    from_all_ranks(None)  # tells the other ranks that no more tensors are wanted
            else:
                while key := from_all_ranks(None)[0]:
                    if any(holder == get_rank() for holder, _ in self.pieces[key]):
                        dist.send(local_part(self.tensors[key]).cpu().contiguous(), 0, host_group())

    def _whole(self, key: str) -> Tensor | None:
        if key not in self.tensors:
            return None
        own = self.tensors[key]
        if not isinstance(own, DTensor):
            return own.cpu()

        whole = torch.empty(own.shape, dtype=own.dtype)
        from_all_ranks(key)
        for holder, chunk in self.pieces[key]:
            place = tuple(slice(at, at + size) for at, size in zip(chunk.offsets, chunk.sizes, strict=True))
            if holder == 0:
                piece = own.to_local().cpu()
            else:
                piece = torch.empty(chunk.sizes, dtype=own.dtype)
                dist.recv(piece, holder, host_group())
            whole[place] = piece
        return whole


class _MetadataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in METADATA_PARTS.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return super().find_class(module, name)


class StateReader:
    """Reads a saved state with no collectives. It loads only tensors, with PyTorch's `weights_only`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            if (folder / ".metadata").stat().st_size > MAX_METADATA_BYTES:
                raise ValueError("it is over the limit of 1 GiB")
            with (folder / ".metadata").open("rb") as file:
                self.metadata = _MetadataOnly(file).load()
            # For each stored key, a meta tensor that gives its shape and dtype.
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

    def shipped_weight(self, name: str, betas: Sequence[float], like: Tensor | None = None) -> Tensor:
        """A parameter as exported (averaged, if schedule-free), in fp32: sharded like `like`, or whole."""

        def read(key: str) -> Tensor | None:
            if key not in self.stored:
                return None
            tensor = (
                torch.empty_like(self.stored[key], device="cpu") if like is None else torch.zeros_like(like)
            )
            self.load_into({key: tensor})
            return tensor

        return shipped_weight(name, read, betas)

    def require_fit(self, trained: Mapping[str, Tensor]) -> None:
        """Refuses a checkpoint whose parameter names or shapes differ from those of `trained`."""
        stored = {key.removeprefix("model.") for key in self.stored if key.startswith("model.")}
        for name in sorted(stored | trained.keys()):
            there = list(self.stored[f"model.{name}"].shape) if name in stored else "absent"
            here = list(trained[name].shape) if name in trained else "absent"
            if there != here:
                raise UserError(
                    f"{self.folder.parent} does not fit what this run trains: {name} is {there} there and "
                    f"{here} here. Use its model, `lora.enable`, `lora.rank`, `lora.target_modules` and "
                    "`lora.train_tokens`"
                )

    def _refusal(self, cause: object) -> UserError:
        return UserError(f"{self.folder} was not written by lean-finetune, and is not loaded: {cause}")
