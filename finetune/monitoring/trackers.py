"""Copies the metrics files to TensorBoard, Weights & Biases and MLflow.

Each tracker has a thread, so one that is slow or broken cannot hold a step up.
On every start or resume, each tracker is sent the whole history, and logs the steps that it lacks.
"""

import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue

from finetune.args import TrainArgs
from finetune.errors import import_extra, require
from finetune.ranks.group import get_rank
from finetune.run.record import Record
from finetune.run_dir import read_metrics

logger = logging.getLogger(__name__)

CLOSE_SECONDS = 60.0
NO_TELEMETRY = {  # environment variables, which must be set before the libraries are imported
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
}

Row = dict[str, float]  # a line of a metrics file
SendRow = Callable[[str, Row], None]  # takes "train" or "eval", and the row
Point = tuple[float, str, float]  # a step, a name such as train/loss, and a value


def require_trackers(args: TrainArgs) -> None:
    """Refuses a tracker that cannot work, before any weights are loaded."""
    if args.mlflow.experiment_name:
        has_uri = bool(args.mlflow.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI"))
        require(has_uri, "mlflow.tracking_uri", "is missing. Name a server or a folder")
    for name in _writers(args):
        os.environ.update(NO_TELEMETRY)
        import_extra(name, name, f"Logging to {name}")
        if name == "wandb" and not args.wandb.offline:
            _warn_if_wandb_cannot_send()


@contextmanager
def open_trackers(args: TrainArgs, folder: Path, record: Record) -> Iterator[SendRow]:
    """Gives the function that sends a row to each tracker that is on."""
    feeds = [_Feed(name, writer, args, folder, record) for name, writer in _writers(args).items()]
    for feed in feeds:
        feed.start()

    def send(kind: str, row: Row) -> None:
        for feed in filter(_Feed.is_alive, feeds):
            feed.queue.put(_points(kind, row))

    try:
        yield send
        for feed in feeds:
            feed.has_run_finished = True
    finally:
        deadline = time.monotonic() + CLOSE_SECONDS
        for feed in feeds:
            feed.queue.put(None)
        for feed in feeds:
            feed.join(max(deadline - time.monotonic(), 0))
            if feed.is_alive():
                logger.warning(f"{feed.name} did not finish in {CLOSE_SECONDS:g} s, and may lack steps")


class _Feed(threading.Thread):
    """Runs one tracker's writer. None on the queue ends it."""

    def __init__(self, name: str, writer: Callable, args: TrainArgs, folder: Path, record: Record) -> None:
        super().__init__(name=name, daemon=True)
        self.writer, self.args, self.folder, self.record = writer, args, folder, record
        self.has_run_finished = False
        self.queue: SimpleQueue[list[Point] | None] = SimpleQueue()
        history = ((kind, row) for kind in ("train", "eval") for row in read_metrics(folder, kind))
        self.queue.put(sorted(point for kind, row in history for point in _points(kind, row)))

    def run(self) -> None:
        try:
            self.writer(self)
        except Exception as error:  # each library raises its own kinds
            cause = re.sub(r"(?<=://)\S*@|(?<=\?)\S+", "***", str(error))  # a URL may hold a password
            logger.warning(f"Logging to {self.name} failed, and the run goes on without it: {cause}")

    def batches(self) -> Iterator[list[Point]]:
        """Yields all queued points as one batch each time, so that a slow server keeps up."""
        while True:
            waiting = [self.queue.get() for _ in range(max(self.queue.qsize(), 1))]
            yield [point for points in waiting for point in points or ()]
            if waiting[-1] is None:
                return


def _points(kind: str, row: Row) -> list[Point]:
    keys = [key for key in row if key != "step" and row[key] is not None]
    return [(row["step"], f"{kind}/{key}", row[key]) for key in keys]


def _writers(args: TrainArgs) -> dict[str, Callable[[_Feed], None]]:
    """The enabled trackers' writers, by package name. Only rank 0 has any."""
    writers = [
        ("tensorboard", _to_tensorboard, args.tensorboard),
        ("wandb", _to_wandb, args.wandb.project),
        ("mlflow", _to_mlflow, args.mlflow.tracking_uri or args.mlflow.experiment_name),
    ]
    return {name: writer for name, writer, is_on in writers if is_on and get_rank() == 0}


def _to_tensorboard(feed: _Feed) -> None:
    from torch.utils.tensorboard import SummaryWriter

    folder = feed.folder / "tensorboard"
    for earlier in folder.glob("events.out.tfevents.*.finetune"):
        earlier.unlink()  # an old event file may hold steps later than the checkpoint resumed from
    with SummaryWriter(folder, flush_secs=10, filename_suffix=".finetune") as writer:
        for batch in feed.batches():
            for step, name, value in batch:
                writer.add_scalar(name, value, step)


def _warn_if_wandb_cannot_send() -> None:
    """Warns early if W&B is disabled or has no key. Its client would stay silent, or fail after loading."""
    import wandb
    from requests.utils import get_netrc_auth

    settings = wandb.Settings()
    try:
        settings.update_from_system_settings()
        settings.update_from_env_vars(dict(os.environ))
    except Exception:  # `wandb.init` will hit the same error later, and it is reported then
        return
    has_key = settings.api_key or settings.identity_token_file or get_netrc_auth(settings.base_url)
    if settings.mode == "disabled":
        logger.warning("`wandb.project` has no effect, as WANDB_MODE or `wandb disabled` turned W&B off")
    elif not has_key and settings.mode not in ("offline", "dryrun"):
        logger.warning(
            "`wandb.project` has no effect without a key. Set WANDB_API_KEY, run `wandb login`, "
            "or set `wandb.offline: true`"
        )


def _to_wandb(feed: _Feed) -> None:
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
        project=feed.args.wandb.project,
        name=feed.args.wandb.run_name or feed.folder.resolve().name,
        id=feed.record.run_id,
        resume="allow",
        reinit="create_new",
        mode="offline" if feed.args.wandb.offline else None,
        dir=feed.folder,
        config=feed.record.settings,
        settings=settings,
    )
    first_new = run.step  # the first step that the server lacks. Offline, the whole history is rewritten
    for batch in feed.batches():
        for step, name, value in batch:
            if step >= first_new:
                run.log({name: value}, step=step)
    run.finish(exit_code=0 if feed.has_run_finished else 1)


def _to_mlflow(feed: _Feed) -> None:
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param

    os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")  # else MLflow refuses a local folder
    client = MlflowClient(os.path.expanduser(feed.args.mlflow.tracking_uri) or None)
    title = feed.args.mlflow.experiment_name or "lean-finetune"
    known = client.get_experiment_by_name(title)
    experiment = known.experiment_id if known else client.create_experiment(title)
    earlier = client.search_runs([experiment], f"tags.finetune_run = '{feed.record.run_id}'")
    if earlier:
        run = earlier[0]
        client.update_run(run.info.run_id, "RUNNING")
    else:
        tags = {"finetune_run": feed.record.run_id}
        run = client.create_run(experiment, tags=tags, run_name=feed.folder.resolve().name)
        params = [Param(key, str(value)) for key, value in feed.record.settings.items()]
        client.log_batch(run.info.run_id, params=params)
    run_id = run.info.run_id
    last = {name: max(m.step for m in client.get_metric_history(run_id, name)) for name in run.data.metrics}
    for batch in feed.batches():
        now = int(1000 * time.time())
        new = [Metric(name, value, now, step) for step, name, value in batch if step > last.get(name, -1)]
        client.log_batch(run_id, new)
    client.set_terminated(run_id, "FINISHED" if feed.has_run_finished else "KILLED")
