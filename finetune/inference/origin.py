"""What a stored run says of its inputs: where they were, and what they held."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from finetune.build.fingerprint import BASE, TOWERS, BaseFingerprint
from finetune.errors import UserError
from finetune.run.record import STARTED_IN

logger = logging.getLogger(__name__)


@dataclass
class Origin:
    """Empty for a model that no run of ours wrote."""

    record: dict[str, Any] = field(default_factory=dict)
    run_dir: Path | None = None  # where the run is now, if the checkpoint still lies in it
    checkpoint: Path | None = None

    @property
    def settings(self) -> dict[str, Any]:
        return self.record.get("settings", {})

    @property
    def fingerprints(self) -> dict[str, str]:
        return self.record.get("fingerprints", {})

    @property
    def base_fingerprint(self) -> BaseFingerprint:
        digests = {name: digest for name, digest in self.fingerprints.items() if name in (BASE, TOWERS)}
        return BaseFingerprint(digests, self.settings.get("backend", "own"), self.record.get("hub_commit"))

    @property
    def folders(self) -> list[Path]:
        """Where its relative paths start: where it was started, and where that folder is now if it moved."""
        started_in = self.record.get("extra", {}).get(STARTED_IN)
        folders = [Path(started_in)] if started_in else []
        written = Path(self.settings.get("run_dir", "")).parts
        if self.run_dir:
            above = len(self.run_dir.parts) - len(written)
            if above > 0 and self.run_dir.parts[above:] == written:
                folders.append(Path(*self.run_dir.parts[:above]))
        return [folder for folder in folders if folder.is_dir()]

    def moved_along(self, place: Any) -> Any:
        """A data file that lay in the run's folder, as those of `fit` do, is sought where that is now."""
        if not (self.run_dir and place and isinstance(place, str)):
            return place
        written = Path(place).expanduser()
        was_inside = written.parent == Path(self.settings["run_dir"]).expanduser()
        moved = self.run_dir / written.name
        return str(moved) if was_inside and moved.is_file() else place

    def base_folder(self, stored: str) -> str:
        """For a base that was a folder. `stored` is its absolute path, if the checkpoint has that."""
        written = Path(self.settings["model_id_or_path"]).expanduser()
        if written.is_absolute():
            return stored or str(written)
        places = [Path(stored)] if stored else []
        places += [folder / written for folder in (*self.folders, Path.cwd())]
        return str(next(filter(Path.is_dir, places), places[0]))


def report_other_base(name: str, is_given: bool) -> None:
    """Refuses, unless the user named it with --base."""
    problem = f"{name} is not the model that this run was tuned from: its weights or its config differ"
    if not is_given:
        raise UserError(f"{problem}. Name the right one with --base, or this one to use it regardless")
    logger.warning(f"{problem}. Going on, as --base names it")
