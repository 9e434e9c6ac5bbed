"""A Python process with a log and a time limit."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).parent.parent


class Job:
    """Starts at once. Leaving its `with` block ends it, and all that it started."""

    def __init__(self, name: str, arguments: list[str], log: Path, env: dict[str, str] | None = None) -> None:
        self.name = name
        self.log = log
        self.timed_out = False
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-u", *arguments],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                cwd=ROOT,
                env=os.environ | (env or {}),
                process_group=0,
            )

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *_: object) -> None:
        if self.process.returncode is None:
            self.stop()

    def stop(self) -> None:
        self._signal(signal.SIGKILL)
        self.process.wait()

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._signal(signal.SIGCONT)

    def _signal(self, number: int) -> None:
        if self.process.returncode is None:  # afterwards, its id may be another's
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, number)

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def send_line(self) -> None:
        with suppress(BrokenPipeError):  # it has ended, which `finish` will report
            self.process.stdin.write(b"\n")

    def finish(self, timeout: float | None) -> str:
        """Waits for the end. Returns what went wrong, if anything, and then shows the log's tail."""
        if self.timed_out:
            return "timed out"
        try:
            self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            self.stop()
            self.timed_out = True
            return self._failed("timed out")
        if self.process.returncode == 0:
            return ""
        return self._failed("out of memory" if "out of memory" in self.output().lower() else "failed")

    def _failed(self, problem: str) -> str:
        print(f"{self.name}: {problem}. Its output ends:\n{self.output()[-2500:]}", file=sys.stderr)
        return problem
