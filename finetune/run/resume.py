"""Decides where a run starts: afresh, at its own newest checkpoint, or from `resume.path`."""

import logging
import uuid
from contextlib import ExitStack, suppress
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from finetune.args import TrainArgs, require
from finetune.errors import SettingError, UserError
from finetune.mixed_precision import master_of
from finetune.optim.optimizer import Optimizer
from finetune.optim.schedule import learning_rate
from finetune.optim.schedule_free import average
from finetune.ranks.distributed import from_all_ranks, get_rank, together
from finetune.run.early_stopping import MARKER, begin_search, best_step, has_stopped, mark_best, marker_of
from finetune.run.find import Found, find_other, newest_whole, split_url
from finetune.run.folder import RunDir
from finetune.run.manifest import Damaged, Manifest, checkpoint_name, verify
from finetune.run.record import Record, changed_inputs, changed_settings, dotted_settings, with_stored_choices
from finetune.run.state import StateReader
from finetune.run.store import Store
from finetune.shards import fill
from finetune.task import Task

logger = logging.getLogger(__name__)

# An adapter's numbers mean something else if one of these differs.
ADAPTER_RESTS_ON = ("base weights", "lora.scaling", "lora.train_tokens")


class Run:
    """Locks the folder and finds what there is to carry on from. `begin` follows once the model is built."""

    def __init__(self, args: TrainArgs, exit_stack: ExitStack) -> None:
        self.args = args
        with together():
            _check_urls(args)
            self.store = Store(args.ckpt_store) if args.ckpt_store else None
            if self.store:
                self.store.check_access()
        self.dir = RunDir(args, exit_stack)
        with together():
            found = self._find() if get_rank() == 0 else (None, None, None)
        # Its own checkpoint; another run's; and an earlier start that logged steps but saved none.
        self.own, self.other, self.unsaved = from_all_ranks(found)[0]
        with together():
            if self.dir.is_keeper and get_rank() > 0:
                self._fetch_to_this_disk()

        self.continued = self.own or (self.other if args.resume.load == "all" else None)
        self.date, self.hub_commit = from_all_ranks(date.today().isoformat())[0], None
        if earlier := self.continued.record if self.continued else self.unsaved:
            self.args, self.date = with_stored_choices(args, earlier), earlier.date
            if earlier.settings["model_id_or_path"] == args.model_id_or_path:
                self.hub_commit = earlier.hub_commit

    def _find(self) -> tuple[Found | None, Found | None, Record | None]:
        args, store = self.args, self.store
        if own := newest_whole(self.dir.checkpoints, store, self._vet_own, "run_dir"):
            if store:
                _catch_up(store, own.folder, own.record.step)
                _share_best(store, own)
            return own, None, None
        if unsaved := self.dir.logged():
            self._refuse(changed_settings(args, unsaved), "run_dir")
        if not args.resume.path:
            return None, None, unsaved
        other = find_other(args.resume.path, self.dir.scratch, self._vet_other)
        if not other and args.resume.load != "weights":
            raise SettingError(
                "resume.path",
                f"is {args.resume.path}, which holds no checkpoint with a state. To start from an adapter, "
                "set `resume.load: weights`. To start from a model, set `model_id_or_path`",
            )
        return None, other, unsaved

    def _fetch_to_this_disk(self) -> None:
        if self.own and self.store:
            self.store.download(self.own.record.step, self.dir.checkpoints / self.own.folder.name)
        elif self.other and "://" in self.args.resume.path:
            folder = self.dir.scratch / self.other.folder.name
            split_url(self.args.resume.path)[0].download(self.other.record.step, folder)

    def _vet_own(self, record: Record) -> None:
        args, resume = self.args, self.args.resume
        as_before = (record.settings["resume.path"], record.settings["resume.load"])
        if resume.path and (resume.path, resume.load) != as_before:
            ends = ("", "/checkpoints", f"/checkpoints/{checkpoint_name(record.step)}")
            itself = {_place(root + end) for root in (args.run_dir, args.ckpt_store) if root for end in ends}
            if resume.load != "all" or _place(resume.path) not in itself:
                raise SettingError(
                    "resume.path",
                    f"asks for another start, but `run_dir` holds a run at step {record.step}. "
                    "Remove `resume.path` to carry that run on, or choose another `run_dir`",
                )
        self._refuse(changed_settings(args, record), "run_dir")

    def _vet_other(self, record: Record) -> None:
        self._refuse(changed_settings(self.args, record), "resume.path")

    def _refuse(self, changes: dict[str, str], setting: str) -> None:
        if setting == "resume.path" and self.args.resume.load != "all":
            changes = {
                key: changes[key] for key in ADAPTER_RESTS_ON if key in changes and self.args.lora.enable
            }
        if not changes:
            return
        listed = "; ".join(changes.values())
        if not self.args.resume.strict:
            logger.warning(f"Carrying on although {listed}")
            return
        if setting == "run_dir":
            holder, mend = "(or `ckpt_store`) holds" if self.store else "holds", "choose another folder"
        else:
            holder, mend = "names", "set `resume.load: weights`" if self.args.resume.load == "all" else ""
        mends = ", ".join(filter(None, ("Undo the change", mend, "or set `resume.strict: false`")))
        raise SettingError(setting, f"{holder} a run that differs from this one: {listed}. {mends}")

    def begin(self, task: Task, optimizer: Optimizer) -> Any:
        """Loads what was found, and sets `record`. Returns the position in the data to go on from."""
        dtype = str(task.dtype).removeprefix("torch.")
        args = replace(self.args, packs_per_step=task.plan.packs_per_step, param_dtype=dtype)  # type: ignore[arg-type]
        fingerprints, found = task.fingerprints(), self.own or self.other
        run_id = self.own.record.run_id if self.own else from_all_ranks(uuid.uuid4().hex)[0]
        record = Record(run_id, dotted_settings(args), self.date, task.hub_commit, fingerprints, 0)
        with together():
            if self.unsaved:
                self._refuse(changed_inputs(fingerprints, self.unsaved), "run_dir")
            same_data = True
            if found:
                changes = changed_inputs(fingerprints, found.record)
                self._refuse(changes, "run_dir" if self.own else "resume.path")
                same_data = not changes.keys() - {"base weights"}
                record = self._load(found, record, optimizer)
            elif args.resume.path:
                adapter = task.read_adapter(Path(args.resume.path).expanduser())
                for name, param in optimizer.trained.items():
                    fill(master_of(param), adapter[name])
                    fill(param, adapter[name])
                logger.info(f"Starting from the adapter in {args.resume.path}")
            elif args.no_ckpt and self.unsaved and self.unsaved.step >= task.plan.total_steps:
                self.record = replace(self.unsaved, total_steps=task.plan.total_steps)
                return None
            position = task.seek(record.step, record.position, same_data)
            self.record = record = replace(record, total_steps=task.plan.total_steps)
            if self.other and record.step >= record.total_steps:
                raise SettingError(
                    "resume.path",
                    f"is at step {record.step}, so no step is left. Raise `max_steps` or `epochs`",
                )
            last = max(args.profile.steps, default=0)
            require(
                last <= record.total_steps, "profile.steps", f"go past step {record.total_steps}, the last"
            )
        if record.step < record.total_steps:
            begin_search(record, task)
        if found and not self.is_finished:
            self._describe(found)
        elif self.unsaved:
            logger.warning(
                f"An earlier start reached step {self.unsaved.step} unsaved, so the run starts again"
            )
        with together():
            self._take_over(args)
        return position

    def _load(self, found: Found, record: Record, optimizer: Optimizer) -> Record:
        # A fetched copy lies in this machine's own `run_dir`.
        if self.own:
            found.folder = self.dir.checkpoints / found.folder.name
        elif "://" in self.args.resume.path:
            found.folder = self.dir.scratch / found.folder.name
        reader, saved = StateReader(found.folder / "state"), found.record
        stored = {
            key.removeprefix("model."): value
            for key, value in reader.stored.items()
            if key.startswith("model.")
        }
        _require_same_shapes(stored, optimizer, found.folder)
        if self.continued:
            is_same = saved.settings["optim.name"] == self.args.optim.name
            require(is_same, "optim.name", "changed. Start a new `run_dir` with `resume.load: weights`")
            optimizer.make_room_for(reader.stored, saved.optimizer)
            reader.load_into({k: v for k, v in optimizer.tensors().items() if k in reader.stored})
            record = replace(record, step=saved.step, epochs_done=saved.epochs_done, position=saved.position)
            record.extra = saved.extra if self.own else {}  # another run's best checkpoint is not here
        else:
            reader.load_into({k: v for k, v in optimizer.tensors().items() if k.startswith("model.")})
            for name, param in optimizer.trained.items():
                if (key := f"optimizer.{name}.z") in reader.stored:  # a schedule-free run's model
                    master = master_of(param)
                    reader.load_into({key: (z := torch.zeros_like(master))})
                    master.copy_(average(master, z, saved.settings["optim.betas"][0]))
            record.step = saved.step if self.args.resume.load == "weights_and_schedule" else 0
        with torch.no_grad():
            for param in optimizer.params:
                param.copy_(master_of(param))
        return record

    def _describe(self, found: Found) -> None:
        step, before, now = self.record.step, found.record.total_steps, self.record.total_steps
        if not step:
            logger.info(f"Starting from the weights of {found.folder}")
            return
        packs = self.record.settings["packs_per_step"]
        logger.info(f"Resuming after step {step} from {found.folder}, with {packs} pack(s) a step")
        if before != now:
            old, new = (
                learning_rate(self.args.optim, step, before),
                learning_rate(self.args.optim, step + 1, now),
            )
            logger.warning(
                f"The run now has {now} steps, not {before}: "
                f"the learning rate jumps from {old:.3g} to {new:.3g}"
            )

    def _take_over(self, args: TrainArgs) -> None:
        """Nothing that the folder or the store held is changed before this point, but for repairs."""
        step, is_finished = self.own.record.step if self.own else 0, self.is_finished
        if get_rank() == 0:
            if not (is_finished and (self.dir.path / "run.json").exists()):
                self.dir.write_record(args, self.record)
            self.dir.restore_metrics(self.continued.folder if self.continued else None)
            if self.store and not is_finished:
                self.store.claim()
                for damaged in self.store.steps():
                    if damaged > step:
                        self.store.withdraw(damaged)
        if self.dir.is_keeper:
            self.dir.tidy(step)
            mark_best(self.dir.checkpoints, self.record)

    @property
    def is_finished(self) -> bool:
        return self.record.step >= self.record.total_steps or has_stopped(self.record, self.args)


def _check_urls(args: TrainArgs) -> None:
    for key, url in (("ckpt_store", args.ckpt_store), ("resume.path", args.resume.path)):
        _, is_url, rest = url.partition("://")
        if is_url and ("@" in rest.partition("/")[0] or "?" in rest):
            raise SettingError(key, "is written to the run's files, so put credentials in the environment")
    if args.ckpt_store and _place(args.ckpt_store) == _place(args.run_dir):
        raise SettingError("ckpt_store", "is `run_dir` itself. Name another place, or leave it empty")


def _place(path: str) -> str:
    path = path.removeprefix("file://")
    return path.rstrip("/") if "://" in path else str(Path(path).expanduser().resolve())


def _catch_up(store: Store, folder: Path, step: int) -> None:
    """The last start may have ended before its upload did."""
    manifest = Manifest.read(folder)
    with suppress(Damaged):
        if store.manifest(step) == manifest:
            return
    logger.info(f"Uploading {folder}, which {store.url} lacks")
    store.withdraw(step)
    store.upload(step, folder, manifest.files)
    store.commit(step, manifest)


def _share_best(store: Store, own: Found) -> None:
    """A new machine's disk lacks the best checkpoint, and so does a new store."""
    if best := best_step(own.record):
        folder = own.folder.with_name(checkpoint_name(best))
        try:
            if best in store.steps():
                store.download(best, folder)
            else:
                verify(folder)
                _catch_up(store, folder, best)
            store.mark(MARKER, marker_of(own.record))
        except Damaged as error:
            logger.warning(f"The best checkpoint is lost: {error}")


def _require_same_shapes(stored: dict[str, Tensor], optimizer: Optimizer, place: object) -> None:
    for name in sorted(stored.keys() | optimizer.trained.keys()):
        there, here = (
            list(side[name].shape) if name in side else "absent" for side in (stored, optimizer.trained)
        )
        if there != here:
            raise UserError(
                f"{place} does not fit what this run trains: {name} is {there} there and {here} here. "
                "Use its model, `lora.enable`, `lora.rank`, `lora.target_modules` and `lora.train_tokens`"
            )
