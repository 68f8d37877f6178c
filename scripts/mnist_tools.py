"""What make_mnist.py and check_mnist.py share. Needs no PyTorch."""

import gzip
import struct
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from numpy.typing import NDArray
from onnxruntime import quantization

ort.set_default_logger_severity(3)


def idx_paths(folder: Path, split: str) -> tuple[Path, Path]:
    """The images and the labels of "train" or "t10k"."""
    return folder / f"{split}-images-idx3-ubyte.gz", folder / f"{split}-labels-idx1-ubyte.gz"


def read_idx(path: Path) -> NDArray[np.uint8]:
    data = gzip.decompress(path.read_bytes())
    rank = data[3]
    return np.frombuffer(data, np.uint8, offset=4 + 4 * rank).reshape(struct.unpack_from(f">{rank}I", data, 4))


def write_idx(path: Path, array: NDArray[np.uint8]) -> None:
    header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
    path.write_bytes(gzip.compress(header + array.tobytes(), mtime=0))


def read_digits(folder: Path, split: str) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Flat images scaled to 0..1, as qat feeds them, and their labels."""
    images, labels = map(read_idx, idx_paths(folder, split))
    return images.reshape(len(images), -1).astype(np.float32) / np.float32(255), labels.astype(np.int64)


def quantize(model: onnx.ModelProto, out: Path, images: NDArray[np.float32], **options: Any) -> None:
    """Runs onnxruntime's quantize_static, calibrated on these images."""

    class Reader(quantization.CalibrationDataReader):
        batches = iter([{model.graph.input[0].name: images}])

        def get_next(self) -> dict[str, NDArray[np.float32]] | None:
            return next(self.batches, None)

    onnx.save(model, out)
    quantization.quantize_static(out, out, Reader(), **options)


def predict(path: Path, images: NDArray[np.float32]) -> NDArray[np.int64]:
    """The digits that onnxruntime reads, with its default settings."""
    session = ort.InferenceSession(str(path))
    return session.run(None, {session.get_inputs()[0].name: images})[0].argmax(1)


def accuracy(path: Path, images: NDArray[np.float32], labels: NDArray[np.int64]) -> float:
    """The percentage that onnxruntime gets right."""
    return 100 * float(np.mean(predict(path, images) == labels))
