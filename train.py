"""Fine-tunes a model: `torchrun train.py config.yaml [--key value ...]`, or with plain `python`."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack

import torch

from finetune.args import TrainArgs
from finetune.build.hub import trains_diffusion
from finetune.build.out_of_memory import explain_out_of_memory
from finetune.commands.cli import run_command
from finetune.config import checked_copy, load_config
from finetune.language.inputs import open_inputs
from finetune.language.task import LanguageTask
from finetune.mixed_precision import (
    downcast_mixed_precision,
    prepare_mixed_precision,
    set_gradients_aside,
    upcast_mixed_precision,
)
from finetune.monitoring.console import console_logging, recorded_log
from finetune.monitoring.monitor import Monitor
from finetune.monitoring.profiler import profiled
from finetune.monitoring.trackers import Trackers, import_trackers
from finetune.optim import schedule_free
from finetune.optim.optimizer import Optimizer
from finetune.optim.schedule import learning_rate
from finetune.ranks.distributed import get_device, get_rank, join_ranks, together
from finetune.ranks.mesh import Parallel
from finetune.records import Step
from finetune.run.checkpointer import Checkpointer
from finetune.run.early_stopping import describe_best, has_stopped, note_eval
from finetune.run.evaluate import evaluate
from finetune.run.resume import Run
from finetune.run.signals import Stopped
from finetune.task import Task

logger = logging.getLogger("finetune")


def train(config: str, **overrides: object) -> None:
    """Fine-tune as a YAML file says. Any key can be overridden, as in `--optim.lr 3e-4`."""
    join_ranks()
    with together():
        args = load_config(config, overrides)
    train_or_exit(args)


def train_or_exit(args: TrainArgs) -> None:
    try:
        with ExitStack() as exit_stack:
            _train(args, exit_stack)
    except Stopped as stop:
        sys.exit(128 + stop.signal)


def _train(args: TrainArgs, exit_stack: ExitStack) -> None:
    join_ranks()
    device = get_device()
    exit_stack.enter_context(console_logging(get_rank()))
    exit_stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
    exit_stack.enter_context(explain_out_of_memory(args))

    # The folder's lock, the signal handlers and the last save end with this call, whenever `exit_stack` does.
    with ExitStack() as own_stack:
        with together():
            args = checked_copy(args)
            import_trackers(args)  # a missing extra is heard of before any weights are fetched
            if args.optim.name == "schedule_free":
                schedule_free.import_package()
        run = Run(args, own_stack)
        args = run.args  # with the choices that an earlier start made

        with recorded_log() as summary:  # of the data and the memory, for `finetune report`
            task = open_task(args, run.hub_commit, run.date)
        trained = {name: param for name, param in task.model.named_parameters() if param.requires_grad}
        prepare_mixed_precision(trained.values(), task.dtype, torch.float32)
        optimizer = Optimizer(trained, args)
        position = run.begin(task, optimizer)
        trackers = own_stack.enter_context(Trackers(args, run.record))
        if run.is_finished:
            is_early = run.record.step < run.record.total_steps
            limit = "`early_stopping.patience`" if is_early else "`max_steps` or `epochs`"
            logger.info(f"This run finished at step {run.record.step}. Raise {limit} to go on")
            return

        count, dtype_name = sum(p.numel() for p in trained.values()), run.record.settings["param_dtype"]
        logger.info(f"Training {count:,} parameters in {dtype_name} on {device.type}")
        run.dir.write_summary(summary.getvalue())
        task.warm_up()
        checkpointer = own_stack.enter_context(Checkpointer(run, task, optimizer))
        monitor = Monitor(args, run.record.step, task, optimizer.scales_loss, trackers)
        own_stack.callback(monitor.bar.close)
        _loop(run, task, task.train_steps(position), optimizer, checkpointer, monitor)


def open_task(args: TrainArgs, hub_commit: str | None, date: str) -> Task:
    """Whatever can be refused is refused before any weights are fetched."""
    parallel = Parallel(args.parallel)
    with together():
        is_diffusion = trains_diffusion(args.model_id_or_path, args.data, hub_commit)
    if is_diffusion:
        from finetune.diffusion.task import DiffusionTask

        return DiffusionTask(args, hub_commit, parallel)
    with together():
        inputs = open_inputs(args, hub_commit, date)
    return LanguageTask(args, inputs, parallel)


def _loop(
    run: Run,
    task: Task,
    steps: Iterator[Step],
    optimizer: Optimizer,
    checkpointer: Checkpointer,
    monitor: Monitor,
) -> None:
    args, parallel, params = run.args, task.parallel, optimizer.params
    steps_done, total_steps = run.record.step, task.plan.total_steps

    def score(number: int) -> float:
        with monitor.paused(), schedule_free.averaged_weights(optimizer.inner, task.model):
            monitor.record_eval(number, eval_loss := evaluate(task), task.has_perplexity)
        return eval_loss

    if task.has_eval and not run.continued:
        score(steps_done)

    for number, step in zip(range(steps_done + 1, total_steps + 1), steps, strict=False):
        parallel.seed_dropout(args.seed, number)
        with profiled(args, number):
            # Each token weighs the same, however the step is cut into micro-batches and ranks.
            loss = torch.zeros((), device=task.device)
            for batch in step.batches:
                set_gradients_aside(params)  # the last micro-batch's, into a sum in fp32
                loss += task.backward(batch, optimizer.loss_scale / step.count) / step.count

            lr = learning_rate(args.optim, number, total_steps)
            upcast_mixed_precision(params, torch.float32)
            parallel.reduce_gradients(params)
            grad_norm = optimizer.step(lr)
            is_one_model = parallel.align_replicas(optimizer.tensors, number, total_steps)
            downcast_mixed_precision(params, task.dtype)

        loss = parallel.sum_over_ranks(loss)
        monitor.record(number, lr, step, loss=loss, grad_norm=grad_norm, loss_scale=optimizer.loss_scale)
        if not is_one_model:
            continue
        scores = task.has_eval and (number == total_steps or parallel.is_due(number, args.eval_freq))
        is_best_or_last = scores and note_eval(run.record, args, number, score(number))
        if checkpointer.is_due(number, step) or is_best_or_last:
            with monitor.paused():
                checkpointer.save(number, step)  # after a signal, this also ends the run
        if has_stopped(run.record, args):
            break

    with monitor.paused():
        monitor.summarise()
    describe_best(run.record, monitor.eval_losses)


if __name__ == "__main__":
    run_command(train, "train.py")
