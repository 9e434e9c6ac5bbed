"""TEMPORARY: old names, until tasks/ and evaluate/ have moved."""

from types import SimpleNamespace
from typing import Any

from finetune.engine import own
from finetune.engine.training import TrainingEngine
from finetune.model.attention import to_device

Passes = own.OwnEngine


class DeviceBatch(own.DeviceBatch):
    @classmethod
    def of(cls, batch: Any, layout: Any, device: Any) -> Any:
        x, *rest = (to_device(array, device) for array in (batch.x, batch.rows, batch.targets, batch.counts))
        return cls(x, layout, *rest)


def trial_batches(batches: Any, full_tokens: int, vocab_size: int, device: Any) -> Any:
    engine: Any = SimpleNamespace(full_tokens=full_tokens, device=device)
    engine.args = SimpleNamespace(vocab_size=vocab_size)
    return TrainingEngine._trial_batches(engine, batches, False)
