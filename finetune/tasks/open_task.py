"""Chooses a language run's task and its device. A Mac's GPU is used only if it agrees with the CPU."""

import gc
import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from finetune.args import OptimArgs, TrainArgs
from finetune.build.path_check import Mismatch
from finetune.engine.training import TrainingEngine
from finetune.errors import UserError, in_brief
from finetune.mixed_precision import downcast_mixed_precision, prepare_mixed_precision, upcast_mixed_precision
from finetune.optimizer import Optimizer
from finetune.ranks import hardware
from finetune.ranks.group import get_world_size, on_device
from finetune.ranks.mesh import Parallel
from finetune.tasks.inputs import Inputs
from finetune.tasks.preference import PreferenceTask
from finetune.tasks.reference import TaskWithReference
from finetune.tasks.reinforcement import LoadTeacher, ReinforcementTask
from finetune.tasks.supervised import LanguageTask

logger = logging.getLogger(__name__)


def open_language_task(
    args: TrainArgs,
    inputs: Inputs,
    parallel: Parallel,
    checkpoint: Path | None,
    exit_stack: ExitStack,
    load_teacher: LoadTeacher | None = None,
) -> LanguageTask:
    """Opens the task that the settings ask for. `checkpoint` is the one that the run resumes from, if any."""
    open_task: Callable[[], LanguageTask] = partial(LanguageTask, args, inputs, parallel)
    if args.preference.needs_reference:
        open_task = partial(TaskWithReference, args, inputs, parallel, checkpoint)
    elif args.preference.loss:
        open_task = partial(PreferenceTask, args, inputs, parallel)
    elif args.reinforcement.is_on:
        open_task = partial(ReinforcementTask, args, inputs, parallel, load_teacher)
    if hardware.has_apple_gpu():
        unsupported = hardware.unsupported_on_apple_gpu(args, inputs.model_source.args, get_world_size())
        if not unsupported:
            return _open_on_apple_gpu(open_task, exit_stack)
        logger.info(f"Using the CPU, as Apple's GPU is not supported with {unsupported}")
    return open_task()


def _open_on_apple_gpu(open_task: Callable[[], LanguageTask], exit_stack: ExitStack) -> LanguageTask:
    """Opens the task on Apple's GPU until `exit_stack` closes, or on the CPU if the GPU fails its check."""
    try:
        with ExitStack() as attempt:
            attempt.enter_context(on_device(hardware.APPLE_GPU))
            task = _checked(open_task())
            exit_stack.enter_context(attempt.pop_all())
            return task
    except UserError:
        raise
    except Exception as error:  # an operation that Metal lacks can raise several types of error
        problem = str(error) if isinstance(error, Mismatch) else in_brief(error)
    logger.warning(f"Apple's GPU failed: {problem}. Going on with the CPU")
    gc.collect()  # free the failed model: Apple's GPU shares its memory with the CPU
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()
    return open_task()


def _checked(task: LanguageTask) -> LanguageTask:
    assert isinstance(task.engine, TrainingEngine)
    agreement = task.engine.check_against_cpu(task.first_batches(), task.has_eval, task.by_log_probs)
    got = _after_updates(task.args.optim.name, task.device, task.dtype)
    wanted = _after_updates(task.args.optim.name, torch.device("cpu"), task.dtype)
    for name, tensor in wanted.items():
        if not torch.allclose(got[name].cpu(), tensor, rtol=1e-3, atol=1e-4 * tensor.abs().max().item()):
            raise Mismatch(f"after a clipped and a skipped update, its {name} differs from that of the CPU")
    logger.info(f"Apple's GPU {agreement}")
    return task


def _after_updates(optimizer_name: str, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    """An optimizer's state after a small gradient, one that is clipped, and one that must be skipped."""
    start, *gradients = torch.randn(4, 32, 32, generator=torch.Generator().manual_seed(0))
    weight = nn.Parameter(start.to(device, dtype))
    prepare_mixed_precision([weight], dtype, torch.float32)
    optim = OptimArgs(name=optimizer_name)  # type: ignore[arg-type]
    optimizer = Optimizer({"weight": weight}, optim, max_norm=1, is_lora=True, reduce_dtype="float32")
    for gradient, factor in zip(gradients, (0.01, 0.5, torch.nan), strict=True):
        weight.grad = ((factor * gradient).to(device) * optimizer.loss_scale).to(dtype)
        upcast_mixed_precision([weight], torch.float32)
        optimizer.step(lr=0.1)
        downcast_mixed_precision([weight], dtype)
    return optimizer.tensors()
