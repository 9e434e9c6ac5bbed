"""Tensors in PyTorch's distributed checkpoint format: each rank writes its shards, and any layout reads them.

The planner and the writer are driven from here because `dcp.save` buries a full disk in a
BaseException of its own.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.tensor import DTensor

from finetune.ranks.distributed import from_all_ranks, get_rank, together
from finetune.shards import local_part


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
        with together():
            planner.set_up_planner(tensors, is_coordinator=rank == 0)
            plan = writer.prepare_local_plan(planner.create_local_plan())
        plans = from_all_ranks(plan)
        with together():
            plans, self.metadata = planner.create_global_plan(plans)
            try:
                written = writer.write_data(writer.prepare_global_plan(plans)[rank], planner).wait()
            except RuntimeError as error:  # `torch.save` hides the system's error behind its own
                cause = error.__context__ if isinstance(error.__context__, OSError) else error
                raise cause from None
        all_written = from_all_ranks(written)
        with together():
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
        with together():
            if get_rank() == 0:
                try:
                    use(self._whole)
                finally:
                    from_all_ranks(None)
            else:
                from finetune.ranks.messages import send

                while key := from_all_ranks(None)[0]:
                    if any(holder == get_rank() for holder, _ in self.pieces[key]):
                        send(local_part(self.tensors[key]).cpu().contiguous(), 0)

    def _whole(self, key: str) -> Tensor | None:
        if key not in self.tensors:
            return None
        own = self.tensors[key]
        if not isinstance(own, DTensor):
            return own.cpu()
        from finetune.ranks.messages import receive

        whole = torch.empty(own.shape, dtype=own.dtype)
        from_all_ranks(key)
        for holder, chunk in self.pieces[key]:
            place = tuple(slice(at, at + size) for at, size in zip(chunk.offsets, chunk.sizes, strict=True))
            whole[place] = receive(chunk.sizes, own.dtype, holder) if holder else own.to_local().cpu()
        return whole
