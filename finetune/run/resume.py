"""What a run starts from: its own newest checkpoint, or else `resume.path`, or else the base model."""

import logging
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from finetune.args import ResumeArgs, TrainArgs
from finetune.build.base_model import BASE, read_label
from finetune.errors import SettingError, require
from finetune.mixed_precision import master_of
from finetune.model.lora import without_token_rows
from finetune.optimizer import Optimizer
from finetune.ranks.group import fail_on_all_ranks, from_all_ranks, get_rank
from finetune.ranks.mesh import fill
from finetune.run.checkpoint import newest_whole, open_checkpoint
from finetune.run.folder import RunDir, real_place
from finetune.run.record import (
    MANIFEST,
    MARKER,
    Checkpoint,
    Record,
    checkpoint_name,
    chosen_checkpoint,
    chosen_step,
    read_record,
)
from finetune.run.settings import changed_inputs, changed_settings, refuse_other, refuse_own
from finetune.run.state import StateReader
from finetune.run.store import split_url
from finetune.run_dir import read_metrics
from finetune.task import Task

logger = logging.getLogger(__name__)

# "adapter": `resume.path` names an adapter with no checkpoint. The next three are `resume.load`'s values.
# "own_run" resumes `run_dir` itself: like "all", and it also keeps the run's id and its best checkpoint.
Load = Literal["nothing", "adapter", "weights", "weights_and_schedule", "all", "own_run"]


@dataclass
class ResumePlan:
    source: Checkpoint | None = None  # the checkpoint to load from
    what_to_load: Load = "nothing"
    previous: Record | None = None  # the record of an earlier launch in `run_dir`, even if it saved nothing

    @property
    def continued(self) -> Checkpoint | None:
        """The checkpoint, if its optimizer state and data position are restored along with its weights."""
        return self.source if self.what_to_load in ("all", "own_run") else None

    @property
    def step_from(self) -> Path | None:
        """The checkpoint's folder, if step numbers carry on from it. None if the run starts at step 0."""
        return self.source.folder if self.source and self.what_to_load != "weights" else None

    @property
    def base_fingerprint(self) -> str:
        """The base weights' hash at the earlier start, or "". It picks between Mistral and HF files."""
        record = self.source.record if self.source else self.previous
        return record.fingerprints.get(BASE, "") if record else ""

    def require_same_inputs(self, args: TrainArgs, fingerprints: dict[str, str]) -> None:
        if self.previous:
            refuse_own(changed_inputs(fingerprints, self.previous), args.resume.strict, bool(args.ckpt_store))
        if self.source and self.what_to_load != "own_run":
            refuse_other(changed_inputs(fingerprints, self.source.record), args)
        if self.what_to_load == "adapter":
            path = Path(args.resume.path).expanduser()
            # An adapter that we exported records its base model's fingerprint in finetune.json.
            base = read_label(path.parent if path.is_file() else path).get("base")
            if base and base.digests and base.digests.get(BASE) != fingerprints.get(BASE):
                refuse_other({BASE: f"the {BASE} changed"}, args)

    def open_state(self, trained: Mapping[str, Tensor]) -> tuple[StateReader, Mapping[str, Tensor]]:
        """A reader of the checkpoint, and the `trained` parameters to load. Refuses mismatched shapes."""
        assert self.source
        if not (self.continued or self.source.record.settings["lora.train_tokens"]):
            # Loads no token rows: this run may train a stop token's embedding, which the checkpoint lacks.
            trained = without_token_rows(trained)
        reader = StateReader(self.source.folder / "state")
        reader.require_fit(trained)
        return reader, trained

    @torch.no_grad()
    def load(self, args: TrainArgs, record: Record, task: Task, optimizer: Optimizer) -> None:
        """Loads into the model and the optimizer, and brings the new `record` up to the source's step."""
        if self.what_to_load == "adapter":
            for name, tensor in task.read_adapter(Path(args.resume.path).expanduser()).items():
                fill(master_of(optimizer.trained[name]), tensor)
                fill(optimizer.trained[name], tensor)
            logger.info(f"Starting from the adapter in {args.resume.path}")
        if not self.source:
            return

        saved = self.source.record
        reader, trained = self.open_state(optimizer.trained)
        if self.continued:
            optimizer.prepare_to_load(saved.optimizer, reader.stored)
            reader.load_into(
                {key: value for key, value in optimizer.tensors().items() if key in reader.stored}
            )
            record.epochs_done, record.position = saved.epochs_done, saved.position
        for name, param in trained.items():
            master = master_of(param)
            if not self.continued:
                master.copy_(reader.shipped_weight(name, saved.settings["optim.betas"], like=master))
            param.copy_(master)
        if self.step_from:
            record.step = saved.step
        if self.what_to_load == "own_run":
            record.run_id, record.extra = saved.run_id, saved.extra


def plan_run(args: TrainArgs, run_dir: RunDir) -> ResumePlan:
    """Finds what to start from, and refuses settings that do not fit it.

    It writes nothing, except to copy checkpoints between the disk and a store, which a dry run skips.
    """
    with fail_on_all_ranks():
        plan = _plan_on_rank_0(args, run_dir) if get_rank() == 0 else ResumePlan()
    plan = from_all_ranks(plan)[0]

    # Each disk needs its own copy of what rank 0 has fetched or found in `run_dir`.
    with fail_on_all_ranks():
        source, store = plan.source, None
        if source and plan.what_to_load == "own_run":
            source.folder, store = run_dir.checkpoints / source.folder.name, run_dir.store
        elif source and "://" in args.resume.path:
            source.folder, store = run_dir.scratch / source.folder.name, split_url(args.resume.path)[0]
        if source and store and run_dir.is_keeper and get_rank() > 0:
            store.download(source.record.step, source.folder)
    return plan


def _plan_on_rank_0(args: TrainArgs, run_dir: RunDir) -> ResumePlan:
    own = newest_whole(run_dir.checkpoints, run_dir.store, "run_dir", partial(_vet_own, args), run_dir.is_dry)
    if own:
        if run_dir.store and not run_dir.is_dry:
            run_dir.store.repair(own.folder, own.record)
        return ResumePlan(own, "own_run", own.record)

    previous = None
    logged = read_metrics(run_dir.path, "train")
    if logged and (run_dir.path / "run.json").exists():
        previous = replace(read_record(run_dir.path / "run.json"), step=logged[-1]["step"])
        refuse_own(changed_settings(args, previous), args.resume.strict, bool(args.ckpt_store))
    if not args.resume.path:
        return ResumePlan(None, "nothing", previous)

    other = find_other(args.resume, run_dir.scratch, partial(_vet_other, args), run_dir.is_dry)
    if not other and args.resume.load != "weights":
        raise SettingError(
            "resume.path",
            f"is {args.resume.path}, which holds no checkpoint with a state. To start from an adapter, "
            "set `resume.load: weights`. To start from a model, set `model_id_or_path`",
        )
    return ResumePlan(other, args.resume.load if other else "adapter", previous)


def find_other(
    resume: ResumeArgs, scratch: Path, vet: Callable[[Record], None], is_dry: bool
) -> Checkpoint | None:
    """The checkpoint that `resume.path` names, or None if it is a folder or file of another kind.

    If it names a whole run, this is the best checkpoint for `resume.load: weights`, or else the newest.
    """
    wants_best = resume.load == "weights"
    if "://" in resume.path:
        if not is_dry:
            shutil.rmtree(scratch, ignore_errors=True)  # a failed launch may have left another URL's files
        store, step = split_url(resume.path)
        if wants_best and step is None:
            newest = newest_whole(scratch, store, "resume.path", vet=lambda _: None, is_dry=True)
            step = chosen_step(newest.record) if newest else None
        found = newest_whole(scratch, store, "resume.path", vet, is_dry, only=step)
        require(found is not None, "resume.path", f"is {resume.path}, which holds no whole checkpoint")
        return found
    folder = Path(resume.path).expanduser()
    require(folder.exists(), "resume.path", f"is {folder}, which does not exist")
    if (folder / MANIFEST).exists():
        return open_checkpoint(folder, vet)
    checkpoints = folder / "checkpoints" if (folder / "checkpoints").is_dir() else folder
    if wants_best and (checkpoints / MARKER).is_file():
        return open_checkpoint(chosen_checkpoint(checkpoints), vet)
    return newest_whole(checkpoints, None, "resume.path", vet, is_dry)


def _vet_own(args: TrainArgs, record: Record) -> None:
    """Refuses settings that do not fit the checkpoint in `run_dir`."""
    path, load = args.resume.path, args.resume.load
    if path and (path, load) != (record.settings["resume.path"], record.settings["resume.load"]):
        roots = filter(None, (args.run_dir, args.ckpt_store))
        ends = ("", "/checkpoints", f"/checkpoints/{checkpoint_name(record.step)}")
        names_this_run = real_place(path) in {real_place(root + end) for root in roots for end in ends}
        if not (load == "all" and names_this_run):
            raise SettingError(
                "resume.path",
                f"asks for another start, but `run_dir` holds a run at step {record.step}. "
                "Remove `resume.path` to carry that run on, or choose another `run_dir`",
            )
    refuse_own(changed_settings(args, record), args.resume.strict, bool(args.ckpt_store))
    _require_same_optimizer(args, record)


def _vet_other(args: TrainArgs, record: Record) -> None:
    """Refuses settings that do not fit the checkpoint in `resume.path`."""
    if args.lora.enable and record.settings["lora.enable"]:
        rank, scaling = record.settings["lora.rank"], record.settings["lora.scaling"]
        if args.lora.rank != rank or (args.lora.scaling != scaling and args.resume.strict):
            raise SettingError(
                "resume.path",
                f"names an adapter that does not fit this run's rank {args.lora.rank} and scaling "
                f"{args.lora.scaling}. Set `lora.rank: {rank}` and `lora.scaling: {scaling}`",
            )
    refuse_other(changed_settings(args, record), args)
    if args.resume.load == "all":
        _require_same_optimizer(args, record)


def _require_same_optimizer(args: TrainArgs, record: Record) -> None:
    is_same = record.settings["optim.name"] == args.optim.name
    require(is_same, "optim.name", "changed. Start a new `run_dir` with `resume.load: weights`")
