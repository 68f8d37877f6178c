"""Turns the arguments of one job into files and flags, and runs it."""

import contextlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from onnx_qat import _native
from onnx_qat._data import Stored, Writer, is_whole
from onnx_qat._display import Display
from onnx_qat._engine import suggest_installed_onnxruntime
from onnx_qat._kept import KeptData
from onnx_qat._models import is_path, serialized
from onnx_qat._options import spelled
from onnx_qat._result import Result
from onnx_qat.errors import Error, InvalidOptionError, IoError

DATA_KEYWORDS = ("data", "eval_data")


def call(command: str, model: Any, keywords: dict[str, Any]) -> Result:
    """Does what the command would with these keywords as its flags."""
    suggest_installed_onnxruntime()
    with contextlib.ExitStack() as cleanup:
        job = _Job(command, keywords, cleanup)
        try:
            return job.run(model)
        except Error as error:
            if len(error.args) == 1:
                error.args = (job.reworded(error.args[0]),)
            raise


class _Job:
    """One call. What it writes for its own use is removed by `cleanup`."""

    def __init__(self, command: str, keywords: dict[str, Any], cleanup: contextlib.ExitStack) -> None:
        self._command = command
        self._keywords = {keyword: value for keyword, value in keywords.items() if value is not None}
        self._cleanup = cleanup
        self._scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="onnx-qat-")))
        self._stand_ins: dict[str, str] = {}
        """The keyword that each of our own files stands for."""
        self._display = Display(self._keywords.pop("progress", None), self.reworded)
        cleanup.callback(self._display.clear_bar)

    def run(self, model: Any) -> Result:
        keywords = self._keywords
        model_path = self._model_path("model", model)
        if "float_model" in keywords:
            keywords["float_model"] = self._model_path("float_model", keywords["float_model"])
        if isinstance(keywords.get("classes"), list | tuple):
            # Names may hold commas, which divide them on a command line.
            keywords["classes"] = self._write("classes", "".join(f"{name}\n" for name in keywords["classes"]).encode())
        metric = _checked(keywords.pop("metric")) if callable(keywords.get("metric")) else None
        self._store_data(model_path)
        values, summary = self._native_call(model_path).run(self._display, metric)
        report = Path(keywords["report"]).read_text(encoding="utf-8") if "report" in keywords else None
        return Result(json.loads(values), self.reworded(summary), report)

    def reworded(self, text: str) -> str:
        """Returns a text with keywords in place of flags and of our own files."""
        for path, keyword in self._stand_ins.items():
            text = text.replace(path, f"`{keyword}`")
        return _native.with_keywords(self._command, text)

    def _native_call(self, model: str) -> _native.Call:
        spellings = [(keyword, spelled(keyword, value)) for keyword, value in self._keywords.items()]
        return _native.Call(self._command, model, spellings)

    def _model_path(self, keyword: str, model: Any) -> str:
        return os.fsdecode(model) if is_path(model) else self._write(keyword, serialized(keyword, model))

    def _write(self, keyword: str, contents: bytes) -> str:
        path = self._scratch / keyword
        with _as_io_error(keyword):
            path.write_bytes(contents)
        self._stand_ins[str(path)] = keyword
        return str(path)

    def _store_data(self, model: str) -> None:
        """Replaces the data in memory by paths."""
        keywords = self._keywords
        given = {name: keywords[name] for name in DATA_KEYWORDS if name in keywords and not is_path(keywords[name])}
        is_training = self._command == "finetune"
        loader_batch_size = getattr(given.get("data"), "batch_size", None)
        if is_training and isinstance(loader_batch_size, int):
            keywords.setdefault("batch_size", loader_batch_size)
        # A wrong keyword is refused before any batch is read.
        keywords.update({name: name for name in given})
        samples_needed = self._native_call(model).samples_needed()

        kept = self._kept_data() if is_training and not all(map(is_whole, given.values())) else None
        stored: dict[str, Stored] = kept.stored() if kept else {}
        for name, data in given.items():
            if name in stored:
                self._display.notice(f"the run goes on with the `{name}` that it began with")
            else:
                folder = (kept.folder if kept and not is_whole(data) else self._scratch) / name
                writer = Writer(name, model, folder, self._display)
                stored[name] = writer.store(data, samples_needed if name == "data" else None)
            keywords[name] = stored[name].path
            self._stand_ins[str(stored[name].path)] = name
        if kept:
            kept.record(stored)
            if "data" in given and stored["data"].keeps_batches:
                keywords.setdefault("no_shuffle", True)

    def _kept_data(self) -> KeptData:
        out = self._keywords["out"]
        artifacts = self._keywords.get("artifacts")
        if not is_path(out) or not Path(out).absolute().name or "\0" in os.fspath(out):
            raise InvalidOptionError(f"`out` must be the path of a model, not {out!r}")
        if artifacts is not None and not is_path(artifacts):
            raise InvalidOptionError(f"`artifacts` must be the path of a folder, not {artifacts!r}")
        with _as_io_error("data"):
            kept = KeptData(
                Path(out).absolute(), Path(artifacts) if artifacts else None, bool(self._keywords.get("resume"))
            )
        return self._cleanup.enter_context(kept)


def _checked(metric: Callable[..., Any]) -> Callable[..., float]:
    """Returns a metric that refuses a result which is no number."""

    def score(*arguments: Any) -> float:
        value = metric(*arguments)
        try:
            return float(value)
        except (RuntimeError, TypeError, ValueError) as error:
            raise InvalidOptionError(f"`metric` must return one number, but returned {value!r:.100}") from error

    return score


@contextlib.contextmanager
def _as_io_error(keyword: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise IoError(f"cannot store `{keyword}`: {error}") from error
