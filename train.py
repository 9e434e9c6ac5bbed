"""Fine-tunes a model: `torchrun train.py config.yaml [--key value ...]`, or with plain `python`."""

import signal
from contextlib import ExitStack
from functools import partial

if __name__ == "__main__" and signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C during the imports gives no traceback

import finetune  # noqa: F401  (first, as it sets how PyTorch's threads wait)

# isort: split
import torch

from finetune.args import TrainArgs
from finetune.build.base_model import revision_to_use, trains_diffusion
from finetune.build.memory import explain_out_of_memory
from finetune.console import console_logging, recorded_log, surviving_lost_output
from finetune.errors import Halted
from finetune.mixed_precision import downcast_mixed_precision, set_gradients_aside, upcast_mixed_precision
from finetune.model.cards import widest_float
from finetune.monitoring.monitor import Monitor, announce_training, name_result, profile_step
from finetune.monitoring.trackers import open_trackers, require_trackers
from finetune.optimizer import Optimizer, learning_rate, open_optimizer, optimizer_class
from finetune.ranks.group import fail_on_all_ranks, from_all_ranks, join_ranks, keeping_random_state
from finetune.ranks.mesh import Parallel
from finetune.run.checkpoint import Checkpointer
from finetune.run.folder import open_run_dir
from finetune.run.record import IS_UNSCORED
from finetune.run.resume import ResumePlan, plan_run
from finetune.run.start import Start, pinned_inputs, start_run
from finetune.run.stopping import StopRequests, exiting_when_stopped, stop_if_bad, stop_run
from finetune.task import Task
from finetune.tasks.inputs import open_inputs
from finetune.tasks.open_task import open_language_task


def train(config: str, **overrides: object) -> None:
    """Fine-tune as a YAML file says. Any key can be overridden, as in `--optim.lr 3e-4`.

    Example:
        finetune train config.yaml --optim.lr 3e-4 --epochs 2
    """
    join_ranks()
    with fail_on_all_ranks():
        args = TrainArgs.load(config, overrides)
    with exiting_when_stopped(), ExitStack() as exit_stack:
        _train(args, exit_stack)


def _train(args: TrainArgs, exit_stack: ExitStack) -> None:
    join_ranks()
    exit_stack.enter_context(console_logging())
    exit_stack.enter_context(keeping_random_state())
    exit_stack.enter_context(explain_out_of_memory(args))

    # `own_stack` releases the run folder's lock and the trackers on return, even if `exit_stack` stays open.
    with surviving_lost_output(is_log=True), ExitStack() as own_stack:
        # Check the settings and the optional packages now, before any weights are downloaded.
        with fail_on_all_ranks():
            args = args.checked_copy()
            require_trackers(args)
            optimizer_class(args.optim)  # fails now if the optimizer's package is missing
        run_dir = open_run_dir(args, own_stack)
        plan = plan_run(args, run_dir)
        args, hub_commit, date = pinned_inputs(args, plan)

        with recorded_log() as summary:  # keeps the data and memory summaries, for `finetune report`
            task = open_task(args, hub_commit, date, plan, own_stack)
        # Entered again, now that the backend is known, so that the out-of-memory advice suits it.
        own_stack.enter_context(explain_out_of_memory(args, task.backend))
        optimizer = open_optimizer(args, task.model, task.dtype)
        start = start_run(args, plan, date, run_dir, task, optimizer)
        send_row = own_stack.enter_context(open_trackers(args, run_dir.path, start.record))

        if not start.is_finished:
            announce_training(optimizer.params, task.dtype, task.device)
            run_dir.write_summary(summary.getvalue())
            task.warm_up()
            checkpointer = Checkpointer(args, run_dir, start.record, task, optimizer)
            # The monitor checks each step before an evaluation or a save, so a diverged step is never saved.
            check_step = partial(stop_if_bad, scales_loss=optimizer.scales_loss)
            monitor = Monitor(run_dir.path, args.log_freq, start.record, task, send_row, on_step=check_step)
            with StopRequests() as requests, checkpointer, monitor.bar:
                try:
                    _loop(args, start, task, optimizer, checkpointer, monitor, requests)
                except Halted:
                    _save_before_halting(checkpointer, monitor)
                    raise
        name_result(run_dir, start.record)


def open_task(args: TrainArgs, hub_commit: str | None, date: str, plan: ResumePlan, stack: ExitStack) -> Task:
    """Reads the data, and builds the model."""
    parallel = Parallel(args.parallel)
    with fail_on_all_ranks():
        hub_commit = revision_to_use(args, hub_commit)
        is_diffusion = trains_diffusion(args.model_id_or_path, args.data, hub_commit)
    if is_diffusion:
        from finetune.diffusion.task import DiffusionTask

        return DiffusionTask(args, hub_commit, parallel)
    with fail_on_all_ranks():
        inputs = open_inputs(args, hub_commit, date, plan)
    load_teacher = None
    if args.reinforcement.teacher:
        from finetune.inference.teacher import Teacher

        load_teacher = Teacher(args, inputs).load
    return open_language_task(args, inputs, parallel, plan.step_from, stack, load_teacher)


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
        start.record.extra[IS_UNSCORED] = True  # which is saved only if the evaluation halts the run
        with monitor.paused(), optimizer.averaged_weights(task.model):
            means = evaluate(task)
            monitor.record_eval(number, means)
        del start.record.extra[IS_UNSCORED]
        return means["loss"]

    is_unscored = start.record.extra.pop(IS_UNSCORED, False)
    if task.has_eval and (is_unscored or not start.is_continued):
        eval_loss = score(steps_done)
        if is_unscored and stopping and stopping.note_eval(steps_done, eval_loss):
            checkpointer.mark_best()

    for number, step in zip(range(steps_done + 1, total_steps + 1), steps, strict=False):
        parallel.seed_dropout(args.seed, number)
        with profile_step(args.profile, monitor.folder, number):
            # Every token (or preference pair) weighs the same, however micro-batches and ranks share them.
            means = torch.zeros(len(task.metrics), device=task.device)
            for batch in step.batches:
                set_gradients_aside(params)  # adds the previous micro-batch's gradients to an fp32 sum
                means += task.backward(batch, optimizer.loss_scale / step.count) / step.count
                optimizer.collect_gradients()

            requests.listen()  # from the first update on, a stop signal lets the run save first
            lr = learning_rate(args.optim, number, total_steps)
            upcast_mixed_precision(params, torch.float32)
            parallel.reduce_gradients(params)
            grad_norm = optimizer.step(lr)
            replicas_in_sync = parallel.align_replicas(optimizer.tensors, number, total_steps)
            downcast_mixed_precision(params, task.dtype)

        means = parallel.sum_over_ranks(means)
        metrics = dict(zip(task.metrics, means, strict=True))
        monitor.record(number, lr, step, **metrics, grad_norm=grad_norm, loss_scale=optimizer.loss_scale)
        if not replicas_in_sync:  # local SGD: evaluate and save only when the replicas have been averaged
            continue

        checkpointer.unsaved = (number, step)
        is_last = number == total_steps or step.is_last
        is_best_or_early_stop = False
        if task.has_eval and (is_last or parallel.is_due(number, args.eval_freq)):
            eval_loss = score(number)
            if stopping:
                is_best_or_early_stop = stopping.note_eval(number, eval_loss)

        # Signals, clocks and failed saves differ between ranks, so share them and decide together.
        reports = from_all_ranks((requests.received, checkpointer.status()))
        signals, statuses = zip(*reports, strict=True)
        if checkpointer.is_due(number, step, statuses) or is_last or is_best_or_early_stop or any(signals):
            with monitor.paused():
                checkpointer.save(number, step)
        if any(signals) and not is_last:
            checkpointer.wait()
            outlook = "`no_ckpt` is set, so nothing is saved" if args.no_ckpt else "The same command resumes"
            stop_run(max(signals), f" after step {number}. {outlook}")
        if is_last or (stopping and stopping.has_stopped):
            break

    monitor.summarise()


def _save_before_halting(checkpointer: Checkpointer, monitor: Monitor) -> None:
    if checkpointer.unsaved:
        with monitor.paused():
            checkpointer.save(*checkpointer.unsaved)
    checkpointer.wait()


@torch.no_grad()
def evaluate(task: Task) -> dict[str, float]:
    """The mean of each metric over all the eval data, masked and summed exactly as in training."""
    sums = torch.zeros(len(task.metrics), dtype=widest_float(task.device), device=task.device)
    count = 0
    task.model.eval()
    measured: dict[str, float] = {}
    for step in task.eval_steps():
        count += step.count
        measured |= step.measured
        for batch in step.batches:
            sums += task.loss(batch)
    task.model.train()
    means = task.parallel.sum_over_ranks(sums) / count
    return measured or dict(zip(task.metrics, means.tolist(), strict=True))


if __name__ == "__main__":
    from finetune.commands.cli import run_command

    run_command(train, "train.py")
