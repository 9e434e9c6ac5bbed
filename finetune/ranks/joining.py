"""Joins the process group that a launcher such as torchrun describes, and leaves it at exit."""

import atexit
import os
import sys
import time
import uuid

import torch
import torch.distributed as dist

from finetune.errors import UserError
from finetune.ranks.heartbeat import Heartbeat, end_heartbeat
from finetune.ranks.unusable_gpu import can_use_gpu


def start_process_group() -> None:
    if can_use_gpu():
        _take_own_gpu()
    store, rank, world_size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(_agree_on_a_new_name(store, rank, world_size), store)
    backend = "nccl" if can_use_gpu() else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)
    Heartbeat().start()
    atexit.register(_leave, rank)


def _take_own_gpu() -> None:
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    gpus = torch.cuda.device_count()
    if local_rank >= gpus:
        raise UserError(f"This machine has {gpus} GPUs. Launch with `--nproc-per-node {gpus}`")
    torch.cuda.set_device(local_rank)


def _agree_on_a_new_name(store: dist.Store, rank: int, world_size: int) -> str:
    """After a restart, torchrun's store still holds the dead ranks' addresses, so each start needs keys
    of its own. torchrun's count of restarts will not do as a name: it differs between machines.
    """
    own = uuid.uuid4().hex
    if rank > 0:
        store.set(f"asks/{rank}", own)
        name = store.get(f"answer/{own}").decode()
        store.set(f"{name}/heard/{rank}", "yes")
        return name
    for other in range(1, world_size):
        while not store.check([f"{own}/heard/{other}"]):  # the question may still be a dead rank's
            store.set(f"answer/{store.get(f'asks/{other}').decode()}", own)
            time.sleep(0.005)
    return own


def _leave(rank: int) -> None:
    # Python sets `last_value` once it has shown an exception that nobody caught.
    has_failed = hasattr(sys, "last_value")
    end_heartbeat(f"Error: Rank {rank} failed, as shown above" if has_failed else "")
    if dist.is_initialized():
        dist.destroy_process_group()
