"""CUDA graphs: a pass is recorded once and replayed, so that the GPU does not wait for the host."""

import gc
import logging
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from finetune.build.memory import Keep, MemoryModel, MemoryPlan
from finetune.build.path_check import Mismatch, Result, distances, require_within, result_of
from finetune.engine.kv_cache import KeyValueCache, Step
from finetune.engine.own import ROW_MULTIPLE, DeviceBatch, OwnEngine, dummy_batch, round_up
from finetune.errors import in_brief
from finetune.model.kernels.attention import LONG_DOCUMENT, FlexKernel
from finetune.model.moe import has_grouped_kernel
from finetune.ranks.group import keeping_random_state
from finetune.ranks.hardware import peak_flops
from finetune.records import Batch

logger = logging.getLogger(__name__)

# Launching a block's kernels takes about half this time, so a slower block never leaves the GPU idle.
BUSY_BLOCK_SECONDS = 0.01
UNKNOWN_CARD_FLOPS = 1e14
ROW_COUNTS = 8  # the number of predictions is padded to one of about this many sizes, to need few graphs
STEPS_BEFORE_RECORDING = 4  # decoding steps of one shape. Recording costs about as much as they do
TOLERANCE = 0.02  # a replay's allowed relative error: the kernels are the same, but some sum in any order

# --- Whether a run uses CUDA graphs, and the log line that says why not.


def replays(memory: MemoryModel, available: float, device: torch.device, is_absent: bool = False) -> bool:
    """Whether to use CUDA graphs. `is_absent` plans for a GPU that is not here, assuming it supports them."""
    setting = memory.args.cuda_graphs
    if setting is False:
        return False
    # Only `true` takes a leaner, slower memory plan to make room for the graphs' buffers.
    plan, _ = replace(memory, replayed=setting is True).choose(available)
    reason = _why_impossible(memory, plan, device, is_absent)
    if setting == "auto":
        reason = reason or _why_unproven(memory) or _why_useless(memory, plan, available, device)
    if reason and setting is True:
        logger.warning(f"`cuda_graphs` is true, but {reason}. Going on without them")
    elif reason and device.type == "cuda":
        logger.info(f"CUDA graphs are off, as {reason}")
    return not reason


def _why_impossible(memory: MemoryModel, plan: MemoryPlan, device: torch.device, is_absent: bool) -> str:
    model, lora = memory.model, memory.args.lora
    reasons = {
        "this run is not on a GPU": device.type != "cuda",
        "a preference loss has other shapes for every batch": memory.args.preference.loss,
        "the blocks are not compiled, and plain attention differs for every batch": not memory.compiled,
        "linear attention launches other kernels for every batch": model.linear_layers,
        "the ranks exchange tensors during a pass": memory.degrees.weight_shards * memory.degrees.tp > 1,
        "blocks keep their inputs on the host": Keep.INPUT_ON_HOST in plan.keeps,
        "the tiles redraw their dropout masks from a random state on the host": lora.dropout and plan.tile,
    }
    if model.moe and not is_absent:
        widths = (model.dim, model.moe.hidden_dim, lora.rank if lora.enable else 0)
        routing = "the host reads the experts' routing, unless on Hopper in bf16 with a rank divisible by 8"
        reasons[routing] = not has_grouped_kernel(device, memory.dtype, *widths)
    return next((reason for reason, applies in reasons.items() if applies), "")


def _why_unproven(memory: MemoryModel) -> str:
    """`auto` keeps to the kind of run for which replaying has been measured on a card."""
    lora = memory.args.lora
    unproven = {
        "full tuning": not lora.enable,
        "several cards": memory.degrees.data_ranks * memory.degrees.cp > 1,
        "experts": memory.model.moe is not None,
        f"{memory.model.family} blocks": memory.model.own_blocks,
        "dropout": lora.dropout > 0,
        "images": memory.args.data.image_size > 0,
    }
    name = next((name for name, applies in unproven.items() if applies), "")
    return name and f"they are unmeasured with {name}. `cuda_graphs: true` tries them"


def _why_useless(memory: MemoryModel, plan: MemoryPlan, available: float, device: torch.device) -> str:
    model = memory.model
    attention = 2 * (model.n_heads + model.n_kv_heads) * model.head_dim
    block_weights = model.dim * (attention + 3 * model.shape_of(model.n_layers - 1).hidden_dim)
    block_seconds = 4 * block_weights * memory.tokens / (peak_flops(device) or UNKNOWN_CARD_FLOPS)
    if block_seconds > BUSY_BLOCK_SECONDS:
        return "a micro-batch of this size keeps the card busy without them"
    if not replace(memory, replayed=True).fits(plan, available):
        return "their buffers would not fit in memory"
    return ""


# --- Records a micro-batch's pass as a CUDA graph, so that the host launches one thing and not thousands.
#
# A replay reads and writes tensors at fixed addresses. Its inputs are the tokens, the attention layout and
# the rows to train. Its outputs are the loss and the gradient.


class Size(NamedTuple):
    tokens: int
    rows: int
    is_long_document: bool  # a single long document uses a different attention kernel
    trains: bool


@dataclass
class Recording:
    inputs: DeviceBatch
    launch: Callable[[], None]

    def replay(self, batch: DeviceBatch) -> None:
        torch._foreach_copy_(_tensors_of(self.inputs), _tensors_of(batch))
        self.launch()


def _tensors_of(batch: DeviceBatch) -> list[Tensor]:
    """The tensors that differ between two batches of one `Size`, which a replay must copy in."""
    tensors = [batch.x, batch.layout.positions, batch.loss_positions, batch.targets, batch.loss_weights]
    tensors += batch.layout.images or ()
    for attend in dict.fromkeys(batch.layout.attend):
        if isinstance(attend, FlexKernel):
            tensors += attend.tensors()
    return tensors


class Recorder:
    """Captures graphs in one memory pool. No tensor in it may outlive its pass: a replay overwrites it."""

    def __init__(self) -> None:
        gc.collect()  # an earlier run's graphs must not be freed in the middle of a recording
        torch.cuda.empty_cache()
        self.pool: Any = torch.cuda.MemPool()
        self.stream = torch.cuda.Stream()

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        # The pool serves one thread and one stream, so the backward pass stays on this thread.
        self.stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self.stream), torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            torch.cuda.current_stream().wait_stream(self.stream)

    def run(self, work: Callable[[], None]) -> None:
        """Runs `work` unrecorded, but in the graphs' pool, so that its memory is not needed twice."""
        with self._on_own_stream(), torch.cuda.use_mem_pool(self.pool):
            work()

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        capture = torch.cuda.graph(graph, self.pool.id, self.stream, capture_error_mode="thread_local")
        with self._on_own_stream(), capture, _refusing_to_wait():
            work()
        return graph.replay


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Makes synchronising with the GPU raise. During a capture it would leave CUDA in a bad state."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


class Replayer:
    def __init__(self, engine: OwnEngine) -> None:
        self.engine = engine
        trained = {name: param for name, param in engine.model.named_parameters() if param.requires_grad}
        self.names, self.params = list(trained), list(trained.values())
        sizes = [param.numel() for param in self.params]
        self.gradient = torch.zeros(sum(sizes), dtype=engine.dtype, device=engine.device)
        parts = zip(self.gradient.split(sizes), self.params, strict=True)
        self.grads = [part.view_as(param) for part, param in parts]
        self.loss = torch.zeros((), device=engine.device)
        self.factor = torch.ones((), device=engine.device)
        self.row_multiple = round_up(engine.full_tokens / ROW_COUNTS, ROW_MULTIPLE)
        self.recordings: dict[Size, Recording] = {}
        self.retired: list[Recording] = []
        self.attempts = 0
        self.problem = ""  # why a recording failed, if one did. The results so far are still right
        self.recorder = Recorder()

        # The largest pass goes first, so that the pool's blocks are large enough for all that follow.
        tokens = engine.padded_length(engine.full_tokens)
        largest = engine.to_device(engine.padded(dummy_batch(tokens, tokens), self.row_multiple))
        self.recorder.run(partial(self._pass, largest, trains=True))

    def retire_recordings(self) -> None:
        """Stops using the graphs, but keeps them: PyTorch may refuse a pool whose last graph was freed."""
        self.retired += self.recordings.values()
        self.recordings = {}

    def score(self, batch: Batch) -> Tensor:
        """The batch's summed loss, with no gradient."""
        return self._run(batch, trains=False)

    def backward(self, batch: Batch, factor: Tensor) -> Tensor:
        """The batch's summed loss. As autograd would, it adds the gradient times `factor` to each `grad`."""
        earlier = None if self.params[0].grad is None else self.gradient.clone()
        self.factor.copy_(factor)
        loss = self._run(batch, trains=True)
        if earlier is not None:
            self.gradient += earlier
        for param, grad in zip(self.params, self.grads, strict=True):
            param.grad = grad
        return loss

    def _run(self, batch: Batch, trains: bool) -> Tensor:
        batch = self.engine.padded(batch, self.row_multiple)
        tokens = len(batch.x)
        is_long_document = tokens >= LONG_DOCUMENT and batch.positions[-1] == tokens - 1
        size = Size(tokens, len(batch.loss_positions), bool(is_long_document), trains)
        on_device = self.engine.to_device(batch)
        if size in self.recordings:
            self.recordings[size].replay(on_device)
        else:
            self._first_of_its_size(on_device, size)
        return self.loss.clone()

    def _pass(self, batch: DeviceBatch, trains: bool) -> None:
        loss = self.engine.loss_on_device(batch)
        self.loss.copy_(loss.detach())
        if trains:
            grads = torch.autograd.grad(loss * self.factor, self.params)
            torch.cat([grad.flatten() for grad in grads], out=self.gradient)

    def _first_of_its_size(self, batch: DeviceBatch, size: Size) -> None:
        """Runs the batch unrecorded for its result, then records a graph, and keeps it if it agrees."""
        self.attempts += 1
        with keeping_random_state():  # so that the replay below draws the same dropout masks
            self.recorder.run(partial(self._pass, batch, size.trains))
        outputs = [self.loss, self.gradient] if size.trains else [self.loss]
        wanted = [output.clone() for output in outputs]
        if not all(output.isfinite().all() for output in wanted):
            return  # non-finite results (an fp16 overflow) cannot be compared, so a later batch is recorded
        ordinary = self._result(size.trains)

        # Recorded on another batch, to catch a recording that keeps using its own batch's data.
        other = self.engine.to_device(dummy_batch(size.tokens, size.rows, size.is_long_document))
        try:
            recording = Recording(other, self.recorder.record(partial(self._pass, other, size.trains)))
            for output in outputs:
                output.fill_(torch.nan)  # so that a replay that writes nothing fails the check
            recording.replay(batch)
            found = distances(self._result(size.trains), ordinary)
            require_within(found, dict.fromkeys(found, TOLERANCE), "a pass that is not replayed")
            self.recordings[size] = recording
        except Mismatch as error:
            self.problem = str(error)
        except RuntimeError as error:
            self.problem = f"it could not be recorded ({in_brief(error)})"
        torch._foreach_copy_(outputs, wanted)

    def _result(self, trains: bool) -> Result:
        return result_of({"loss": self.loss}, zip(self.names, self.grads, strict=True) if trains else ())


# --- Records a decoding step. Its sizes are padded to powers of two, so a graph serves many steps.


class DecodingReplayer:
    def __init__(self, engine: OwnEngine, cache: KeyValueCache) -> None:
        self.engine = engine
        self.cache = cache
        self.recorder: Recorder | None = None
        self.steps_seen: Counter[tuple] = Counter()
        # Each shape's inputs and launch. All are kept: PyTorch may refuse a pool whose last graph was freed.
        self.recordings: dict[tuple, tuple[list[Tensor], Callable[[], None]]] = {}
        self.outputs: dict[int, Tensor] = {}  # the logits, by their number of rows

    def logits(self, tokens: list[int]) -> Tensor:
        """Appends a token to each of the cache's sequences, and gives their logits until the next call."""
        step = self.cache.extend(tokens, padded=lambda size: 1 << (size - 1).bit_length())
        tensors = tree_leaves(step)
        shape = (self.cache.moves, *step.readers, *(tensor.shape for tensor in tensors))
        if shape in self.recordings:
            inputs, launch = self.recordings[shape]
            torch._foreach_copy_(inputs, tensors)
            launch()
            return self.outputs[len(step.tokens)][: len(tokens)]
        logits = self._pass(step)
        self.steps_seen[shape] += 1
        if self.steps_seen[shape] == STEPS_BEFORE_RECORDING and self.engine.may_replay:
            self._record(shape, step, logits)
        return logits[: len(tokens)]

    def _pass(self, step: Step) -> Tensor:
        x, layout, rows = self.cache.inputs(step)
        return self.engine.model(x, layout=layout, rows=rows)

    def _record(self, shape: tuple, step: Step, wanted: Tensor) -> None:
        """Keeps a graph if it gives the `wanted` logits. Running a step twice writes the same keys twice."""
        self.recorder = self.recorder or Recorder()
        output = self.outputs.setdefault(len(wanted), torch.empty_like(wanted))
        # Blank inputs catch a recording that keeps using them. The slots stay, so it can spoil no other keys.
        blank = tree_map(torch.zeros_like, step)._replace(slots=step.slots.clone())

        def work(step: Step) -> None:
            output.copy_(self._pass(step))

        try:
            if not self.recordings:
                self.recorder.run(partial(work, step))  # libraries set up their workspaces for a new stream
            launch = self.recorder.record(partial(work, blank))
            output.fill_(torch.nan)  # so that a replay that writes nothing fails the check
            torch._foreach_copy_(tree_leaves(blank), tree_leaves(step))
            launch()
            distance = ((output - wanted).float().norm() / wanted.float().norm()).item()
            if not distance <= TOLERANCE:
                raise Mismatch(f"its logits are {distance:.1%} from those of a pass that is not replayed")
            self.recordings[shape] = (tree_leaves(blank), launch)
        except (Mismatch, RuntimeError) as error:
            logger.warning(f"A CUDA graph of decoding failed ({in_brief(error)}). Going on without them")
            self.engine.may_replay = False
            self._pass(step)  # puts back the keys and values that the replay may have overwritten
