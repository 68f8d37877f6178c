"""Reads and writes MNIST's IDX files, and reads digits with onnxruntime."""

import gzip
import struct
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tests.python.support.arrays import first
from tests.python.support.peer import outputs_of


def idx_paths(folder: Path, split: str) -> tuple[Path, Path]:
    """Returns the files with the images and the labels of "train" or "t10k"."""
    return folder / f"{split}-images-idx3-ubyte.gz", folder / f"{split}-labels-idx1-ubyte.gz"


def read_idx(path: Path) -> NDArray[np.uint8]:
    """Reads a gzipped IDX file of bytes."""
    data = gzip.decompress(path.read_bytes())
    rank = data[3]
    shape = struct.unpack_from(f">{rank}I", data, 4)
    return np.frombuffer(data, np.uint8, offset=4 + 4 * rank).reshape(shape)


def write_idx(path: Path, array: NDArray[np.uint8]) -> None:
    """Writes a gzipped IDX file, whose bytes depend only on the array."""
    header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
    path.write_bytes(gzip.compress(header + array.tobytes(), mtime=0))


def read_digits(folder: Path, split: str) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Returns flat images scaled to 0..1, as qat feeds them, and their labels."""
    images, labels = map(read_idx, idx_paths(folder, split))
    return images.reshape(len(images), -1).astype(np.float32) / np.float32(255), labels.astype(np.int64)


def predict(model: Path, images: NDArray[np.float32]) -> NDArray[np.int64]:
    """Returns the digits that onnxruntime reads under its default settings. The model's input is named `input`."""
    return first(outputs_of(model, {"input": images}, optimized=True)).argmax(1)
