"""What a run carries on from: its own newest checkpoint, or `resume.path`. A fresh run needs none of it."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from finetune.args import TrainArgs, require
from finetune.build.base_model import BASE, TOWERS, read_label
from finetune.errors import SettingError
from finetune.model.lora import without_token_rows
from finetune.optim.optimizer import Optimizer, learning_rate
from finetune.ranks.group import fail_on_all_ranks, from_all_ranks, get_rank
from finetune.run.find import Found, find_other, find_unsaved, newest_whole
from finetune.run.folder import RunDir, is_same_place
from finetune.run.record import Record, checkpoint_name
from finetune.run.settings import (
    changed_inputs,
    changed_settings,
    inherit,
    refuse_other,
    refuse_own,
    require_same_adapter,
    with_stored_choices,
)
from finetune.run.state import load_adapter, load_all, load_weights, open_state
from finetune.run.store import Mirror, split_url
from finetune.task import Task

logger = logging.getLogger(__name__)


class Earlier:
    """What earlier starts left. Any of the three may be None.

    `own` is this run's checkpoint, and `other` is another run's. `unsaved` is the record of an earlier
    start that logged steps but saved none. The first never comes with either of the others.
    """

    def __init__(self, args: TrainArgs, run_dir: RunDir, mirror: "Mirror | None") -> None:
        self.args = args
        with fail_on_all_ranks():
            found = self._find(run_dir, mirror) if get_rank() == 0 else (None, None, None)
        self.own, self.other, self.unsaved = from_all_ranks(found)[0]
        with fail_on_all_ranks():
            self._bring_to_this_disk(run_dir, mirror)
        # The checkpoint that the run goes on from as if it had never stopped.
        self.continued = self.own
        if self.other and args.resume.load == "all":
            self.continued = self.other

    def _find(
        self, run_dir: RunDir, mirror: "Mirror | None"
    ) -> tuple[Found | None, Found | None, Record | None]:
        resume = self.args.resume
        store = mirror.store if mirror else None
        own = newest_whole(run_dir.checkpoints, store, self._vet_own, "run_dir", is_dry=run_dir.is_dry)
        if own:
            if mirror and not run_dir.is_dry:
                mirror.repair(own.folder, own.record)
            return own, None, None
        unsaved = find_unsaved(run_dir.path)
        if unsaved:
            self._refuse_own(changed_settings(self.args, unsaved))
        if not resume.path:
            return None, None, unsaved
        other = find_other(resume, run_dir.scratch, self._vet_other, run_dir.is_dry)
        if not other and resume.load != "weights":
            raise SettingError(
                "resume.path",
                f"is {resume.path}, which holds no checkpoint with a state. To start from an adapter, "
                "set `resume.load: weights`. To start from a model, set `model_id_or_path`",
            )
        return None, other, unsaved

    def _bring_to_this_disk(self, run_dir: RunDir, mirror: "Mirror | None") -> None:
        """A fetched copy lies in this machine's own `run_dir`. Rank 0 already has its copy."""
        fetches = run_dir.is_keeper and get_rank() > 0
        if self.own:
            self.own.folder = run_dir.checkpoints / self.own.folder.name
            if fetches and mirror:
                mirror.store.download(self.own.record.step, self.own.folder)
        elif self.other and "://" in self.args.resume.path:
            self.other.folder = run_dir.scratch / self.other.folder.name
            if fetches:
                store, _ = split_url(self.args.resume.path)
                store.download(self.other.record.step, self.other.folder)

    def _vet_own(self, record: Record) -> None:
        resume = self.args.resume
        as_before = (record.settings["resume.path"], record.settings["resume.load"])
        is_new_request = resume.path and (resume.path, resume.load) != as_before
        if is_new_request and not (resume.load == "all" and self._path_names_this_run(record.step)):
            raise SettingError(
                "resume.path",
                f"asks for another start, but `run_dir` holds a run at step {record.step}. "
                "Remove `resume.path` to carry that run on, or choose another `run_dir`",
            )
        self._refuse_own(changed_settings(self.args, record))
        self._require_same_optimizer(record)

    def _path_names_this_run(self, step: int) -> bool:
        roots = [root for root in (self.args.run_dir, self.args.ckpt_store) if root]
        ends = ("", "/checkpoints", f"/checkpoints/{checkpoint_name(step)}")
        return any(is_same_place(self.args.resume.path, root + end) for root in roots for end in ends)

    def _vet_other(self, record: Record) -> None:
        require_same_adapter(self.args, record)
        self._refuse_other(changed_settings(self.args, record))
        if self.args.resume.load == "all":
            self._require_same_optimizer(record)

    def _require_same_optimizer(self, record: Record) -> None:
        is_same = record.settings["optim.name"] == self.args.optim.name
        require(is_same, "optim.name", "changed. Start a new `run_dir` with `resume.load: weights`")

    def _refuse_own(self, changes: dict[str, str]) -> None:
        refuse_own(changes, self.args.resume.strict, has_store=bool(self.args.ckpt_store))

    def _refuse_other(self, changes: dict[str, str]) -> None:
        refuse_other(changes, self.args.resume, is_lora=self.args.lora.enable)

    def hidden_inputs(self, today: str) -> tuple[TrainArgs, str | None, str]:
        """The settings with the choices that an earlier start made, its Hub commit, and its date."""
        record = self.continued.record if self.continued else self.unsaved
        if not record:
            return inherit(self.args, self.other), None, today
        before = (record.settings["model_id_or_path"], record.settings.get("model_revision", ""))
        is_same_model = before == (self.args.model_id_or_path, self.args.model_revision)
        hub_commit = record.hub_commit if is_same_model else None
        weights = self.continued.folder / "consolidated" if self.continued else None
        return with_stored_choices(self.args, record, weights), hub_commit, record.date

    @property
    def base_fingerprint(self) -> str:
        """It tells which of a model's two formats was read."""
        found = self.own or self.other
        record = found.record if found else self.unsaved
        return record.fingerprints.get(BASE, "") if record else ""

    @property
    def step_from(self) -> Path | None:
        """The checkpoint whose step the run goes on from. With `resume.load: weights`, it is a new run."""
        if self.other and self.args.resume.load != "weights":
            return self.other.folder
        return self.own.folder if self.own else None

    def vet_inputs(self, fingerprints: dict[str, str]) -> None:
        if self.unsaved:
            self._refuse_own(changed_inputs(fingerprints, self.unsaved))
        if self.own:
            self._refuse_own(changed_inputs(fingerprints, self.own.record))
        if self.other:
            self._refuse_other(changed_inputs(fingerprints, self.other.record))
        elif self.args.resume.path and not self.own:
            path = Path(self.args.resume.path).expanduser()
            base = read_label(path.parent if path.is_file() else path).get("base")  # of an exported adapter
            if base and base.digests and base.digests.get(BASE) != fingerprints.get(BASE):
                self._refuse_other({BASE: f"the {BASE} changed"})

    def finished_unsaved(self, total_steps: int) -> Record | None:
        """A run with `no_ckpt` leaves only its metrics to show that it reached its end."""
        if not self.args.no_ckpt or self.args.resume.path:
            return None
        if self.unsaved and self.unsaved.step >= total_steps:
            return replace(self.unsaved, total_steps=total_steps)
        return None

    def restore(self, record: Record, task: Task, optimizer: Optimizer) -> Any:
        """Loads what was found, and brings `record` up to it. Returns the position in the data."""
        path = self.args.resume.path
        found = self.own or self.other
        same_data = True
        if found:
            self._load(found, record, optimizer)
            same_data = changed_inputs(record.fingerprints, found.record).keys() <= {BASE, TOWERS}
        elif path:
            load_adapter(task.read_adapter(Path(path).expanduser()), optimizer.trained)
            logger.info(f"Starting from the adapter in {path}")
        position = task.seek(record.step, record.position, same_data)
        self.require_steps_left(task.plan.total_steps)
        return position

    def require_steps_left(self, total_steps: int) -> None:
        if self.other and self.args.resume.load != "weights" and self.other.record.step >= total_steps:
            step = self.other.record.step
            raise SettingError(
                "resume.path", f"is at step {step}, so no step is left. Raise `max_steps` or `epochs`"
            )

    def _load(self, found: Found, record: Record, optimizer: Optimizer) -> None:
        saved = found.record
        trained = optimizer.trained
        if not (self.continued or saved.settings["lora.train_tokens"]):  # a stop token may be new to this run
            trained = without_token_rows(trained)
        reader = open_state(found.folder, trained)
        if not self.continued:
            load_weights(reader, saved, trained)
            if self.args.resume.load == "weights_and_schedule":
                record.step = saved.step
            return
        load_all(reader, saved, optimizer)
        record.step = saved.step
        record.epochs_done = saved.epochs_done
        record.position = saved.position
        if self.own:
            record.run_id = saved.run_id
            record.extra = saved.extra  # not another run's: its best checkpoint is not here

    def describe(self, record: Record, is_finished: bool) -> None:
        found = self.own or self.other
        if is_finished:
            is_early = record.step < record.total_steps
            limit = "`early_stopping.patience`" if is_early else "`max_steps` or `epochs`"
            logger.info(f"This run finished at step {record.step}. Raise {limit} to go on")
        elif found and record.step:
            self._describe_resuming(found, record)
        elif found:
            logger.info(f"Starting from the weights of {found.folder}")
        elif self.unsaved:
            logger.warning(
                f"An earlier start reached step {self.unsaved.step} unsaved, so the run starts again"
            )

    def _describe_resuming(self, found: Found, record: Record) -> None:
        packs = record.settings["packs_per_step"]
        logger.info(f"Resuming after step {record.step} from {found.folder}, with {packs} pack(s) a step")
        before, now = found.record.total_steps, record.total_steps
        if before != now:
            self._describe_new_schedule(record.step, before, now)

    def _describe_new_schedule(self, step: int, before: int, now: int) -> None:
        change = f"The run's length changed from {before} to {now} steps"
        last_rate = f"{learning_rate(self.args.optim, step, before):.3g}"
        next_rate = f"{learning_rate(self.args.optim, step + 1, now):.3g}"
        if last_rate == next_rate:
            logger.info(f"{change}. The learning rate stays at {next_rate}")
        else:
            logger.warning(
                f"{change}, so it now follows the schedule of a {now}-step run. "
                f"The rate was {last_rate} at step {step}, and will be {next_rate} at step {step + 1}"
            )
