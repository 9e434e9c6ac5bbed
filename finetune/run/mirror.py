"""Keeps `ckpt_store` in step with the checkpoints on disk."""

import logging
from contextlib import suppress
from pathlib import Path

from finetune.errors import SharedError
from finetune.ranks.distributed import get_rank, together
from finetune.run.best import MARKER, best_step, marker_of
from finetune.run.manifest import Manifest, checkpoint_name
from finetune.run.read_back import Damaged, read_manifest, verify
from finetune.run.record import Record
from finetune.run.store import Store

logger = logging.getLogger(__name__)


class Mirror:
    def __init__(self, url: str, keep: int | None) -> None:
        self.keep = keep
        with together():
            self.store = Store(url)
            self.store.check_access()

    def upload(self, folder: Path, record: Record, own_files: list[str], manifest: Manifest) -> None:
        """A new checkpoint. Every rank sends the files that it wrote."""
        store = self.store
        try:
            with together():
                if get_rank() == 0:
                    store.require_claim()
            with together():
                store.upload(record.step, folder, own_files)
            with together():
                if get_rank() == 0:
                    store.require_claim()
                    store.commit(record.step, manifest)
                    store.mark(MARKER, marker_of(record))
                    store.prune(self.keep, record.step, best_step(record))
        except SharedError as error:
            raise SharedError(f"Saved {folder}, but the upload failed. {error}") from error
        logger.info(f"Uploaded {store.place(record.step)}")

    def take_over(self, step: int, keep: int | None) -> None:
        """On rank 0, for a run that goes on from `step`. Any later checkpoint is damaged."""
        self.keep = keep  # which may be the stored run's
        self.store.claim()
        for later in self.store.steps():
            if later > step:
                self.store.withdraw(later)

    def repair(self, newest: Path, record: Record) -> None:
        """On rank 0: afterwards the disk and the store both hold the newest checkpoint and the best."""
        self._catch_up(newest, record.step)
        best = best_step(record)
        if not best:
            return
        folder = newest.with_name(checkpoint_name(best))
        try:
            if best in self.store.steps():
                self.store.download(best, folder)  # a new machine's disk lacks it
            else:
                verify(folder)
                self._catch_up(folder, best)  # and so does a new store
            self.store.mark(MARKER, marker_of(record))
        except Damaged as error:
            logger.warning(f"The best checkpoint is lost: {error}")

    def _catch_up(self, folder: Path, step: int) -> None:
        """The last start may have ended before its upload did."""
        manifest = read_manifest(folder)
        with suppress(Damaged):
            if self.store.manifest(step) == manifest:
                return
        logger.info(f"Uploading {folder}, which {self.store.url} lacks")
        self.store.withdraw(step)
        self.store.upload(step, folder, manifest.files)
        self.store.commit(step, manifest)
