"""Copies the metrics files to TensorBoard, Weights & Biases and MLflow.

Each tracker has a thread, so one that is slow or broken cannot hold a step up. Each start offers it
the whole history, and it takes what it lacks. That continues curves and fills gaps alike.
"""

import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

from finetune.args import MlflowArgs, WandbArgs, require
from finetune.errors import import_extra
from finetune.ranks.group import get_rank
from finetune.run.record import Record
from finetune.run_dir import read_metrics

logger = logging.getLogger(__name__)

CLOSE_SECONDS = 60.0
# Read when the libraries are imported.
NO_TELEMETRY = {
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
}


class Point(NamedTuple):
    step: int
    name: str  # such as train/loss
    value: float


def _points(kind: str, row: dict[str, Any]) -> list[Point]:
    values = ((key, value) for key, value in row.items() if key != "step" and value is not None)
    return [Point(row["step"], f"{kind}/{key}", value) for key, value in values]


def import_trackers(tensorboard: bool, wandb: WandbArgs, mlflow: MlflowArgs) -> list[str]:
    """Returns the names of those that are switched on. Only rank 0 has any."""
    uses_mlflow = mlflow.tracking_uri or mlflow.experiment_name
    if uses_mlflow:
        has_uri = bool(mlflow.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI"))
        require(has_uri, "mlflow.tracking_uri", "is missing. Name a server or a folder")
    chosen = {"tensorboard": tensorboard, "wandb": wandb.project, "mlflow": uses_mlflow}
    names = [name for name, is_on in chosen.items() if is_on and get_rank() == 0]
    for name in names:
        os.environ.update(NO_TELEMETRY)
        import_extra(name, name, f"Logging to {name}")
    if "wandb" in names and not wandb.offline:
        _warn_if_wandb_cannot_send()
    return names


def _warn_if_wandb_cannot_send() -> None:
    """The client would go on without sending, or only fail once the model is loaded."""
    import wandb
    from requests.utils import get_netrc_auth

    settings = wandb.Settings()
    try:
        settings.update_from_system_settings()
        settings.update_from_env_vars(dict(os.environ))
    except Exception:  # the tracker meets the same fault, and reports it
        return
    has_key = settings.api_key or settings.identity_token_file or get_netrc_auth(settings.base_url)
    if settings.mode == "disabled":
        logger.warning("`wandb.project` has no effect, as WANDB_MODE or `wandb disabled` turned W&B off")
    elif not has_key and settings.mode not in ("offline", "dryrun"):
        logger.warning(
            "`wandb.project` has no effect without a key. Set WANDB_API_KEY, run `wandb login`, "
            "or set `wandb.offline: true`"
        )


class Trackers:
    def __init__(
        self, names: list[str], wandb: WandbArgs, mlflow: MlflowArgs, folder: Path, record: Record
    ) -> None:
        self.names, self.wandb, self.mlflow = names, wandb, mlflow
        self.folder, self.record = folder, record
        self.was_cut_short = False
        self.feeds: dict[threading.Thread, SimpleQueue[list[Point] | None]] = {}

    def __enter__(self) -> "Trackers":
        writers = {"tensorboard": self._to_tensorboard, "wandb": self._to_wandb, "mlflow": self._to_mlflow}
        for name in self.names:
            rows = ((kind, row) for kind in ("train", "eval") for row in read_metrics(self.folder, kind))
            queue: SimpleQueue[list[Point] | None] = SimpleQueue()
            queue.put(sorted(point for kind, row in rows for point in _points(kind, row)))
            writer = writers[name]
            thread = threading.Thread(target=_guarded, args=(name, writer, queue), name=name, daemon=True)
            self.feeds[thread] = queue
            thread.start()
        return self

    def log(self, kind: str, row: dict[str, Any]) -> None:
        for thread, queue in self.feeds.items():
            if thread.is_alive():
                queue.put(_points(kind, row))

    def __exit__(self, kind: type | None, *_: object) -> None:
        self.was_cut_short = kind is not None
        deadline = time.monotonic() + CLOSE_SECONDS
        for queue in self.feeds.values():
            queue.put(None)
        for thread in self.feeds:
            thread.join(max(deadline - time.monotonic(), 0))
            if thread.is_alive():
                logger.warning(f"{thread.name} did not finish in {CLOSE_SECONDS:g} s, and may lack steps")

    def _to_tensorboard(self, batches: Iterator[list[Point]]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        for earlier in (self.folder / "tensorboard").glob("events.out.tfevents.*.finetune"):
            earlier.unlink()  # it may hold steps that came after the checkpoint
        with SummaryWriter(self.folder / "tensorboard", flush_secs=10, filename_suffix=".finetune") as writer:
            for batch in batches:
                for step, name, value in batch:
                    writer.add_scalar(name, value, step)

    def _to_wandb(self, batches: Iterator[list[Point]]) -> None:
        import wandb

        # Only the settings and the metrics are sent: nothing of the machine, the code or the console.
        settings = wandb.Settings(
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
            disable_git=True,
            save_code=False,
            console="off",
            quiet=True,
            login_timeout=1,  # nobody is there to type a key
            finish_timeout=CLOSE_SECONDS,
        )
        run = wandb.init(
            project=self.wandb.project,
            name=self.wandb.run_name or self.folder.resolve().name,
            id=self.record.run_id,
            resume="allow",
            reinit="create_new",
            mode="offline" if self.wandb.offline else None,
            dir=self.folder,
            config=self.record.settings,
            settings=settings,
        )
        first_new = run.step  # after what the server has. Offline, each start writes the whole history
        for batch in batches:
            for step, name, value in batch:
                if step >= first_new:
                    run.log({name: value}, step=step)
        run.finish(exit_code=1 if self.was_cut_short else 0)

    def _to_mlflow(self, batches: Iterator[list[Point]]) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Metric, Param

        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")  # or a folder is refused as a store
        client = MlflowClient(os.path.expanduser(self.mlflow.tracking_uri) or None)
        title = self.mlflow.experiment_name or "lean-finetune"
        known = client.get_experiment_by_name(title)
        experiment = known.experiment_id if known else client.create_experiment(title)
        earlier = client.search_runs([experiment], f"tags.finetune_run = '{self.record.run_id}'")
        if earlier:
            run = earlier[0]
            client.update_run(run.info.run_id, "RUNNING")
        else:
            tags = {"finetune_run": self.record.run_id}
            run = client.create_run(experiment, tags=tags, run_name=self.folder.resolve().name)
            params = [Param(key, str(value)) for key, value in self.record.settings.items()]
            client.log_batch(run.info.run_id, params=params)
        run_id = run.info.run_id
        last = {
            name: max(m.step for m in client.get_metric_history(run_id, name)) for name in run.data.metrics
        }
        for batch in batches:
            now = int(1000 * time.time())
            new = [Metric(name, value, now, step) for step, name, value in batch if step > last.get(name, -1)]
            client.log_batch(run_id, new)
        client.set_terminated(run_id, "KILLED" if self.was_cut_short else "FINISHED")


def _guarded(
    name: str, writer: Callable[[Iterator[list[Point]]], None], queue: SimpleQueue[list[Point] | None]
) -> None:
    def batches() -> Iterator[list[Point]]:
        """All that is waiting goes in one batch, so a distant server keeps up."""
        while True:
            waiting = [queue.get() for _ in range(max(queue.qsize(), 1))]
            yield [point for points in waiting for point in points or ()]
            if waiting[-1] is None:
                return

    try:
        writer(batches())
    except Exception as error:  # each library raises its own kinds
        cause = re.sub(r"(?<=://)\S*@|(?<=\?)\S+", "***", str(error))  # a URL may hold a password
        logger.warning(f"Logging to {name} failed, and the run goes on without it: {cause}")
