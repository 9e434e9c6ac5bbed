"""The loss on held-out data, masked and summed exactly as in training."""

import torch

from finetune.task import Task
from model.cards import widest_float


@torch.no_grad()
def evaluate(task: Task) -> dict[str, float]:
    """The mean of each metric over all the eval data, on every rank."""
    sums = torch.zeros(len(task.metrics), dtype=widest_float(task.device), device=task.device)
    count = 0
    task.model.eval()
    for step in task.eval_steps():
        count += step.count
        for batch in step.batches:
            sums += task.loss(batch)
    task.model.train()
    means = task.parallel.sum_over_ranks(sums) / count
    return dict(zip(task.metrics, means.tolist(), strict=True))
