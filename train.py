"""Fine-tunes a model: `torchrun train.py config.yaml [--key value ...]`, or with plain `python`."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from datetime import date

import numpy as np
import torch

from finetune.args import TrainArgs
from finetune.checkpointing.checkpointer import Checkpointer
from finetune.cli import run_command
from finetune.config import checked_copy, load_config
from finetune.data.order import ORDER_VERSION
from finetune.distributed import from_all_ranks, get_device, get_rank, join_ranks, together
from finetune.eval import evaluate
from finetune.language import LanguageTask
from finetune.memory import explain_out_of_memory
from finetune.mixed_precision import downcast_mixed_precision, prepare_mixed_precision, upcast_mixed_precision
from finetune.monitoring.console import console_logging
from finetune.monitoring.monitor import Monitor
from finetune.optimizer import Optimizer
from finetune.parallel import Parallel
from finetune.run_dir import record_run, require_free_run_dir
from finetune.schedule import learning_rate
from finetune.setup import open_inputs

logger = logging.getLogger("finetune")


def train(config: str, **overrides: object) -> None:
    """Fine-tune as a YAML file says. Any key can be overridden, as in `--optim.lr 3e-4`."""
    join_ranks()
    with together():
        args = load_config(config, overrides)
    with ExitStack() as exit_stack:
        _train(args, exit_stack)


def _train(args: TrainArgs, exit_stack: ExitStack) -> None:
    join_ranks()
    device = get_device()
    exit_stack.enter_context(console_logging(get_rank()))
    exit_stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
    exit_stack.enter_context(explain_out_of_memory(args))

    # Whatever can be refused is refused here, before any weights are fetched.
    today = from_all_ranks(date.today().isoformat())[0]
    with together():
        args = checked_copy(args)
        require_free_run_dir(args)
        inputs = open_inputs(args, date=today)

    parallel = Parallel()
    task = LanguageTask(args, inputs, parallel)
    trained = {name: param for name, param in task.model.named_parameters() if param.requires_grad}
    params = list(trained.values())
    prepare_mixed_precision(params, task.dtype, torch.float32)
    optimizer = Optimizer(params, args.optim, args.max_norm)

    total_steps = task.plan.total_steps
    dtype_name = str(task.dtype).removeprefix("torch.")
    with together():
        if get_rank() == 0:
            resolved = replace(args, packs_per_step=task.plan.packs_per_step, param_dtype=dtype_name)  # type: ignore[arg-type]
            record_run(
                resolved, {"hub_commit": inputs.model_source.commit, "date": today, "order": ORDER_VERSION}
            )
    logger.info(f"Training {sum(p.numel() for p in params):,} parameters in {dtype_name} on {device.type}")
    checkpointer = Checkpointer(args, task, trained)
    monitor = Monitor(args, total_steps, optimizer.scales_loss)
    exit_stack.callback(monitor.bar.close)

    if task.has_eval:
        with monitor.paused():
            monitor.record_eval(0, evaluate(task))

    for number, step in zip(range(1, total_steps + 1), task.train_steps(), strict=False):
        # Dropout depends on nothing that came before, so there is no random state to save.
        torch.manual_seed(
            np.random.SeedSequence([args.seed, number, parallel.data_rank]).generate_state(1)[0]
        )

        # Each token weighs the same, however the step is cut into micro-batches and ranks.
        loss = torch.zeros((), device=device)
        for batch in step.batches:
            batch_loss = task.loss(batch) / step.count
            (batch_loss * optimizer.loss_scale).backward()
            loss += batch_loss.detach()

        lr = learning_rate(args.optim, number, total_steps)
        upcast_mixed_precision(params, torch.float32)
        parallel.reduce_gradients(params)
        grad_norm = optimizer.step(lr)
        downcast_mixed_precision(params, task.dtype)

        loss = parallel.sum_over_data(loss)
        monitor.record(number, lr, step, loss=loss, grad_norm=grad_norm, loss_scale=optimizer.loss_scale)
        if task.has_eval and (number == total_steps or (args.eval_freq and number % args.eval_freq == 0)):
            with monitor.paused():
                monitor.record_eval(number, evaluate(task))
        if checkpointer.is_due(number):
            with monitor.paused():
                checkpointer.save(number)

    with monitor.paused():
        monitor.summarise()


if __name__ == "__main__":
    run_command(train, "train.py")
