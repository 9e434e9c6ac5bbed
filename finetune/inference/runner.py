"""Loads a saved model, and runs its forward passes."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar, get_args, get_type_hints

import torch
import torch.distributed as dist

from finetune.args import TrainArgs, require
from finetune.build.adapters import import_bitsandbytes, projections_of, quantise_frozen
from finetune.build.base_model import as_user_errors
from finetune.engine.passes import DeviceBatch
from finetune.inference.saved import Weights
from finetune.model.attention import lay_out
from finetune.model.families.known import new_network
from finetune.model.formats.adapters import Adapter, read_adapter
from finetune.model.lora import LoRALinear
from finetune.model.transformer import Transformer
from finetune.ranks.group import from_all_ranks, get_device, get_rank, get_world_size
from finetune.records import Batch, Job
from finetune.shards import fill
from finetune.wrapped_model import load_stored

# --- A saved model's weights onto the device, one at a time, and quantised on the way if that is asked for.

BASE_DTYPES = [kind for kind in get_args(get_type_hints(TrainArgs)["base_dtype"]) if kind]


def require_base_dtype(kind: str) -> None:
    choices = ", ".join(BASE_DTYPES)
    require(not kind or kind in BASE_DTYPES, "--base_dtype", f"must be one of {choices}, not {kind!r:.80}")
    if kind == "nf4":
        import_bitsandbytes("`--base_dtype nf4`")


def adapter_to_keep_apart(weights: Weights, dtype: torch.dtype, base_dtype: str = "") -> Adapter | None:
    """Merged into weights of fewer than 32 bits, most of a small update would round away."""
    if not weights.adapter or (dtype == torch.float32 and not base_dtype):
        return None
    with as_user_errors():
        return read_adapter(weights.adapter, weights.stored)


def load_part(weights: Weights, modules: list[str], dtype: torch.dtype, base_dtype: str) -> Transformer:
    """Loads the modules with these names. The rest stay on the meta device."""
    device = get_device()
    adapter = adapter_to_keep_apart(weights, dtype, base_dtype)
    with torch.device("meta"):
        model = new_network(weights.stored.args).requires_grad_(False)
        if adapter:
            _wrap_adapted_projections(model, adapter)
    model.to(dtype)
    if base_dtype:
        quantise_frozen(model.layers, base_dtype, device)
    model.requires_grad_(False).eval()

    for part in modules:
        module = model.get_submodule(part).to_empty(device=device)
        for name, param in module.named_parameters(prefix=part):
            if adapter and ".lora_" in name:
                fill(param, adapter.weights.read(name))
            elif ".base." in name:
                load_stored(model, name, weights.stored.read)  # without the adapter
            else:
                load_stored(model, name, weights.read)
    return model


def _wrap_adapted_projections(model: Transformer, adapter: Adapter) -> None:
    """What else an adapter changes, such as token rows or a router, is merged."""
    for name, module in projections_of(model).items():
        if f"{name}.lora_A.weight" in adapter.weights.shapes:
            model.set_submodule(name, LoRALinear(module, adapter.rank, adapter.scaling, dropout=0))


# --- Forward passes on this rank's own layers: all of them, or one stage of a pipeline.
#
# Ranks form pipelines of `pp_degree` neighbours. Pipelines share nothing, so none waits for another.

Item = TypeVar("Item")


def in_groups(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    rest = iter(items)
    while group := list(islice(rest, size)):
        yield group


class Runner:
    def __init__(self, weights: Weights, dtype: torch.dtype, stages: int = 1, base_dtype: str = "") -> None:
        """Call it on every rank."""
        self.args = weights.stored.args
        self.device = get_device()
        self.dtype = dtype
        self.stages = stages
        self.pipelines = get_world_size() // stages
        self.pipeline, stage = divmod(get_rank(), stages)
        group = dist.new_subgroups(stages)[0] if stages > 1 else None  # before anything that can fail

        parts = {name.partition(".")[0] for name in weights.stored.shapes}
        self.other_inputs = sorted(parts - {"tok_embeddings", "layers", "norm", "output"})
        layers = range(self.args.n_layers * stage // stages, self.args.n_layers * (stage + 1) // stages)
        self.model = load_part(weights, self._modules_for(layers), dtype, base_dtype)
        self.stage = None
        if group is not None:
            from finetune.inference.pipeline import Stage

            self.stage = Stage(self.model, layers, group, self.device, dtype)

    def _modules_for(self, layers: range) -> list[str]:
        is_first = layers.start == 0
        is_last = layers.stop == self.args.n_layers
        modules = [f"layers.{layer}" for layer in layers]
        if is_first or (is_last and self.args.tied_embeddings):
            modules.append("tok_embeddings")
        if is_first:
            modules += self.other_inputs
        if is_last:
            modules += ["norm"] if self.args.tied_embeddings else ["norm", "output"]
        return modules

    def own_share(self, items: Iterable[Item]) -> Iterator[Item]:
        return islice(items, self.pipeline, None, self.pipelines)

    def gather(self, results: list[Item]) -> list[Item]:
        """From a result for each item of `own_share` to everyone's, in the items' order."""
        shares = from_all_ranks(results)[:: self.stages]
        total = sum(len(share) for share in shares)
        return [shares[index % self.pipelines][index // self.pipelines] for index in range(total)]

    def losses(self, batches: list[Batch]) -> list[float]:
        """Training's own summed loss, for at most one batch for each stage."""
        jobs = []
        for batch in batches:
            layout = lay_out(batch.positions, self.args.windows, self.device, self.dtype)
            on_device = DeviceBatch.of(batch, layout, self.device)
            jobs.append(Job(on_device.x, layout, on_device.rows, on_device.loss_head()))
        return self.run(jobs)

    @torch.no_grad()
    def run(self, jobs: list[Job]) -> list[Any]:
        """Takes at most one job for each stage, so that all stages can be busy at once."""
        if self.stage is not None:
            return self.stage.run(jobs)
        outputs = (self.model(job.tokens, layout=job.layout, rows=job.rows, head=job.head) for job in jobs)
        return [output.tolist() for output in outputs]
