"""`finetune.fit` and `finetune.load`. docs/python.md is the manual."""

import gc
import hashlib
import json
import logging
import math
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

from finetune.args import DataArgs, TrainArgs
from finetune.commands import import_train
from finetune.commands.eval import DATA_SETTINGS
from finetune.commands.export import export
from finetune.config import MODEL_SETTINGS, convert, require_known, verbatim
from finetune.console import console_logging
from finetune.data.forms.tools import normalise_tools
from finetune.data.forms.values import is_message
from finetune.data.in_memory import Rows, is_listing, plain
from finetune.data.read.sources import source_names
from finetune.data.types import RowError, as_user_error
from finetune.engine.base import Engine, in_groups
from finetune.engine.sampler import Sampling
from finetune.errors import UserError, did_you_mean, require
from finetune.evaluate.evaluation import evaluate
from finetune.evaluate.held_out import PLACES, RunData
from finetune.field_names import meaning_of
from finetune.files import json_bytes, read_json, write_atomically
from finetune.inference.confidence import label_log_probs
from finetune.inference.prompts import Prompt, PromptEncoder, read_tools
from finetune.inference.saved import open_saved
from finetune.inference.session import Session
from finetune.ranks.group import alone, fail_on_all_ranks, from_all_ranks, get_rank, join_ranks
from finetune.run.folder import require_our_folder, require_sound_places
from finetune.run.record import dotted_settings, steps_on_disk
from finetune.run.settings import refuse_own
from finetune.run_dir import read_metrics
from finetune.tasks.graders import Kind
from finetune.tasks.replies import without_empty_thoughts
from finetune.tasks.reward_code import naming
from finetune.tasks.trained_replies import reply_tokens
from finetune.tuning.choose import choose

logger = logging.getLogger(__name__)

PathName = str | os.PathLike[str]

GIVEN_FILE = "fit.json"  # stores the settings that were passed to `fit`, not those chosen automatically
GIVEN_VERSION = 1
EVAL_DATA = "data.eval_instruct_data"
# Settings that may differ when `fit` resumes. Stricter than `finetune train`: any other means a new model.
MAY_CHANGE = (
    *("run_dir", "cache_dir", "resume.strict", "ckpt_*", "num_ckpt_keep"),
    *("checkpoint", "compile", "cuda_graphs", "parallel.*"),
    *("log_freq", "tensorboard", "wandb.*", "mlflow.*", "profile.*"),
)


def fit(
    examples: Any = None,
    /,
    *,
    model: PathName,
    run_dir: PathName = "",
    eval_data: Any = None,
    rewards: Any = None,
    teacher: PathName = "",
    **settings: Any,
) -> "Tuned":
    """Trains `model` on the examples, with settings chosen as by `finetune init`.

    The examples and `eval_data` are each a path, a list of dicts, a DataFrame or a Dataset.
    Any setting can be given, as in `optim={"lr": 3e-4}`. The same call again resumes the run.
    With `rewards` (functions or names) or a `teacher`, it learns from its own answers to the prompts.
    """
    with _as_a_library(), ExitStack() as stack:
        if examples is None:
            examples = settings.pop("data", None)
        sources = {"data": _path_or_rows(examples, "data", is_for_training=True)}
        given = _dotted(_with_rewards(settings, rewards, teacher, stack))
        for key in ("model_id_or_path", "data.instruct_data"):
            require(
                key not in given, key, "is given twice: as a setting, and as an argument of fit. Remove it"
            )
        require(not given.get("no_ckpt"), "no_ckpt", "would leave no model to return. Remove it")
        if eval_data is not None:
            require(EVAL_DATA not in given, EVAL_DATA, "is the same as `eval_data`. Keep one")
            sources["eval_data"] = _path_or_rows(eval_data, "eval_data")
        require(isinstance(model, str | os.PathLike), "model", "must be a Hub id or a folder's path")
        model = os.fspath(model)
        run_dir = os.fspath(run_dir) or _run_dir_for(sources, model, given)
        require_sound_places(TrainArgs(run_dir=run_dir))

        with fail_on_all_ranks():
            folder = require_our_folder(run_dir)
            paths = {name: stack.enter_context(_stored_in(folder, each)) for name, each in sources.items()}
        given |= verbatim({"run_dir": run_dir})
        if "eval_data" in paths:
            given |= verbatim({EVAL_DATA: paths["eval_data"]})
        with fail_on_all_ranks():  # rank 0 chooses for all, as their machines may differ
            image_folder = _image_folder_of(sources["data"])
            args = (
                _settings_for(folder, paths["data"], model, given, image_folder) if get_rank() == 0 else None
            )
        args = from_all_ranks(args)[0]
        assert args
        import_train()._train(args, stack)
    gc.collect()  # frees the training model, to make room for the copy that is loaded for inference
    saved = open_saved(str(folder))
    has_moved = Path(model).expanduser().is_dir() and saved.adapter and not Path(saved.base_name).is_dir()
    return load(folder, base=model if has_moved else "", cache_dir=args.cache_dir)


def _with_rewards(
    settings: dict[str, Any], rewards: Any, teacher: PathName, stack: ExitStack
) -> dict[str, Any]:
    """Adds both to the settings. Each function becomes a name, which finds it until `stack` closes."""
    group = settings.get("reinforcement") or {}
    require(isinstance(group, Mapping), "reinforcement", "is a group of settings. Give a dict")
    group = dict(group)
    for name, value in (("rewards", rewards), ("teacher", teacher)):
        if value:
            is_new = name not in group and f"reinforcement.{name}" not in settings
            require(is_new, f"reinforcement.{name}", f"is the same as `{name}`. Keep one")
            group[name] = value
    if group.get("rewards"):
        group["rewards"] = stack.enter_context(naming(group["rewards"]))
    return settings | {"reinforcement": group}


def _run_dir_for(sources: dict[str, str | Rows], model: str, given: dict[str, Any]) -> str:
    """A default run folder, named by a hash of the call, so that repeating the call resumes the run."""
    data = [each.values if isinstance(each, Rows) else each for each in sources.values()]
    call = json.dumps([data, model, given], sort_keys=True)
    return f"runs/fit-{hashlib.sha256(call.encode()).hexdigest()[:8]}"


@contextmanager
def _stored_in(folder: Path, source: str | Rows) -> Iterator[str]:
    """Yields the data's path. In-memory rows go to a file in `folder`, kept only if run.json names it."""
    if isinstance(source, str):
        yield source
        return
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    files_before = set(folder.iterdir())
    record = folder / "run.json"
    with source.in_file(folder) as path:
        try:
            yield str(path)
        finally:
            if path not in files_before and not (record.is_file() and path.name in record.read_text()):
                path.unlink(missing_ok=True)
            if is_new:
                with suppress(OSError):  # fails unless the folder is empty
                    folder.rmdir()


def _image_folder_of(source: str | Rows) -> str:
    """Paths in a file start from its folder. Those of in-memory rows start from the current one."""
    return "." if isinstance(source, Rows) else ""


def _settings_for(folder: Path, data: str, model: str, given: dict[str, Any], image_folder: str) -> TrainArgs:
    """Chooses settings for a new run, or reuses a begun run's. `_train` checks its data and model later."""
    has_begun = steps_on_disk(folder / "checkpoints") or (folder / "metrics.train.jsonl").exists()
    stored = read_json(folder / "run.json").get("settings")
    given_before = read_json(folder / GIVEN_FILE, GIVEN_VERSION).get("given")
    if has_begun and stored:
        args = _resumed(stored, given_before or {}, data, model, given)
    else:
        args, _, report = choose(data, model, given, image_folder=image_folder)
        logger.info(report)
    given_now = _compared(args, given)
    if given_now != given_before:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / GIVEN_FILE, json_bytes({"version": GIVEN_VERSION, "given": given_now}))
    return args


def _resumed(
    stored: dict[str, Any], given_before: dict[str, Any], data: str, model: str, given: dict[str, Any]
) -> TrainArgs:
    """The stored settings, overridden by the given ones. Refuses a call that differs from the last."""
    dropped = [key for key in given_before if key not in given]
    forgotten = [*dropped, *(["max_steps", "epochs"] if given.keys() & {"max_steps", "epochs"} else [])]
    # Only the call names code and models to load, since the run's folder may have been downloaded.
    for key in ("reinforcement.rewards", "reinforcement.teacher"):
        problem = "was set for the run in `run_dir`. Give it again, or choose another folder"
        require(key in given or not stored.get(key), key, problem)
    kept = {key: value for key, value in stored.items() if key not in forgotten and not _may_change(key)}
    data_key = "data.instruct_data" if stored["data.instruct_data"] else "data.data"
    args = TrainArgs.load(None, _dotted(kept | {data_key: data, "model_id_or_path": model}) | given)

    before = stored | given_before
    changes = {key: f"`{key}` was {json.dumps(before[key])} and is now left out" for key in dropped}
    for key, value in _compared(args, given).items():
        if before.get(key) != value:
            changes[key] = f"`{key}` was {json.dumps(before.get(key))} and is now {json.dumps(value)}"
    refuse_own(changes, args.resume.strict, has_store=False)
    return args


def _may_change(key: str) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in MAY_CHANGE)


def _compared(args: TrainArgs, given: dict[str, Any]) -> dict[str, Any]:
    """The given settings that a later call must repeat. Eval files count by name, since a run may move."""
    settings = dotted_settings(args)
    settings[EVAL_DATA] = [Path(name).name for name in source_names(args.data.eval_instruct_data)]
    return {key: settings.get(key) for key in given if not _may_change(key)}


# --- `finetune.load`, and the model that it and `fit` return.


def load(path: PathName, *, base: PathName = "", base_dtype: str = "", **settings: Any) -> "Tuned":
    """Opens a run folder, a checkpoint, a model folder or a Hub id, with the settings of `finetune eval`."""
    with _as_a_library():
        overrides = _dotted(settings)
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
        with _as_a_library(is_loaded=True):
            kinds = Sampling.__annotations__ | Tuned.generate.__annotations__
            given = _checked(sampling | {"max_tokens": max_tokens, "stop": stop, "seed": seed}, kinds)
            trim = session.trim(given.pop("stop"), raw)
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
        with _as_a_library(is_loaded=True):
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
        with _as_a_library(is_loaded=True), ExitStack() as stack:
            options = _checked(given | {"batch_size": batch_size}, evaluate.__annotations__)
            options["rewards"] = stack.enter_context(naming(rewards or []))
            source = "" if data is None else _path_or_rows(data, "held_out")
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            path = stack.enter_context(_stored_in(scratch, source))
            session = self._session
            if compare:
                session = Session(self.path, self._base, True, 1, session.base_dtype, self._settings)
                session.tokenizer = self._session.tokenizer  # the loaded model finds its images through it
            self._session.tokenizer.vision.pictures.clear()
            options["image_folder"] = _image_folder_of(source)
            result = evaluate(session, path, tuned=self._engine, settings=self._settings, **options)
        if isinstance(source, Rows):
            for reply in result["replies"]:
                reply["row"] = source.label(reply.pop("line"))
                del reply["source"]
        return _flattened(result)

    def export(self, out: PathName, **options: Any) -> Path:
        """Writes the new folder `out`, with the options of `finetune export`, such as `format="peft"`."""
        with _as_a_library():
            options = _checked({"base": self._base} | options, export.__annotations__)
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


# --- What every call from Python shares: its log, its errors, and the checks of its options.


@contextmanager
def _as_a_library(is_loaded: bool = False) -> Iterator[None]:
    """Shows the log during a call, and adds the Python spelling to errors that name command-line flags."""
    join_ranks()
    try:
        with console_logging():
            yield
    except UserError as error:
        message = re.sub(r"(?m)^( *)command line: ", r"\1", str(error))
        if re.search(r"(?<![\w-])--[a-z]", message):
            message += "\nIn Python, --name VALUE is name=VALUE, and --group.name is group={'name': ...}"
        if is_loaded and "`data." in message:
            message += "\nA model takes such settings when it is opened: finetune.load(path, data={...})"
        raise UserError(message) from None


def _checked(options: Mapping[str, Any], kinds: Mapping[str, Any]) -> dict[str, Any]:
    """Checks and converts each option by its annotation in `kinds`, as the command line does."""
    for name in options:
        if name not in kinds:
            raise UserError(f"`{name}` is not an option of this call.{did_you_mean(name, kinds)}")
    return {name: convert(value, kinds[name], name) for name, value in options.items()}


def _path_or_rows(data: Any, name: str, is_for_training: bool = False) -> str | Rows:
    if not isinstance(data, str | os.PathLike):
        return Rows(data, name, is_for_training)
    require(bool(data), name, "is empty. Give a path, or rows")
    return os.fspath(data)


def _dotted(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """From nested keywords to dotted keys."""
    overrides: dict[str, Any] = {}
    for name, value in plain(settings).items():
        key = prefix + name
        if isinstance(value, dict):
            overrides |= _dotted(value, f"{key}.")
            continue
        if key.startswith("data.columns.") and value is not None:  # a DataFrame's columns may be integers
            value = list(map(str, value)) if isinstance(value, list) else str(value)
        overrides[key] = value
    return verbatim(overrides)
