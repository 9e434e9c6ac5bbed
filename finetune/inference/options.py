"""Which of a run's settings may be given as options to a command that uses a saved model."""

from collections.abc import Iterable, Mapping

from finetune.data_args import TEXT_SETTINGS
from finetune.errors import UserError, did_you_mean

MODEL_SETTINGS = (
    *("param_dtype", "chat_template", "chat_template_kwargs", "backend", "model_revision"),
    *TEXT_SETTINGS,
)
READING_SETTINGS = ("data.columns", "data.encoding", "data.sheet")


def require_known(settings: Mapping[str, str], allowed: Iterable[str], options: Iterable[str]) -> None:
    for key in settings:
        if not any(key == name or key.startswith(f"{name}.") for name in allowed):
            hint = did_you_mean(key, [*allowed, *options])
            raise UserError(f"--{key} is not an option of this command.{hint} See --help")
