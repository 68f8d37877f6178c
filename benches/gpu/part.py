"""What the parts of the kit share: a deadline, the commands that must keep to it, and the files of results."""

import contextlib
import json
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from tests.python.support.commands import Binaries
from tests.python.support.paths import REPOSITORY

# This leaves time to unpack the kit and to report, within eight minutes.
MAX_SECONDS = 450

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Outcome:
    """How a command ended."""

    # Its exit status, or None if the time was up first.
    status: int | None
    stdout: str = ""
    stderr: str = ""

    def problem(self) -> str:
        """Says why it did not succeed."""
        return "the time was up" if self.status is None else f"exit {self.status}: {self.stderr.strip()[-1500:]}"


class Part:
    """One run of one part."""

    def __init__(self, binaries: Binaries, device: str, stem: Path) -> None:
        """Starts the clock, and the files of results, whose paths are `stem` with a suffix."""
        self.binaries = binaries
        self.qat = binaries.folder / "qat"
        self.device = device
        self.cores = len(os.sched_getaffinity(0))
        self.start = time.monotonic()
        stem.parent.mkdir(parents=True, exist_ok=True)
        self.text = stem.with_suffix(".txt").open("w")
        self.records = stem.with_suffix(".jsonl").open("w")
        self.lock = threading.Lock()

    def seconds(self) -> float:
        return time.monotonic() - self.start

    def record(self, text: str, **figures: object) -> None:
        """Prints and writes one result at once, so that it outlasts a machine that is taken away."""
        with self.lock:
            print(text, flush=True)
            print(text, file=self.text, flush=True)
            if figures:
                print(json.dumps(figures), file=self.records, flush=True)

    def run(self, *command: object, until: float = MAX_SECONDS) -> Outcome:
        """Runs a command, and ends it with all that it has started once the part is `until` seconds old."""
        if self.seconds() >= until:
            return Outcome(None)
        pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "errors": "replace"}
        with subprocess.Popen(list(map(str, command)), cwd=REPOSITORY, start_new_session=True, **pipes) as process:
            try:
                output = process.communicate(timeout=until - self.seconds())
                return Outcome(process.returncode, *output)
            except subprocess.TimeoutExpired:
                end_group(process.pid)
                return Outcome(None, *process.communicate())
            except BaseException:
                end_group(process.pid)
                raise

    def run_json(self, *command: object) -> Any:
        """Returns the JSON that a command prints, or None if it does not end well. A failure is recorded."""
        outcome = self.run(*command)
        if outcome.status:
            self.record(f"{' '.join(map(str, command))}: {outcome.problem()}")
        return json.loads(outcome.stdout) if outcome.status == 0 else None

    def on_all_cores(self, work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        with ThreadPoolExecutor(self.cores) as pool:
            return list(pool.map(work, items))


def end_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)
