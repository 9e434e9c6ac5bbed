"""A checkpoint's tensors, written and read on any layout of ranks."""

import pickle
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.tensor import DTensor

from finetune.errors import UserError
from finetune.mixed_precision import master_of
from finetune.optim.optimizer import Optimizer, update_rule
from finetune.ranks.group import fail_on_all_ranks, from_all_ranks, get_rank, receive, send
from finetune.run.record import MAX_JSON_BYTES, Record
from finetune.shards import fill, local_part

# --- Tensors in PyTorch's distributed checkpoint format: each rank writes its shards, and any layout reads
# them.
#
# The planner and the writer are driven from here because `dcp.save` buries a full disk in a
# BaseException of its own.


def own_share(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """What this rank is to write. A plain tensor is the same on every rank, so rank 0 writes it."""
    return {key: value for key, value in tensors.items() if get_rank() == 0 or isinstance(value, DTensor)}


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """It would pickle this machine's path."""


class SavedState:
    """Writes this rank's tensors, then lets rank 0 have any of them whole. Every rank takes part."""

    def __init__(self, folder: Path, tensors: dict[str, Tensor], on_host: bool) -> None:
        self.tensors = tensors
        rank = get_rank()
        planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
        # The writer keeps a host copy of all that goes into one file.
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
        self.pieces: dict[str, list[tuple[int, Any]]] = {}  # key: (the rank that holds a piece, its place)
        for holder, plan in enumerate(plans):
            for item in plan.items:
                if item.tensor_data and item.tensor_data.chunk.sizes.numel():
                    self.pieces.setdefault(item.index.fqn, []).append((holder, item.tensor_data.chunk))

    def use_on_rank_0(self, use: Callable[[Callable[[str], Tensor | None]], None]) -> None:
        """`use` is given a reader. It names one tensor at a time, and the other ranks send their pieces."""
        with fail_on_all_ranks():
            if get_rank() == 0:
                try:
                    use(self._whole)
                finally:
                    from_all_ranks(None)
            else:
                while key := from_all_ranks(None)[0]:
                    if any(holder == get_rank() for holder, _ in self.pieces[key]):
                        send(local_part(self.tensors[key]).cpu().contiguous(), 0)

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
            whole[place] = receive(chunk.sizes, own.dtype, holder) if holder else own.to_local().cpu()
        return whole


# --- Reads the tensors that state.py wrote, on any layout of ranks.
#
# The planner and the reader are driven from here because `dcp.load` unpickles without restriction, and
# buries the system's errors in a BaseException of its own.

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


# --- Puts a checkpoint's tensors, or another tool's adapter, into the trained weights and their optimizer.


def open_state(checkpoint: Path, trained: Mapping[str, Tensor]) -> StateReader:
    """Refuses a checkpoint of other parameters than these."""
    reader = StateReader(checkpoint / "state")
    stored = {
        key.removeprefix("model."): value for key, value in reader.stored.items() if key.startswith("model.")
    }
    for name in sorted(stored.keys() | trained.keys()):
        there = list(stored[name].shape) if name in stored else "absent"
        here = list(trained[name].shape) if name in trained else "absent"
        if there != here:
            raise UserError(
                f"{checkpoint} does not fit what this run trains: {name} is {there} there and {here} here. "
                "Use its model, `lora.enable`, `lora.rank`, `lora.target_modules` and `lora.train_tokens`"
            )
    return reader


def load_all(reader: StateReader, saved: Record, optimizer: Optimizer) -> None:
    for group in optimizer.inner.param_groups:
        group.update(saved.optimizer)
    for key, like in reader.stored.items():
        if key.startswith("optimizer."):
            name, _, part = key.removeprefix("optimizer.").rpartition(".")
            optimizer.make_room(name, part, like)
    reader.load_into({key: value for key, value in optimizer.tensors().items() if key in reader.stored})
    _copy_masters(optimizer.trained)


def load_weights(reader: StateReader, saved: Record, trained: Mapping[str, Tensor]) -> None:
    """The model that the other run ships. Its optimizer, which may not be ours, says what that is."""
    reader.load_into({f"model.{name}": master_of(param) for name, param in trained.items()})

    def read_state(name: str, part: str) -> Tensor | None:
        key = f"optimizer.{name}.{part}"
        if key not in reader.stored:
            return None
        value = torch.zeros_like(master_of(trained[name]))
        reader.load_into({key: value})
        return value

    rule = update_rule(saved.settings["optim.name"])
    for name, param in trained.items():
        master = master_of(param)
        master.copy_(rule.shipped_weight(master, partial(read_state, name), saved.settings["optim.betas"]))
    _copy_masters(trained)


def load_adapter(adapter: Mapping[str, Tensor], trained: Mapping[str, Tensor]) -> None:
    for name, tensor in adapter.items():
        fill(master_of(trained[name]), tensor)
        fill(trained[name], tensor)


@torch.no_grad()
def _copy_masters(trained: Mapping[str, Tensor]) -> None:
    for param in trained.values():
        param.copy_(master_of(param))
