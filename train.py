"""Fine-tunes a model: `torchrun train.py config.yaml [--key value ...]`, or with plain `python`."""

import signal
from contextlib import ExitStack
from functools import partial

if __name__ == "__main__" and signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C during the imports gives no traceback

import finetune  # noqa: F401  (first, as it sets how PyTorch's threads wait)

# isort: split
import torch

from finetune import parts
from finetune.args import TrainArgs
from finetune.build.memory import explain_out_of_memory
from finetune.config import checked_copy, load_config
from finetune.console import console_logging, recorded_log, surviving_lost_output
from finetune.mixed_precision import downcast_mixed_precision, set_gradients_aside, upcast_mixed_precision
from finetune.monitoring.monitor import Monitor, announce_training, name_result
from finetune.optim.optimizer import Optimizer, learning_rate
from finetune.ranks.group import fail_on_all_ranks, from_all_ranks, get_rank, join_ranks, keeping_random_state
from finetune.run.checkpoint import Checkpointer
from finetune.run.start import Start, begin, pinned_inputs
from finetune.run.stopping import StopRequests, evaluate, exiting_when_stopped, stop_if_bad, stop_run
from finetune.task import Task


def train(config: str, **overrides: object) -> None:
    """Fine-tune as a YAML file says. Any key can be overridden, as in `--optim.lr 3e-4`.

    Example:
        finetune train config.yaml --optim.lr 3e-4 --epochs 2
    """
    join_ranks()
    with fail_on_all_ranks():
        args = load_config(config, overrides)
    with exiting_when_stopped(), ExitStack() as exit_stack:
        _train(args, exit_stack)


def _train(args: TrainArgs, exit_stack: ExitStack) -> None:
    join_ranks()
    exit_stack.enter_context(console_logging(get_rank()))
    exit_stack.enter_context(keeping_random_state())
    exit_stack.enter_context(explain_out_of_memory(args))

    # The folder's lock and the trackers end with this call, whenever `exit_stack` does.
    with surviving_lost_output(is_log=True), ExitStack() as own_stack:
        with fail_on_all_ranks():
            args = checked_copy(args)
            tracker_names = parts.import_extras(args)
        run_dir, mirror, earlier = parts.open_run(args, own_stack)
        args, hub_commit, date = pinned_inputs(args, earlier)

        with recorded_log() as summary:  # of the data and the memory, for `finetune report`
            task = parts.open_task(args, hub_commit, date, earlier, own_stack)
        own_stack.enter_context(explain_out_of_memory(args, task.backend))  # now for this backend
        optimizer = parts.open_optimizer(args, task.model, task.dtype)
        start = begin(args, date, task, optimizer, run_dir, earlier, mirror)
        trackers = parts.open_trackers(tracker_names, args, run_dir.path, start.record, own_stack)
        if start.is_finished:
            return name_result(run_dir, start.record)

        announce_training(optimizer.params, task.dtype, task.device)
        run_dir.write_summary(summary.getvalue())
        task.warm_up()
        checkpointer = Checkpointer(parts.save_rules(args), run_dir, mirror, start.record, task, optimizer)
        # The host reads each step before it scores or saves, so a bad step ends the run first.
        check_step = partial(stop_if_bad, scales_loss=optimizer.scales_loss)
        monitor = Monitor(run_dir.path, args.log_freq, start.record, task, trackers, on_step=check_step)
        with StopRequests() as requests, checkpointer, monitor.bar:
            _loop(args, start, task, optimizer, checkpointer, monitor, requests)
        name_result(run_dir, start.record)


def _loop(
    args: TrainArgs,
    start: Start,
    task: Task,
    optimizer: Optimizer,
    checkpointer: Checkpointer,
    monitor: Monitor,
    requests: StopRequests,
) -> None:
    parallel, params, stopping = task.parallel, optimizer.params, start.stopping
    steps_done, total_steps = start.record.step, task.plan.total_steps
    steps = task.train_steps(start.position)

    def score(number: int) -> float:
        with monitor.paused(), optimizer.averaged_weights(task.model):
            means = evaluate(task)
            monitor.record_eval(number, means)
        return means["loss"]

    if task.has_eval and not start.is_continued:
        score(steps_done)

    for number, step in zip(range(steps_done + 1, total_steps + 1), steps, strict=False):
        parallel.seed_dropout(args.seed, number)
        with parts.profiler(args.profile, monitor.folder, number):
            # Each token, or pair, weighs the same, however the step is cut into micro-batches and ranks.
            means = torch.zeros(len(task.metrics), device=task.device)
            for batch in step.batches:
                set_gradients_aside(params)  # the last micro-batch's, into a sum in fp32
                means += task.backward(batch, optimizer.loss_scale / step.count) / step.count
                optimizer.collect_gradients()

            requests.listen()
            lr = learning_rate(args.optim, number, total_steps)
            upcast_mixed_precision(params, torch.float32)
            parallel.reduce_gradients(params)
            grad_norm = optimizer.step(lr)
            is_one_model = parallel.align_replicas(optimizer.tensors, number, total_steps)
            downcast_mixed_precision(params, task.dtype)

        metrics = dict(zip(task.metrics, parallel.sum_over_ranks(means), strict=True))
        monitor.record(number, lr, step, **metrics, grad_norm=grad_norm, loss_scale=optimizer.loss_scale)
        if not is_one_model:
            continue

        is_best_or_last = False
        if task.has_eval and (number == total_steps or parallel.is_due(number, args.eval_freq)):
            eval_loss = score(number)
            if stopping:
                is_best_or_last = stopping.note_eval(number, eval_loss)

        # Signals, clocks and failed saves differ between ranks. One message a step settles them all.
        signals, statuses = zip(*from_all_ranks((requests.received, checkpointer.status())), strict=True)
        if checkpointer.is_due(number, step, statuses) or is_best_or_last or any(signals):
            with monitor.paused():
                checkpointer.save(number, step)
        if any(signals) and number < total_steps:
            checkpointer.wait()
            stop_run(max(signals), number, args.no_ckpt)
        if stopping and stopping.has_stopped:
            break

    monitor.summarise()


if __name__ == "__main__":
    from finetune.commands.cli import run_command

    run_command(train, "train.py")
