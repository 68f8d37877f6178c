"""Writes the data that Python holds to files, from which a job reads any sample as often as it needs."""

import contextlib
import itertools
import json
import math
import shutil
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_qat import _native
from onnx_qat._arrays import as_array, as_numbers
from onnx_qat._display import Display
from onnx_qat._recordings import has_recording, with_file
from onnx_qat._sources import Source
from onnx_qat.errors import InvalidDataError, IoError

# Data of a known length is taken whole up to both of these, so that it gives the same result as a file.
SMALL_BYTES = 64 << 20
SMALL_SAMPLES = 1 << 16
# A job may join many texts into one sample, so its need for samples says little about them.
MAX_ROWS = 1_000_000
LABEL_NAMES = {"label", "labels", "target", "targets", "y"}


@dataclass
class Stored:
    """Data on disk."""

    path: Path
    keeps_batches: bool = False
    """Whether it is best read in order: its batches are shuffled already, and differ in their shapes."""


def is_whole(data: Any) -> bool:
    """Whether the data is all in memory as columns, rather than a series of batches."""
    if isinstance(data, tuple):
        # Labels as a list of numbers are no batch either.
        return any(_is_array(own) or (isinstance(own, list) and all(map(_is_scalar, own))) for own in data)
    if isinstance(data, list) and data and all(map(_is_array, data)):
        # Arrays that differ in kind cannot be batches of one input. A DataLoader gives inputs and labels so.
        return len({(np.ndim(own), str(getattr(own, "dtype", ""))) for own in data}) > 1
    return isinstance(data, Mapping) or _is_array(data)


class Writer:
    """Stores the data of one keyword in `folder`, which must not exist."""

    def __init__(self, keyword: str, model: str, folder: Path, display: Display) -> None:
        self._keyword = keyword
        self._folder = folder
        self._display = display
        self._spool = _native.Spool(model, folder)
        self._inputs = self._spool.input_names()

    def store(self, data: Any, samples_needed: int | None) -> Stored:
        """Writes the data. Of a long series it takes only what is needed."""
        if hasattr(data, "iloc"):
            data.to_csv(self._folder / "table.csv", index=False)
            return Stored(self._folder / "table.csv")
        if is_whole(data):
            with self._naming():
                return self._store_table([data]) if self._is_table(data) else self._store_arrays(self._named(data))
        with self._naming():
            source = Source(data)
            first = source.first()
        if has_recording(first):
            return self._store_table(itertools.chain([first], source.rest(samples_needed)))
        if self._is_table(first):
            wanted = samples_needed and math.ceil(MAX_ROWS / max(len(_table_rows(first)), 1))
            return self._store_table(itertools.chain([first], source.rest(wanted)))
        return self._store_batches(first, source, samples_needed)

    def _store_arrays(self, arrays: dict[str, NDArray[Any]]) -> Stored:
        path = self._folder / "arrays.npz"
        self._ensure_room(sum(array.nbytes for array in arrays.values()))
        # np.savez takes the names as keywords, so it cannot store one such as `file`.
        with zipfile.ZipFile(path, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
        return Stored(path)

    def _store_table(self, items: Iterable[Any]) -> Stored:
        path = self._folder / "table.jsonl"
        with path.open("w", encoding="utf-8") as file:
            for index, item in enumerate(items):
                with self._naming(index):
                    recording = self._folder / f"{index:09}.wav"
                    rows = [with_file(item, recording)] if has_recording(item) else _table_rows(item)
                    file.writelines(map(_as_line, rows))
                self._display.count(index + 1, None, f"reading `{self._keyword}`")
        return Stored(path)

    def _store_batches(self, first: Any, source: Source, samples_needed: int | None) -> Stored:
        with self._naming(0):
            arrays = self._named(first)
            samples = self._spool.push(arrays)
        item_bytes = max(sum(array.nbytes for array in arrays.values()), 1)
        wanted = samples_needed and math.ceil(samples_needed / max(samples, 1))
        total = wanted
        if source.length is not None:
            wanted = wanted and max(wanted, min(SMALL_BYTES // item_bytes, SMALL_SAMPLES // max(samples, 1)))
            total = min(source.length, wanted or source.length)
            self._ensure_room(total * item_bytes)
        count = 1
        for item in source.rest(wanted):
            with self._naming(count):
                samples = self._spool.push(self._named(item))
            count += 1
            self._display.count(count, total, f"reading `{self._keyword}`")
        if count == wanted and count != source.length:
            which = "the first " if source.length is None else ""
            self._display.notice(f"took {which}{samples} samples of `{self._keyword}`, as the job needs no more")
        with self._naming():
            path, is_uniform = self._spool.finish()
        return Stored(path, keeps_batches=source.is_shuffled and not is_uniform)

    def _named(self, item: Any) -> dict[str, NDArray[Any]]:
        """Returns an item's arrays by name. Those without names are the model's inputs in order, and the labels."""
        parts = _parts(item)
        inner = _parts(parts[0]) if parts else []
        if len(inner) == len(self._inputs) and all(map(_is_array, inner)):
            parts = [*inner, *parts[1:]]
        named = {str(name): value for part in parts if isinstance(part, Mapping) for name, value in part.items()}
        unnamed = [part for part in parts if not isinstance(part, Mapping)]
        names = [] if named else self._inputs
        names = [*names, "target" if "y" in self._inputs else "y"]
        if len(unnamed) > len(names):
            raise InvalidDataError(
                f"it has {len(parts)} arrays, but the model takes {self._inputs} and labels; name them in a dict"
            )
        named.update(zip(names, unnamed, strict=False))
        arrays = {}
        for name, value in named.items():
            is_needed = name in self._inputs or name in LABEL_NAMES or name in ("x", "sample_weight")
            # A loader's other fields, such as file names, are of no use here.
            with contextlib.nullcontext() if is_needed else contextlib.suppress(InvalidDataError):
                arrays[name] = as_numbers(name, value)
        if not arrays:
            raise InvalidDataError(f"it has no array of numbers among {list(named)}; the model takes {self._inputs}")
        return arrays

    def _is_table(self, item: Any) -> bool:
        """Whether an item has texts for a tokenizer or a row of features, and no arrays for the model."""
        if not isinstance(item, Mapping):
            return hasattr(item, "iloc") or _has_text(item[0] if isinstance(item, tuple) and item else item)
        if any(name in item for name in (*self._inputs, "x")) or any(map(_has_rows, item.values())):
            return False
        has_features = len(self._inputs) == 1 and len(item.keys() - LABEL_NAMES - {"sample_weight"}) > 1
        return has_features or any(map(_has_text, item.values())) or _is_row(item)

    def _ensure_room(self, needed: int) -> None:
        free = shutil.disk_usage(self._folder).free
        if needed > free:
            raise IoError(
                f"`{self._keyword}` needs {needed / 1e9:.1f} GB in {self._folder.parent.parent}, "
                f"where {free / 1e9:.1f} GB are free; give fewer samples, or the path of their files"
            )

    @contextlib.contextmanager
    def _naming(self, index: int | None = None) -> Iterator[None]:
        """Says in an error where in the data it arose."""
        try:
            yield
        except InvalidDataError as error:
            item = "" if index is None else f"item {index} of "
            raise InvalidDataError(f"{item}`{self._keyword}`: {error}") from error.__cause__


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__") or hasattr(value, "__dlpack__")


def _has_rows(value: Any) -> bool:
    return getattr(value, "ndim", 0) > 1


def _is_scalar(value: Any) -> bool:
    return bool(np.isscalar(value)) or getattr(value, "ndim", None) == 0


def _parts(item: Any) -> list[Any]:
    """Returns the arrays and dicts that stand side by side in an item. Nested lists of numbers are one array."""
    if hasattr(item, "_asdict"):
        return [item._asdict()]
    is_one_array = isinstance(item, list) and (all(map(_is_scalar, item)) or all(type(own) is list for own in item))
    return list(item) if isinstance(item, list | tuple) and not is_one_array else [item]


def _is_strings(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and value.size > 0 and isinstance(value[0], str)
    return isinstance(value, list | tuple) and len(value) > 0 and all(isinstance(own, str) for own in value)


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and isinstance(value[0], Mapping) and "role" in value[0]


def _has_text(value: Any) -> bool:
    """Whether a value is a text, its words or a conversation, or a list of those."""
    first = value[0] if isinstance(value, list) and value else None
    return any(isinstance(own, str) or _is_strings(own) or _is_conversation(own) for own in (value, first))


def _is_row(item: Mapping[str, Any]) -> bool:
    """Whether a dict is one row of a table, rather than its columns."""
    has_words = any(_is_strings(item.get(name)) for name in ("tokens", "words"))
    return (
        has_words
        or any(isinstance(own, str) or _is_conversation(own) for own in item.values())
        or (len(item) > 0 and all(map(_is_scalar, item.values())))
    )


def _table_rows(item: Any) -> list[dict[str, Any]]:
    """Returns a text, a conversation, a row with texts, or a batch of texts or rows as the rows of a table."""
    if _is_conversation(item):
        return [{"messages": item}]
    if hasattr(item, "iloc"):
        return item.to_dict("records")
    if isinstance(item, str) or _is_strings(item):
        item = {"text": item}
    elif isinstance(item, list) and all(isinstance(own, Mapping) or _is_conversation(own) for own in item):
        return [row for own in item for row in _table_rows(own)]
    elif isinstance(item, list | tuple) and len(item) == 2:
        item = {"text": item[0], "label": item[1]}
    if not isinstance(item, Mapping):
        raise InvalidDataError(f"a {type(item).__name__} stands where a text or a dict should")
    if _is_row(item):
        return [dict(item)]
    lengths = {name: len(column) if hasattr(column, "__len__") else None for name, column in item.items()}
    if len(set(lengths.values())) > 1 or None in lengths.values():
        raise InvalidDataError(f"its columns must have one length, but their lengths are {lengths}")
    return [dict(zip(item, values, strict=True)) for values in zip(*item.values(), strict=True)]


def _as_line(row: dict[str, Any]) -> str:
    try:
        return json.dumps(row, default=_as_json, allow_nan=False) + "\n"
    except (TypeError, ValueError) as error:
        raise InvalidDataError(f"a row holds a NaN, an infinity or a key that is no text: {row!r:.200}") from error


def _as_json(value: Any) -> Any:
    return as_array("a column", value).tolist() if _is_array(value) else str(value)
