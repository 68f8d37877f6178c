"""Writes the recordings that a `datasets` table holds in memory to files."""

import wave
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from onnx_qat._arrays import as_numbers
from onnx_qat.errors import InvalidDataError

FULL_SCALE = 2**31 - 1
MAX_RATE = 768_000
SUFFIXES = (".wav", ".flac", ".mp3", ".ogg")


def is_recording(value: Any) -> bool:
    """Whether a value has an `array` and a `sampling_rate`: as a dict, or as the decoder of `datasets` 4."""
    if isinstance(value, Mapping):
        return {"array", "sampling_rate"} <= value.keys()
    return hasattr(value, "get_all_samples") and hasattr(value, "__getitem__")


def has_recording(item: Any) -> bool:
    """Whether an item is a recording, or a row with one."""
    return is_recording(item) or (isinstance(item, Mapping) and any(map(is_recording, item.values())))


def with_file(item: Any, path: Path) -> dict[str, Any]:
    """Writes an item's recording to a path. Returns the item as a row that names that file."""
    row = {"audio": item} if is_recording(item) else dict(item)
    names = [name for name, value in row.items() if is_recording(value)]
    if len(names) > 1:
        raise InvalidDataError(f"it has the recordings {names}; keep one")
    recording = row.pop(names[0])
    _write_wav(path, as_numbers("array", recording["array"]), recording["sampling_rate"])
    # A column such as LibriSpeech's `file` names where the recording once was.
    kept = {name: value for name, value in row.items() if not str(value).lower().endswith(SUFFIXES)}
    return {**kept, "file_name": path.name}


def _write_wav(path: Path, samples: Any, rate: Any) -> None:
    if samples.ndim != 1 or not np.isfinite(samples).all():
        raise InvalidDataError(f"its 'array' must be one channel of finite numbers, and has the shape {samples.shape}")
    if not isinstance(rate, int | np.integer) or not 0 < rate <= MAX_RATE:
        raise InvalidDataError(f"its 'sampling_rate' is {rate!r}, but must be a whole number of Hz up to {MAX_RATE}")
    if samples.dtype.kind == "i":
        samples = samples / -float(np.iinfo(samples.dtype).min)
    # Resampling leaves peaks a little beyond 1, which the file cannot hold.
    gain = FULL_SCALE / max(1.0, float(np.abs(samples).max(initial=0)))
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 4, int(rate), 0, "NONE", ""))
        file.writeframes(np.rint(samples.astype(np.float64) * gain).astype(np.int32).tobytes())
