"""Runs `qat`, `qat-gen` and other programs."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any


def run(*command: object, cwd: Path | None = None, timeout: float | None = None) -> str:
    """Runs a program, asserts that it succeeds, and returns its standard output."""
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, cwd=cwd, timeout=timeout)
    assert done.returncode == 0, f"{' '.join(words)[:300]} exited {done.returncode}: {done.stderr.strip()[-600:]}"
    return done.stdout


@dataclass(frozen=True)
class Binaries:
    """The two commands of one build."""

    folder: Path
    # The seconds that one command may take.
    timeout: float | None = None

    @classmethod
    def at(cls, folder: str) -> "Binaries":
        """Takes the folder from a command line."""
        return cls(Path(folder).resolve())

    def qat(self, *words: object, cwd: Path | None = None) -> str:
        """Runs `qat`, and returns its standard output."""
        return run(self.folder / "qat", *words, cwd=cwd, timeout=self.timeout)

    def qat_json(self, *words: object, cwd: Path | None = None) -> Any:
        """Runs `qat` with `--json`, and returns what it printed, parsed."""
        return json.loads(self.qat(*words, "--json", cwd=cwd))

    def qat_gen(self, *words: object) -> str:
        """Runs `qat-gen`, and returns its standard output."""
        return run(self.folder / "qat-gen", *words, timeout=self.timeout)
