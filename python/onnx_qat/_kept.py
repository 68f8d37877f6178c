"""Keeps the batches of an interrupted `finetune`, as a loader would not give the same ones again."""

import json
import shutil
import tempfile
import time
from pathlib import Path
from types import TracebackType

from onnx_qat._data import Stored

# Written last, so that a folder with it is complete.
INDEX = "index.json"


class KeptData:
    """A folder beside the output. It outlives its `with` block only if that fails and leaves a run to resume."""

    def __init__(self, out: Path, artifacts: Path | None, resumes: bool) -> None:
        self._out = out
        self._run = artifacts or out.with_name(f"{out.name}.qat-run")
        self._start = time.time()
        earlier = self._complete_folders() if resumes and self._run.is_dir() else []
        self.is_reused = bool(earlier)
        self.folder = earlier[-1] if earlier else self._new_folder()

    def stored(self) -> dict[str, Stored]:
        """Returns what the interrupted run was given, by keyword."""
        entries = json.loads((self.folder / INDEX).read_text()) if self.is_reused else {}
        return {keyword: Stored(self.folder / path, in_order) for keyword, (path, in_order) in entries.items()}

    def record(self, stored: dict[str, Stored]) -> None:
        """Notes that the folder is complete, and what it holds."""
        own = {keyword: data for keyword, data in stored.items() if data.path.is_relative_to(self.folder)}
        entries = {key: (str(data.path.relative_to(self.folder)), data.keeps_batches) for key, data in own.items()}
        (self.folder / INDEX).write_text(json.dumps(entries))

    def __enter__(self) -> "KeptData":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if error is None:
            obsolete = {self.folder, *self._complete_folders()}
        elif self._has_saved():
            obsolete = set(self._complete_folders()) - {self.folder}
        else:
            obsolete = set() if self.is_reused else {self.folder}
        for folder in obsolete:
            shutil.rmtree(folder, ignore_errors=True)

    def _prefix(self) -> str:
        return f"{self._out.name}.qat-data-"

    def _new_folder(self) -> Path:
        self._out.parent.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=self._prefix(), dir=self._out.parent))

    def _complete_folders(self) -> list[Path]:
        """Returns the folders of all runs for this output, oldest first."""
        folders = [path for path in self._out.parent.iterdir() if path.name.startswith(self._prefix())]
        indices = [folder / INDEX for folder in folders if (folder / INDEX).is_file()]
        return [index.parent for index in sorted(indices, key=lambda index: index.stat().st_mtime)]

    def _has_saved(self) -> bool:
        """Whether the run has written a checkpoint since this was made."""
        return any(path.stat().st_mtime >= self._start for path in self._run.glob("*.safetensors"))
