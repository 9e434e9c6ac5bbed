"""One step of a large model as rank 0 of a cluster would run it, with fake tensors and a fake process group.

python -m benchmarks.simulate_cluster [--model 70B] [--ranks 8] [--full] [--seq_len 8192] [--tp_degree 1] ...

Nothing is computed or sent. It counts the bytes of live tensors, and of the collectives' messages.
"""

import argparse
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from finetune.args import LoraArgs, ParallelArgs, TrainArgs
from finetune.build.memory import GIB, Keep, MemoryModel, MemoryPlan
from finetune.engine.own import OwnEngine
from finetune.loss import CHUNK_LOGITS
from finetune.mixed_precision import (
    downcast_mixed_precision,
    master_of,
    upcast_mixed_precision,
)
from finetune.model.args import ModelArgs
from finetune.optimizer import open_optimizer
from finetune.ranks.mesh import Parallel, require_model_splits
from finetune.records import Batch
from finetune.wrapped_model import build_model

DTYPE = torch.bfloat16
SHAPES = {  # Llama 3 70B and Mistral Large 2
    "70B": ModelArgs("llama", 8192, 80, 64, 8, 128, 28672, 128256, 1e-5, (None,) * 80),
    "123B": ModelArgs("mistral", 12288, 88, 96, 8, 128, 28672, 32768, 1e-5, (None,) * 88),
}
# How many times its largest buffer a rank sends, by a ring, before the factor (ranks - 1) / ranks.
PASSES = {"allgather": 1, "reducescatter": 1, "alltoall": 1, "allreduce": 2}


class Meter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.live, self.peak, self.is_paused = 0, 0, False
        self.sent: Counter[str] = Counter()

    def watch(self, storage: torch.UntypedStorage) -> None:
        key = id(storage)
        if key not in self.sizes:
            weakref.finalize(storage, self._forget, key)
        self.live += storage.nbytes() - self.sizes.get(key, 0)
        self.sizes[key], self.peak = storage.nbytes(), max(self.peak, self.live)

    def _forget(self, key: int) -> None:
        self.live -= self.sizes.pop(key)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back here as operations on the shards
        name = op.__name__.replace("_", "")
        if name.startswith("waittensor"):
            return args[0]  # as the real one does; the fake one makes a copy
        result = op(*args, **kwargs or {})
        if not self.is_paused:
            for tensor in tree_leaves(result):
                if isinstance(tensor, FakeTensor) and tensor.fake_device.type != "meta":
                    self.watch(tensor.untyped_storage())
            kind = next((kind for kind in PASSES if kind in name), None)
            if "c10d" in op.namespace and kind:
                self._count_message(kind, tree_leaves([args, result]))
        return result

    def _count_message(self, kind: str, leaves: list[Any]) -> None:
        names = [leaf for leaf in leaves if isinstance(leaf, str)]
        if names:
            ranks = _resolve_process_group(names[-1]).size()
        else:
            ranks = dist.ProcessGroup.unbox(next(x for x in leaves if type(x) is torch.ScriptObject)).size()
        size = max(leaf.nbytes for leaf in leaves if isinstance(leaf, torch.Tensor))
        self.sent[kind] += PASSES[kind] * size * (ranks - 1) // ranks

    @contextmanager
    def watching(self) -> Iterator[None]:
        plain_resize = torch.UntypedStorage.resize_
        plain_infer = ShardingPropagator._propagate_tensor_meta_non_cached

        def resize(storage: torch.UntypedStorage, size: int) -> None:  # how FSDP frees gathered weights
            plain_resize(storage, size)
            self.watch(storage)

        def infer(*args: Any) -> Any:  # DTensor learns shapes from whole tensors that no rank would hold
            with patch.object(self, "is_paused", True):
                return plain_infer(*args)

        with (
            patch.object(torch.UntypedStorage, "resize_", resize),
            patch.object(ShardingPropagator, "_propagate_tensor_meta_non_cached", infer),
            self,
        ):
            yield


def simulate(shape: ModelArgs, args: TrainArgs, plan: MemoryPlan, parallel: Parallel) -> Meter:
    """The step of train.py, on one document in which every token is trained."""
    tokens, places = np.zeros(args.seq_len, np.int64), np.arange(args.seq_len)
    batch = Batch(tokens, tokens, places, places, tokens, np.ones(args.seq_len, np.float32))

    model = build_model(shape, args.lora, plan, DTYPE, parallel)
    passes = OwnEngine(model, parallel, torch.device("cpu"), DTYPE)
    meter = Meter()
    with FakeTensorMode(allow_non_fake_inputs=True), meter.watching():
        # A module will not convert tensors that have weak references, and fake ones always have.
        with patch("weakref.getweakrefs", lambda _: []):
            model.to_empty(device="cpu")
        optimizer = open_optimizer(args, model, DTYPE)
        for param in optimizer.params:  # as after an earlier step
            moments = {key: torch.zeros_like(master_of(param)) for key in ("exp_avg", "exp_avg_sq")}
            optimizer.inner.state[param] = {"step": torch.zeros(()), **moments}

        (passes.loss(batch) / args.seq_len).backward()
        upcast_mixed_precision(optimizer.params, torch.float32)
        parallel.reduce_gradients(optimizer.params)
        optimizer.step(args.optim.lr)
        downcast_mixed_precision(optimizer.params, DTYPE)
    return meter


def main(model: str, ranks: int, full: bool, seq_len: int, layers: int | None, **degrees: Any) -> None:
    shape = SHAPES[model]
    shape = replace(shape, n_layers=layers, windows=(None,) * layers) if layers else shape
    args = TrainArgs(seq_len=seq_len, lora=LoraArgs(enable=not full), parallel=ParallelArgs(**degrees))
    require_model_splits(args.parallel, shape, "")
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    with patch("finetune.ranks.mesh.fail_on_all_ranks", nullcontext):  # there is nobody to agree with
        parallel = Parallel(args.parallel)
    CHUNK_LOGITS["cpu"] = CHUNK_LOGITS["cuda"]
    plan = MemoryPlan((Keep.INPUT,) * shape.n_layers)
    meter = simulate(shape, args, plan, parallel)
    estimate = MemoryModel(args, shape, DTYPE, "cpu", False, parallel.degrees).peak(plan)
    print(f"{model}, {'full' if full else 'LoRA'}, {seq_len} tokens, {parallel.degrees}")
    print(f"Peak: {meter.peak / GIB:.1f} GiB (estimated at the start of a run: {estimate / GIB:.1f})")
    parts = ", ".join(f"{kind} {size / GIB:.1f}" for kind, size in meter.sent.items())
    print(f"Sent by each rank: {meter.sent.total() / GIB:.1f} GiB ({parts})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SHAPES, default="70B")
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--full", action="store_true")
    parser.add_argument("--seq_len", type=int, default=8192)
    parser.add_argument("--layers", type=int, help="fewer than the model's, for a quick look")
    for axis in ("dp", "tp", "cp"):
        parser.add_argument(f"--{axis}_degree", type=int, default=1)
    parser.add_argument("--reduce_dtype", choices=["float32", "bfloat16"], default="float32")
    main(**vars(parser.parse_args()))
