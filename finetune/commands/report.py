"""`finetune report`: runs' curves, data and settings on one page that needs no network."""

from pathlib import Path

from finetune.errors import UserError, require
from finetune.files import whole_text_file
from finetune.monitoring.report import HEAD, page

MAX_RUNS = 100


def report(*run_dirs: str, out: str = "") -> None:
    """Draw one or more runs on a page: report.html in the first folder, or --out FILE.

    Example:
        finetune report runs/first runs/second --out both.html
    """
    runs = [run for given in run_dirs for run in _runs_in(Path(given).expanduser())]
    require(0 < len(runs) <= MAX_RUNS, "finetune report", f"takes from 1 to {MAX_RUNS} runs")
    path = (Path(out) if out else Path(run_dirs[0], "report.html")).expanduser()
    try:
        if path.exists():
            with path.open("rb") as file:
                is_report = file.read(len(HEAD)) == HEAD.encode()
            require(is_report, str(path), "exists and is not a report. Name another file with --out")
        with whole_text_file(path, may_replace=True) as output:
            output.write(page(runs))
    except OSError as error:
        raise UserError(f"Cannot make {path}: {error}. Fix that, or name another file with --out") from error
    print(f"Wrote {path}")


def _runs_in(folder: Path) -> list[Path]:
    """The run in `folder`, and any cv or sweep runs directly inside it."""
    runs = [folder, *folder.glob("fold_*"), *folder.glob("*=*")]
    runs = [run for run in runs if (run / "run.json").is_file()]
    require(bool(runs), str(folder), "holds no run. Name the `run_dir` of `train`, `cv` or `sweep`")
    return sorted(runs, key=lambda run: (len(str(run)), run))
