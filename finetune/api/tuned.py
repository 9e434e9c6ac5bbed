"""`finetune.load`, and the model that it and `fit` return."""

import math
import os
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from finetune.api.calls import (
    PathName,
    as_a_library,
    checked,
    dotted,
    image_folder_of,
    path_or_rows,
    stored_in,
)
from finetune.args import DataArgs
from finetune.commands.eval import DATA_SETTINGS
from finetune.commands.export import export
from finetune.config import MODEL_SETTINGS, require_known
from finetune.data.forms.tools import normalise_tools
from finetune.data.forms.values import is_message
from finetune.data.in_memory import Rows, is_listing, plain
from finetune.data.types import RowError, as_user_error
from finetune.engine.base import Engine, in_groups
from finetune.engine.sampler import Sampling
from finetune.errors import UserError, require
from finetune.evaluate.evaluation import evaluate
from finetune.evaluate.held_out import PLACES, RunData, recall_replies
from finetune.field_names import meaning_of
from finetune.inference.confidence import label_log_probs
from finetune.inference.prompts import Prompt, PromptEncoder, read_tools
from finetune.inference.session import Session
from finetune.ranks.group import alone, fail_on_all_ranks, get_rank
from finetune.run_dir import read_metrics
from finetune.tasks.graders import Kind
from finetune.tasks.replies import without_empty_thoughts
from finetune.tasks.reward_code import naming
from finetune.tasks.trained_replies import reply_tokens


def load(path: PathName, *, base: PathName = "", base_dtype: str = "", **settings: Any) -> "Tuned":
    """Opens a run folder, a checkpoint, a model folder or a Hub id, with the settings of `finetune eval`."""
    with as_a_library():
        overrides = dotted(settings)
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
            self.path = str(origin.checkpoint)  # pin the checkpoint, in case the run trains further

    def __repr__(self) -> str:
        return f"finetune.load({self.path!r})"

    @cached_property
    def _engine(self) -> Engine:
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
        max_tokens: int | None = None,
        stop: str | list[str] | None = None,
        seed: int | None = None,
        **sampling: Any,
    ) -> list[Any]:
        """An answer for each prompt: a text, a row, or a conversation. A DataFrame or a Dataset holds rows.

        `sampling` takes `temperature`, `top_p`, `batch_size` and `n`. With `n` above 1, each gets a list.
        """
        session = self._session
        with as_a_library(is_loaded=True):
            kinds = Sampling.__annotations__ | Tuned.generate.__annotations__
            given = checked(sampling | {"max_tokens": max_tokens, "stop": stop, "seed": seed}, kinds)
            trim = session.trim(given.pop("stop"), raw)
            recall_replies(session)
            options = session.sampling(raw=raw, **given)
            asked = self._ask(prompts, system, tools, raw)
            if not asked:
                return []
            answers = session.answer(self._engine, asked, options, trim=trim)
            decode = session.tokenizer.decode
            records = [{"answer": trim(decode(each.tokens)), "finish": each.finish} for each in answers]
            session.log_faults(records, options, raw, always=False)
        texts = [without_empty_thoughts(record["answer"]) for record in records]
        return texts if options.n == 1 else list(in_groups(texts, options.n))

    def classify(
        self, prompts: Any, *, labels: Any = None, system: str | None = None, tools: Any = None
    ) -> list[dict[str, float]]:
        """For each prompt, every label and the probability that the model answers with it, likeliest first.

        They are not rescaled to add up to 1. `labels` replaces those that the model was tuned on.
        """
        session = self._session
        with as_a_library(is_loaded=True):
            with fail_on_all_ranks():
                written = self._labels if labels is None else _given_labels(labels)
                encoded = [reply_tokens(session.tokenizer, label) for label in written]
            asked = self._ask(prompts, system, tools, raw=False)
            if not asked:
                return []
            session.check_length(max(map(len, asked)) + max(map(len, encoded)) - 1)
            engine = self._engine
            with session.explain_out_of_memory("shorten the prompts"):
                log_probs = label_log_probs(engine, asked, encoded)
        results = []
        for row in log_probs:
            chances: dict[str, float] = {}
            for label, log_prob in zip(map(str.strip, written), row, strict=True):
                chances[label] = chances.get(label, 0.0) + math.exp(log_prob)
            results.append(dict(sorted(chances.items(), key=lambda item: -item[1])))
        return results

    @cached_property
    def _labels(self) -> list[str]:
        replies = RunData(self._session.saved, self._session.tokenizer, self._settings).replies
        if not replies:
            raise UserError("The model does not say which labels it was tuned on. Give them: labels=[...]")
        if not replies.labels:
            raise UserError("The model was not tuned on labels. To score some anyway, give labels=[...]")
        if replies.has_reasoning:
            raise UserError("The model was tuned to reason before it gives a label. Use `generate`")
        return list(replies.labels)

    def _ask(self, prompts: Any, system: str | None, tools: Any, raw: bool) -> list[list[int]]:
        """Each prompt's tokens. Call it on every rank."""
        with fail_on_all_ranks():
            data = self._session.saved.settings.data
            data = replace(data, system="") if system == "" else data
            tokenizer, image_folder = self._session.tokenizer, self._settings.get("data.image_folder", "")
            tokenizer.vision.pictures.clear()  # forgets the last call's, which may hold their bytes
            encoder = PromptEncoder(tokenizer, system or "", _tools(tools), raw, data, image_folder)
            asked = self._encode(prompts, encoder)
            encoder.remind_of_images(asked)
        return [prompt.tokens for prompt in asked]

    def _encode(self, prompts: Any, encoder: PromptEncoder) -> list[Prompt]:
        if isinstance(prompts, os.PathLike):
            return encoder.of_source(os.fspath(prompts), encoder.data)
        if _is_row_of_a_frame(prompts, encoder.data):
            prompts = prompts.to_dict()
        if isinstance(prompts, list | tuple) and any(isinstance(each, os.PathLike) for each in prompts):
            prompts = [{"image": each} if isinstance(each, os.PathLike) else each for each in prompts]
        rows = Rows([prompts] if _is_one_prompt(prompts) else prompts, "prompts")
        has_bare_text = not encoder.raw and any(type(row) is str for row in rows.values)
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
        rewards: Any = None,
    ) -> dict[str, Any]:
        """The scores on `data`, or on the run's own held-out rows. `compare` adds the base's, as `base`."""
        given = {"generate": generate, "kind": kind, "limit": limit, "max_tokens": max_tokens}
        with as_a_library(is_loaded=True), ExitStack() as stack:
            options = checked(given | {"batch_size": batch_size}, evaluate.__annotations__)
            options["rewards"] = stack.enter_context(naming(rewards or []))
            source = "" if data is None else path_or_rows(data, "held_out")
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            path = stack.enter_context(stored_in(scratch, source))
            session = self._session
            if compare:
                session = Session(self.path, self._base, True, 1, session.base_dtype, self._settings)
                session.tokenizer = self._session.tokenizer  # the loaded model finds its images through it
            self._session.tokenizer.vision.pictures.clear()
            options["image_folder"] = image_folder_of(source)
            result = evaluate(session, path, tuned=self._engine, settings=self._settings, **options)
        if isinstance(source, Rows):
            for reply in result["replies"]:
                reply["row"] = source.label(reply.pop("line"))
                del reply["source"]
        return _flattened(result)

    def export(self, out: PathName, **options: Any) -> Path:
        """Writes the new folder `out`, with the options of `finetune export`, such as `format="peft"`."""
        with as_a_library():
            options = checked({"base": self._base} | options, export.__annotations__)
            with fail_on_all_ranks():
                if get_rank() == 0:
                    with alone():
                        export(self.path, os.fspath(out), **options)
        return Path(out).expanduser()


def _given_labels(labels: Any) -> list[str]:
    written = [plain(label, "labels") for label in labels] if is_listing(labels) else []
    are_labels = written and all(type(label) in (str, int) and str(label).strip() for label in written)
    require(bool(are_labels), "labels", "must be a list of texts, none of them empty")
    return list(dict.fromkeys(map(str, written)))


def _tools(tools: Any) -> list[dict[str, Any]]:
    if isinstance(tools, str | os.PathLike):
        return read_tools(os.fspath(tools))
    try:
        return normalise_tools(plain(tools, "tools")) if tools else []
    except RowError as error:
        raise as_user_error(error) from None


def _is_row_of_a_frame(prompts: Any, data: DataArgs) -> bool:
    """Tells a pandas row from a column (both are Series): a row's index holds known column names."""
    if not hasattr(prompts, "iloc") or prompts.ndim != 1:
        return False
    columns = data.known_columns
    return any(isinstance(label, str) and meaning_of(label, columns) for label in prompts.index)


def _is_one_prompt(prompts: Any) -> bool:
    """Whether this is a single text, row or conversation, rather than a list or a table of them."""
    if isinstance(prompts, Mapping):
        return any(isinstance(cell, str) or _is_one_prompt(cell) for cell in prompts.values())
    if isinstance(prompts, list):
        return bool(prompts) and all(isinstance(item, dict) and is_message(item) for item in prompts)
    return isinstance(prompts, str | os.PathLike) or hasattr(type(prompts), "getexif")  # a Pillow image


def _flattened(result: dict[str, Any]) -> dict[str, Any]:
    """Moves the tuned model's scores to the top level, and makes each accuracy a plain number."""
    for scores in (result["tuned"], result.get("base", {})):
        if "accuracy" in scores:
            accuracy = scores["accuracy"]
            scores |= {"accuracy": accuracy["share"], "interval": accuracy["interval"]}
    kept = {key: value for key, value in result.items() if key not in ("version", "tuned", "data", "options")}
    return result["tuned"] | kept
