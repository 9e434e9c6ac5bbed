"""TEMPORARY: the old name of `TrainingEngine`, until tasks/ has moved."""

from typing import Any
from unittest.mock import patch

from finetune.engine import training
from finetune.ranks.memory import tune_allocator
from finetune.wrapped_model import load_model


class Engine(training.TrainingEngine):
    def __init__(self, *given: Any) -> None:
        tune_allocator(training.get_device())
        with patch.object(training, "load_model", load_model):  # noqa: SIM117
            with patch.object(training, "resolve_compile", lambda *_: given[-1]):
                super().__init__(*given[:-1])

    def warm_up(self, batches: Any, longest_sample: int, has_eval: bool, by_log_probs: Any = False) -> None:
        super().warm_up(batches, longest_sample, has_eval, bool(self.settings.preference.loss))

    def trial(self, batches: Any, has_eval: bool, _: Any) -> Any:
        return self._trial(batches, has_eval, bool(self.settings.preference.loss))
