"""The loss on held-out data, masked and summed exactly as in training."""

import torch

from finetune.task import Task


@torch.no_grad()
def evaluate(task: Task) -> float:
    """The mean over all trained tokens of the eval data, on every rank."""
    total = torch.zeros((), dtype=torch.float64, device=task.device)
    count = 0
    task.model.eval()
    for step in task.eval_steps():
        count += step.count
        for batch in step.batches:
            total += task.loss(batch)
    task.model.train()
    return task.parallel.sum_over_ranks(total).item() / count
