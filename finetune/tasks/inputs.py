"""What a language model's run reads before it loads weights: the config, the tokenizer and the data."""

from collections.abc import Callable, Mapping
from contextlib import chdir, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from finetune.args import TrainArgs
from finetune.build.adapters import token_ids_to_train
from finetune.build.base_model import (
    ModelSource,
    base_fingerprints,
    find_model,
    read_label,
    revision_to_use,
)
from finetune.config import verbatim
from finetune.data.dataset import load_datasets
from finetune.data.packing import ORDER_VERSION, epochs_for
from finetune.data.reports import TRAINING_DATA, Datasets
from finetune.data.source import NO_PROMPTS
from finetune.data.tokenize.tokenizer import Tokenizer, load_tokenizer
from finetune.engine.backends import check_positions, check_settings
from finetune.errors import UserError
from finetune.files import require_version
from finetune.model.args import ModelArgs
from finetune.model.formats.reader import WeightReader, quantisation_of
from finetune.run.record import RECORD, STARTED_IN, chosen_checkpoint, read_record
from finetune.run.resume import ResumePlan
from finetune.run.settings import unused_by_plain_text
from finetune.tasks.reward_code import require_findable
from finetune.vision.markers import open_vision

EVAL_ROWS = "state/eval_rows.safetensors"  # hashes of the eval rows, relative to a checkpoint's folder
# A safetensors file in `state/` or an export. With the usual suffix, servers would load it as weights.
TRAINED_PROMPTS = "trained_prompts.hashes"
HASHES_VERSION = 1
Hashes = dict[str, np.ndarray]


def hashes_of(rows: list[np.ndarray]) -> np.ndarray:
    """[rows, 2]: the hashes of each row's content and of its tokens."""
    pairs = [np.stack([part["content"], part["digest"]], axis=1) for part in rows]
    return np.concatenate([np.empty((0, 2), np.uint64), *pairs])


def eval_rows_of(datasets: Datasets) -> Hashes:
    """Hashes of all rows in the eval files, scored or not, and of the rows held out from training files."""
    listed = [report.source.cached.rows for report in datasets.reports if report.spec.is_eval]
    return {"listed": hashes_of(listed), "held_out": hashes_of(datasets.held_out)}


def write_hashes(path: Path, hashes: Hashes) -> None:
    path.write_bytes(safetensors.numpy.save(hashes, {"version": str(HASHES_VERSION)}))


def read_hashes(path: Path) -> Hashes | None:
    if not path.is_file():
        return None
    try:
        with safetensors.safe_open(path, "np") as file:
            require_version((file.metadata() or {}).get("version"), HASHES_VERSION, path)
            return {name: file.get_tensor(name) for name in file.offset_keys()}
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged. Copy it again") from error


def prompts_known_to(
    model: Path, cache_folder: Path, warn: Callable[[str], None], *started_in: Path
) -> np.ndarray:
    """Hashes of all prompts that `model` was trained on.

    `model` is the path of a run, a checkpoint, a folder or file in a checkpoint, or an export.
    Older checkpoints stored no hashes, so their data is reread, trying relative paths in `started_in` too.
    """
    folder = (model.parent if model.is_file() else model).resolve()
    if (folder / "checkpoints").is_dir():
        folder = folder / "checkpoints"
    if any(folder.glob("checkpoint_*/state")):
        folder = chosen_checkpoint(folder)
    checkpoint = next((each for each in (folder, folder.parent) if (each / RECORD).is_file()), None)
    stored = read_hashes((checkpoint / "state" if checkpoint else folder) / TRAINED_PROMPTS)
    if stored:
        return stored["prompts"]
    if checkpoint:
        changed = {"cache_dir": str(cache_folder.absolute()), "no_eval": True}
        for start in (read_record(checkpoint / RECORD).extra.get(STARTED_IN, "."), *started_in, "."):
            with suppress(UserError, OSError), chdir(start):
                return datasets_of(checkpoint, changed).trained_prompts
    if checkpoint or read_label(folder):
        warn(f"What {folder} was trained on is not known, so scores may include those prompts")
    return NO_PROMPTS


def datasets_of(checkpoint: Path, changed: Mapping[str, Any]) -> Datasets:
    """Rebuilds a run's train and eval data with its own settings and tokenizer. `checkpoint` is absolute."""
    record = read_record(checkpoint / RECORD)
    keys = ("data.", "preference.loss", "reinforcement.", "seq_len", "eval_fold", "no_eval")
    settings = {key: value for key, value in record.settings.items() if key.startswith(keys)}
    args = TrainArgs.load(None, verbatim({"data.version": 1, **settings, **changed}))
    split = args.data.instruct.dynamic_chunk_fn_call
    folder, vision = checkpoint / "consolidated", None
    if record.settings.get("backend", "own") == "own":  # transformers is given no images
        vision = open_vision(folder, find_model(folder).args, str(folder), args.data.image_size)
    datasets = load_datasets(args, load_tokenizer(folder, "", {}, record.date, split, vision))
    if datasets.fingerprint != record.fingerprints.get(TRAINING_DATA):
        raise UserError(f"The training data, as seen from {Path.cwd()}, has changed since the run")
    return datasets


# --- The model's config, the tokenizer and the data. `finetune check` stops here.


@dataclass
class Inputs:
    model_source: ModelSource
    tokenizer: Tokenizer
    datasets: Datasets
    trained_token_ids: list[int]
    notices: list[str]


def context_of(model: ModelArgs) -> int | None:
    """The longest sample that the model was made for and can compute."""
    return min(filter(None, [model.max_positions, model.length_limit]), default=None)


def _known_prompts(args: TrainArgs, model: ModelSource, resume: ResumePlan, notices: list[str]) -> np.ndarray:
    """The prompts that the run's starting weights were trained on."""
    if args.data.version == 1:  # version 1 never drops eval rows for having been trained on
        return NO_PROMPTS
    places = [model.folder]
    if resume.source and resume.source.is_on_disk:
        places.append(resume.source.folder)
    elif args.resume.path:
        places.append(Path(args.resume.path).expanduser())
    return np.concatenate([prompts_known_to(place, args.cache_folder, notices.append) for place in places])


def open_inputs(
    args: TrainArgs, hub_commit: str | None = None, date: str = "", resume: ResumePlan | None = None
) -> Inputs:
    """Also fills in settings that depend on the data, like `seq_len`. The other arguments resume a run."""
    resume = resume or ResumePlan()
    require_findable(args.reinforcement.rewards)
    source = find_model(
        args.model_id_or_path, revision_to_use(args, hub_commit), args.backend, resume.base_fingerprint
    )
    check_settings(args, source.args)
    tokenizer = load_tokenizer(
        source.folder,
        args.chat_template,
        args.chat_template_kwargs,
        date,
        args.data.instruct.dynamic_chunk_fn_call,
        open_vision(source.folder, source.args, source.name, args.data.image_size),
    )
    if tokenizer.vocab_size > source.args.vocab_size:
        raise UserError(
            f"The tokenizer in {source.name} has {tokenizer.vocab_size} tokens, but the model has rows for "
            f"only {source.args.vocab_size}. Use the tokenizer that the model was published with"
        )
    token_ids = token_ids_to_train(args.lora.train_tokens, tokenizer)
    if args.data.version > 1:
        tokenizer.allow_in_data(token_ids)
    notices = list(tokenizer.notices)
    known = _known_prompts(args, source, resume, notices)
    datasets = load_datasets(args, tokenizer, context_of(source.args), known)
    if not (args.max_steps or args.epochs):
        args.epochs = epochs_for(args, datasets.train)

    widest = max(data.longest for data in [*datasets.train, *datasets.eval])
    check_positions(source.args, widest)
    if too_long := source.args.why_too_long(widest):
        raise UserError(f"A sample has {widest} tokens, {too_long}. Lower `seq_len`, or see docs/models.md")

    if all(report.source.cached.rows["is_text"].all() for report in datasets.reports):
        notices += unused_by_plain_text(args)
    quantisation = quantisation_of(source.folder, source.native)
    if quantisation and not args.base_dtype:
        notices.append(
            f"The model's {quantisation.name} weights are widened to train on, and exports are unquantised. "
            "With LoRA, `base_dtype: float8` or `nf4` keeps them small."
        )
    longest, context = max(data.longest for data in datasets.train), source.args.max_positions
    if context and longest > context:
        notices.append(
            f"The longest sample has {longest} tokens, but the model was made for "
            f"{context}. Lower `seq_len` unless you mean to extend its context."
        )
    return Inputs(source, tokenizer, datasets, token_ids, notices)


# --- Fingerprints, by which a resumed run knows that its inputs are the same


def fingerprints_of(base: WeightReader, data_fingerprint: str) -> dict[str, str]:
    return base_fingerprints(base) | {
        TRAINING_DATA: data_fingerprint,
        "order in which this release draws samples": str(ORDER_VERSION),
    }
