"""`finetune.load`, and the model that it and `fit` return. docs/python.md is the manual."""

import logging
import os
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from finetune.api.calls import PathName, as_a_library, checked, kept_in, path_or_rows
from finetune.commands.eval import DATA_SETTINGS
from finetune.commands.export import export
from finetune.data.forms.shapes import is_message
from finetune.data.forms.tools import normalise_tools
from finetune.data.in_memory import Rows, plain
from finetune.data.types import RowError, as_user_error
from finetune.data_args import DataArgs
from finetune.errors import UserError
from finetune.field_names import meaning_of
from finetune.inference.evaluation import evaluate
from finetune.inference.exam import Kind
from finetune.inference.options import MODEL_SETTINGS, require_known
from finetune.inference.own_rows import PLACES
from finetune.inference.prompts import Prompt, PromptEncoder, read_tools
from finetune.inference.runner import Runner
from finetune.inference.sampling import Sampling
from finetune.inference.session import Session
from finetune.inference.tool_calls import without_empty_thoughts
from finetune.ranks.distributed import alone, get_rank, together
from finetune.run.folder import read_metrics
from finetune.tuning.request import as_overrides

logger = logging.getLogger(__name__)


def load(path: PathName, *, base: PathName = "", base_dtype: str = "", **settings: Any) -> "Tuned":
    """Opens a run folder, a checkpoint, a model folder or a Hub id, with the settings of `finetune eval`."""
    with as_a_library():
        overrides = as_overrides(settings)
        require_known(overrides, MODEL_SETTINGS + DATA_SETTINGS + PLACES, ["base", "base_dtype"])
        return Tuned(os.fspath(path), os.fspath(base), base_dtype, overrides)


class Tuned:
    """A saved model. Its weights are loaded when they are first needed, and then stay."""

    def __init__(self, path: str, base: str, base_dtype: str, settings: dict[str, Any]) -> None:
        self._session = Session(path, base, False, 1, base_dtype, settings)
        self._base = base
        self._settings = settings
        self._has_reminded = False
        origin = self._session.saved.origin
        self.run_dir = origin.run_dir
        folder = Path(path).expanduser().resolve()
        self.path = str(folder) if folder.is_dir() else path
        if folder == self.run_dir:
            self.path = str(origin.checkpoint)  # it stays this model, even if the run goes on

    def __repr__(self) -> str:
        return f"finetune.load({self.path!r})"

    @cached_property
    def _runner(self) -> Runner:
        return self._session.load("tuned")

    @property
    def metrics(self) -> dict[str, list[dict[str, Any]]]:
        """Under `train` and under `eval`, a dict for each step that the run logged."""
        return {kind: read_metrics(self.run_dir, kind) if self.run_dir else [] for kind in ("train", "eval")}

    def generate(
        self,
        prompts: Any,
        *,
        system: str | None = None,
        tools: Any = None,
        raw: bool = False,
        **sampling: Any,
    ) -> list[str]:
        """An answer for each prompt: a text, a row, or a conversation. A DataFrame or a Dataset holds rows.

        `sampling` takes `max_tokens`, `temperature`, `top_p`, `seed` and `batch_size`.
        """
        session = self._session
        with as_a_library(is_loaded=True):
            options = Sampling(**checked(sampling, Sampling))
            with together():
                data = session.saved.settings.data
                data = replace(data, system="") if system == "" else data
                encoder = PromptEncoder(session.tokenizer, system or "", _tools(tools), raw, data)
                asked = self._encode(prompts, encoder)
            if not asked:
                return []
            answers = session.answer(self._runner, [prompt.tokens for prompt in asked], options)
            cut_off = sum(answer.finish != "stop" for answer in answers)
            if cut_off:
                logger.warning(
                    f"{cut_off} of {len(answers)} answers ended at max_tokens={options.max_tokens}"
                )
        return [without_empty_thoughts(session.tokenizer.decode(answer.tokens)) for answer in answers]

    def _encode(self, prompts: Any, encoder: PromptEncoder) -> list[Prompt]:
        if isinstance(prompts, os.PathLike):
            return encoder.of_source(os.fspath(prompts), encoder.data)
        if _is_row_of_a_frame(prompts, encoder.data):
            prompts = prompts.to_dict()
        rows = Rows([prompts] if _is_one_prompt(prompts) else prompts, "prompts")
        has_bare_text = not encoder.raw and any(isinstance(row, str) for row in rows.values)
        if has_bare_text and not self._has_reminded:
            encoder.remind_of_context()
            self._has_reminded = True
        asked = []
        for line, row in enumerate(rows.values, 1):
            try:
                asked.append(encoder.of_row(row, line))
            except UserError as error:
                raise UserError(f"{rows.place(line)}: {error}") from None
        return asked

    def evaluate(
        self,
        data: Any = None,
        *,
        compare: bool = False,
        generate: bool | None = None,
        kind: Kind = "auto",
        limit: int | None = None,
        max_tokens: int | None = None,
        batch_size: int = Sampling.batch_size,
    ) -> dict[str, Any]:
        """The scores on `data`, or on the run's own held-out rows. `compare` adds the base's, as `base`."""
        given = {"generate": generate, "kind": kind, "limit": limit, "max_tokens": max_tokens}
        with as_a_library(is_loaded=True), ExitStack() as stack:
            options = checked(given | {"batch_size": batch_size}, evaluate)
            source = "" if data is None else path_or_rows(data, "held_out")
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            path = stack.enter_context(kept_in(scratch, source))
            session = self._session
            if compare:
                session = Session(self.path, self._base, True, 1, session.base_dtype, self._settings)
            result = evaluate(session, path, tuned=self._runner, settings=self._settings, **options)
        if isinstance(source, Rows):
            for reply in result["replies"]:
                reply["row"] = source.label(reply.pop("line"))
                del reply["source"]
        return _flattened(result)

    def export(self, out: PathName, **options: Any) -> Path:
        """Writes the new folder `out`, with the options of `finetune export`, such as `format="peft"`."""
        with as_a_library():
            options = checked({"base": self._base} | options, export)
            with together():
                if get_rank() == 0:
                    with alone():
                        export(self.path, os.fspath(out), **options)
        return Path(out).expanduser()


def _tools(tools: Any) -> list[dict[str, Any]]:
    if isinstance(tools, str | os.PathLike):
        return read_tools(os.fspath(tools))
    try:
        return normalise_tools(plain(tools, "tools")) if tools else []
    except RowError as error:
        raise as_user_error(error) from None


def _is_row_of_a_frame(prompts: Any, data: DataArgs) -> bool:
    """pandas has one type for a row and for a column. A row's labels name what the run reads."""
    if not hasattr(prompts, "iloc") or prompts.ndim != 1:
        return False
    columns = data.known_columns
    return any(isinstance(label, str) and meaning_of(label, columns) for label in prompts.index)


def _is_one_prompt(prompts: Any) -> bool:
    """A text, a row or a conversation, and not a list or a table of them."""
    if isinstance(prompts, Mapping):
        return any(isinstance(cell, str) or _is_one_prompt(cell) for cell in prompts.values())
    if isinstance(prompts, list):
        return bool(prompts) and all(isinstance(item, dict) and is_message(item) for item in prompts)
    return isinstance(prompts, str)


def _flattened(result: dict[str, Any]) -> dict[str, Any]:
    """The tuned model's scores come first, and an accuracy is a number."""
    for scores in (result["tuned"], result.get("base", {})):
        if "accuracy" in scores:
            accuracy = scores["accuracy"]
            scores |= {"accuracy": accuracy["share"], "interval": accuracy["interval"]}
    kept = {key: value for key, value in result.items() if key not in ("version", "tuned", "data", "options")}
    return result["tuned"] | kept
